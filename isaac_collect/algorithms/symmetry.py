"""Symmetry for PPO: learning from mirrored copies of each sample, and a loss for acting alike on them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.batch import env_behind
from isaac_collect.learn.minibatches import Minibatch, Minibatches
from isaac_collect.learn.mirror import Mirror, MirrorLoss, SymmetryConfig
from isaac_collect.policy.network import Network
from isaac_collect.policy.protocol import ROLES, inputs_of
from isaac_collect.policy.unroll import Follower, Unroller
from isaac_collect.tensors import Leaves, below, copy_into, flatten, snapshot


class Copies(NamedTuple):
    """The mirrored copies of a minibatch, each [copies, B, ...]."""

    action: Tensor
    outputs: dict[str, Tensor]  # by role
    are_samples: bool  # with data augmentation. Otherwise they serve only the mirror loss.


class Symmetry:
    """Each mirrored copy is a stream of its own. Its memory is neither the original's nor zero, so it is carried."""

    _not_captured = ("_mirror", "_minibatches")

    def __init__(
        self,
        settings: Mapping[str, Any],
        policy: Any,
        networks: dict[str, Network],
        fake_batch: TensorDict,
        minibatches: Minibatches,
    ) -> None:
        config, steps = SymmetryConfig.from_settings(settings), fake_batch["steps"]
        env = env_behind(fake_batch) if config.env is None else config.env
        self._mirror = mirror = Mirror(config.data_augmentation_func, env, steps, list(inputs_of(policy)))
        self._augments, self._distribution = config.use_data_augmentation, policy.actor.distribution
        self._mirror_loss = MirrorLoss(config, mirror)
        self._networks, self._minibatches = networks if self._augments else {"actor": policy.actor}, minibatches
        obs, copies = flatten(steps["obs"]), mirror.copies
        self._obs = {key: obs[key].new_zeros(copies, *obs[key].shape) for key in inputs_of(policy)}
        self._action = steps["action"].new_zeros(copies, *steps["action"].shape)
        recurrent = {role: n for role, n in self._networks.items() if n.recurrent and role in ROLES}
        self._followers = {role: Follower(n, copies * len(steps)) for role, n in recurrent.items()}
        sequences = copies * steps.numel() // minibatches.length
        self._first_memory = snapshot(flatten({role: n.fresh_memory(sequences) for role, n in recurrent.items()}))

    def _carried_memory(self) -> Leaves:
        return flatten({role: follower.memory for role, follower in self._followers.items()})

    def load(self, batch: TensorDict) -> None:
        """Outside the graphs, since users' functions build tensors and index with lists."""
        obs, action = self._mirror(batch["steps"])
        copy_into(self._obs, self._networks["actor"].screened(obs))
        self._action.copy_(action)

    def follow(self, is_init: Tensor) -> None:
        """Before the first gradient step, so that the memory comes from the weights that acted."""
        for role, follower in self._followers.items():
            obs, starts = {key: x.flatten(0, 1) for key, x in self._obs.items()}, is_init.repeat(len(self._action), 1)
            copy_into(below(self._first_memory, role), follower.in_sequences(obs, starts, self._minibatches.length))

    def copies_of(self, minibatch: Minibatch, unroller: Unroller) -> Copies:
        copies, ids = len(self._action), minibatch.ids

        def take(x: Tensor) -> Tensor:
            unit = (self._minibatches.length,) if minibatch.recurrent else ()
            return x.view(copies, -1, *unit, *x.shape[3:]).index_select(1, ids)

        obs = {key: take(x).flatten(0, 1) for key, x in self._obs.items()}
        memory = {
            key: x.unflatten(0, (copies, -1)).index_select(1, ids).flatten(0, 1)
            for key, x in self._first_memory.items()
        }
        unrolled = unroller(self._networks, obs, memory, torch.cat([minibatch.is_init] * copies))
        outputs = {role: result.output.unflatten(0, (copies, -1)) for role, result in unrolled.items()}
        return Copies(take(self._action), outputs, self._augments)

    def loss(self, minibatch: Minibatch, params: Tensor, copies: Copies) -> tuple[Tensor | float, dict[str, Tensor]]:
        mode = self._distribution.mode
        return self._mirror_loss(mode(params), mode(copies.outputs["actor"]), minibatch.weight)

    def state_dict(self) -> Leaves:
        return snapshot(self._carried_memory())

    def load_state_dict(self, state: Leaves) -> None:
        for role, follower in self._followers.items():
            follower.load_state_dict(below(state, role))
