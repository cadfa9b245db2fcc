"""Describes an env's observations, as the fields of its `EnvSpec`. This runs only while an env is set up."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Tuple

from isaac_collect.envs.base import as_groups, summarize_value
from isaac_collect.envs.spec import WIDER, Field
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Key, Leaves, dotted


def leaf_spaces(space: Any) -> dict[Key, Space]:
    """Returns the parts of an observation space, under the keys that `as_groups` gives their values."""

    def tree(space: Any) -> Any:
        if isinstance(space, Dict):
            return {name: tree(part) for name, part in space.items()}
        if isinstance(space, Tuple):
            return tuple(map(tree, space))
        return space

    return as_groups(tree(space))  # type: ignore[return-value]


def _choices(space: Any, shape: torch.Size) -> tuple[range, ...]:
    """Returns the range of each entry of a discrete space. It is empty for other spaces, or if `shape` differs."""
    if not isinstance(space, Discrete | MultiDiscrete):
        return ()
    counts = np.ravel(space.n if isinstance(space, Discrete) else space.nvec).tolist()
    choices = tuple(range(start, start + n) for start, n in zip(np.ravel(space.start).tolist(), counts))
    return choices if len(choices) == math.prod(shape) else ()


def describe(obs: Leaves, num_envs: int, device: torch.device, env: Any) -> dict[Key, Field]:
    """Checks an env's first observation, and returns the `Field` of each group."""
    if not obs:
        raise UsageError("The env's observation is empty. Return a tensor, or a dict of groups.")
    for key, value in obs.items():
        if not isinstance(value, torch.Tensor) or value.shape[:1] != (num_envs,) or value.device != device:
            raise UsageError(
                f"The observation group {dotted(key)!r} is {summarize_value(value)}. "
                f"Return a tensor on {device} with one row for each of the {num_envs} envs."
            )
        if value.is_complex() or value.dtype in WIDER:
            raise UsageError(f"The observation group {dotted(key)!r} is {value.dtype}. Convert it to torch.float32.")
    spaces = leaf_spaces(getattr(env, "single_observation_space", None))
    return {key: Field(tuple(x.shape[1:]), x.dtype, _choices(spaces.get(key), x.shape[1:])) for key, x in obs.items()}
