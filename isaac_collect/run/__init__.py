"""A run: its config, its task, the trainer, and what it writes."""
