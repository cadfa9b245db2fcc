"""Bounds for a policy's actions, from what the env clips them to, or else from its robot's joints."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box

from isaac_collect.envs.base import Env
from isaac_collect.envs.sims.joint_reach import reach_of
from isaac_collect.errors import UsageError


def clipped_to(env: Env) -> tuple[np.ndarray, np.ndarray]:
    """Flat, and infinite where nothing clips."""
    space: Any = env.spec.action_space
    limit = np.inf if env.clip_actions is None else env.clip_actions
    return space.low.ravel().clip(min=-limit), space.high.ravel().clip(max=limit)


def find_action_range(env: Env) -> list[list[float]]:
    if not isinstance(env.spec.action_space, Box):
        raise UsageError("This needs continuous actions, for SAC or a squashed Gaussian. Use PPO for this task.")
    low, high = clipped_to(env)
    # A clip_actions far outside the joints' limits is only a guard, so the limits count beside it.
    if not env.spec.action_space.is_bounded() and (reach := reach_of(env.unwrapped)) is not None:
        low, high = np.maximum(low, -reach), np.minimum(high, reach)
    if not np.isfinite(high - low).all():
        raise UsageError(
            "The task's action space has no bounds, and none follow from its joints' limits. Give them with "
            "policy.action_range=[lowest,highest], each a number or a list with one for each action."
        )
    return [low.tolist(), high.tolist()]
