"""Reading and judging the device code in libraries."""
