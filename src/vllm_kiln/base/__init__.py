"""Errors, findings, files, processes and progress, which every other package uses."""
