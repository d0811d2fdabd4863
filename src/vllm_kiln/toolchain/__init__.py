"""Compilers and libraries, pinned and installed in the user's cache."""
