"""Reading a model, and saying which kernels it can do without."""
