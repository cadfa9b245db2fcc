"""Proximal policy optimisation. Its options beyond rsl_rl's plain update are in `ppo_options.py`."""

from collections.abc import Mapping
from typing import Any

import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.algorithms.ppo.config import ExtraLoss, PPOConfig
from isaac_collect.algorithms.ppo.losses import probability_ratio, surrogate_loss, value_loss
from isaac_collect.algorithms.rnd import RND
from isaac_collect.algorithms.symmetry import check_mirror_function
from isaac_collect.graphs.executor import compiled
from isaac_collect.learn.algorithm import Settings, config_class_of
from isaac_collect.learn.gae import explained_variance, gae
from isaac_collect.learn.learner import Learner
from isaac_collect.learn.minibatches import Minibatch
from isaac_collect.learn.optimizer import Schedule
from isaac_collect.learn.update import Statistics
from isaac_collect.policy.actor_critic import ActorCritic, with_auxiliary
from isaac_collect.policy.distributions import action_std_of
from isaac_collect.utils.errors import UsageError, check_number

_LOWEST_RATE = 1e-5
_NORMALIZED_VALUES = "critic.value_normalizer.mean"  # in the weights of a critic that has learned them


class AdaptiveSchedule(Schedule):
    """rsl_rl's: before each step, the rate falls if the KL is twice its target, and rises if it is half of it."""

    def before_step(self, rate: Tensor, kl: Tensor, index: Tensor) -> None:
        has_moved = kl * index > 0  # Both are above 0, in one kernel less. Before the first step, the KL is rounding.
        self._steer(rate, _LOWEST_RATE, too_large=kl > 2 * self.target, too_small=has_moved & (kl < self.target / 2))


class PPO(Learner, stock=True):
    """Learns from batches like `fake_batch`. The hyperparameters have rsl_rl's names and defaults.

    extra_loss: `(policy, minibatch) -> scalar`, or a dict of named terms, added to each minibatch's loss in the graph.
    symmetry_cfg: rsl_rl's settings for learning from mirrored samples.
    critic_cfg: gives the critic an optimizer of its own, with these settings.
    teacher: for `imitation_coef`, a policy such as `load_policy` returns.

    For more than that, derive from this class and override `prepare` or `loss`.
    """

    Config = PPOConfig
    config: PPOConfig
    standardised: tuple[str, ...] = ("advantage",)
    _stream = "ppo"

    def __init__(
        self,
        policy: ActorCritic,
        fake_batch: TensorDict,
        extra_loss: ExtraLoss | None = None,
        execution: str = "auto",
        compile: bool = False,
        seed: int = 0,
        *,
        rnn_kernel: str = "auto",
        symmetry_cfg: Mapping[str, Any] | None = None,
        critic_cfg: Mapping[str, Any] | None = None,
        teacher: Any = None,
        **hyperparameters: Any,
    ) -> None:
        from isaac_collect.algorithms.ppo.options import stock as ppo_options  # It builds on this file.

        settings: Settings = dict(hyperparameters)
        settings.update(extra_loss=extra_loss, symmetry_cfg=symmetry_cfg, critic_cfg=critic_cfg)
        self.config = config = config_class_of(type(self)).from_settings(settings)
        _check_fits(policy, config)
        if not config.normalize_advantage:
            self.standardised = tuple(name for name in self.standardised if name != "advantage")
        self._standardises_each_minibatch = config.normalize_advantage_per_mini_batch
        self._reads_it_all = config.smoothness is not None or bool(policy.spec.reward_groups)
        self._critic_roles = [role for role in with_auxiliary(policy) if role != "actor"]
        if critic_cfg is not None:
            self._critic_roles.remove("critic")
            self._left_out = ("critic",) if self._loss_is_ours() else ()  # The user's loss may read it.
        super().__init__(policy, fake_batch, execution, compile, seed, rnn_kernel=rnn_kernel, **settings)

        self._entropy_coef = torch.full((), float(config.entropy_coef), device=self.executor.device)
        self._surrogate_loss = ppo_options.smooth_surrogate_loss if config.smooth_clip else surrogate_loss
        self._value_loss = value_loss
        self._extra_terms = ppo_options.extra_terms
        self._set_extensions(ppo_options.extensions_for(self, fake_batch, rnn_kernel, teacher))
        self._compiled_objective = compiled(self._objective, compile)
        if self._loss_is_ours() and not any(n.recurrent or n.has_user_code for n in self._networks().values()):
            self._compute_loss = compiled(self.loss, compile)  # With no scan in between, it is all one program.
        if self.is_stock and self.executor.captures:  # A subclass has yet to finish its own constructor.
            self.capture()

    def prepare(self, batch: TensorDict) -> dict[str, Tensor]:
        config = self.config
        steps = batch["steps"]
        advantage, value_target = gae(steps, config.gamma, config.lam, config.reward_scale)
        valid = steps["valid"] & advantage.isfinite()  # A postproc can bring NaN that the collector never saw.
        return {
            "valid": valid,
            "advantage": advantage,
            "value_target": value_target,
            "old_value": steps["value"],
            "old_log_prob": steps["log_prob"],
            "explained_variance": explained_variance(steps["value"], value_target, valid),
            **action_std_of(self.policy.actor.distribution, steps["action_params"], valid),
        }

    def loss(self, minibatch: Minibatch) -> tuple[Tensor, Statistics]:
        unrolled = self.unroll(minibatch)
        outputs = {role: result.output for role, result in unrolled.items()}
        for extension in self._extensions:
            outputs |= extension.outputs(minibatch)
        loss, statistics = self._compiled_objective(minibatch, outputs)
        if self.config.extra_loss is None:
            return loss, statistics
        terms = self._extra_terms(self.config.extra_loss, self.policy, minibatch, unrolled)
        return loss + terms["extra_loss"], statistics | terms

    def _objective(self, minibatch: Minibatch, outputs: dict[str, Any]) -> tuple[Tensor, Statistics]:
        """mean(surrogate_loss + value_loss_coef * value_loss - entropy_coef * entropy)"""
        config = self.config
        distribution = self.policy.actor.distribution
        params = outputs["actor"]

        ratio = probability_ratio(distribution.log_prob(params, minibatch.action), minibatch)
        terms = {"surrogate_loss": self._surrogate_loss(ratio, minibatch.advantage, config.clip_param)}
        terms |= self._value_terms(minibatch, outputs)
        terms["entropy"] = distribution.entropy(params)
        for extension in self._extensions:
            terms = extension.revise_terms(minibatch, outputs, terms)

        total = terms["surrogate_loss"]
        if "value_loss" in terms:
            total = total.add(terms["value_loss"], alpha=config.value_loss_coef)
        loss = minibatch.mean(total.addcmul(self._entropy_coef, terms["entropy"], value=-1))

        with torch.no_grad():
            ratio_error = (ratio - 1).abs()
            worst = {"first_ratio_error": ratio_error.max()}
            terms["kl"] = distribution.kl(minibatch.action_params, minibatch.action_std, params)
            terms["clip_fraction"] = ratio_error.gt_(config.clip_param)
            statistics = minibatch.means(**terms) | worst
        for extension in self._extensions:
            loss, more = extension.add_loss(minibatch, outputs, loss)
            statistics |= more
        return loss, statistics

    def _value_terms(self, minibatch: Minibatch, outputs: dict[str, Any]) -> Statistics:
        """The critic's loss, unless it learns apart, and that of an auxiliary one."""
        critic = self.policy.critic
        losses = [self._value_loss(outputs[role], minibatch, critic, self.config) for role in self._critic_roles]
        return {"value_loss": sum(losses[1:], losses[0])} if losses else {}

    def _statistics(self) -> Statistics:
        statistics = super()._statistics()
        if "first_ratio_error" in statistics:  # Before the first step, acting and learning must agree.
            statistics["first_ratio_error"] = self._update.history("first_ratio_error")[0].max()
        return statistics

    def _schedule(self) -> Schedule | None:
        from isaac_collect.algorithms.ppo.options.stock import rl_games_schedule

        if self.config.schedule == "adaptive":
            assert self.config.desired_kl is not None
            return AdaptiveSchedule("kl", self.config.desired_kl)
        return rl_games_schedule(self.config, self.executor.device)

    def _trained(self) -> nn.Module:
        if self.config.critic_cfg is None:
            return self.policy
        return _without_critic(self.policy)

    def _loss_is_ours(self) -> bool:
        return self.config.extra_loss is None and (type(self).loss, type(self).prepare) == (PPO.loss, PPO.prepare)

    @property
    def entropy_coef(self) -> float:
        return float(self._entropy_coef)

    @entropy_coef.setter
    def entropy_coef(self, value: float) -> None:
        check_number("entropy_coef", value)
        self._entropy_coef.fill_(value)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"entropy_coef": self._entropy_coef.clone()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if ("critic" in state) != (self.config.critic_cfg is not None):
            raise UsageError("critic_cfg cannot be added or dropped within a run. Start a new one, with init_from=.")
        super().load_state_dict(state)
        self._entropy_coef.copy_(state["entropy_coef"])

    def check_weights(self, weights: Mapping[str, Tensor], resuming: bool) -> None:
        if _NORMALIZED_VALUES in weights and not self.config.normalize_value:
            raise UsageError("This critic has learned normalised values. Keep ppo.normalize_value=true.")
        if resuming and self.config.normalize_value and _NORMALIZED_VALUES not in weights:
            raise UsageError(
                "ppo.normalize_value cannot be switched on within a run. Start a new one, with init_from=."
            )

    @classmethod
    def settings_to_inherit(cls, stored: Settings, state: Mapping[str, Any], user: Settings) -> Settings:
        """Of the critic's warm-up and of imitation, only what the other run had left to do."""
        warm_up = stored.get("critic_warmup_iterations", 0)
        settings = stored | {"critic_warmup_iterations": max(0, warm_up - state.get("warmup_updates", 0))}
        starts_imitation = "teacher" in user or any(key.startswith("imitation") for key in user.get("ppo", {}))
        if starts_imitation or "imitation_updates" not in state:
            return settings
        length = stored["imitation_decay_iterations"]
        left = length - max(0, state["imitation_updates"] - warm_up)
        if left <= 0:
            return settings | {"imitation_coef": 0.0}
        return settings | {
            "imitation_coef": stored["imitation_coef"] * left / length,
            "imitation_decay_iterations": left,
        }

    @classmethod
    def defaults_for_weights(cls, weights: Any, chosen: Settings) -> Settings:
        """A rate that suits a new policy wrecks a trained one, and the adaptive schedule climbs within one update."""
        defaults = {"normalize_value": weights.normalizes_value} if weights.has_critic else {}
        schedule = chosen.get("schedule")
        if schedule == "linear" or (schedule == "fixed" and not weights.learning_rate):
            return defaults
        return defaults | {"learning_rate": weights.learning_rate or _LOWEST_RATE}

    @classmethod
    def learners_for_run(cls, settings: Settings, run: Settings) -> tuple[Settings, dict[str, tuple[type, Settings]]]:
        settings = dict(settings)
        if "linear" in (settings["schedule"], (settings["critic_cfg"] or {}).get("schedule")):
            settings["decay_iterations"] = settings["decay_iterations"] or max(run["iterations"], 1)
        rnd = settings.pop("rnd_cfg")
        if rnd is None:
            return settings, {}
        shared = {name: settings[name] for name in ("num_learning_epochs", "num_mini_batches")}
        return settings, {"rnd": (RND, shared | rnd)}

    @classmethod
    def needs_teacher(cls, settings: Settings) -> bool:
        return cls.needs.teacher or bool(settings.get("imitation_coef"))

    @classmethod
    def check_run(cls, settings: Settings, run: Settings) -> None:
        check_mirror_function(settings.get("symmetry_cfg"))


def _without_critic(policy: nn.Module) -> nn.Module:
    rest = nn.ModuleDict({name: module for name, module in policy.named_children() if name != "critic"})
    for name, parameter in policy.named_parameters(recurse=False):
        rest.register_parameter(name, parameter)
    return rest


def _check_fits(policy: ActorCritic, config: PPOConfig) -> None:
    if config.rnd_cfg:
        raise UsageError("RND is a learner of its own. Build ic.RND(policy, fake_batch, **rnd_cfg) beside PPO.")
    if policy.critic is None:
        raise UsageError("PPO needs a critic. Build the policy without critic=False.")
    if config.bounds_loss_coef and not isinstance(policy.spec.action_space, Box):
        raise UsageError("bounds_loss_coef needs continuous actions. Set it to 0.")
