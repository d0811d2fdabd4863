"""What CMake will compile, what comes from elsewhere, and gate 1."""
