"""Proximal policy optimisation.

Start at `PPO._objective` in `ppo.py`. Its terms are in `losses.py`, and its settings in `config.py`. All that goes
beyond rsl_rl's plain update is in `options/`.
"""

from isaac_collect.algorithms.ppo.config import PPOConfig
from isaac_collect.algorithms.ppo.ppo import PPO

__all__ = ["PPO", "PPOConfig"]
