"""What was asked for, with every input fetched and pinned."""
