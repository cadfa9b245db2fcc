"""PPO's options beyond rsl_rl's plain update."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.algorithms.ppo_config import CriticConfig, PPOConfig
from isaac_collect.errors import UsageError
from isaac_collect.learn.learner import Learner
from isaac_collect.learn.minibatches import Minibatch
from isaac_collect.learn.schedules import linear_rate
from isaac_collect.learn.update import Statistics, is_scalar
from isaac_collect.policy.network import Network
from isaac_collect.policy.unroll import Unrolled
from isaac_collect.tensors import at_least, copy_into, flatten, nest, squared_error

_FROM_PPO = [name for name in CriticConfig.__dataclass_fields__ if name != "schedule"]
ExtraLoss = Callable[[Any, TensorDict], Tensor | Mapping[str, Tensor]]


class ValueLearner(Learner):
    """What PPO and its separate critic have in common."""

    _config_class: type[CriticConfig] = CriticConfig
    _not_captured = (*Learner._not_captured, "_updates")  # noqa: SLF001

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._updates = 0  # under the linear schedule
        if self.config.schedule == "linear" and self.config.decay_iterations is None:
            raise UsageError("schedule='linear' needs a length. Set decay_iterations to the number of updates.")

    def _scale_entries(self) -> None:
        if (normalizer := self.policy.critic.value_normalizer) is not None:
            columns = [self._minibatches.column(name) for name in ("old_value", "value_target")]
            for column, restated in zip(columns, normalizer.restated(*columns)):
                column.copy_(restated)
        super()._scale_entries()

    def _value_error(self, minibatch: Minibatch, value: Tensor) -> Tensor:
        """Squared. With normalised values, it and its clip are in standard deviations."""
        normalizer, clip = self.policy.critic.value_normalizer, self.config.clip_param
        value_target, old_value = minibatch.value_target, minibatch.old_value
        if normalizer is not None:
            value, value_target, old_value = (x / normalizer.std for x in (value, value_target, old_value))
        error = squared_error(value, value_target)
        if not self.config.use_clipped_value_loss:
            return error
        clipped = value.detach().clamp(old_value - clip, old_value + clip)  # Where it differs, it has no gradient.
        return at_least(error, squared_error(clipped, value_target))

    def _before_graphs(self, batch: TensorDict) -> None:
        if (config := self.config).schedule == "linear":
            self.learning_rate = linear_rate(config.learning_rate, self._updates / config.decay_iterations)
            self._updates += 1

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"updates": self._updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._updates = state.get("updates", 0)


class SeparateCritic(ValueLearner):
    """PPO drives it. What `settings` leave out is as in PPO's, but for the schedule."""

    def __init__(
        self, policy: Any, fake_batch: TensorDict, ppo: PPOConfig, settings: Mapping[str, Any], **options: Any
    ) -> None:
        if {*policy.actor.parameters()} & {*policy.critic.parameters()}:
            raise UsageError("A critic that shares layers with the actor cannot learn apart. Drop critic_cfg.")
        CriticConfig.from_settings(settings)  # before they are mixed with PPO's, so that an error names them
        self._targets = {name: torch.ones_like(fake_batch["steps", "value"]) for name in ("old_value", "value_target")}
        self._targets["valid"] = torch.ones_like(fake_batch["steps", "valid"])
        super().__init__(
            policy, fake_batch, **options, **{name: getattr(ppo, name) for name in _FROM_PPO} | dict(settings)
        )

    def take_targets(self, prepared: Mapping[str, Tensor]) -> None:
        if missing := self._targets.keys() - prepared.keys():
            raise UsageError(f"With critic_cfg, prepare must return {', '.join(sorted(missing))}, as PPO's does.")
        copy_into(self._targets, prepared)

    def prepare(self, batch: TensorDict) -> dict[str, Tensor]:
        return self._targets

    def loss(self, minibatch: Minibatch) -> tuple[Tensor, Statistics]:
        loss = minibatch.mean(self._value_error(minibatch, self.unroll(minibatch)["critic"].output.squeeze(-1)))
        return loss, {"value_loss": loss}

    def shuffle_with(self, generator: torch.Generator) -> None:
        """So that a checkpoint holds one stream for each rank."""
        self._generator = generator

    def learn(self, batch: TensorDict) -> Statistics:
        """`update`, with the statistics left on the device for PPO's one read."""
        self._learn(batch)
        own = self._statistics() | {"learning_rate": self._gradient.optimizer.learning_rate[0].float()}
        return {f"critic/{name}": x for name, x in own.items()}

    def _networks(self) -> dict[str, Network]:
        return {"critic": self.policy.critic}

    def _trained(self) -> nn.Module:
        return self.policy.critic

    def _after_graphs(self, batch: TensorDict) -> None:
        """PPO counts the update, and moves the normalisers."""

    def _loss_is_ours(self) -> bool:
        return True


def extra_terms(function: ExtraLoss, policy: Any, minibatch: Minibatch, unrolled: dict[str, Unrolled]) -> Statistics:
    """The sum, as `extra_loss`, and each named term below that."""
    result: Any = function(policy, _as_tensordict(policy.actor.distribution, minibatch, unrolled))
    terms = {f"extra_loss/{name}": x for name, x in result.items()} if hasattr(result, "items") else {}
    parts = list(terms.values()) or [result]
    if not all(map(is_scalar, parts)):
        raise UsageError("extra_loss must return a tensor with one element, or a dict of them. End each with .mean().")
    return {"extra_loss": sum((x.reshape(()) for x in parts[1:]), parts[0].reshape(()))} | terms


def _as_tensordict(distribution: Any, minibatch: Minibatch, unrolled: dict[str, Unrolled]) -> TensorDict:
    """With the networks' new outputs. Its entries share one shape, so memory repeats over time."""
    params, memory, shape = unrolled["actor"].output, flatten(minibatch.memory), minibatch.weight.shape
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
