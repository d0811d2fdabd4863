"""The places that a library can come from, with one module for each."""
