"""`bench`: vLLM's own sources, built the stock way and ours with one toolchain."""
