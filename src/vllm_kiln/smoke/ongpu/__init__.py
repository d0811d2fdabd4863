"""The part that runs in the user's Python: 3.10 or newer, with torch, and without vllm_kiln or vLLM."""
