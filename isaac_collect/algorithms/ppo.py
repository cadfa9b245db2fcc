"""Proximal policy optimisation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.algorithms.symmetry import Copies, Symmetry
from isaac_collect.errors import UsageError, check_choice, check_flag, check_number
from isaac_collect.graphs.compiler import compiled
from isaac_collect.learn.gae import explained_variance, shifted_gae
from isaac_collect.learn.gradient_step import AdaptiveRate, Statistics, is_scalar
from isaac_collect.learn.learner import Learner, LearnerConfig
from isaac_collect.learn.minibatches import Minibatch
from isaac_collect.policy.distributions import action_std_of
from isaac_collect.policy.protocol import networks_of
from isaac_collect.tensors import flatten, nest

ExtraLoss = Callable[[Any, TensorDict], Tensor | Mapping[str, Tensor]]


@dataclass(frozen=True, kw_only=True)
class PPOConfig(LearnerConfig):
    """rsl_rl's names and defaults."""

    clip_param: float = 0.2
    gamma: float = 0.99
    lam: float = 0.95
    value_loss_coef: float = 1.0
    entropy_coef: float = 0.01
    use_clipped_value_loss: bool = True
    schedule: str = "adaptive"
    desired_kl: float | None = 0.01  # the adaptive schedule steers the learning rate towards this KL
    normalize_advantage_per_mini_batch: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("gamma", "lam"):
            check_number(name, getattr(self, name), 0.0, 1.0)
        check_number("clip_param", self.clip_param, above=True)
        for name in ("value_loss_coef", "entropy_coef"):
            check_number(name, getattr(self, name))
        for name in ("use_clipped_value_loss", "normalize_advantage_per_mini_batch"):
            check_flag(name, getattr(self, name))
        check_choice("schedule", self.schedule, ("adaptive", "fixed"))
        if self.schedule == "adaptive":
            if self.desired_kl is None:
                raise UsageError(
                    "schedule='adaptive' needs a target. Set desired_kl (0.01 is usual) or schedule='fixed'."
                )
            check_number("desired_kl", self.desired_kl, above=True)


class PPO(Learner):
    """Learns from batches like `fake_batch`. The hyperparameters have rsl_rl's names and defaults.

    extra_loss: `(policy, minibatch) -> scalar`, or a dict of named terms, added to each minibatch's loss in the graph.
    symmetry_cfg: rsl_rl's settings for learning from mirrored samples.
    For more than that, derive from this class and override `prepare` or `loss`.
    """

    standardised = ("advantage",)
    _config_class, _stream = PPOConfig, "ppo"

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
        **hyperparameters: Any,
    ) -> None:
        if policy.critic is None:
            raise UsageError("PPO needs a critic. Build the policy without critic=False.")
        if hyperparameters.pop("rnd_cfg", None):
            raise UsageError("RND is a learner of its own. Build ic.RND(policy, fake_batch, **rnd_cfg) beside PPO.")
        self._extra_loss = extra_loss
        super().__init__(policy, fake_batch, execution, compile, seed, rnn_kernel=rnn_kernel, **hyperparameters)
        self._symmetry = None if symmetry_cfg is None else Symmetry(symmetry_cfg, policy, fake_batch)
        self._entropy_coef = torch.full((), float(self.config.entropy_coef), device=self.executor.device)
        self._compiled_objective = compiled(self._objective, compile)
        if self._loss_is_ours() and not any(n.recurrent or n.has_user_code for n in networks_of(policy).values()):
            self._compute_loss = compiled(self.loss, compile)  # With no scan in between, it is all one program.
        if type(self) is PPO and self.executor.captures:  # A subclass has yet to finish its own constructor.
            self.capture()

    def prepare(self, batch: TensorDict) -> dict[str, Tensor]:
        steps = batch["steps"]
        if self._symmetry:
            self._symmetry.follow(steps["is_init"])
        advantage, value_target = shifted_gae(batch, self.config.gamma, self.config.lam)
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
        params, value = unrolled["actor"].output, unrolled["critic"].output.squeeze(-1)
        copies = self._symmetry.copies_of(minibatch, self._unroller) if self._symmetry else None
        loss, statistics = self._compiled_objective(minibatch, params, value, copies)
        if self._extra_loss is None:
            return loss, statistics
        terms = _named_terms(self._extra_loss(self.policy, self._for_extra_loss(minibatch)))
        return loss + terms["extra_loss"], statistics | terms

    def _objective(
        self, minibatch: Minibatch, params: Tensor, value: Tensor, copies: Copies | None
    ) -> tuple[Tensor, Statistics]:
        config, distribution = self.config, self.policy.actor.distribution
        surrogate, value_error, ratio = self._errors(minibatch, minibatch.action, params, value)
        if copies is not None and copies.value is not None:  # A mirrored sample counts as much as its original.
            mirrored = self._errors(minibatch, copies.action, copies.params, copies.value)
            surrogate, value_error = (
                torch.cat([x[None], y]).mean(0) for x, y in zip((surrogate, value_error), mirrored)
            )
        entropy = distribution.entropy(params)
        loss = minibatch.mean(surrogate + config.value_loss_coef * value_error - self._entropy_coef * entropy)

        with torch.no_grad():
            ratio_error = (ratio - 1).abs()
            statistics = minibatch.means(
                surrogate_loss=surrogate,
                value_loss=value_error,
                entropy=entropy,
                kl=distribution.kl(minibatch.action_params, minibatch.action_std, params),
                clip_fraction=ratio_error > config.clip_param,
            ) | {"first_ratio_error": ratio_error.max()}
        if self._symmetry is None or copies is None:
            return loss, statistics
        mirror_loss, more = self._symmetry.loss(minibatch, params, copies)
        return loss + mirror_loss, statistics | more

    def _errors(self, minibatch: Minibatch, action: Tensor, params: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        """For each sample: the clipped surrogate, the value's squared error, and the probability ratio."""
        advantage, value_target, old_value = minibatch.advantage, minibatch.value_target, minibatch.old_value
        log_prob, clip = self.policy.actor.distribution.log_prob(params, action), self.config.clip_param
        ratio = torch.where(minibatch.valid, log_prob - minibatch.old_log_prob, 0.0).exp()
        surrogate = -torch.minimum(advantage * ratio, advantage * ratio.clamp(1 - clip, 1 + clip))
        value_error = (value - value_target).square()
        if self.config.use_clipped_value_loss:
            clipped_value = old_value + (value - old_value).clamp(-clip, clip)
            value_error = torch.maximum(value_error, (clipped_value - value_target).square())
        return surrogate, value_error, ratio

    def _for_extra_loss(self, minibatch: Minibatch) -> TensorDict:
        """As a TensorDict, with the networks' new outputs. Its entries share one shape, so memory repeats over time."""
        unrolled, distribution, shape = self.unroll(minibatch), self.policy.actor.distribution, minibatch.weight.shape
        params, memory = unrolled["actor"].output, flatten(minibatch.memory)
        entries = {name: getattr(minibatch, name) for name in (*minibatch.entries(), "advantage", "value_target")}
        entries |= {
            "new_action": distribution.mode(params),
            "new_action_params": params,
            "new_value": unrolled["critic"].output.squeeze(-1),
            "new_log_prob": distribution.log_prob(params, entries["action"]),
            "extras": {role: result.extras for role, result in unrolled.items() if result.extras},
            "memory": nest({key: x.unsqueeze(1).expand(*shape, *x.shape[1:]) for key, x in memory.items()}),
        }
        return TensorDict(nest(flatten(entries)), shape, params.device)

    def _before_graphs(self, batch: TensorDict) -> None:
        if self._symmetry:
            self._symmetry.load(batch)

    def _loss_is_ours(self) -> bool:
        return self._extra_loss is None and (type(self).loss, type(self).prepare) == (PPO.loss, PPO.prepare)

    def _schedule(self) -> AdaptiveRate | None:
        return AdaptiveRate("kl", self.config.desired_kl) if self.config.schedule == "adaptive" else None

    def _standardises_each_minibatch(self) -> bool:
        return self.config.normalize_advantage_per_mini_batch

    def _statistics(self) -> Statistics:
        statistics = super()._statistics()
        if "first_ratio_error" in statistics:  # Before the first step, acting and learning must agree.
            statistics["first_ratio_error"] = self._gradient.history("first_ratio_error")[0].max()
        return statistics

    @property
    def entropy_coef(self) -> float:
        return float(self._entropy_coef)

    @entropy_coef.setter
    def entropy_coef(self, value: float) -> None:
        check_number("entropy_coef", value)
        self._entropy_coef.fill_(value)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | {"entropy_coef": self._entropy_coef.clone()}
        return state | {"memory": self._symmetry.state_dict()} if self._symmetry else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._entropy_coef.copy_(state["entropy_coef"])
        if self._symmetry:
            self._symmetry.load_state_dict(state.get("memory", {}))


def _named_terms(result: Any) -> Statistics:
    """The sum, as `extra_loss`, and each named term below that."""
    terms = {f"extra_loss/{name}": x for name, x in result.items()} if hasattr(result, "items") else {}
    parts = list(terms.values()) or [result]
    if not all(map(is_scalar, parts)):
        raise UsageError("extra_loss must return a tensor with one element, or a dict of them. End each with .mean().")
    return {"extra_loss": sum((x.reshape(()) for x in parts[1:]), parts[0].reshape(()))} | terms
