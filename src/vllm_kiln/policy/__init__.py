"""What is known of archs, kernel families, releases and compilers, kept as data."""
