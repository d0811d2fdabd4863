"""Opening, checking and packing any wheel."""
