"""Compiling on other machines, through sccache-dist."""
