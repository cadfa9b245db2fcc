"""Learning rates that follow a statistic, or the count of updates. None reads from the device."""

from dataclasses import dataclass

from torch import Tensor

from isaac_collect.learn.update import Schedule

LOWEST_RATE, _LOWEST_IN_RL_GAMES, _HIGHEST_RATE, _FACTOR = 1e-5, 1e-6, 1e-2, 1.5


@dataclass(frozen=True)
class RlGamesSchedule(Schedule):
    """Adapts after every `interval` steps, to their mean."""

    interval: int
    total: Tensor

    def after_step(self, rate: Tensor, value: Tensor, index: Tensor) -> None:
        is_due = (index + 1) % self.interval == 0
        total = self.total + value
        mean = total / self.interval
        self._steer(rate, _LOWEST_IN_RL_GAMES, is_due & (mean > 2 * self.target), is_due & (mean < self.target / 2))
        self.total.copy_(total.masked_fill(is_due, 0.0))


def linear_rate(first: float, progress: float) -> float:
    return _LOWEST_IN_RL_GAMES + (first - _LOWEST_IN_RL_GAMES) * max(0.0, 1 - progress)


class RslRlSchedule(Schedule):
    def before_step(self, rate: Tensor, value: Tensor, index: Tensor) -> None:
        has_moved = value * index > 0  # Before the first step, the statistic is only rounding.
        self._steer(rate, LOWEST_RATE, value > 2 * self.target, has_moved & (value < self.target / 2))
