"""The built-in tasks."""

import math

import torch
from gymnasium.spaces import Box, Discrete
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.envs.task import Task
from isaac_collect.utils.errors import UsageError, check_count, check_flag
from isaac_collect.utils.tensors import select


class Cartpole(Task):
    """Balance a pole on a cart, for 1 per step. The physics and limits are those of Barto, Sutton and Anderson.

    The state is (position, velocity, angle, angular velocity). A reset input gives it as the field `state`.
    The observation has the position and the angle as shares of their limits.
    """

    capturable = True
    GRAVITY = 9.8
    TOTAL_MASS = 1.1
    POLE_MASS = 0.1
    HALF_LENGTH = 0.5
    MAX_FORCE = 10.0
    DT = 0.02
    MAX_POSITION = 2.4
    MAX_ANGLE = math.radians(12)

    def __init__(
        self,
        num_envs: int,
        device: str | torch.device = "cpu",
        seed: int = 0,
        hide_velocity: bool = False,
        discrete: bool = False,
        max_episode_length: int = 200,
    ) -> None:
        super().__init__(num_envs, Discrete(2) if discrete else Box(-1, 1, (1,)), max_episode_length, device, seed)
        check_flag("hide_velocity", hide_velocity)
        check_flag("discrete", discrete)
        self.hide_velocity = hide_velocity
        self.discrete = discrete
        self.state["state"] = torch.zeros(num_envs, 4, device=self.device)
        # Positions in units of their limits, so that a network sees the small angles without a normaliser.
        self._scale = torch.tensor([1 / self.MAX_POSITION, 1, 1 / self.MAX_ANGLE, 1], device=self.device)

    def check_inputs(self, example: TensorDict) -> None:
        _check_only_field(example, "cartpole", "state", (4,))

    def reset(self, mask: Tensor, inputs: TensorDict | None) -> None:
        state = self.state["state"]
        if inputs is None:
            start = torch.empty_like(state).uniform_(-0.05, 0.05, generator=self.generator)
        else:
            start = inputs["state"]
        state.copy_(select(mask, start, state))

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        state = self.state["state"]
        _, velocity, angle, spin = state.unbind(1)
        force = self.MAX_FORCE * (2.0 * action - 1.0 if self.discrete else action[:, 0])
        sin = angle.sin()
        cos = angle.cos()
        lever = self.POLE_MASS * self.HALF_LENGTH / self.TOTAL_MASS
        push = force / self.TOTAL_MASS + lever * spin.square() * sin
        spin_rate = (self.GRAVITY * sin - cos * push) / (4 / 3 * self.HALF_LENGTH - lever * cos.square())
        state.add_(torch.stack([velocity, push - lever * spin_rate * cos, spin, spin_rate], 1), alpha=self.DT)
        fallen = (state[:, 0].abs() > self.MAX_POSITION) | (state[:, 2].abs() > self.MAX_ANGLE)
        return torch.ones_like(force), fallen

    def observe(self) -> Tensor:
        scaled = self.state["state"] * self._scale
        return scaled[:, ::2] if self.hide_velocity else scaled


class Recall(Task):
    """See a cue on the first step, and name it `delay` steps later, for 1. Without memory the mean is 1 / num_cues.

    The observation is the one-hot cue, then a flag that asks for the answer. A reset input gives the field `cue`.
    """

    capturable = True

    def __init__(
        self, num_envs: int, device: str | torch.device = "cpu", seed: int = 0, delay: int = 5, num_cues: int = 2
    ) -> None:
        check_count("delay", delay)
        check_count("num_cues", num_cues, least=2)
        super().__init__(num_envs, Discrete(num_cues), delay + 1, device, seed)
        self.delay = delay
        self._cues = torch.arange(num_cues, device=self.device)
        self.state["cue"] = torch.zeros(num_envs, dtype=torch.int64, device=self.device)
        self.state["time"] = torch.zeros(num_envs, dtype=torch.int64, device=self.device)

    def check_inputs(self, example: TensorDict) -> None:
        _check_only_field(example, "recall", "cue", ())

    def reset(self, mask: Tensor, inputs: TensorDict | None) -> None:
        cue = self.state["cue"]
        fresh = torch.empty_like(cue).random_(len(self._cues), generator=self.generator)
        cue.copy_(torch.where(mask, fresh if inputs is None else inputs["cue"], cue))
        self.state["time"].masked_fill_(mask, 0)

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        asked = self.state["time"] == self.delay
        self.state["time"].add_(1)
        return (asked & (action == self.state["cue"])).float(), asked

    def observe(self) -> Tensor:
        time = self.state["time"][:, None]
        shown = (self.state["cue"][:, None] == self._cues) & (time == 0)
        return torch.cat([shown, time == self.delay], 1).float()


def _check_only_field(example: TensorDict, task: str, name: str, shape: tuple[int, ...]) -> None:
    numeric = {key: tuple(value.shape[1:]) for key, value in example.items() if isinstance(value, Tensor)}
    if numeric != {name: shape}:
        raise UsageError(
            f"{task} takes one numeric reset field, {name!r}, of shape {list(shape)}, and got "
            f"{ {key: list(s) for key, s in numeric.items()} }. Pick or join columns with fields={{{name}: [...]}}, "
            "and leave out a label unless it is text."
        )


TASKS: dict[str, type[Task]] = {"cartpole": Cartpole, "recall": Recall}
