"""The learning-rate schedules of rl_games: a linear decay, and two that follow the KL."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.algorithms.ppo.config import CriticConfig, PPOConfig
from isaac_collect.learn.extension import Entries, Extension
from isaac_collect.learn.minibatches import Minibatch
from isaac_collect.learn.optimizer import Schedule
from isaac_collect.learn.update import Statistics
from isaac_collect.policy.actor_critic import Policy
from isaac_collect.utils.errors import UsageError

_LOWEST_RATE = 1e-6  # rl_games'


class LinearDecay(Extension):
    """Lowers the optimizer's `rate` in place, in a straight line over `decay_iterations` updates."""

    _not_captured = ("_updates",)

    def __init__(self, config: CriticConfig, rate: Tensor) -> None:
        if config.decay_iterations is None:
            raise UsageError("schedule='linear' needs a length. Set decay_iterations to the number of updates.")
        self._rate = rate
        self._initial_rate = config.learning_rate
        self._length = config.decay_iterations
        self._updates = 0

    def before_update(self, batch: TensorDict) -> None:
        remaining = max(0.0, 1 - self._updates / self._length)
        self._rate.fill_(_LOWEST_RATE + (self._initial_rate - _LOWEST_RATE) * remaining)
        self._updates += 1

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self._updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._updates = state.get("updates", 0)


@dataclass(frozen=True)
class RlGamesSchedule(Schedule):
    """Adapts the rate after every `interval` gradient steps, to their mean KL."""

    interval: int
    total: Tensor  # the sum of the KL since the last adaptation

    def after_step(self, rate: Tensor, kl: Tensor, index: Tensor) -> None:
        is_due = (index + 1) % self.interval == 0
        total = self.total + kl
        mean = total / self.interval
        self._steer(rate, _LOWEST_RATE, is_due & (mean > 2 * self.target), is_due & (mean < self.target / 2))
        self.total.copy_(total.masked_fill(is_due, 0.0))


def rl_games_schedule(config: PPOConfig, device: torch.device) -> Schedule | None:
    """Returns the schedule that `config` names, or None if that is not one of rl_games' two."""
    interval = {"rl_games_legacy": 1, "rl_games_standard": config.num_mini_batches}.get(config.schedule)
    if interval is None or config.desired_kl is None:
        return None
    return RlGamesSchedule("epoch_kl", config.desired_kl, interval, torch.zeros((), device=device))


class EpochKL(Extension):
    """Measures the KL that rl_games' schedules follow: from the previous epoch's policy, not the one that acted."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def prepare(self, batch: TensorDict, entries: Entries) -> Entries:
        params = batch["steps", "action_params"]
        entries["last_params"] = params
        # A deviation that does not depend on the state is stored once per env, and not in `action_params`.
        if "action_std" in batch:
            entries["last_std"] = batch["action_std"].unsqueeze(1).expand(*params.shape[:2], -1)
        return entries

    def revise_terms(self, minibatch: Minibatch, outputs: dict[str, Any], terms: Statistics) -> Statistics:
        distribution = self._policy.actor.distribution
        with torch.no_grad():
            std = distribution.shared_std()
            last_std = None if std is None else minibatch.last_std
            kl = distribution.kl(minibatch.last_params, last_std, outputs["actor"])
            minibatch.put("last_params", outputs["actor"])
            if std is not None:
                minibatch.put("last_std", std.expand_as(last_std))
        return terms | {"epoch_kl": kl}
