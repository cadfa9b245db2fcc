"""The shapes of an env: all that a policy needs to know about it."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from isaac_collect.errors import UsageError
from isaac_collect.tensors import Key, Leaves, dotted, flatten

WIDER = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}  # torch has few ops for these


@dataclass(frozen=True)
class Field:
    shape: tuple[int, ...]  # for one env
    dtype: torch.dtype
    choices: tuple[range, ...] = field(default=(), compare=False)  # of each entry, if the space is Discrete

    def zeros(self, *leading: int, device: torch.device) -> torch.Tensor:
        return torch.zeros(*leading, *self.shape, dtype=self.dtype, device=device)


@dataclass(frozen=True)
class EnvSpec:
    obs: dict[Key, Field]
    action_space: Space
    device: torch.device

    def __post_init__(self) -> None:
        if isinstance(self.action_space, MultiBinary):
            object.__setattr__(self, "action_space", MultiDiscrete(np.full(self.action_space.shape, 2)))
        if not isinstance(self.action_space, Box | Discrete | MultiDiscrete):
            raise UsageError(
                f"The action space {self.action_space} is not supported. "
                "Use Box, Discrete, MultiDiscrete or MultiBinary."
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
        choices = {key: [[c.start, c.stop] for c in f.choices] for key, f in self.obs.items() if f.choices}
        return {"obs": obs, "action": action, "choices": choices}

    @classmethod
    def from_plain(cls, plain: dict[str, Any], device: torch.device) -> "EnvSpec":
        action = plain["action"]
        space: Space
        if action["kind"] == "box":
            space = Box(np.array(action["low"], np.float32), np.array(action["high"], np.float32))
        else:
            space = (Discrete if action["kind"] == "discrete" else MultiDiscrete)(action["n"], start=action["start"])
        choices = {key: tuple(range(*ends) for ends in own) for key, own in plain.get("choices", {}).items()}
        obs = {
            tuple(key): Field(tuple(shape), getattr(torch, dtype), choices.get(tuple(key), ()))
            for key, shape, dtype in plain["obs"]
        }
        return cls(obs, space, device)


def as_groups(obs: Any) -> Leaves:
    """An observation as flat groups. A bare tensor is the group `policy`; the terms of a tuple are numbered."""
    if not hasattr(obs, "items"):
        obs = {"policy": obs}
    leaves = flatten(obs)
    while tuples := [key for key, value in leaves.items() if isinstance(value, tuple)]:
        leaves |= flatten(dict(enumerate(leaves.pop(tuples[0]))), tuples[0])
    return leaves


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


def per_env(x: Any) -> Any:
    """A reward or a flag of shape [N, 1], as [N]."""
    return x[:, 0] if isinstance(x, torch.Tensor) and x.dim() == 2 and x.shape[1] == 1 else x


def check_per_env(num_envs: int, **values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, torch.Tensor) or value.shape != (num_envs,):
            raise UsageError(f"The env's {name} is {_summary(value)}. Return a tensor of shape [{num_envs}].")


def _summary(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{list(value.shape)} {value.dtype} on {value.device}"
    return f"a {type(value).__name__}"
