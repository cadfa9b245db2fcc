"""From the name in `task=` to a running env. Start reading at `find_task` in `registry.py`.

`loader.py` is the interface of a task. `registry.py` implements it for built-in tasks, factories and Gymnasium, and
`simulators.py` for Isaac Lab and mjlab.
"""
