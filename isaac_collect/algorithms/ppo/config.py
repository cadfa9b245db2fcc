"""PPO's settings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDict
from torch import Tensor

from isaac_collect.algorithms.ppo.options.smoothness import SmoothnessConfig
from isaac_collect.algorithms.rnd import RNDConfig
from isaac_collect.algorithms.symmetry import SymmetryConfig
from isaac_collect.learn.learner import LearnerConfig
from isaac_collect.utils.errors import UsageError, check_number
from isaac_collect.utils.settings import FRACTION, POSITIVE, count, number, one_of, setting

ExtraLoss = Callable[[Any, TensorDict], Tensor | Mapping[str, Tensor]]
_KL_SCHEDULES = ("adaptive", "rl_games_legacy", "rl_games_standard")


@dataclass(frozen=True, kw_only=True)
class CriticConfig(LearnerConfig):
    """The settings of PPO that a separate critic can also set for itself."""

    clip_param: float = setting(0.2, "The clip of the probability ratio, and of the value.", check=POSITIVE)
    use_clipped_value_loss: bool = setting(True, "Limits how far a value moves in one update.")
    schedule: str = setting("fixed", "Or `linear`.", check=one_of(["fixed", "linear"]))
    decay_iterations: int | None = setting(
        None,
        "The iterations over which `linear` falls to 1e-6, by default the run's. It overwrites a rate that you set.",
        check=count(),
    )


def _check_weights(name: str, weights: Any) -> None:
    if not isinstance(weights, Mapping):
        raise UsageError(f"{name} has a number for each group. Write {name}.<group>=<weight>.")
    for group, weight in weights.items():
        check_number(f"{name}.{group}", weight)


@dataclass(frozen=True, kw_only=True)
class PPOConfig(CriticConfig):
    """PPO's settings: rsl_rl's names and defaults, then options from rl_games. More are in the base classes."""

    gamma: float = setting(0.99, "The discount.", check=FRACTION)
    lam: float = setting(0.95, "GAE's lambda.", check=FRACTION)
    value_loss_coef: float = setting(1.0, "The weight of the value loss.", check=number())
    entropy_coef: float = setting(0.01, "The weight of the entropy bonus.", check=number())
    schedule: str = setting(
        "adaptive",
        "Or `fixed` or `linear`. `rl_games_legacy` adapts after each minibatch, and `rl_games_standard` each epoch.",
        check=one_of([*_KL_SCHEDULES, "fixed", "linear"]),
    )
    desired_kl: float | None = setting(0.01, "The KL that an adaptive schedule steers towards.")
    normalize_advantage_per_mini_batch: bool = setting(False, "Normalises advantages within each minibatch.")
    normalize_advantage: bool = setting(True, "With false, advantages keep the reward's scale.")
    normalize_value: bool = setting(
        False, "The critic learns in standard deviations of the returns. The batch stays in the reward's units."
    )
    bounds_loss_coef: float = setting(0.0, "The weight of a penalty on mean actions beyond a bound.", check=number())
    soft_bound: float = setting(1.1, "That bound. With 0, the penalty is the squared mean action.", check=number())
    smooth_clip: bool = setting(False, "Clips the ratio with a smooth curve, as rl_games' `use_smooth_clamp` does.")
    reward_scale: float = setting(1.0, "Multiplies the reward for learning, and not in the metrics.", check=POSITIVE)
    extra_loss: Any = setting(
        None, "A loss of your own, as `module:function`.", code=True, training_only=True, prefix=True
    )
    symmetry_cfg: Mapping[str, Any] | None = setting(
        None, "Learns from mirrored samples.", section=SymmetryConfig, training_only=True
    )
    rnd_cfg: Mapping[str, Any] | None = setting(None, "Adds a reward for new states.", section=RNDConfig)
    critic_cfg: Mapping[str, Any] | None = setting(
        None,
        "Gives the critic an optimizer of its own.",
        section=CriticConfig,
    )
    smoothness: Mapping[str, Any] | None = setting(
        None, "A loss on how fast the action changes with the observation.", section=SmoothnessConfig
    )
    reward_group_weights: Mapping[str, float] = setting(
        dict, "The weight of a reward group's normalised advantage. By default 1.", check=_check_weights
    )
    imitation_coef: float = setting(0.0, "The weight of a loss towards the action of `teacher=`.", check=number())
    imitation_decay_iterations: int = setting(100, "The updates over which that weight falls to zero.", check=count())
    critic_warmup_iterations: int = setting(0, "In so many first updates only the critic learns.", check=count(least=0))

    _not_captured = ("symmetry_cfg",)  # It may hold an env.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.normalize_advantage_per_mini_batch and not self.normalize_advantage:
            raise UsageError("normalize_advantage_per_mini_batch needs normalize_advantage=true. Set both, or neither.")
        if self.critic_cfg is not None and (self.smoothness or {}).get("value_coef"):
            raise UsageError("A critic with critic_cfg has no smoothness loss. Drop that, or smoothness.value_coef.")
        if self.schedule in _KL_SCHEDULES:
            if self.desired_kl is None:
                raise UsageError(
                    f"schedule={self.schedule!r} needs a target. Set desired_kl (0.01 is usual) or schedule='fixed'."
                )
            check_number("desired_kl", self.desired_kl, above=True)
