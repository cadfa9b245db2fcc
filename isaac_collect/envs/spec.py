"""The shapes of an env: all that a policy needs to know about it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Key

# The signed dtype that stands in for each wide unsigned one
WIDER = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}  # torch has few ops for these
REWARD_GROUPS = "reward_groups"  # the observation group that holds each reward group's sum for the step before


@dataclass(frozen=True)
class Field:
    """The shape and dtype of one tensor, without its leading dimensions."""

    shape: tuple[int, ...]  # for one env
    dtype: torch.dtype
    choices: tuple[range, ...] = field(default=(), compare=False)  # each entry's values, if the space is discrete
    terms: tuple[tuple[str, int], ...] = field(default=(), compare=False)  # the names and widths that a vector joins

    def zeros(self, *leading: int, device: torch.device) -> torch.Tensor:
        return torch.zeros(*leading, *self.shape, dtype=self.dtype, device=device)


@dataclass(frozen=True)
class EnvSpec:
    """An env's observation groups, action space and device."""

    obs: dict[Key, Field]
    action_space: Space
    device: torch.device
    step_dt: float | None = field(default=None, compare=False)  # if the env has an attribute of that name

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
        """The names of the top-level observation groups."""
        return list(dict.fromkeys(key[0] for key in self.obs))

    @property
    def reward_groups(self) -> list[str]:
        return [key[1] for key in self.obs if key[0] == REWARD_GROUPS and len(key) == 2]

    @property
    def action(self) -> Field:
        dtype = torch.float32 if isinstance(self.action_space, Box) else torch.int64
        return Field(tuple(self.action_space.shape or ()), dtype)

    def to_plain(self) -> dict[str, Any]:
        """Returns the spec as lists, numbers and text only, so that a checkpoint can hold it."""
        space: Any = self.action_space
        if isinstance(space, Box):
            action = {"kind": "box", "low": space.low.tolist(), "high": space.high.tolist()}
        elif isinstance(space, Discrete):
            action = {"kind": "discrete", "n": int(space.n), "start": int(space.start)}
        else:
            action = {"kind": "multi_discrete", "n": space.nvec.tolist(), "start": space.start.tolist()}
        obs = [[list(key), list(f.shape), str(f.dtype).removeprefix("torch.")] for key, f in self.obs.items()]
        choices = {key: [[c.start, c.stop] for c in f.choices] for key, f in self.obs.items() if f.choices}
        terms = {key: list(map(list, f.terms)) for key, f in self.obs.items() if f.terms}
        return {"obs": obs, "action": action, "choices": choices, "terms": terms, "step_dt": self.step_dt}

    @classmethod
    def from_plain(cls, plain: dict[str, Any], device: torch.device) -> "EnvSpec":
        """Builds the spec that `to_plain` has described."""
        action = plain["action"]
        space: Space
        if action["kind"] == "box":
            space = Box(np.array(action["low"], np.float32), np.array(action["high"], np.float32))
        elif action["kind"] == "discrete":
            space = Discrete(action["n"], start=action["start"])
        else:
            space = MultiDiscrete(action["n"], start=action["start"])
        choices = {key: tuple(range(*ends) for ends in ranges) for key, ranges in plain.get("choices", {}).items()}
        terms = {key: tuple(map(tuple, pairs)) for key, pairs in plain.get("terms", {}).items()}
        obs = {
            tuple(key): Field(
                tuple(shape), getattr(torch, dtype), choices.get(tuple(key), ()), terms.get(tuple(key), ())
            )
            for key, shape, dtype in plain["obs"]
        }
        return cls(obs, space, device, plain.get("step_dt"))
