"""A loss on how fast the action changes with the observation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.learn.extension import Entries, Extension
from isaac_collect.learn.minibatches import Minibatch
from isaac_collect.learn.update import Statistics
from isaac_collect.policy.actor_critic import Policy
from isaac_collect.policy.network import Network
from isaac_collect.policy.unroll import Unroller
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.settings import Config, number, one_of, setting
from isaac_collect.utils.tensors import Key, Leaves, below, dotted, flatten, select, squared_error

_DEFAULT_COEFS = {"l2c2": 0.1, "gradient": 0.002}


@dataclass(frozen=True, kw_only=True)
class SmoothnessConfig(Config):
    """The `ppo.smoothness.*` settings."""

    form: str = setting(
        "l2c2",
        "`l2c2` compares the action with that at a random point towards the next observation. `gradient` penalises "
        "the gradient of the log-probability by the observation.",
        check=one_of(_DEFAULT_COEFS),
    )
    coef: float | None = setting(None, "Its weight. By default 0.1 for `l2c2`, 0.002 for `gradient`.", check=number())
    value_coef: float = setting(0.0, "For `l2c2`, the weight of the same loss on the critic's value.", check=number())

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.value_coef and self.form != "l2c2":
            raise UsageError("smoothness.value_coef is only for form=l2c2. Drop one of the two.")


def smoothness_loss(
    settings: Mapping[str, Any], policy: Policy, fake_batch: TensorDict, unroller: Unroller, generator: torch.Generator
) -> Extension:
    """Returns the extension for the form that `settings` name."""
    config = SmoothnessConfig.from_settings(settings)
    coef = _DEFAULT_COEFS[config.form] if config.coef is None else config.coef
    if not isinstance(policy.spec.action_space, Box) or not _float_keys(policy.actor):
        raise UsageError("A smoothness loss needs continuous actions, and an actor that reads numbers. Drop it.")
    if config.form == "gradient":
        return GradientPenalty(policy.actor, coef)
    return L2C2(policy, coef, config.value_coef, fake_batch, unroller, generator)


def _float_keys(network: Network) -> list[Key]:
    return [key for key in network.vector_keys if network.inputs[key].dtype.is_floating_point]


class L2C2(Extension):
    """Penalises how far the action moves when the observation moves a random share of the way to the next one.

    Images and whole numbers stay as they are. A recurrent network runs over the sequence of the moved points.
    """

    _not_captured = ("_unroller",)  # not watched for changes after capture: see graphs/fingerprint.py

    def __init__(
        self,
        policy: Policy,
        coef: float,
        value_coef: float,
        fake_batch: TensorDict,
        unroller: Unroller,
        generator: torch.Generator,
    ) -> None:
        self._coef = coef
        self._value_coef = value_coef
        self._unroller = unroller
        self._generator = generator
        self._networks = {"actor": policy.actor}
        if value_coef:
            self._networks["critic"] = policy.critic
        keys = [key for network in self._networks.values() for key in _float_keys(network)]
        # For each observation key, the name under which its moved copy reaches the minibatches.
        self._entries = {key: f"nearby/{dotted(key)}" for key in keys}
        self._share = torch.zeros_like(fake_batch["steps", "reward"])  # of the way to the next observation

    def before_update(self, batch: TensorDict) -> None:
        self._share.uniform_(generator=self._generator)

    def prepare(self, batch: TensorDict, entries: Entries) -> Entries:
        steps = batch["steps"]
        continues = steps["valid"] & ~steps["terminated"] & ~steps["truncated"]
        for key, name in self._entries.items():
            now = steps["obs"][key]
            following = torch.cat([now[:, 1:], batch["last_obs"][key].unsqueeze(1)], 1)
            share = self._share.view(*steps.shape, *[1] * (now.dim() - 2))
            moved = now + share * (following - now)
            entries[name] = select(continues, moved, now).nan_to_num(0, 0, 0)
        return entries

    def outputs(self, minibatch: Minibatch) -> dict[str, Any]:
        moved = {key: getattr(minibatch, name) for key, name in self._entries.items()}
        obs = flatten(minibatch.obs) | moved
        unrolled = self._unroller(self._networks, obs, minibatch.memory, minibatch.is_init)
        return {"nearby": {role: result.output for role, result in unrolled.items()}}

    def add_loss(self, minibatch: Minibatch, outputs: dict[str, Any], loss: Tensor) -> tuple[Tensor, Statistics]:
        def distance(here: Tensor, nearby: Tensor) -> Tensor:
            per_sample = squared_error(here, nearby).reshape(*minibatch.weight.shape, -1).sum(-1)
            return minibatch.mean(per_sample)

        mode = self._networks["actor"].distribution.mode
        statistics = {"smoothness_loss": distance(mode(outputs["actor"]), mode(outputs["nearby"]["actor"]))}
        loss = loss.add(statistics["smoothness_loss"], alpha=self._coef)
        if self._value_coef:
            units = self._networks["critic"].in_learned_units
            statistics["value_smoothness_loss"] = distance(units(outputs["critic"]), units(outputs["nearby"]["critic"]))
            loss = loss.add(statistics["value_smoothness_loss"], alpha=self._value_coef)
        return loss, statistics


class GradientPenalty(Extension):
    """Penalises the gradient of the log-probability by each step's observation, with that step's memory held fixed.

    With a normaliser, the observation is measured in its standard deviations.
    """

    def __init__(self, actor: Network, coef: float) -> None:
        self._actor = actor
        self._coef = coef

    @torch.compiler.disable  # Compiled code has no second derivative.
    def outputs(self, minibatch: Minibatch) -> dict[str, Any]:
        actor = self._actor
        last_batch_dim = minibatch.weight.dim() - 1  # `weight` has one number per sample
        obs = flatten(minibatch.obs)
        memory = self._memory_by_step(obs, minibatch) if actor.recurrent else {}
        rows = {key: obs[key].flatten(0, last_batch_dim) for key in actor.inputs}
        inputs = [rows[key].requires_grad_() for key in _float_keys(actor)]
        params, _, _ = actor.run(rows, memory)
        log_prob = actor.distribution.log_prob(params.float(), minibatch.action.flatten(0, last_batch_dim))
        gradients = torch.autograd.grad(log_prob.sum(), inputs, create_graph=True)
        slopes = [x.reshape(len(x), -1) * scale for x, scale in zip(gradients, self._deviations())]
        return {"slope": torch.cat(slopes, 1).square().sum(1).view_as(minibatch.weight)}

    def _deviations(self) -> list[Tensor | float]:
        """Returns the normaliser's standard deviations for each of the actor's float inputs, or ones without it."""
        actor = self._actor
        if actor.normalizer is None:
            return [1.0] * len(_float_keys(actor))
        widths = [actor.input_spec.width(key) for key in actor.vector_keys]
        by_key = dict(zip(actor.vector_keys, actor.normalizer.var.sqrt().split(widths)))
        return [by_key[key] for key in _float_keys(actor)]

    def _memory_by_step(self, obs: Leaves, minibatch: Minibatch) -> Leaves:
        """Returns the actor's memory before each step, as rows [B * T, ...]."""
        before = self._actor.memory_by_step(obs, below(flatten(minibatch.memory), "actor"), minibatch.is_init)
        return {key: x.flatten(0, 1) for key, x in before.items()}

    def add_loss(self, minibatch: Minibatch, outputs: dict[str, Any], loss: Tensor) -> tuple[Tensor, Statistics]:
        penalty = minibatch.mean(outputs["slope"])
        return loss.add(penalty, alpha=self._coef), {"smoothness_loss": penalty}
