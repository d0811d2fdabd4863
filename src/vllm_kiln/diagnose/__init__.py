"""Finding out what is wrong with a log, a machine or an environment."""
