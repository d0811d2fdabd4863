"""Small sources that compile together, since each would parse the same headers."""
