"""Other libraries' agent configs, checkpoints and model classes."""
