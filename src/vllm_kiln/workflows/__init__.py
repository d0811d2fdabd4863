"""The commands that chain several stages: setup, install, reproduce, bench, matrix and index."""
