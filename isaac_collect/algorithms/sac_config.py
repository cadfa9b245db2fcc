"""SAC's settings, the defaults that it gives a run, and which policies it can train."""

import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from gymnasium.spaces import Box

from isaac_collect.algorithms.symmetry import SymmetryConfig
from isaac_collect.learn.algorithm import Settings
from isaac_collect.learn.optimizer import OPTIMIZERS, modules_with_own_optimizer
from isaac_collect.policy.actor_critic import ActorCritic, run_settings
from isaac_collect.policy.bounded import SquashedGaussian, clipped_to
from isaac_collect.utils.errors import UsageError, check_choice, check_count, check_range
from isaac_collect.utils.settings import FRACTION, POSITIVE, Config, count, number, one_of, setting

# The policy settings that SAC starts from. The policy has no critic, since SAC builds its own.
POLICY = {"hidden_dims": [128, 128], "residual": True, "distribution": "squashed", "critic": False}

# The settings that each preset changes. flash_sac is from the runs on Isaac Lab that FlashSAC has published.
PRESETS: dict[str, Settings] = {"rsl_rl": {}, "flash_sac": {"gamma": 0.99, "learning_rate_schedule": "cosine"}}
FLASH_SAC_STD_RANGE = [math.exp(-10), math.exp(2)]
_FLASH_SAC_WIDE_TASKS = r"Isaac(Contrib)?-(Lift-Cube|Open-Drawer)-Franka(-Play)?(-v0)?"  # actions within ±3

UPDATES_PER_STEP = 2
_MAX_ENVS = 1024
_STEPS_PER_ROLLOUT = 8
_STEPS_PER_LOG_LINE = 24


@dataclass(frozen=True, kw_only=True)
class SACConfig(Config):
    """SAC's settings, with rsl_rl 6.1's names and defaults."""

    preset: str = setting(
        "rsl_rl",
        "Whose defaults apply. On Isaac Lab and mjlab it is `flash_sac`.",
        check=one_of(PRESETS),
        fixed=True,
    )
    num_updates: int | None = setting(None, "For each rollout. By default two for each of its steps.", check=count())
    batch_size: int = setting(2048, "The transitions in one update.", check=count())
    num_return_steps: int = setting(3, "The length of n-step returns.", check=count())
    gamma: float = setting(0.98, "The discount.", check=FRACTION)
    tau: float = setting(0.01, "How fast the target critics follow.", check=FRACTION)
    actor_update_interval: int = setting(2, "The actor learns in one of this many updates.", check=count())
    num_warmup_transitions: int = setting(100_000, "Each rank's random steps before it learns.", check=count(least=0))
    replay_buffer_capacity: int = setting(10_000_000, "The steps that each rank keeps.", check=count())
    save_replay_buffer: bool = setting(False, "Checkpoints hold them.")
    actor_learning_rate: float = setting(3e-4, "The actor's rate.", check=number())
    critic_learning_rate: float = setting(3e-4, "The critics' rate.", check=number())
    alpha_learning_rate: float = setting(3e-4, "The temperature's rate.", check=number())
    learning_rate_schedule: str = setting("constant", "Or `cosine`.", check=one_of(["constant", "cosine"]))
    final_learning_rate_ratio: float = setting(0.5, "With `cosine`, the rates fall to this share.", check=FRACTION)
    num_schedule_updates: int | None = setting(
        None, "The updates over which they fall. By default those of the whole run.", check=count()
    )
    max_grad_norm: float | None = setting(None, "Each network's gradient is clipped to this.", check=POSITIVE)
    optimizer: str = setting("adam", "Or `adamw`, `sgd` or `rmsprop`.", check=one_of(OPTIMIZERS))
    weight_decay: float = setting(0.0, "Of the actor and the critics.", check=number())
    init_alpha: float = setting(0.01, "The temperature at the start, for bounds of ±1.", check=POSITIVE)
    target_entropy: float | None = setting(
        None, "The entropy that it steers towards, in the actions' units.", check=number(-math.inf)
    )
    target_entropy_std: float | None = setting(
        0.15, "Otherwise the target is the entropy at this deviation, for bounds of ±1.", check=POSITIVE
    )
    num_critics: int = setting(2, "The lowest of their values counts.", check=count(least=2))
    critic_hidden_dims: Sequence[int] | None = setting(None, "By default twice the actor's widths.")
    critic_loss_type: str = setting(
        "categorical",
        "A critic predicts a distribution over bins, or with `mse` one number.",
        check=one_of(["categorical", "mse"]),
    )
    num_bins: int = setting(101, "The number of bins.", check=count(least=2))
    value_range: Sequence[float] = setting(
        (-5.0, 5.0), "The first and the last one.", check=partial(check_range, strict=True)
    )
    reward_normalization: bool = setting(
        True, "With false, rewards are only fitted into the bins, in a way that leaves the objective as it is."
    )
    reward_normalization_max_return: float = setting(
        5.0, "Rewards are scaled so that returns stay within this, and within the bins.", check=POSITIVE
    )
    exploration_type: str = setting(
        "held",
        "Noise is held for a random number of steps. `gaussian` draws it anew on each step.",
        check=one_of(["held", "gaussian"]),
    )
    noise_repeat_exponent: float = setting(2.0, "The larger, the rarer a long hold.", check=number())
    max_noise_repeat_steps: int = setting(16, "The longest hold.", check=count())
    use_mixed_precision: bool = setting(False, "The update's matmuls use bf16.")
    symmetry_cfg: Mapping[str, Any] | None = setting(
        None,
        "As for PPO. The function runs once for each update, and gets only the groups that a network reads.",
        section=SymmetryConfig,
        training_only=True,
    )

    _not_captured = ("symmetry_cfg",)  # It may hold an env.

    @classmethod
    def from_settings(cls, settings: Any) -> Self:
        preset = PRESETS.get(str(settings.get("preset", cls.preset)), {})
        # A default that a subclass has changed wins over the preset.
        defaults = {name: x for name, x in preset.items() if getattr(cls, name) == getattr(SACConfig, name)}
        config = super().from_settings(defaults | settings)
        if config.learning_rate_schedule == "cosine" and config.num_schedule_updates is None:
            raise UsageError("The cosine schedule needs its length. Set num_schedule_updates.")
        return config

    def entropy_target(self, range_scale: torch.Tensor) -> float:
        """Returns the target entropy for actions in [-1, 1]. The setting `target_entropy` is in the env's units.

        range_scale: for each action, the factor from [-1, 1] to the env's units.
        """
        num_actions = len(range_scale)
        if self.target_entropy is not None:
            return self.target_entropy - float(range_scale.log().sum())
        std = self.target_entropy_std
        if std is None:
            return -num_actions
        return num_actions * math.log(2 * math.pi * math.e * std**2) / 2

    def max_return(self) -> float:
        """Returns the largest size of a scaled return.

        Outside its bins, a categorical critic cannot tell values apart.
        """
        limit = self.reward_normalization_max_return if self.reward_normalization else math.inf
        if self.critic_loss_type != "categorical":
            return limit
        return min(limit, *(abs(end) for end in self.value_range if end))

    def learning_rates(self, updates: int) -> list[float]:
        """Returns the rates of the actor, the critics and the temperature, after that many updates."""
        # FlashSAC moves a schedule only when its own optimizer steps.
        actor_updates = updates / self.actor_update_interval if self.preset == "flash_sac" else updates
        return [
            self.actor_learning_rate * self._decay(actor_updates),
            self.critic_learning_rate * self._decay(updates),
            self.alpha_learning_rate * self._decay(actor_updates),
        ]

    def _decay(self, updates: float) -> float:
        if self.learning_rate_schedule != "cosine":
            return 1.0
        final = self.final_learning_rate_ratio
        progress = min(updates / (self.num_schedule_updates or 1), 1)
        return final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2

    def hold_cdf(self) -> torch.Tensor | None:
        """Returns the CDF of the number of steps for which noise is held, or None if each step draws it anew."""
        hold_lengths = torch.arange(1.0, self.max_noise_repeat_steps + 1)
        weights = hold_lengths**-self.noise_repeat_exponent
        if self.exploration_type == "held":
            return weights.cumsum(0)[:-1] / weights.sum()  # without the last entry, which is 1
        return None


def check_policy(policy: ActorCritic, env: Any) -> None:
    """Raises unless SAC can train this policy on `env`, which is None if it is not known."""
    if not isinstance(policy.spec.action_space, Box):
        raise UsageError("SAC needs continuous actions. Use PPO for this task.")
    if modules_with_own_optimizer(policy):
        raise UsageError("SAC cannot train an estimator. Drop it, or use PPO.")
    if policy.actor.recurrent:
        raise UsageError("SAC cannot train a recurrent policy. Use policy=mlp, or PPO.")
    if not isinstance(policy.actor.distribution, SquashedGaussian) or policy.critic is not None:
        arguments = ", ".join(f"{name}={value!r}" for name, value in POLICY.items())
        raise UsageError(f"SAC has its own critics, and bounded actions. Build ic.ActorCritic(env, {arguments}).")
    if env is not None:
        low, high = (x.cpu().numpy() for x in policy.actor.distribution.bounds())
        lowest, highest = clipped_to(env)
        # The margins allow for rounding.
        too_low = low < lowest - 1e-5 * abs(lowest) - 1e-6
        too_high = high > highest + 1e-5 * abs(highest) + 1e-6
        if (too_low | too_high).any():
            raise UsageError(
                "action_range reaches beyond what the env clips actions to, so the critics would learn about actions "
                "that never ran. Narrow it, or leave it out."
            )


def count_updates(run: Settings, settings: Settings) -> int:
    """Returns the number of updates in a whole run."""
    steps = run["num_steps_per_env"]
    warm_up_rollouts = math.ceil(settings["num_warmup_transitions"] / (steps * run["num_envs"]))
    rollouts = run["iterations"] - max(warm_up_rollouts - 1, 0)  # The one that ends the warm-up is learned from.
    return rollouts * (settings["num_updates"] or UPDATES_PER_STEP * steps)


def run_defaults(preset: str, below: Settings, chosen: Callable[[str, Any], Any]) -> Settings:
    """Returns a run's defaults, in place of the networks and the rollouts that the task has for PPO.

    below: the settings that these defaults are laid over.
    chosen: `chosen(name, default)` returns what the user has set, or else `default`.
    """
    steps = chosen("num_steps_per_env", _STEPS_PER_ROLLOUT)
    check_count("num_steps_per_env", steps)
    log_interval = math.ceil(_STEPS_PER_LOG_LINE / steps)
    task_settings = ("obs_groups", "obs_shapes", "image_channels")
    policy = {name: x for name, x in (run_settings() | POLICY).items() if name not in task_settings}
    check_choice("sac.preset", preset, PRESETS)
    if preset == "flash_sac":
        policy["std_range"] = FLASH_SAC_STD_RANGE
        if re.fullmatch(_FLASH_SAC_WIDE_TASKS, str(chosen("task", ""))):
            policy["action_range"] = [-3.0, 3.0]
    return {
        "policy": policy,
        "sac": PRESETS[preset] | {"preset": preset},
        "num_envs": min(below["num_envs"], _MAX_ENVS),
        "num_steps_per_env": _STEPS_PER_ROLLOUT,
        "log_interval": log_interval,
        "save_interval": log_interval * below["save_interval"],
    }


def inherited_settings(stored: Settings, user: Settings) -> Settings:
    """Returns the SAC settings that a run inherits from the `stored` ones of an earlier run.

    If the user picks another preset, every setting that any preset changes is left out, so that the new one applies.
    """
    stored = {"preset": SACConfig.preset} | stored
    if user.get("sac", {}).get("preset", stored["preset"]) == stored["preset"]:
        return stored
    return {name: x for name, x in stored.items() if not any(name in preset for preset in PRESETS.values())}


def warn_if_run_ends_in_warm_up(settings: Settings, run: Settings) -> None:
    steps = run["iterations"] * run["num_steps_per_env"] * run["num_envs"]
    warm_up = settings.get("num_warmup_transitions", SACConfig.num_warmup_transitions)
    if 0 < steps < warm_up:
        warnings.warn(
            f"The run ends after {steps:,} steps, and SAC learns only after {warm_up:,}. Raise iterations, or "
            "lower sac.num_warmup_transitions.",
            stacklevel=2,
        )
