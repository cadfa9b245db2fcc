"""Other libraries' agent configs, checkpoints, models and envs.

- Configs: start at `agent_file.py`, which calls `rsl_rl_config.py`, `rl_games.py` or `skrl.py`.
- Checkpoints: `rsl_rl_checkpoint.py` reads and writes rsl_rl's.
- Live objects: `rsl_rl_models.py` builds our networks on stock models, `rsl_rl_opaque.py` runs any other model as it
  is, and `rsl_rl_algorithm.py` reads and writes an algorithm's settings and state.
- Envs: `rsl_rl_env.py` and `torchrl.py`.
"""
