"""Describes an env's observations, and checks later ones against that description."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Tuple

from isaac_collect.envs.base import as_groups
from isaac_collect.envs.spec import WIDER, Field
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Key, Leaves, dotted


def check_obs(obs: Leaves, fields: dict[Key, Field], num_envs: int, what: str = "observation") -> None:
    """Copies broadcast and cast, so a changed shape or dtype would otherwise pass unseen."""
    for key, expected in fields.items():
        value = obs.get(key)
        if value is None:
            raise UsageError(f"The env's {what} lacks the group {dotted(key)!r}. Return the same groups on every step.")
        shape = (num_envs, *expected.shape)
        if not isinstance(value, torch.Tensor) or value.shape != shape or value.dtype != expected.dtype:
            raise UsageError(
                f"The shape or dtype of the env's {what} group {dotted(key)!r} changed: it was "
                f"{list(shape)} {expected.dtype}, and is now {_summary(value)}. Keep both fixed, or pad."
            )


def _summary(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{list(value.shape)} {value.dtype} on {value.device}"
    return f"a {type(value).__name__}"


def leaf_spaces(space: Any) -> dict[Key, Space]:
    """The parts of an observation space, under the keys that `as_groups` gives their values."""

    def tree(space: Any) -> Any:
        if isinstance(space, Dict):
            return {name: tree(part) for name, part in space.items()}
        return tuple(map(tree, space)) if isinstance(space, Tuple) else space

    return as_groups(tree(space))  # type: ignore[return-value]


def _choices(space: Any, shape: torch.Size) -> tuple[range, ...]:
    if not isinstance(space, Discrete | MultiDiscrete):
        return ()
    counts = np.ravel(space.n if isinstance(space, Discrete) else space.nvec).tolist()
    choices = tuple(range(start, start + n) for start, n in zip(np.ravel(space.start).tolist(), counts))
    return choices if len(choices) == math.prod(shape) else ()


def describe(obs: Leaves, num_envs: int, device: torch.device, env: Any) -> dict[Key, Field]:
    if not obs:
        raise UsageError("The env's observation is empty. Return a tensor, or a dict of groups.")
    for key, value in obs.items():
        if not isinstance(value, torch.Tensor) or value.shape[:1] != (num_envs,) or value.device != device:
            raise UsageError(
                f"The observation group {dotted(key)!r} is {_summary(value)}. "
                f"Return a tensor on {device} with one row for each of the {num_envs} envs."
            )
        if value.is_complex() or value.dtype in WIDER:
            raise UsageError(f"The observation group {dotted(key)!r} is {value.dtype}. Convert it to torch.float32.")
    spaces = leaf_spaces(getattr(env, "single_observation_space", None))
    return {key: Field(tuple(x.shape[1:]), x.dtype, _choices(spaces.get(key), x.shape[1:])) for key, x in obs.items()}
