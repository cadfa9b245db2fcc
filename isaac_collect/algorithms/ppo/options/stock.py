"""PPO's options beyond rsl_rl's plain update. Each is an `Extension`, and PPO has only those that are switched on."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.algorithms.ppo.config import CriticConfig, ExtraLoss, PPOConfig
from isaac_collect.algorithms.ppo.losses import probability_ratio, value_loss
from isaac_collect.algorithms.ppo.options.imitation import CriticWarmUp, Imitation
from isaac_collect.algorithms.ppo.options.reward_groups import RewardGroups, check_weights, summed_value_loss
from isaac_collect.algorithms.ppo.options.smoothness import smoothness_loss
from isaac_collect.algorithms.ppo.ppo import PPO
from isaac_collect.algorithms.symmetry import MirroredBatch, Symmetry
from isaac_collect.batch import source_of
from isaac_collect.guards import is_sound, without_spikes
from isaac_collect.learn.extension import Entries, Extension
from isaac_collect.learn.learner import Driven, Learner
from isaac_collect.learn.minibatches import Minibatch, Minibatches
from isaac_collect.learn.optimizer import Schedule
from isaac_collect.learn.update import Statistics, is_scalar
from isaac_collect.policy.actor_critic import Policy
from isaac_collect.policy.layers import ValueNormalizer
from isaac_collect.policy.unroll import Unrolled
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.settings import plain_names
from isaac_collect.utils.tensors import at_least, copy_into, flatten, nest, select

_LOWEST_RATE = 1e-6  # rl_games'


def extensions_for(ppo: PPO, fake_batch: TensorDict, rnn_kernel: str, teacher: Any) -> list[Extension]:
    config = ppo.config
    policy = ppo.policy
    if config.normalize_value:
        policy.critic.normalize_value()
    normalizer = policy.critic.value_normalizer  # A critic that has learned in that scale must go on in it.
    for role in ppo._critic_roles:
        getattr(policy, role).value_normalizer = normalizer
    critic = None if config.critic_cfg is None else SeparateCritic(ppo, fake_batch, rnn_kernel)
    clips = [learner.config.max_grad_norm for learner in (ppo, critic) if learner]

    extensions: list[Extension] = []
    check_weights(config.reward_group_weights, policy.spec.reward_groups)
    if policy.spec.reward_groups:
        env = source_of(fake_batch).env
        extensions.append(RewardGroups(ppo, env.extra_groups.rewards if env else None))
        ppo._value_loss = summed_value_loss
        ppo.standardised = tuple(name for name in ppo.standardised if name != "advantage")
    if normalizer is not None or None in clips:  # Otherwise the gradient's clip stops a spike.
        extensions.append(SpikeGuard())
    if normalizer is not None:
        extensions.append(NormalizedValues(normalizer))
    if config.schedule == "linear":
        extensions.append(LinearDecay(ppo))
    if config.schedule.startswith("rl_games"):
        extensions.append(EpochKL(policy))
    if config.bounds_loss_coef:
        extensions.append(BoundsLoss(policy, config))
    if config.symmetry_cfg is not None:
        losses = partial(_losses_of_mirrored, ppo)
        extensions.append(
            Symmetry(config.symmetry_cfg, policy, ppo._networks(), fake_batch, ppo._minibatches, ppo._unroller, losses)
        )
    if critic:
        extensions.append(CriticApart("critic", critic, ppo))
    if config.smoothness is not None:
        extensions.append(smoothness_loss(config.smoothness, policy, fake_batch, ppo._unroller, ppo._generator))
    if config.imitation_coef or teacher is not None:
        extensions.append(Imitation(ppo, teacher, fake_batch))
    if config.critic_warmup_iterations:
        extensions.append(CriticWarmUp(ppo, ppo._of_the_policy))
    return extensions


def _losses_of_mirrored(ppo: PPO, minibatch: Minibatch, mirrored: MirroredBatch) -> Statistics:
    log_prob = ppo.policy.actor.distribution.log_prob(mirrored.outputs["actor"], mirrored.action)
    surrogate = ppo._surrogate_loss(probability_ratio(log_prob, minibatch), minibatch.advantage, ppo.config.clip_param)
    return {"surrogate_loss": surrogate} | ppo._value_terms(minibatch, mirrored.outputs)


def smooth_surrogate_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    cost = -advantage
    clipped = 1 + clip * ((ratio - 1) / clip).tanh()
    return at_least(cost * ratio, cost * clipped)


class SpikeGuard(Extension):
    """Keeps one huge value from a running scale, and from the moments of an optimizer without a clip."""

    def prepare(self, batch: TensorDict, entries: Entries) -> Entries:
        entries["valid"] = entries["valid"] & is_sound(batch["steps", "value"])
        if "value_target" in entries:
            entries["value_target"] = self._bounded(entries["value_target"])
        return entries

    def _bounded(self, value_target: Tensor) -> Tensor:
        """A spike still draws the critic its way, as far as the most extreme of the other envs' targets does."""
        is_ordinary = is_sound(value_target).all(1)
        limit = select(is_ordinary, value_target.abs(), 0.0).amax()
        cut_down = without_spikes(value_target.flatten(1)).view_as(value_target)
        return torch.where(is_ordinary.any(), value_target.clamp(-limit, limit), cut_down)


class RestatedValues(Extension):
    """Puts the old values and the targets into the running scale of the critic's values."""

    def __init__(self, normalizer: ValueNormalizer) -> None:
        self._normalizer = normalizer

    def rescale(self, minibatches: Minibatches) -> None:
        columns = [minibatches.column("old_value"), minibatches.column("value_target")]
        for column, restated in zip(columns, self._normalizer.restated(*columns)):
            column.copy_(restated)


class NormalizedValues(RestatedValues):
    """It also moves that scale."""

    measured = ("old_value", "value_target")

    def take_in(self, moments: Tensor) -> None:
        self._normalizer.update(*moments)


class LinearDecay(Extension):
    _not_captured = ("_updates",)

    def __init__(self, learner: "PPO | SeparateCritic") -> None:
        if learner.config.decay_iterations is None:
            raise UsageError("schedule='linear' needs a length. Set decay_iterations to the number of updates.")
        self._learner = learner
        self._length = learner.config.decay_iterations
        self._updates = 0

    def before_update(self, batch: TensorDict) -> None:
        config = self._learner.config
        remaining = max(0.0, 1 - self._updates / self._length)
        self._learner.learning_rate = _LOWEST_RATE + (config.learning_rate - _LOWEST_RATE) * remaining
        self._updates += 1

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self._updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._updates = state.get("updates", 0)


@dataclass(frozen=True)
class RlGamesSchedule(Schedule):
    """Adapts after every `interval` steps, to their mean."""

    interval: int
    total: Tensor

    def after_step(self, rate: Tensor, kl: Tensor, index: Tensor) -> None:
        is_due = (index + 1) % self.interval == 0
        total = self.total + kl
        mean = total / self.interval
        self._steer(rate, _LOWEST_RATE, is_due & (mean > 2 * self.target), is_due & (mean < self.target / 2))
        self.total.copy_(total.masked_fill(is_due, 0.0))


def rl_games_schedule(config: PPOConfig, device: torch.device) -> Schedule | None:
    interval = {"rl_games_legacy": 1, "rl_games_standard": config.num_mini_batches}.get(config.schedule)
    if interval is None or config.desired_kl is None:
        return None
    return RlGamesSchedule("epoch_kl", config.desired_kl, interval, torch.zeros((), device=device))


class EpochKL(Extension):
    """What rl_games' schedules follow: the KL from the policy of the epoch before, and not from the one that acted."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def prepare(self, batch: TensorDict, entries: Entries) -> Entries:
        params = batch["steps", "action_params"]
        entries["last_params"] = params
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


class BoundsLoss(Extension):
    def __init__(self, policy: Policy, config: PPOConfig) -> None:
        self._policy = policy
        self._config = config

    def add_loss(self, minibatch: Minibatch, outputs: dict[str, Any], loss: Tensor) -> tuple[Tensor, Statistics]:
        distribution = self._policy.actor.distribution
        mean = getattr(distribution, "unstretched", distribution.mode)(outputs["actor"])
        excess = (mean.abs() - self._config.soft_bound).relu()
        penalty = minibatch.mean(excess.square().flatten(minibatch.weight.dim()).sum(-1))
        return loss.add(penalty, alpha=self._config.bounds_loss_coef), {"bounds_loss": penalty}


class SeparateCritic(Learner, stock=True):
    """Learns PPO's value targets with an optimizer of its own."""

    Config = CriticConfig
    config: CriticConfig
    _left_out = ("actor", "auxiliary_critic")
    advances_policy = False

    def __init__(self, ppo: PPO, fake_batch: TensorDict, rnn_kernel: str) -> None:
        policy = ppo.policy
        if {*policy.actor.parameters()} & {*policy.critic.parameters()}:
            raise UsageError("A critic that shares layers with the actor cannot learn apart. Drop critic_cfg.")
        like = fake_batch["steps"]
        self.targets = {name: torch.ones_like(like["value"]) for name in ("old_value", "value_target")}
        self.targets["valid"] = torch.ones_like(like["valid"])
        of_ppo = {name: getattr(ppo.config, name) for name in plain_names(CriticConfig) if name != "schedule"}
        settings = of_ppo | dict(ppo.config.critic_cfg or {})
        super().__init__(policy, fake_batch, ppo.executor.mode, ppo.executor.compile, rnn_kernel=rnn_kernel, **settings)
        extensions: list[Extension] = [LinearDecay(self)] if self.config.schedule == "linear" else []
        if policy.critic.value_normalizer is not None:
            extensions.append(RestatedValues(policy.critic.value_normalizer))
        self._set_extensions(extensions)

    def prepare(self, batch: TensorDict) -> dict[str, Tensor]:
        return self.targets

    def loss(self, minibatch: Minibatch) -> tuple[Tensor, Statistics]:
        output = self.unroll(minibatch)["critic"].output
        loss = minibatch.mean(value_loss(output, minibatch, self.policy.critic, self.config))
        return loss, {"value_loss": loss}

    def _trained(self) -> nn.Module:
        return self.policy.critic

    def _loss_is_ours(self) -> bool:
        return True


class CriticApart(Driven):
    """Gives a `SeparateCritic` its targets."""

    def prepare(self, batch: TensorDict, entries: Entries) -> Entries:
        missing = self.learner.targets.keys() - entries.keys()
        if missing:
            raise UsageError(f"With critic_cfg, prepare must return {', '.join(sorted(missing))}, as PPO's does.")
        copy_into(self.learner.targets, entries)
        return entries


def extra_terms(function: ExtraLoss, policy: Policy, minibatch: Minibatch, unrolled: dict[str, Unrolled]) -> Statistics:
    """The sum, as `extra_loss`, and each named term below that."""
    result: Any = function(policy, _as_tensordict(policy.actor.distribution, minibatch, unrolled))
    terms = {f"extra_loss/{name}": x for name, x in result.items()} if hasattr(result, "items") else {}
    parts = list(terms.values()) or [result]
    if not all(map(is_scalar, parts)):
        raise UsageError("extra_loss must return a tensor with one element, or a dict of them. End each with .mean().")
    return {"extra_loss": sum((x.reshape(()) for x in parts[1:]), parts[0].reshape(()))} | terms


def _as_tensordict(distribution: Any, minibatch: Minibatch, unrolled: dict[str, Unrolled]) -> TensorDict:
    """With the networks' new outputs. Its entries share one shape, so memory repeats over time."""
    params = unrolled["actor"].output
    memory = flatten(minibatch.memory)
    shape = minibatch.weight.shape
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
