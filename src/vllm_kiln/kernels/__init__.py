"""Reading, judging and rewriting the device code in libraries."""
