"""Retrieval by depth."""
