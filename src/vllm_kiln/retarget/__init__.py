"""Making an existing wheel native for one GPU."""
