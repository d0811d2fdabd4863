"""Where vLLM, its patches and CUTLASS come from."""
