"""PPO's loss on one piece of a minibatch."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.batch import below
from isaac_collect.errors import UsageError
from isaac_collect.graphs.compiler import compiled
from isaac_collect.learn.config import PPOConfig
from isaac_collect.learn.minibatches import Minibatches
from isaac_collect.policy.actor_critic import ROLES, ActorCritic
from isaac_collect.policy.network import BuiltinNetwork
from isaac_collect.policy.rnn.choice import choose_loop
from isaac_collect.policy.rnn.recurrent import Recurrent, unroll_together
from isaac_collect.tensors import Leaves, nest

ExtraLoss = Callable[[ActorCritic, TensorDict], Tensor]
TERMS = ("surrogate_loss", "value_loss", "entropy", "kl", "clip_fraction")


class Loss:
    """Three stages, of which the first and last are compiled: encode the inputs, unroll the memory, apply the heads."""

    def __init__(
        self,
        policy: ActorCritic,
        config: PPOConfig,
        minibatches: Minibatches,
        extra: ExtraLoss | None,
        compile: bool,
        rnn_kernel: str,
    ) -> None:
        self._policy, self._config, self._minibatches, self._extra = policy, config, minibatches, extra
        dtype = torch.bfloat16 if config.use_mixed_precision else torch.float32
        self._loop = choose_loop(rnn_kernel, list(self._cores().values()), minibatches.size, dtype)
        self.entropy_coef = torch.full((), float(config.entropy_coef), device=policy.version.device)
        builtin = all(isinstance(getattr(policy, role), BuiltinNetwork) for role in ROLES)
        self._in_one_stage = compiled(self._all_stages, compile) if builtin and not minibatches.recurrent else None
        self._first_stage, self._last_stage = compiled(self._encode, compile), compiled(self._objective, compile)

    def __call__(self, batch: Leaves, ids: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and for the log: TERMS, the largest |ratio - 1|, and the extra loss.

        `targets` [5, ...] holds each sample's weight, advantage, value target, old value and old log-probability.
        """
        if self._in_one_stage:
            loss, stats, outputs = self._in_one_stage(batch, ids, targets)
        else:
            features = self._unroll(batch, ids, self._first_stage(batch, ids))
            loss, stats, outputs = self._last_stage(batch, ids, targets, features)
        if self._extra is None:
            return loss, stats
        extra = self._extra(self._policy, self._for_user(batch, ids, targets, outputs))
        if not isinstance(extra, Tensor) or extra.numel() != 1:
            raise UsageError("extra_loss must return a tensor with one element. End it with .mean().")
        return loss + extra.reshape(()), torch.cat([stats[:-1], extra.detach().float().reshape(1)])

    def _cores(self) -> dict[str, Recurrent]:
        networks = {role: getattr(self._policy, role) for role in ROLES}
        return {role: net.rnn for role, net in networks.items() if isinstance(net, BuiltinNetwork) and net.rnn}

    def _all_stages(self, batch: Leaves, ids: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, tuple]:
        return self._objective(batch, ids, targets, self._encode(batch, ids))

    def _encode(self, batch: Leaves, ids: Tensor) -> dict[str, Any]:
        networks = {role: getattr(self._policy, role) for role in ROLES}
        keys = {key: None for network in networks.values() for key in network.inputs}
        obs = {key: self._minibatches.take(batch["steps", "obs", *key], ids) for key in keys}
        # The collector lets no NaN in, but a postproc can. Weight zero would not stop it: 0 * nan is nan.
        obs = {key: x.nan_to_num(0.0, 0.0, 0.0) if x.is_floating_point() else x for key, x in obs.items()}
        return {role: net.encode(obs) if isinstance(net, BuiltinNetwork) else obs for role, net in networks.items()}

    def _unroll(self, batch: Leaves, ids: Tensor, features: dict[str, Any]) -> dict[str, Tensor]:
        recurrent = self._minibatches.recurrent
        is_init = self._minibatches.take(batch["steps", "is_init"], ids).contiguous()
        memory = {role: {k: x.index_select(0, ids) for k, x in below(batch, "memory", role).items()} for role in ROLES}
        for role in ROLES:
            network, x = getattr(self._policy, role), features[role]
            if isinstance(network, BuiltinNetwork):
                continue
            if network.recurrent:
                features[role] = network.trace(x, memory[role], is_init)[0]
            else:
                flat = {key: value.flatten(0, 1) if recurrent else value for key, value in x.items()}
                features[role] = network(flat, {})[0].unflatten(0, is_init.shape)
        if cores := self._cores():
            inputs, memories = [features[role] for role in cores], [memory[role] for role in cores]
            features.update(zip(cores, unroll_together(list(cores.values()), inputs, memories, is_init, self._loop)))
        return features

    def _objective(
        self, batch: Leaves, ids: Tensor, targets: Tensor, features: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor, tuple]:
        config, take, distribution = self._config, self._minibatches.take, self._policy.actor.distribution
        params, value = (self._head(role, features[role]) for role in ROLES)
        value = value.squeeze(-1)
        weight, advantage, value_target, old_value, old_log_prob = targets.unbind(0)
        counts = weight > 0

        log_prob = distribution.log_prob(params, take(batch["steps", "action"], ids))
        ratio = torch.where(counts, log_prob - old_log_prob, 0.0).exp()
        clipped_ratio = ratio.clamp(1 - config.clip_param, 1 + config.clip_param)
        surrogate = -torch.minimum(advantage * ratio, advantage * clipped_ratio)
        value_error = (value - value_target).square()
        if config.use_clipped_value_loss:
            clipped_value = old_value + (value - old_value).clamp(-config.clip_param, config.clip_param)
            value_error = torch.maximum(value_error, (clipped_value - value_target).square())
        entropy = distribution.entropy(params)
        loss = (weight * (surrogate + config.value_loss_coef * value_error - self.entropy_coef * entropy)).sum()

        with torch.no_grad():
            old_std = batch.get(("action_std",))
            if old_std is not None:
                old_std = old_std.index_select(
                    0, ids if self._minibatches.recurrent else ids // batch["steps", "valid"].shape[1]
                )
            kl = distribution.kl(take(batch["steps", "action_params"], ids), old_std, params)
            deviation = (ratio - 1).abs()
            terms = torch.stack([surrogate, value_error, entropy.expand_as(ratio), kl, deviation > config.clip_param])
            means = (terms * weight).flatten(1).sum(1)
            stats = torch.cat([means, deviation.max().reshape(1), means.new_zeros(1)])
        return loss, stats, (params, value, log_prob) if self._extra else ()

    def _head(self, role: str, features: Tensor) -> Tensor:
        network = getattr(self._policy, role)
        if isinstance(network, BuiltinNetwork):
            features = network.mlp(features.flatten(0, -2)).unflatten(0, features.shape[:-1])
        return features.float()

    def _for_user(self, batch: Leaves, ids: Tensor, targets: Tensor, outputs: tuple) -> TensorDict:
        """The minibatch as `extra_loss` sees it: [B, T] for a recurrent policy, else [B]."""
        params, value, log_prob = outputs
        entries = {key: self._minibatches.take(x, ids) for key, x in below(batch, "steps").items()}
        entries |= {
            ("valid",): targets[0] > 0,
            ("advantage",): targets[1],
            ("value_target",): targets[2],
            ("new_action",): self._policy.actor.distribution.mode(params),
            ("new_action_params",): params,
            ("new_value",): value,
            ("new_log_prob",): log_prob,
        }
        if self._minibatches.recurrent:
            entries = {key: x.transpose(0, 1) for key, x in entries.items()}
        return TensorDict(nest(entries), entries["valid",].shape, ids.device)
