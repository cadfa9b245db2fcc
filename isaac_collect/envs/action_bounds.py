"""Bounds for a policy's actions, from what the env clips them to, or else from its robot's joints."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box

from isaac_collect.envs.base import Env
from isaac_collect.envs.sims.joint_reach import reach_of
from isaac_collect.errors import UsageError

_WIDEST_CLIP = 10


def clipped_to(env: Env) -> tuple[np.ndarray, np.ndarray]:
    """Flat, and infinite where nothing clips."""
    space: Any = env.spec.action_space
    limit = np.inf if env.clip_actions is None else env.clip_actions
    return space.low.ravel().clip(min=-limit), space.high.ravel().clip(max=limit)


def find_action_range(env: Env) -> list[list[float]]:
    if not isinstance(env.spec.action_space, Box):
        raise UsageError("This needs continuous actions, for SAC or a squashed Gaussian. Use PPO for this task.")
    low, high = clipped_to(env)
    space: Any = env.spec.action_space
    reach = reach_of(env.unwrapped)
    # A wide clip only guards the simulator. rsl_rl's wrappers write it into the space of a task that has joints.
    is_declared = np.isfinite(space.high - space.low).ravel() & (reach is None)
    is_guard = ~is_declared & (np.maximum(-low, high) > _WIDEST_CLIP)
    if reach is not None and (is_guard.any() or not space.is_bounded()):
        low = np.maximum(low, -reach)
        high = np.minimum(high, reach)
        is_guard &= ~np.isfinite(reach)
    if is_guard.any():
        raise UsageError(
            f"The task's actions have no bounds within ±{_WIDEST_CLIP}, and none follow from its "
            "joints' limits. Give them with "
            "policy.action_range=[lowest,highest], each a number or a list with one for each action."
        )
    return [low.tolist(), high.tolist()]
