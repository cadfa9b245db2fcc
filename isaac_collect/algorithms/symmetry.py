"""Symmetry for PPO: learning from mirrored copies of each sample, and a loss for acting alike on them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.batch import env_behind
from isaac_collect.learn.minibatches import Minibatch
from isaac_collect.learn.mirror import Mirror, MirrorLoss, SymmetryConfig
from isaac_collect.policy.protocol import inputs_of, networks_of
from isaac_collect.policy.unroll import Follower, Unroller
from isaac_collect.tensors import Leaves, below, copy_into, flatten, snapshot


class Copies(NamedTuple):
    """The mirrored copies of a minibatch, each [copies, B, ...]."""

    action: Tensor
    params: Tensor
    value: Tensor | None  # only with data augmentation


class Symmetry:
    """Each mirrored copy is a stream of its own. Its memory is neither the original's nor zero, so it is carried."""

    _not_captured = ("_mirror",)

    def __init__(self, settings: Mapping[str, Any], policy: Any, fake_batch: TensorDict) -> None:
        config, steps = SymmetryConfig.from_settings(settings), fake_batch["steps"]
        env = env_behind(fake_batch) if config.env is None else config.env
        self._mirror = mirror = Mirror(config.data_augmentation_func, env, steps, list(inputs_of(policy)))
        self._augments, self._distribution = config.use_data_augmentation, policy.actor.distribution
        self._mirror_loss = MirrorLoss(config, mirror)
        self._networks = networks_of(policy) if self._augments else {"actor": policy.actor}
        obs, copies = flatten(steps["obs"]), mirror.copies
        self._obs = {key: obs[key].new_zeros(copies, *obs[key].shape) for key in inputs_of(policy)}
        self._action = steps["action"].new_zeros(copies, *steps["action"].shape)
        self._followers = {role: Follower(n, copies * len(steps)) for role, n in self._networks.items() if n.recurrent}
        self._first_memory = snapshot(self._carried_memory())

    def _carried_memory(self) -> Leaves:
        return flatten({role: follower.memory for role, follower in self._followers.items()})

    def load(self, batch: TensorDict) -> None:
        """Outside the graphs, since users' functions build tensors and index with lists."""
        obs, action = self._mirror(batch["steps"])
        copy_into(self._obs, self._networks["actor"].screened(obs))
        self._action.copy_(action)

    def follow(self, is_init: Tensor) -> None:
        """Before the first gradient step, so that the memory comes from the weights that acted."""
        copy_into(self._first_memory, self._carried_memory())
        for follower in self._followers.values():
            follower({key: x.flatten(0, 1) for key, x in self._obs.items()}, is_init.repeat(len(self._action), 1))

    def copies_of(self, minibatch: Minibatch, unroller: Unroller) -> Copies:
        copies, ids = len(self._action), minibatch.ids

        def take(x: Tensor) -> Tensor:
            return (x if minibatch.recurrent else x.flatten(1, 2)).index_select(1, ids)

        obs = {key: take(x).flatten(0, 1) for key, x in self._obs.items()}
        memory = {key: take(x.unflatten(0, (copies, -1))).flatten(0, 1) for key, x in self._first_memory.items()}
        unrolled = unroller(self._networks, obs, memory, torch.cat([minibatch.is_init] * copies))
        outputs = {role: result.output.unflatten(0, (copies, -1)) for role, result in unrolled.items()}
        return Copies(take(self._action), outputs["actor"], outputs["critic"].squeeze(-1) if self._augments else None)

    def loss(self, minibatch: Minibatch, params: Tensor, copies: Copies) -> tuple[Tensor | float, dict[str, Tensor]]:
        mode = self._distribution.mode
        return self._mirror_loss(mode(params), mode(copies.params), minibatch.weight)

    def state_dict(self) -> Leaves:
        return snapshot(self._carried_memory())

    def load_state_dict(self, state: Leaves) -> None:
        for role, follower in self._followers.items():
            follower.load_state_dict(below(state, role))
