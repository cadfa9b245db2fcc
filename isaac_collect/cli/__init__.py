"""The command line. Start with `run_command` in `main.py`, and then `train.py`.

Each command has a file, whose docstring and KEYS are its help, and whose `run` does it. `hydra.py` turns the arguments
into `Overrides`, `sweep.py` is `--multirun`, and `settings.py` has what the commands share.
"""
