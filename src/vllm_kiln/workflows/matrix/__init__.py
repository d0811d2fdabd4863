"""Many builds from one file: profiles by vLLM versions."""
