"""States to findings."""
