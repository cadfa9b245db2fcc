"""PPO's hyperparameters, with rsl_rl's names and defaults."""

from dataclasses import dataclass, fields
from typing import Any

from isaac_collect.errors import UsageError, check_choice, check_count, check_flag, check_number


@dataclass(frozen=True, kw_only=True)
class PPOConfig:
    num_learning_epochs: int = 5
    num_mini_batches: int = 4
    clip_param: float = 0.2
    gamma: float = 0.99
    lam: float = 0.95
    value_loss_coef: float = 1.0
    entropy_coef: float = 0.01
    learning_rate: float = 1e-3
    max_grad_norm: float = 1.0  # for the actor and the critic apart
    optimizer: str = "adam"
    use_clipped_value_loss: bool = True
    schedule: str = "adaptive"
    desired_kl: float | None = 0.01  # the adaptive schedule steers the learning rate towards this KL
    normalize_advantage_per_mini_batch: bool = False
    use_mixed_precision: bool = False  # bf16 matmuls in the update

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> "PPOConfig":
        for name in settings:
            check_choice("PPO setting", name, (field.name for field in fields(cls)))
        return cls(**settings)

    def __post_init__(self) -> None:
        for name in ("num_learning_epochs", "num_mini_batches"):
            check_count(name, getattr(self, name))
        for name in ("gamma", "lam"):
            check_number(name, getattr(self, name), 0.0, 1.0)
        for name in ("clip_param", "max_grad_norm"):
            check_number(name, getattr(self, name), above=True)
        for name in ("value_loss_coef", "entropy_coef", "learning_rate"):
            check_number(name, getattr(self, name))
        for name in ("use_clipped_value_loss", "normalize_advantage_per_mini_batch", "use_mixed_precision"):
            check_flag(name, getattr(self, name))
        check_choice("optimizer", self.optimizer, ("adam", "adamw", "sgd", "rmsprop"))
        check_choice("schedule", self.schedule, ("adaptive", "fixed"))
        if self.schedule == "adaptive":
            if self.desired_kl is None:
                raise UsageError(
                    "schedule='adaptive' needs a target. Set desired_kl (0.01 is usual) or schedule='fixed'."
                )
            check_number("desired_kl", self.desired_kl, above=True)
