"""The shapes of an env: all that a policy needs to know about it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from isaac_collect.errors import UsageError
from isaac_collect.tensors import Key, Leaves, dotted, flatten


@dataclass(frozen=True)
class Field:
    shape: tuple[int, ...]  # for one env
    dtype: torch.dtype

    def zeros(self, *leading: int, device: torch.device) -> torch.Tensor:
        return torch.zeros(*leading, *self.shape, dtype=self.dtype, device=device)


@dataclass(frozen=True)
class EnvSpec:
    obs: dict[Key, Field]
    action_space: Space
    device: torch.device

    def __post_init__(self) -> None:
        if not isinstance(self.action_space, Box | Discrete | MultiDiscrete):
            raise UsageError(
                f"The action space {self.action_space} is not supported. Use Box, Discrete or MultiDiscrete."
            )

    @property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(key[0] for key in self.obs))

    @property
    def action(self) -> Field:
        dtype = torch.float32 if isinstance(self.action_space, Box) else torch.int64
        return Field(tuple(self.action_space.shape or ()), dtype)

    def to_plain(self) -> dict[str, Any]:
        """Lists, numbers and text only, so that a checkpoint can hold it."""
        space: Any = self.action_space
        if isinstance(space, Box):
            action = {"kind": "box", "low": space.low.tolist(), "high": space.high.tolist()}
        elif isinstance(space, Discrete):
            action = {"kind": "discrete", "n": int(space.n), "start": int(space.start)}
        else:
            action = {"kind": "multi_discrete", "n": space.nvec.tolist(), "start": space.start.tolist()}
        obs = [[list(key), list(f.shape), str(f.dtype).removeprefix("torch.")] for key, f in self.obs.items()]
        return {"obs": obs, "action": action}

    @classmethod
    def from_plain(cls, plain: dict[str, Any], device: torch.device) -> "EnvSpec":
        action = plain["action"]
        space: Space
        if action["kind"] == "box":
            space = Box(np.array(action["low"], np.float32), np.array(action["high"], np.float32))
        else:
            space = (Discrete if action["kind"] == "discrete" else MultiDiscrete)(action["n"], start=action["start"])
        obs = {tuple(key): Field(tuple(shape), getattr(torch, dtype)) for key, shape, dtype in plain["obs"]}
        return cls(obs, space, device)


def as_groups(obs: Any) -> Leaves:
    """An observation as flat groups. A bare tensor is the group `policy`; the terms of a tuple are numbered."""
    if not hasattr(obs, "items"):
        obs = {"policy": obs}
    leaves = flatten(obs)
    while tuples := [key for key, value in leaves.items() if isinstance(value, tuple)]:
        leaves |= flatten(dict(enumerate(leaves.pop(tuples[0]))), tuples[0])
    return leaves


def describe(obs: Leaves, num_envs: int, device: torch.device) -> dict[Key, Field]:
    if not obs:
        raise UsageError("The env's observation is empty. Return a tensor, or a dict of groups.")
    for key, value in obs.items():
        if not isinstance(value, torch.Tensor) or value.shape[:1] != (num_envs,) or value.device != device:
            raise UsageError(
                f"The observation group {dotted(key)!r} is {_summary(value)}. "
                f"Return a tensor on {device} with one row for each of the {num_envs} envs."
            )
    return {key: Field(tuple(value.shape[1:]), value.dtype) for key, value in obs.items()}


def check_obs(obs: Leaves, fields: dict[Key, Field], num_envs: int, what: str = "observation") -> None:
    """Copies broadcast and cast, so a changed shape or dtype would otherwise pass unseen."""
    for key, field in fields.items():
        value = obs.get(key)
        if value is None:
            raise UsageError(f"The env's {what} lacks the group {dotted(key)!r}. Return the same groups on every step.")
        if not isinstance(value, torch.Tensor) or value.shape != (num_envs, *field.shape) or value.dtype != field.dtype:
            raise UsageError(
                f"The shape or dtype of the env's {what} group {dotted(key)!r} changed: it was "
                f"{[num_envs, *field.shape]} {field.dtype}, and is now {_summary(value)}. Keep both fixed, or pad."
            )


def check_per_env(num_envs: int, **values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, torch.Tensor) or value.shape != (num_envs,):
            raise UsageError(f"The env's {name} is {_summary(value)}. Return a tensor of shape [{num_envs}].")


def _summary(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{list(value.shape)} {value.dtype} on {value.device}"
    return f"a {type(value).__name__}"
