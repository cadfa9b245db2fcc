"""The command line. Each command has a file, whose docstring and KEYS are its help, and whose `run` does it."""
