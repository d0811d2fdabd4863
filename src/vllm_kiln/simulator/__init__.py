"""Starting the real vLLM engine on a simulated GPU, to see every launch find its code."""
