"""Turns a vectorized simulator into training batches without making the simulator wait."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from isaac_collect.algorithms.amp import AMP
    from isaac_collect.algorithms.distillation import Distillation
    from isaac_collect.algorithms.ppo.ppo import PPO
    from isaac_collect.algorithms.rnd import RND
    from isaac_collect.algorithms.sac import SAC
    from isaac_collect.batch import to_torchrl
    from isaac_collect.cli.main import train
    from isaac_collect.collect.collector import Collector
    from isaac_collect.collect.episodes import evaluate
    from isaac_collect.collect.record import record
    from isaac_collect.collect.whole_episodes import whole_episodes
    from isaac_collect.deploy.export import export
    from isaac_collect.envs.task import Task
    from isaac_collect.envs.wrap import make, wrap
    from isaac_collect.learn.algorithm import Needs
    from isaac_collect.learn.gae import shifted_gae
    from isaac_collect.learn.learner import Learner
    from isaac_collect.policy.actor_critic import ActorCritic
    from isaac_collect.policy.unroll import unroll
    from isaac_collect.resets.dataset import ResetDataset
    from isaac_collect.run.folder import load_policy
    from isaac_collect.run.tasks.registry import launch
    from isaac_collect.run.trainer import Callback
    from isaac_collect.sims.scene_state import apply_motion_frame
    from isaac_collect.sims.step_graphs import graph_step
    from isaac_collect.utils.errors import CaptureError, NonFiniteError, UsageError
    from isaac_collect.utils.settings import setting

__version__ = "0.1.0"
__all__ = [
    "AMP",
    "PPO",
    "RND",
    "SAC",
    "ActorCritic",
    "Callback",
    "CaptureError",
    "Collector",
    "Distillation",
    "Learner",
    "Needs",
    "NonFiniteError",
    "ResetDataset",
    "Task",
    "UsageError",
    "__version__",
    "apply_motion_frame",
    "evaluate",
    "export",
    "graph_step",
    "launch",
    "load_policy",
    "make",
    "record",
    "setting",
    "shifted_gae",
    "to_torchrl",
    "train",
    "unroll",
    "whole_episodes",
    "wrap",
]
_HOMES = {
    "Callback": "run.trainer",
    "Needs": "learn.algorithm",
    "setting": "utils.settings",
    "record": "collect.record",
    "whole_episodes": "collect.whole_episodes",
    "AMP": "algorithms.amp",
    "Distillation": "algorithms.distillation",
    "PPO": "algorithms.ppo.ppo",
    "RND": "algorithms.rnd",
    "SAC": "algorithms.sac",
    "to_torchrl": "batch",
    "train": "cli.main",
    "Collector": "collect.collector",
    "evaluate": "collect.episodes",
    "apply_motion_frame": "sims.scene_state",
    "graph_step": "sims.step_graphs",
    "Task": "envs.task",
    "make": "envs.wrap",
    "wrap": "envs.wrap",
    "CaptureError": "utils.errors",
    "NonFiniteError": "utils.errors",
    "UsageError": "utils.errors",
    "shifted_gae": "learn.gae",
    "Learner": "learn.learner",
    "ActorCritic": "policy.actor_critic",
    "export": "deploy.export",
    "unroll": "policy.unroll",
    "ResetDataset": "resets.dataset",
    "launch": "run.tasks.registry",
    "load_policy": "run.folder",
}


def __getattr__(name: str) -> Any:
    """Imports wait for the first use, since the prefix starts another process and should not load torch before that."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
