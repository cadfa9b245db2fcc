"""A run: its config, its task, its training loop, and what it writes. Start reading at `trainer.py`.

- `config/` has the settings, and `tasks/` opens the task that they name.
- `assembly.py` builds the objects, `init_from.py` gives them trained weights, and `state.py` saves and loads them.
- `callbacks.py` and `reporter.py` save and log between iterations.
- `folder.py`, `checkpoints.py` and `provenance.py` are the run on disk. `migrations.py` reads older releases' runs.
"""
