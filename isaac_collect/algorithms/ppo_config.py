"""PPO's settings."""

from dataclasses import dataclass

from isaac_collect.errors import UsageError, check_choice, check_count, check_flag, check_number
from isaac_collect.settings import LearnerConfig

_FOLLOW_THE_KL = ("adaptive", "rl_games_legacy", "rl_games_standard")


@dataclass(frozen=True, kw_only=True)
class CriticConfig(LearnerConfig):
    """What a critic with an optimizer of its own can set for itself."""

    clip_param: float = 0.2
    use_clipped_value_loss: bool = True
    schedule: str = "fixed"
    decay_iterations: int | None = None  # over which schedule="linear" falls to 1e-6

    _SCHEDULES = ("fixed", "linear")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("clip_param", self.clip_param, above=True)
        check_flag("use_clipped_value_loss", self.use_clipped_value_loss)
        check_choice("schedule", self.schedule, self._SCHEDULES)
        check_count("decay_iterations", 1 if self.decay_iterations is None else self.decay_iterations)


@dataclass(frozen=True, kw_only=True)
class PPOConfig(CriticConfig):
    """rsl_rl's names and defaults, and then options from rl_games, which are off."""

    gamma: float = 0.99
    lam: float = 0.95
    value_loss_coef: float = 1.0
    entropy_coef: float = 0.01
    schedule: str = "adaptive"
    desired_kl: float | None = 0.01  # the adaptive schedules steer the learning rate towards this KL
    normalize_advantage_per_mini_batch: bool = False

    normalize_advantage: bool = True
    normalize_value: bool = False
    bounds_loss_coef: float = 0.0  # for mean actions beyond ±soft_bound
    soft_bound: float = 1.1
    smooth_clip: bool = False  # of the probability ratio
    reward_scale: float = 1.0

    OPTIONS = frozenset(
        {
            "normalize_advantage",
            "normalize_value",
            "bounds_loss_coef",
            "soft_bound",
            "smooth_clip",
            "reward_scale",
            "decay_iterations",
            "sequence_length",
        }
    )
    _SCHEDULES = (*_FOLLOW_THE_KL, "fixed", "linear")  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("gamma", "lam"):
            check_number(name, getattr(self, name), 0.0, 1.0)
        for name in ("value_loss_coef", "entropy_coef", "bounds_loss_coef", "soft_bound"):
            check_number(name, getattr(self, name))
        check_number("reward_scale", self.reward_scale, above=True)
        for name in ("normalize_advantage_per_mini_batch", "normalize_advantage", "normalize_value", "smooth_clip"):
            check_flag(name, getattr(self, name))
        if self.normalize_advantage_per_mini_batch and not self.normalize_advantage:
            raise UsageError("normalize_advantage_per_mini_batch needs normalize_advantage=true. Set both, or neither.")
        if self.schedule in _FOLLOW_THE_KL:
            if self.desired_kl is None:
                raise UsageError(
                    f"schedule={self.schedule!r} needs a target. Set desired_kl (0.01 is usual) or schedule='fixed'."
                )
            check_number("desired_kl", self.desired_kl, above=True)
