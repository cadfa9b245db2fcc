"""The env protocol, and its adapters for envs that need no simulator. Start at `Env` in `base.py`.

base.py                       `Env`, with the `Request` that a step takes and the `Step` that it returns.
wrap.py                       `wrap` and `make`, which pick an adapter. Those for simulators are in `sims/`.
task.py, builtin.py           `Task`, for simulators written in torch, and the two built-in tasks.
gym_vector.py                 The adapter for Gymnasium's vector envs.
spec.py, observations.py      The shapes of an env's observations and actions.
extras.py, reward_groups.py   Entries of `extras` and sums of reward terms, as observation groups.
held_out.py                   The envs that are set aside for validation.
attributes.py, plain_data.py  Finding, saving and restoring the state that an env keeps in its Python objects.
"""
