"""`critic_warmup_iterations`: a first phase in which only the critic learns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.learn.extension import Extension
from isaac_collect.learn.optimizer import FlatOptimizer, Schedule
from isaac_collect.learn.update import Update
from isaac_collect.policy.actor_critic import Policy


@dataclass(frozen=True)
class _PausableSchedule(Schedule):
    """A schedule that can rest. A frozen actor has a KL of zero, which would send the rate to its ceiling.

    While paused, it reports the target as the KL, which leaves the rate as it is.
    """

    schedule: Schedule
    is_paused: Tensor

    def before_step(self, rate: Tensor, kl: Tensor, index: Tensor) -> None:
        self.schedule.before_step(rate, kl.masked_fill(self.is_paused, self.target), index)

    def after_step(self, rate: Tensor, kl: Tensor, index: Tensor) -> None:
        self.schedule.after_step(rate, kl.masked_fill(self.is_paused, self.target), index)


class CriticWarmUp(Extension):
    """Freezes the actor for the first updates: its rate is zero, its normaliser stands still, and the schedule rests.

    update: PPO's gradient step.
    other_optimizers: any others that move a part of the actor, such as an estimator's.
    """

    _not_captured = ("_updates", "_policy", "_optimizers")

    def __init__(self, policy: Policy, length: int, update: Update, other_optimizers: list[FlatOptimizer]) -> None:
        self._policy = policy
        self._length = length
        self._optimizers = [update.optimizer, *other_optimizers]
        self._updates = 0
        self._is_on = torch.ones((), dtype=torch.bool, device=update.optimizer.device)
        schedule = update.schedule
        if schedule:
            update.schedule = _PausableSchedule(schedule.statistic, schedule.target, schedule, self._is_on)
        self._freeze_actor(True)  # Before the capture, so that the graphs include the per-parameter rate factors.

    def _freeze_actor(self, is_frozen: bool) -> None:
        self._is_on.fill_(is_frozen)
        frozen = {*self._policy.actor.parameters()} if is_frozen else set()
        for optimizer in self._optimizers:
            optimizer.vary("rate_factor", {name: float(p not in frozen) for name, p in optimizer.named_parameters()})

    def before_update(self, batch: TensorDict) -> None:
        is_on = self._updates < self._length
        self._freeze_actor(is_on)
        self._freeze_normalizer(is_on)
        self._updates += 1

    def after_read(self, stats: dict[str, float]) -> None:
        self._freeze_normalizer(False)

    def _freeze_normalizer(self, is_frozen: bool) -> None:
        if self._policy.actor.normalizer is not None:
            self._policy.actor.normalizer.is_frozen = is_frozen

    def state_dict(self) -> dict[str, Any]:
        return {"warmup_updates": self._updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._updates = state.get("warmup_updates", 0)
