"""Proximal policy optimisation. `_objective` is the loss. What goes beyond rsl_rl's plain update is in `options/`."""

from collections.abc import Mapping
from typing import Any

import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.algorithms.ppo.config import ExtraLoss, PPOConfig
from isaac_collect.algorithms.ppo.losses import probability_ratio, surrogate_loss, value_loss
from isaac_collect.algorithms.ppo.options.bounds_loss import BoundsLoss
from isaac_collect.algorithms.ppo.options.critic_warmup import CriticWarmUp
from isaac_collect.algorithms.ppo.options.extra_loss import extra_terms
from isaac_collect.algorithms.ppo.options.imitation import Imitation
from isaac_collect.algorithms.ppo.options.reward_groups import RewardGroups, check_fits_groups, check_group_weights
from isaac_collect.algorithms.ppo.options.schedules import EpochKL, LinearDecay, rl_games_schedule
from isaac_collect.algorithms.ppo.options.separate_critic import DrivenCritic, SeparateCritic, without_critic
from isaac_collect.algorithms.ppo.options.smoothness import smoothness_loss
from isaac_collect.algorithms.ppo.options.symmetry import Symmetry
from isaac_collect.algorithms.ppo.options.value_scale import NormalizedValues, SpikeGuard
from isaac_collect.algorithms.rnd import RND
from isaac_collect.algorithms.symmetry import check_mirror_function
from isaac_collect.batch import source_of
from isaac_collect.graphs.executor import compiled
from isaac_collect.learn.algorithm import Settings, config_class_of
from isaac_collect.learn.config import LearnerOptions
from isaac_collect.learn.extension import Extension
from isaac_collect.learn.gae import explained_variance, gae
from isaac_collect.learn.learner import Learner
from isaac_collect.learn.minibatches import Minibatch
from isaac_collect.learn.optimizer import Schedule
from isaac_collect.learn.update import Statistics
from isaac_collect.policy.actor_critic import ActorCritic, trained_networks_of
from isaac_collect.policy.distributions import action_std_of
from isaac_collect.utils.errors import UsageError, check_number

_LOWEST_RATE = 1e-5  # the floor of rsl_rl's adaptive schedule
_NORMALIZED_VALUES = "critic.value_normalizer.mean"  # in the weights of a critic that has learned them


class AdaptiveSchedule(Schedule):
    """rsl_rl's schedule: before each step, the rate falls if the KL is twice its target, and rises if it is half."""

    def before_step(self, rate: Tensor, kl: Tensor, index: Tensor) -> None:
        # `kl > 0 and index > 0`, in fewer kernels. Before gradient step 0, the KL is only rounding error.
        has_moved = kl * index > 0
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
        settings: Settings = dict(hyperparameters)
        settings.update(extra_loss=extra_loss, symmetry_cfg=symmetry_cfg, critic_cfg=critic_cfg)
        config = config_class_of(type(self)).from_settings(settings)
        _check_fits(policy, config)

        has_groups = bool(policy.spec.reward_groups)
        is_builtin_loss = extra_loss is None and (type(self).loss, type(self).prepare) == (PPO.loss, PPO.prepare)
        skips_critic = critic_cfg is not None and is_builtin_loss  # A user's loss may read a separate critic.
        options = LearnerOptions(
            skipped_roles=("critic",) if skips_critic else (),
            is_builtin_loss=is_builtin_loss,
            needs_full_batch=config.smoothness is not None or has_groups or teacher is not None,
            standardise_per_minibatch=config.normalize_advantage_per_mini_batch,
        )
        super().__init__(
            policy, fake_batch, execution, compile, seed, rnn_kernel=rnn_kernel, learner_options=options, **settings
        )

        # A tensor, so that a new value reaches the graphs without a new capture.
        self._entropy_coef = torch.full((), float(config.entropy_coef), device=self.executor.device)
        self._has_reward_groups = has_groups
        # A role names a network of the policy: "actor", "critic" or "auxiliary_critic".
        self._critic_roles = [role for role in trained_networks_of(policy) if role != "actor"]  # with a value loss
        if critic_cfg is not None:
            self._critic_roles.remove("critic")
        if has_groups or not config.normalize_advantage:  # `RewardGroups` normalises each group's advantage.
            self.standardised = tuple(name for name in self.standardised if name != "advantage")
        self._set_extensions(self._build_extensions(fake_batch, rnn_kernel, teacher))

        self._compiled_objective = compiled(self._objective, compile)
        if is_builtin_loss and not any(n.recurrent or n.has_user_code for n in self._networks().values()):
            self._compute_loss = compiled(self.loss, compile)  # With no RNN loop, the networks compile with the loss.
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
        terms = extra_terms(self.config.extra_loss, self.policy, minibatch, unrolled)
        return loss + terms["extra_loss"], statistics | terms

    def _objective(self, minibatch: Minibatch, outputs: dict[str, Any]) -> tuple[Tensor, Statistics]:
        """Returns mean(surrogate_loss + value_loss_coef * value_loss - entropy_coef * entropy), and statistics.

        `outputs` has each network's output by role, and `terms` has one number for each sample.
        """
        config = self.config
        distribution = self.policy.actor.distribution
        params = outputs["actor"]

        # The clipped surrogate.
        log_prob = distribution.log_prob(params, minibatch.action)
        ratio = probability_ratio(log_prob, minibatch)
        terms = {"surrogate_loss": surrogate_loss(ratio, minibatch.advantage, config)}

        # The value loss of the critic, unless that learns separately, and of an auxiliary one.
        errors = []
        for role in self._critic_roles:
            errors.append(value_loss(outputs[role], minibatch, self.policy.critic, config, self._has_reward_groups))
        if errors:
            terms["value_loss"] = sum(errors[1:], errors[0])

        # The entropy bonus.
        terms["entropy"] = distribution.entropy(params)

        for extension in self._extensions:
            terms = extension.revise_terms(minibatch, outputs, terms)
        total = terms["surrogate_loss"]
        if "value_loss" in terms:
            total = total.add(terms["value_loss"], alpha=config.value_loss_coef)
        loss = minibatch.mean(total.addcmul(self._entropy_coef, terms["entropy"], value=-1))

        with torch.no_grad():
            ratio_error = (ratio - 1).abs()
            # `_statistics` keeps only the first gradient step's, where the ratio should be 1.
            worst = {"first_ratio_error": ratio_error.max()}
            terms["kl"] = distribution.kl(minibatch.action_params, minibatch.action_std, params)
            terms["clip_fraction"] = ratio_error.gt_(config.clip_param)
            statistics = minibatch.means(**terms) | worst
        for extension in self._extensions:
            loss, added = extension.add_loss(minibatch, outputs, loss)
            statistics |= added
        return loss, statistics

    def _statistics(self) -> Statistics:
        statistics = super()._statistics()
        if "first_ratio_error" in statistics:  # Before the first step, acting and learning must agree.
            statistics["first_ratio_error"] = self._update.history("first_ratio_error")[0].max()
        return statistics

    def _schedule(self) -> Schedule | None:
        if self.config.schedule == "adaptive":
            assert self.config.desired_kl is not None
            return AdaptiveSchedule("kl", self.config.desired_kl)
        return rl_games_schedule(self.config, self.executor.device)

    def _trained_module(self) -> nn.Module:
        if self.config.critic_cfg is None:
            return self.policy
        return without_critic(self.policy)

    def _build_extensions(self, fake_batch: TensorDict, rnn_kernel: str, teacher: Any) -> list[Extension]:
        """Returns the options that are switched on, in the order in which their hooks run. Plain PPO has none."""
        config = self.config
        policy = self.policy
        executor = self.executor

        if config.normalize_value:
            policy.critic.normalize_value()
        normalizer = policy.critic.value_normalizer  # A critic that has learned in that scale must go on in it.
        for role in self._critic_roles:
            getattr(policy, role).value_normalizer = normalizer

        critic = None
        max_grad_norms = [config.max_grad_norm]
        if config.critic_cfg is not None:
            critic = SeparateCritic(policy, fake_batch, config, executor.mode, executor.compile, rnn_kernel)
            max_grad_norms.append(critic.config.max_grad_norm)

        extensions: list[Extension] = []
        groups = policy.spec.reward_groups
        check_group_weights(config.reward_group_weights, groups)
        if groups:
            overrides_prepare = type(self).prepare is not PPO.prepare
            check_fits_groups(config, policy, type(self).__name__ if overrides_prepare else None)
            env = source_of(fake_batch).env
            extensions.append(RewardGroups(config, policy, env.extra_groups.rewards if env else None, executor.device))
        if normalizer is not None or None in max_grad_norms:  # Otherwise the gradient's clip stops a spike.
            extensions.append(SpikeGuard())
        if normalizer is not None:
            extensions.append(NormalizedValues(normalizer))
        if config.schedule == "linear":
            extensions.append(LinearDecay(config, self.flat_optimizer.learning_rate))
        if config.schedule.startswith("rl_games"):
            extensions.append(EpochKL(policy))
        if config.bounds_loss_coef:
            extensions.append(BoundsLoss(policy, config))
        if config.symmetry_cfg is not None:
            networks = self._networks()
            extensions.append(
                Symmetry(config, policy, networks, self._critic_roles, fake_batch, self._minibatches, self._unroller)
            )
        if critic is not None:
            extensions.append(DrivenCritic("critic", critic, self._generator))
        if config.smoothness is not None:
            extensions.append(smoothness_loss(config.smoothness, policy, fake_batch, self._unroller, self._generator))
        if config.imitation_coef or teacher is not None:
            extensions.append(Imitation(config, policy, teacher, fake_batch))
        if config.critic_warmup_iterations:
            optimizers = [driven.learner.flat_optimizer for driven in self._driven_estimators]
            extensions.append(CriticWarmUp(policy, config.critic_warmup_iterations, self._update, optimizers))
        return extensions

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
        """Keeps, of the critic's warm-up and of imitation, only what the other run had left to do."""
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
        """Starts from the weights' last learning rate, or else from the lowest.

        A rate that suits a new policy wrecks a trained one, and the adaptive schedule climbs within one update.
        """
        defaults: Settings = {}
        if weights.has_critic:
            defaults["normalize_value"] = weights.normalizes_value
        schedule = chosen.get("schedule")
        if schedule == "linear" or (schedule == "fixed" and not weights.learning_rate):
            return defaults
        return defaults | {"learning_rate": weights.learning_rate or _LOWEST_RATE}

    @classmethod
    def learners_for_run(cls, settings: Settings, run: Settings) -> tuple[Settings, dict[str, tuple[type, Settings]]]:
        """Fills in the length of a linear decay, and turns `rnd_cfg` into a learner beside PPO."""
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


def _check_fits(policy: ActorCritic, config: PPOConfig) -> None:
    """Refuses settings that this policy, or PPO by itself, cannot serve."""
    if config.rnd_cfg:
        raise UsageError("RND is a learner of its own. Build ic.RND(policy, fake_batch, **rnd_cfg) beside PPO.")
    if policy.critic is None:
        raise UsageError("PPO needs a critic. Build the policy without critic=False.")
    if config.bounds_loss_coef and not isinstance(policy.spec.action_space, Box):
        raise UsageError("bounds_loss_coef needs continuous actions. Set it to 0.")
