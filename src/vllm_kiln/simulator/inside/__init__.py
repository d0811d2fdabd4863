"""What runs in vLLM's Python, on the simulated GPU. It needs nothing of vllm-kiln's."""
