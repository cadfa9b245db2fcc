"""Builds Isaac Lab's tasks."""

import copy
import importlib.metadata
from contextlib import contextmanager

import gymnasium as gym
import isaaclab_tasks  # noqa: F401
from isaaclab.app import launch_simulation
from isaaclab.utils import class_to_dict
from isaaclab_rl.rsl_rl import handle_deprecated_rsl_rl_cfg
from isaaclab_tasks.utils import resolve_task_config

import isaac_collect as ic
import isaac_collect.rsl_rl

MANAGED, DIRECT = "Isaac-Cartpole", "Isaac-Cartpole-Direct"


@contextmanager
def build(task, configure=lambda cfg: None, patch=lambda env: None):
    cfg, _ = resolve_task_config(task, None, overrides=[])
    cfg.sim.device, cfg.scene.num_envs, cfg.seed = "cpu", 8, 0
    configure(cfg)
    with launch_simulation(cfg, {"device": "cpu"}):
        env = gym.make(task, cfg=cfg)
        try:
            patch(env.unwrapped)
            yield ic.wrap(env)
        finally:
            env.close()


def agent_of(task):
    config = copy.deepcopy(resolve_task_config(task, "rsl_rl_cfg_entry_point", overrides=[])[1])  # It is shared.
    return class_to_dict(handle_deprecated_rsl_rl_cfg(config, importlib.metadata.version("rsl-rl-lib")))
