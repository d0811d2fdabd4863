"""The folder to build in, with a patched source and the programs that wrap the compilers."""
