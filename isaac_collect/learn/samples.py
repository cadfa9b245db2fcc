"""One draw from a replay buffer, at fixed addresses, followed by any mirrored copies of it."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.devices import make_generator
from isaac_collect.envs.spec import Field
from isaac_collect.learn.mirror import Mirror, MirrorLoss, SymmetryConfig
from isaac_collect.learn.replay import Transitions
from isaac_collect.policy.squashed import SquashedGaussian
from isaac_collect.tensors import Key, Leaves, nest


class Samples:
    """`action` is in [-1, 1]. `current` and `next` are the rows of each half of `both_obs()`."""

    _not_captured = ("_mirror",)

    def __init__(
        self, count: int, fields: Mapping[Key, Field], distribution: SquashedGaussian, symmetry_cfg: Any, env: Any
    ) -> None:
        self._count, self._distribution, device = count, distribution, distribution.range_scale.device
        self._mirror, self._mirror_loss, self._versions, self._learned_versions = None, None, 1, 1
        if symmetry_cfg is not None:
            config = SymmetryConfig.from_settings(symmetry_cfg)
            obs = nest({key: field.zeros(1, 1, device=device) for key, field in fields.items()})
            like = TensorDict({"obs": obs, "action": torch.zeros(1, 1, *distribution.shape, device=device)}, [1, 1])
            self._mirror = Mirror(config.data_augmentation_func, config.env or env, like, list(fields))
            self._mirror_loss, self._versions = MirrorLoss(config, self._mirror), 1 + self._mirror.copies
            self._learned_versions = self._versions if config.use_data_augmentation else 1
        rows = self._versions * count
        self.current, self.next = slice(0, rows), slice(rows, None)
        self._obs = {key: field.zeros(2, rows, device=device) for key, field in fields.items()}
        self.action = torch.zeros(rows, distribution.actions, device=device)
        self.noise = torch.zeros(2, rows, distribution.actions, device=device)  # for the actor's loss, and the critics'
        self.reward, self.discount, self._weight = (torch.zeros(rows, device=device) for _ in range(3))

    def obs(self, which: int) -> Leaves:
        """0 for before the transition, and 1 for after it."""
        return {key: x[which] for key, x in self._obs.items()}

    def both_obs(self) -> Leaves:
        return {key: x.flatten(0, 1) for key, x in self._obs.items()}

    def mean(self, x: Tensor) -> Tensor:
        return (self._weight * x).sum()

    def load(self, drawn: Transitions, generator: torch.Generator) -> None:
        count = self._count
        for key, x in self._obs.items():
            x[:, :count].copy_(drawn.obs[key])
        self.action[:count].copy_(drawn.action)
        self.reward.view(-1, count).copy_(drawn.reward)
        self.discount.view(-1, count).copy_(drawn.discount)
        share = drawn.is_usable / (self._learned_versions * drawn.is_usable.sum().clamp(min=1))
        self._weight.view(-1, count)[: self._learned_versions].copy_(share)
        self.noise.normal_(generator=generator)

    def mirror(self) -> None:
        """Outside the graphs, as for PPO."""
        if self._mirror is not None:
            count, distribution = self._count, self._distribution
            action = distribution.from_unit(self.action[:count].expand(2, -1, -1))
            drawn = nest({key: x[:, :count] for key, x in self._obs.items()})
            obs, action = self._mirror(TensorDict({"obs": drawn, "action": action}, [2, count]))
            for key, x in self._obs.items():
                x[:, count:].copy_(obs[key].transpose(0, 1).flatten(1, 2))
            self.action[count:].copy_(distribution.to_unit(action[:, 0]).flatten(0, 1))

    def mirror_loss(self, params: Tensor) -> tuple[Tensor | float, dict[str, Tensor]]:
        if self._mirror_loss is None:
            return 0.0, {}
        actions = self._distribution.mode(params).unflatten(0, (self._versions, -1))
        return self._mirror_loss(actions[0], actions[1:], self._weight[: self._count] * self._learned_versions)

    def make_up(self) -> None:
        generator = make_generator("warm-up", 0, self.action.device)
        for x in (*self._obs.values(), self.action, self.noise, self.reward, self.discount):
            x.uniform_(-1, 1, generator=generator) if x.is_floating_point() else x.random_(2, generator=generator)
        self._weight[: self._learned_versions * self._count] = 1 / self._count
