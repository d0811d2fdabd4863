"""Holding the kernels of a finished wheel against those of the official one."""
