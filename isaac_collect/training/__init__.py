"""The training loop, and all around it: tasks by name, checkpoints, loggers and ranks."""
