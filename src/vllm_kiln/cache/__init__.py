"""The user's cache: making entries, and removing them."""
