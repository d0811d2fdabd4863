"""This machine: its CPU, memory and GPU, and its Python, torch, CUDA, GCC and git."""
