"""SAC's settings, and which policies it can train."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium.spaces import Box

from isaac_collect.errors import UsageError, check_choice, check_count, check_flag, check_number
from isaac_collect.learn.update import OPTIMIZERS
from isaac_collect.policy.bounded import SquashedGaussian, clipped_to
from isaac_collect.settings import Settings

POLICY = {"hidden_dims": [128, 128], "residual": True, "distribution": "squashed", "critic": False}
_COUNTS = (
    "batch_size",
    "num_return_steps",
    "actor_update_interval",
    "replay_buffer_capacity",
    "max_noise_repeat_steps",
)
_RATES = ("actor_learning_rate", "critic_learning_rate", "alpha_learning_rate")


@dataclass(frozen=True, kw_only=True)
class SACConfig(Settings):
    """rsl_rl 6.1's names and defaults, which are FlashSAC's recipe."""

    num_updates: int | None = None  # for each rollout. None is two for each of its steps.
    batch_size: int = 2048
    num_return_steps: int = 3
    gamma: float = 0.98
    tau: float = 0.01
    actor_update_interval: int = 2
    num_warmup_transitions: int = 100_000
    replay_buffer_capacity: int = 10_000_000
    save_replay_buffer: bool = False
    actor_learning_rate: float = 3e-4
    critic_learning_rate: float = 3e-4
    alpha_learning_rate: float = 3e-4
    learning_rate_schedule: str = "constant"
    final_learning_rate_ratio: float = 0.5
    num_schedule_updates: int | None = None
    max_grad_norm: float | None = None
    optimizer: str = "adam"
    weight_decay: float = 0.0
    init_alpha: float = 0.01
    target_entropy: float | None = None
    target_entropy_std: float | None = 0.15
    num_critics: int = 2
    critic_hidden_dims: Sequence[int] | None = None  # None is twice the actor's widths.
    critic_loss_type: str = "categorical"
    num_bins: int = 101
    value_range: Sequence[float] = (-5.0, 5.0)
    reward_normalization: bool = True
    reward_normalization_max_return: float = 5.0
    exploration_type: str = "held"
    noise_repeat_exponent: float = 2.0
    max_noise_repeat_steps: int = 16
    use_mixed_precision: bool = False

    def __post_init__(self) -> None:
        given = {name: x for name, x in vars(self).items() if x is not None or getattr(SACConfig, name) is not None}
        for name in given.keys() & {*_COUNTS, "num_updates", "num_schedule_updates"}:
            check_count(name, given[name])
        for name, least in {"num_warmup_transitions": 0, "num_critics": 2, "num_bins": 2}.items():
            check_count(name, given[name], least)
        for name in ("gamma", "tau", "final_learning_rate_ratio"):
            check_number(name, given[name], 0.0, 1.0)
        for name in (*_RATES, "weight_decay", "noise_repeat_exponent"):
            check_number(name, given[name])
        for name in ("max_grad_norm", "init_alpha", "target_entropy_std", "reward_normalization_max_return"):
            check_number(
                name, 1 if name == "target_entropy_std" and given[name] is None else given.get(name, 1), above=True
            )
        check_number("target_entropy", given.get("target_entropy", 0), -math.inf)
        for name in ("save_replay_buffer", "reward_normalization", "use_mixed_precision"):
            check_flag(name, given[name])
        check_choice("optimizer", self.optimizer, OPTIMIZERS)
        check_choice("critic_loss_type", self.critic_loss_type, ("categorical", "mse"))
        check_choice("exploration_type", self.exploration_type, ("held", "gaussian"))
        check_choice("learning_rate_schedule", self.learning_rate_schedule, ("constant", "cosine"))
        if self.learning_rate_schedule == "cosine" and self.num_schedule_updates is None:
            raise UsageError("The cosine schedule needs its length. Set num_schedule_updates.")
        limits = self.value_range
        if not isinstance(limits, list | tuple) or len(limits) != 2 or not limits[0] < limits[1]:
            raise UsageError(f"value_range={limits!r} is not valid. Set it to [lowest, highest].")

    def entropy_target(self, range_scale: torch.Tensor) -> float:
        """For actions in [-1, 1]. `target_entropy` is in the actions' own units."""
        actions = len(range_scale)
        if self.target_entropy is not None:
            return self.target_entropy - float(range_scale.log().sum())
        std = self.target_entropy_std
        return -actions if std is None else actions * math.log(2 * math.pi * math.e * std**2) / 2

    def most_return(self) -> float:
        """The largest size of a scaled return. Beyond its bins, a categorical critic cannot tell values apart."""
        most = self.reward_normalization_max_return if self.reward_normalization else math.inf
        if self.critic_loss_type != "categorical":
            return most
        return min(most, *(abs(end) for end in self.value_range if end))

    def learning_rates(self, updates: int) -> list[float]:
        """The actor's, the critics' and the temperature's, after that many updates."""
        factor, final = 1.0, self.final_learning_rate_ratio
        if self.learning_rate_schedule == "cosine":
            factor = (
                final + (1 - final) * (1 + math.cos(math.pi * min(updates / (self.num_schedule_updates or 1), 1))) / 2
            )
        return [factor * getattr(self, name) for name in _RATES]

    def hold_cdf(self) -> torch.Tensor | None:
        chances = torch.arange(1.0, self.max_noise_repeat_steps + 1) ** -self.noise_repeat_exponent
        return chances.cumsum(0)[:-1] / chances.sum() if self.exploration_type == "held" else None


def check_policy(policy: Any, env: Any) -> None:
    if not isinstance(policy.spec.action_space, Box):
        raise UsageError("SAC needs continuous actions. Use PPO for this task.")
    if policy.actor.recurrent:
        raise UsageError("SAC cannot train a recurrent policy. Use policy=mlp, or PPO.")
    if not isinstance(policy.actor.distribution, SquashedGaussian) or policy.critic is not None:
        arguments = ", ".join(f"{name}={value!r}" for name, value in POLICY.items())
        raise UsageError(f"SAC has its own critics, and bounded actions. Build ic.ActorCritic(env, {arguments}).")
    if env is not None:
        (low, high), (lowest, highest) = (x.cpu().numpy() for x in policy.actor.distribution.bounds()), clipped_to(env)
        if ((low < lowest - 1e-5 * abs(lowest) - 1e-6) | (high > highest + 1e-5 * abs(highest) + 1e-6)).any():
            raise UsageError(
                "action_range reaches beyond what the env clips actions to, so the critics would learn about actions "
                "that never ran. Narrow it, or leave it out."
            )
