"""The command line and the other shells over the rooms."""
