"""Learning rates that follow a statistic, or the count of updates. None reads from the device."""

from dataclasses import dataclass

import torch
from torch import Tensor

LOWEST_RATE, _LOWEST_IN_RL_GAMES, _HIGHEST_RATE, _FACTOR = 1e-5, 1e-6, 1e-2, 1.5


@dataclass(frozen=True)
class Schedule:
    """Steers the rate so that a statistic, which measures how far the update has come, stays near `target`.

    The hooks get the statistic of a gradient step, and that step's number within the update.
    """

    statistic: str
    target: float

    def before_step(self, rate: Tensor, value: Tensor, index: Tensor) -> None:
        pass

    def after_step(self, rate: Tensor, value: Tensor, index: Tensor) -> None:
        pass

    def _steered(self, rate: Tensor, value: Tensor, lowest: float, may_rise: Tensor) -> Tensor:
        lower, higher = (rate / _FACTOR).clamp(min=lowest), (rate * _FACTOR).clamp(max=_HIGHEST_RATE)
        too_small = (value < self.target / 2) & may_rise
        return torch.where(value > 2 * self.target, lower, torch.where(too_small, higher, rate))


class RslRlSchedule(Schedule):
    def before_step(self, rate: Tensor, value: Tensor, index: Tensor) -> None:
        has_moved = (value > 0) & (index > 0)  # Before the first step, the statistic is only rounding.
        rate.copy_(self._steered(rate, value, LOWEST_RATE, has_moved))


@dataclass(frozen=True)
class RlGamesSchedule(Schedule):
    """Adapts after every `interval` steps, to their mean."""

    interval: int
    total: Tensor

    def after_step(self, rate: Tensor, value: Tensor, index: Tensor) -> None:
        is_due, total = (index + 1) % self.interval == 0, self.total + value
        rate.copy_(torch.where(is_due, self._steered(rate, total / self.interval, _LOWEST_IN_RL_GAMES, is_due), rate))
        self.total.copy_(total.masked_fill(is_due, 0.0))


def linear_rate(first: float, progress: float) -> float:
    return _LOWEST_IN_RL_GAMES + (first - _LOWEST_IN_RL_GAMES) * max(0.0, 1 - progress)
