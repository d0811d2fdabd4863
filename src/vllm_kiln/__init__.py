"""Compile vLLM for one NVIDIA GPU and prove that the kernels are in the wheel."""
