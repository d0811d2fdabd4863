"""`smoke`: kernels run on the user's GPU and compared with torch."""
