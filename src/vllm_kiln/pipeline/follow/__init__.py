"""Keeping a work folder configured and packaged as its source changes."""
