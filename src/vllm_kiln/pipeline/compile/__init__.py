"""The schedule and the compile."""
