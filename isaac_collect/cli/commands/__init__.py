"""One file for each command. Its docstring and KEYS are its help, and `run(given)` does it."""
