"""Symmetry for PPO: learning from mirrored copies of each sample, and a loss for acting alike on them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.batch import env_behind
from isaac_collect.errors import UsageError, check_flag, check_number
from isaac_collect.learn.minibatches import Minibatch
from isaac_collect.learn.mirror import Mirror
from isaac_collect.learn.settings import Settings
from isaac_collect.policy.protocol import inputs_of, networks_of
from isaac_collect.policy.unroll import Follower, Unroller
from isaac_collect.tensors import Leaves, below, copy_into, flatten, snapshot


@dataclass(frozen=True, kw_only=True)
class SymmetryConfig(Settings):
    """rsl_rl's names and defaults. With neither flag, the mirror error is only logged."""

    data_augmentation_func: Any
    use_data_augmentation: bool = False
    use_mirror_loss: bool = False
    mirror_loss_coeff: float = 0.0
    env: Any = None  # what the function gets. By default that of the fake batch.

    def __post_init__(self) -> None:
        check_flag("use_data_augmentation", self.use_data_augmentation)
        check_flag("use_mirror_loss", self.use_mirror_loss)
        check_number("mirror_loss_coeff", self.mirror_loss_coeff)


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
        self._coefficient = config.mirror_loss_coeff if config.use_mirror_loss else 0.0
        self._on_actions = mirror.as_affine_map()
        if self._on_actions is None and (config.use_mirror_loss or not self._augments):
            raise UsageError(
                "The mirror loss needs continuous actions that the function mirrors linearly, such as by swapping "
                "joints and signs. Set use_data_augmentation=true and use_mirror_loss=false."
            )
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
        """How far the actions on mirrored observations are from the mirrored actions."""
        if self._on_actions is None:
            return 0.0, {}
        shape, (matrix, offset) = (*minibatch.weight.shape, -1), self._on_actions
        with torch.autocast(params.device.type, enabled=False):
            target = self._distribution.mode(params.detach()).reshape(1, -1, matrix.shape[1]) @ matrix + offset
        actions = self._distribution.mode(copies.params if self._coefficient else copies.params.detach())
        error = minibatch.mean((actions.reshape(target.shape) - target).square().mean(0).view(shape).mean(-1))
        return self._coefficient * error, {"symmetry_loss": error}

    def state_dict(self) -> Leaves:
        return snapshot(self._carried_memory())

    def load_state_dict(self, state: Leaves) -> None:
        for role, follower in self._followers.items():
            follower.load_state_dict(below(state, role))
