"""A static package index of finished wheels."""
