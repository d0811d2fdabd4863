"""From a wheel to a server: environments, their CUDA toolkits and their variables."""
