"""Proximal policy optimisation."""

from collections.abc import Mapping
from typing import Any

import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.algorithms.ppo_config import PPOConfig
from isaac_collect.algorithms.ppo_options import ExtraLoss, SeparateCritic, ValueLearner, extra_terms
from isaac_collect.algorithms.symmetry import MirroredBatch, Symmetry
from isaac_collect.errors import UsageError, check_number
from isaac_collect.graphs.executor import Executor, compiled
from isaac_collect.guards import is_sound, without_spikes
from isaac_collect.learn.gae import explained_variance, shifted_gae
from isaac_collect.learn.minibatches import Minibatch
from isaac_collect.learn.schedules import RlGamesSchedule, RslRlSchedule
from isaac_collect.learn.update import Schedule, Statistics
from isaac_collect.policy.distributions import action_std_of
from isaac_collect.policy.network import Network
from isaac_collect.tensors import at_least


class PPO(ValueLearner):
    """Learns from batches like `fake_batch`. The hyperparameters have rsl_rl's names and defaults.

    extra_loss: `(policy, minibatch) -> scalar`, or a dict of named terms, added to each minibatch's loss in the graph.
    symmetry_cfg: rsl_rl's settings for learning from mirrored samples.
    critic_cfg: gives the critic an optimizer of its own, with these settings.
    For more than that, derive from this class and override `prepare` or `loss`.
    """

    standardised = ("advantage",)
    _config_class, _stream = PPOConfig, "ppo"
    _not_captured = (*ValueLearner._not_captured, "_critic", "_of_critic")  # noqa: SLF001

    def __init__(
        self,
        policy: Any,
        fake_batch: TensorDict,
        extra_loss: ExtraLoss | None = None,
        execution: str = "auto",
        compile: bool = False,
        seed: int = 0,
        *,
        rnn_kernel: str = "auto",
        symmetry_cfg: Mapping[str, Any] | None = None,
        critic_cfg: Mapping[str, Any] | None = None,
        **hyperparameters: Any,
    ) -> None:
        if hyperparameters.pop("rnd_cfg", None):
            raise UsageError("RND is a learner of its own. Build ic.RND(policy, fake_batch, **rnd_cfg) beside PPO.")
        config = PPOConfig.from_settings(hyperparameters)
        _check_fits(policy, config)
        if config.normalize_value:
            policy.critic.normalize_value()
        if policy.critic.value_normalizer is not None:  # A critic that has learned in that scale must go on in it.
            self._measured = ("old_value", "value_target")
        if auxiliary := getattr(policy, "auxiliary_critic", None):
            auxiliary.value_normalizer = policy.critic.value_normalizer
        if not config.normalize_advantage:
            self.standardised = tuple(name for name in self.standardised if name != "advantage")  # type: ignore[assignment]
        options: Any = {"execution": execution, "compile": compile, "seed": seed, "rnn_kernel": rnn_kernel}
        self._extra_loss, self._of_critic = extra_loss, Statistics()
        self._critic = None if critic_cfg is None else SeparateCritic(policy, fake_batch, config, critic_cfg, **options)
        super().__init__(policy, fake_batch, **options, **hyperparameters)
        if self._critic:
            self._critic.shuffle_with(self._generator)
        self._symmetry = None
        if symmetry_cfg is not None:
            self._symmetry = Symmetry(symmetry_cfg, policy, self._networks(), fake_batch, self._minibatches)
        self._entropy_coef = torch.full((), float(config.entropy_coef), device=self.executor.device)
        self._compiled_objective = compiled(self._objective, compile)
        if self._loss_is_ours() and not any(n.recurrent or n.has_user_code for n in self._networks().values()):
            self._compute_loss = compiled(self.loss, compile)  # With no scan in between, it is all one program.
        if type(self) is PPO and self.executor.captures:  # A subclass has yet to finish its own constructor.
            self.capture()

    def prepare(self, batch: TensorDict) -> dict[str, Tensor]:
        steps, config = batch["steps"], self.config
        if self._symmetry:
            self._symmetry.follow(steps["is_init"])
        advantage, value_target = shifted_gae(batch, config.gamma, config.lam, reward_scale=config.reward_scale)
        valid = steps["valid"] & advantage.isfinite()  # A postproc can bring NaN that the collector never saw.
        if self._is_unguarded:
            valid = valid & is_sound(steps["value"])
            value_target = self._bounded(value_target)
        return {
            "valid": valid,
            "advantage": advantage,
            "value_target": value_target,
            "old_value": steps["value"],
            "old_log_prob": steps["log_prob"],
            "explained_variance": explained_variance(steps["value"], value_target, valid),
            **action_std_of(self.policy.actor.distribution, steps["action_params"], valid),
        }

    @property
    def _is_unguarded(self) -> bool:
        """Whether a spike would reach a running scale or the moments. Otherwise the gradient's clip stops it."""
        clips = [learner.config.max_grad_norm for learner in (self, self._critic) if learner]
        return bool(self._measured) or None in clips

    def _bounded(self, value_target: Tensor) -> Tensor:
        """A spike still draws the critic its way, as far as the most extreme of the other envs' targets does."""
        size = value_target.abs()
        is_ordinary = is_sound(value_target).all(1, keepdim=True)
        limit = torch.where(is_ordinary, size, 0.0).amax()
        return torch.where(is_ordinary.any(), value_target.clamp(-limit, limit), without_spikes(value_target))

    def loss(self, minibatch: Minibatch) -> tuple[Tensor, Statistics]:
        unrolled = self.unroll(minibatch)
        outputs = {role: result.output for role, result in unrolled.items()}
        copies = self._symmetry.copies_of(minibatch, self._unroller) if self._symmetry else None
        loss, statistics = self._compiled_objective(minibatch, outputs, copies)
        if self._extra_loss is None:
            return loss, statistics
        terms = extra_terms(self._extra_loss, self.policy, minibatch, unrolled)
        return loss + terms["extra_loss"], statistics | terms

    def _objective(
        self, minibatch: Minibatch, outputs: dict[str, Tensor], copies: MirroredBatch | None
    ) -> tuple[Tensor, Statistics]:
        config, distribution, params = self.config, self.policy.actor.distribution, outputs["actor"]
        terms, ratio = self._errors(minibatch, minibatch.action, outputs)
        if copies is not None and copies.are_samples:  # A mirrored sample counts as much as its original.
            mirrored, _ = self._errors(minibatch, copies.action, copies.outputs)
            terms = {name: torch.cat([x[None], mirrored[name]]).mean(0) for name, x in terms.items()}
        terms["entropy"] = distribution.entropy(params)
        total = terms["surrogate_loss"]
        if "value_loss" in terms:
            total = total.add(terms["value_loss"], alpha=config.value_loss_coef)
        if config.bounds_loss_coef:
            mean = getattr(distribution, "unstretched", distribution.mode)(params)
            excess = (mean.abs() - config.soft_bound).relu()
            terms["bounds_loss"] = excess.square().flatten(ratio.dim()).sum(-1)
            total = total + config.bounds_loss_coef * terms["bounds_loss"]
        loss = minibatch.mean(total.addcmul(self._entropy_coef, terms["entropy"], value=-1))

        with torch.no_grad():
            ratio_error = (ratio - 1).abs()
            worst = {"first_ratio_error": ratio_error.max()}
            terms |= self._divergences(minibatch, params)
            terms["clip_fraction"] = ratio_error.gt_(config.clip_param)
            statistics = minibatch.means(**terms) | worst
        if self._symmetry is None or copies is None:
            return loss, statistics
        mirror_loss, more = self._symmetry.loss(minibatch, params, copies)
        return loss + mirror_loss, statistics | more

    def _errors(self, minibatch: Minibatch, action: Tensor, outputs: dict[str, Tensor]) -> tuple[Statistics, Tensor]:
        """For each sample: the clipped surrogate and the values' squared error, and the probability ratio."""
        cost = -minibatch.advantage
        clip = self.config.clip_param
        log_prob = self.policy.actor.distribution.log_prob(outputs["actor"], action)
        old_log_prob = minibatch.old_log_prob
        ratio = (torch.where(minibatch.valid, log_prob, old_log_prob) - old_log_prob).exp()
        if self.config.smooth_clip:
            clipped = 1 + clip * ((ratio - 1) / clip).tanh()
        else:
            clipped = ratio.detach().clamp(1 - clip, 1 + clip)  # Where it differs, it has no gradient.
        terms = {"surrogate_loss": at_least(cost * ratio, cost * clipped)}
        not_ours = ("actor", "critic") if self._critic else ("actor",)
        if errors := [
            self._value_error(minibatch, x.squeeze(-1)) for role, x in outputs.items() if role not in not_ours
        ]:
            terms["value_loss"] = sum(errors[1:], errors[0])
        return terms, ratio

    def _divergences(self, minibatch: Minibatch, params: Tensor) -> Statistics:
        """From the policy that acted. rl_games' schedules follow that from the epoch before instead."""
        distribution = self.policy.actor.distribution
        divergences = {"kl": distribution.kl(minibatch.action_params, minibatch.action_std, params)}
        if self._compares_epochs:
            std = distribution.shared_std()
            last_std = None if std is None else minibatch.last_std
            divergences["epoch_kl"] = distribution.kl(minibatch.last_params, last_std, params)
            minibatch.put("last_params", params)
            if std is not None:
                minibatch.put("last_std", std.expand_as(last_std))
        return divergences

    @property
    def _compares_epochs(self) -> bool:
        return self.config.schedule.startswith("rl_games")

    def _schedule(self) -> Schedule | None:
        config = self.config
        if self._compares_epochs:
            interval = config.num_mini_batches if config.schedule == "rl_games_standard" else 1
            return RlGamesSchedule(
                "epoch_kl", config.desired_kl, interval, torch.zeros((), device=self.executor.device)
            )
        return RslRlSchedule("kl", config.desired_kl) if config.schedule == "adaptive" else None

    def _networks(self) -> dict[str, Network]:
        is_needed = not (self._critic and self._loss_is_ours())  # The user's loss may read a separate critic.
        return {role: network for role, network in super()._networks().items() if role != "critic" or is_needed}

    def _trained(self) -> nn.Module:
        return _without_critic(self.policy) if self._critic else self.policy

    def _load(self, prepared: Mapping[str, Tensor]) -> None:
        if self._critic:
            self._critic.take_targets(prepared)
        if self._compares_epochs:
            batch = self._inputs.leaves
            prepared = {**prepared, "last_params": (params := batch["steps", "action_params"])}
            if (std := batch.get(("action_std",))) is not None:
                prepared["last_std"] = std.unsqueeze(1).expand(*params.shape[:2], -1)
        super()._load(prepared)

    def _take_in(self, *moments: Tensor) -> None:
        self.policy.critic.value_normalizer.update(*moments)

    def _before_graphs(self, batch: TensorDict) -> None:
        super()._before_graphs(batch)
        if self._symmetry:
            self._symmetry.load(batch)

    def _after_graphs(self, batch: TensorDict) -> None:
        if self._critic:
            self._of_critic = self._critic.learn(batch)
        super()._after_graphs(batch)

    def _loss_is_ours(self) -> bool:
        return self._extra_loss is None and (type(self).loss, type(self).prepare) == (PPO.loss, PPO.prepare)

    def _standardises_each_minibatch(self) -> bool:
        return self.config.normalize_advantage_per_mini_batch

    def _statistics(self) -> Statistics:
        statistics = super()._statistics()
        if "first_ratio_error" in statistics:  # Before the first step, acting and learning must agree.
            statistics["first_ratio_error"] = self._gradient.history("first_ratio_error")[0].max()
        return statistics | self._of_critic

    def capture(self) -> None:
        super().capture()
        if self._critic:
            self._critic.capture()

    def executors(self) -> list[Executor]:
        return [self.executor, *(self._critic.executors() if self._critic else ())]

    @property
    def entropy_coef(self) -> float:
        return float(self._entropy_coef)

    @entropy_coef.setter
    def entropy_coef(self, value: float) -> None:
        check_number("entropy_coef", value)
        self._entropy_coef.fill_(value)

    def take_over(self, state: Mapping[str, Any]) -> None:
        super().take_over(state)
        if self._critic and "critic" in state:
            self._critic.load_moments(state["critic"]["optimizer"])

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | {"entropy_coef": self._entropy_coef.clone()}
        if self._critic:
            state["critic"] = {key: x for key, x in self._critic.state_dict().items() if key != "generator"}
        return state | {"memory": self._symmetry.state_dict()} if self._symmetry else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if ("critic" in state) != bool(self._critic):
            raise UsageError("critic_cfg cannot be added or dropped within a run. Start a new one, with init_from=.")
        super().load_state_dict(state)
        self._entropy_coef.copy_(state["entropy_coef"])
        if self._critic:
            self._critic.load_state_dict(state["critic"] | {"generator": state["generator"]})
            # Its rate never adapts, so the configured one is right, also if the user has changed it.
            self._critic.learning_rate = self._critic.config.learning_rate
        if self._symmetry:
            self._symmetry.load_state_dict(state.get("memory", {}))


def _without_critic(policy: nn.Module) -> nn.Module:
    rest = nn.ModuleDict({name: module for name, module in policy.named_children() if name != "critic"})
    for name, parameter in policy.named_parameters(recurse=False):
        rest.register_parameter(name, parameter)
    return rest


def _check_fits(policy: Any, config: PPOConfig) -> None:
    if policy.critic is None:
        raise UsageError("PPO needs a critic. Build the policy without critic=False.")
    if config.bounds_loss_coef and not isinstance(policy.spec.action_space, Box):
        raise UsageError("bounds_loss_coef needs continuous actions. Set it to 0.")
