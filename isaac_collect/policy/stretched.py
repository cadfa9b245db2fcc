"""rl_games' actions: a Gaussian in units in which the action range is [-1, 1]."""

import math
from typing import Any

import torch
from torch import Tensor

from isaac_collect.errors import UsageError
from isaac_collect.policy.distributions import Gaussian


def centre_and_half_width(action_range: Any, actions: int) -> tuple[Tensor, Tensor]:
    try:
        low, high = (torch.tensor(x, dtype=torch.float32).flatten().expand(actions) for x in action_range)
    except (TypeError, ValueError, RuntimeError):
        low = high = torch.zeros(1)
    if not ((low < high) & (high - low).isfinite()).all():
        raise UsageError(
            f"action_range={action_range!r} is not valid. Set it to [lowest, highest], each a finite number or a "
            f"list of {actions}."
        )
    return (high + low) / 2, (high - low) / 2


class StretchedGaussian(Gaussian):
    """The deviation, the entropy and the log-probability are in those units. Only the action is stretched."""

    range_offset: Tensor
    range_scale: Tensor

    def __init__(self, action_range: Any, shape: tuple[int, ...], *noise: Any) -> None:
        super().__init__(shape, *noise)
        centre, half_width = centre_and_half_width(action_range, math.prod(shape))
        self.register_buffer("range_offset", centre.reshape(shape))
        self.register_buffer("range_scale", half_width.reshape(shape))

    def describe(self) -> str:
        return f"{super().describe()}, stretched to the action range"

    def unstretched(self, params: Tensor) -> Tensor:
        return super().mode(params)

    def mode(self, params: Tensor) -> Tensor:
        return self.range_offset + self.range_scale * super().mode(params)

    def sample(self, params: Tensor, noise: Tensor) -> Tensor:
        return self.range_offset + self.range_scale * super().sample(params, noise)

    def log_prob(self, params: Tensor, action: Tensor) -> Tensor:
        return super().log_prob(params, (action - self.range_offset) / self.range_scale)
