"""`setup`: from a machine and its models to an environment that serves them."""
