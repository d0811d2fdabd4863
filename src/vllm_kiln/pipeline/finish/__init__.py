"""Writing wheels and their records."""
