"""Scores trained policies, for `evaluate` and `compare`.

Start with `trial`, which opens the task under each value of `vary.*`, and `waves`, which plays the same episodes for
every policy. `table` turns their records into CSV files, and `summary` into text. For `compare`, `contenders` finds and
groups the runs, `statistics` has the intervals, and `figures` draws.
"""
