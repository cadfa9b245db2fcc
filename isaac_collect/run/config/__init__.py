"""A run's settings: what they are, and how the defaults, the task and the user's choices combine.

Start with `schema.py`, which declares `TrainConfig`, and then `for_new_run` in `layers.py`, which builds one.

- Declaring: `schema.py`, with `sections.py` and `policy.py` for its groups. `learners.py` finds a learner's class and
  settings by its name, and `help.py` lists every setting.
- Combining: `layers.py` orders the layers, and `merging.py` merges them. `overrides.py` holds the user's, and
  `base_run.py` makes those that come with trained weights. `omega.py` reads YAML and resolves `${...}`.
- `trust.py` refuses a stored run that would choose what code runs.
"""

from isaac_collect.run.config.schema import TrainConfig

__all__ = ["TrainConfig"]
