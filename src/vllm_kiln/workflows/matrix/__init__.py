"""Many builds from one file: profiles by vLLM versions."""

# The record of a cell's last good build. `index` knows a cell's folder by it.
STATE = "cell.json"
