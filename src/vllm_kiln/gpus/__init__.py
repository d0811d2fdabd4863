"""Profiles, and which of them a name or a GPU means."""
