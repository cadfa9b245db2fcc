"""Other libraries' agent configs, checkpoints, models and envs."""
