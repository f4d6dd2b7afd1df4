"""Nearest rows through a head: exactly, or through a saved index."""
