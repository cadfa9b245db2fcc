"""Builds mjlab's tasks."""

from contextlib import closing, contextmanager

import mjlab.tasks  # noqa: F401
from mjlab.envs import ManagerBasedRlEnv
from mjlab.tasks.registry import load_env_cfg

import isaac_collect as ic
import isaac_collect.rsl_rl

CARTPOLE, GO1, TRACKING = "Mjlab-Cartpole-Balance", "Mjlab-Velocity-Flat-Unitree-Go1", "Mjlab-Tracking-Flat-Unitree-G1"


@contextmanager
def build(task, configure=lambda cfg: None):
    cfg = load_env_cfg(task)
    cfg.scene.num_envs, cfg.seed = 8, 0
    configure(cfg)
    with closing(ManagerBasedRlEnv(cfg, device="cpu")) as env:
        yield ic.wrap(env)
