"""Collects experience from an env. Start at `Collector.collect` in `collector.py`, then read `rollout.py`.

collector.py      The host's loop over the env's steps.
rollout.py        The tensor work of each step, which runs in graphs.
values.py         The critic's one pass over a finished rollout.
buffers.py        The fixed buffers through which the env's results reach the graphs.
final_obs.py      How time-outs are bootstrapped.
episode_stats.py  The returns and lengths of episodes.
state.py          A collector's part of a checkpoint.
episodes.py       `evaluate`, which plays whole episodes.
record.py         `record`, which writes whole episodes to an HDF5 file.
"""
