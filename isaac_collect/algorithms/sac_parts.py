"""What SAC's losses work with: its critics' values, the reward's scale, and a batch of transitions."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.algorithms.symmetry import Mirror, MirrorLoss, SymmetryConfig
from isaac_collect.envs.spec import Field
from isaac_collect.guards import is_sound
from isaac_collect.learn.replay import Transitions
from isaac_collect.policy.bounded import SquashedGaussian
from isaac_collect.policy.layers import ResidualMLP
from isaac_collect.policy.network import Network, StockNetwork
from isaac_collect.utils.rng import make_generator
from isaac_collect.utils.tensors import Key, Leaves, mean_and_variance, moments_of, nest


def output_for(network: Network, obs: Leaves, action: Tensor | None = None, rows: slice | None = None) -> Tensor:
    """With `rows`, the output for those. A batch norm then takes its statistics from all of the rows."""
    if rows is not None and not isinstance(getattr(network, "mlp", None), ResidualMLP):
        return output_for(network, {key: x[rows] for key, x in obs.items()}, None if action is None else action[rows])
    if not isinstance(network, StockNetwork) or (action is None and rows is None):
        return network(obs, {})[0].float()
    x = network.encode(obs)[0]
    x = x if action is None else torch.cat([x, action], -1)
    return (network.mlp(x) if rows is None else network.mlp(x, rows)).float()


class CategoricalValue(nn.Module):
    """A critic's outputs are the logits of evenly spaced returns."""

    bins: Tensor

    def __init__(self, num_bins: int, value_range: Sequence[float]) -> None:
        super().__init__()
        self.low, self.high = value_range
        self.width = num_bins
        self.register_buffer("bins", torch.linspace(self.low, self.high, num_bins), persistent=False)

    def mean(self, output: Tensor) -> Tensor:
        return (output.softmax(-1) * self.bins).sum(-1)

    def target(self, next_output: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        """Each bin moves to `reward + discount * bin`, and its probability is shared by the two bins around that."""
        moved = torch.addcmul(reward[:, None], discount[:, None], self.bins).clamp_(self.low, self.high)
        place = (moved - self.low) / ((self.high - self.low) / (self.width - 1))
        lower = place.long().clamp_(0, self.width - 2)  # also where it is NaN
        probability = next_output.softmax(-1)
        upper_share = probability * (place - lower)
        target = torch.zeros_like(probability).scatter_add_(1, lower, probability - upper_share)
        return target.scatter_add_(1, lower + 1, upper_share)

    def is_beyond(self, value: Tensor) -> Tensor:
        """Whether no bin is near it."""
        half_a_bin = (self.high - self.low) / (self.width - 1) / 2
        return (value < self.low - half_a_bin) | (value > self.high + half_a_bin)

    def error(self, output: Tensor, target: Tensor) -> Tensor:
        return -(target * output.log_softmax(-1)).sum(-1)


class ScalarValue(nn.Module):
    width = 1

    def mean(self, output: Tensor) -> Tensor:
        return output.squeeze(-1)

    def target(self, next_output: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        return reward + discount * next_output.squeeze(-1)

    def is_beyond(self, value: Tensor) -> Tensor:
        return torch.zeros_like(value, dtype=torch.bool)

    def error(self, output: Tensor, target: Tensor) -> Tensor:
        return (output.squeeze(-1) - target).square()


class RewardScale(nn.Module):
    """The deviation of the running return, or 1 unless it `normalizes`. It is more if a return would exceed `most`."""

    moments: Tensor  # the count, the sum and the sum of squares
    largest: Tensor
    value: Tensor

    def __init__(self, gamma: float, most: float, normalizes: bool) -> None:
        super().__init__()
        self._gamma = gamma
        self._most = most
        self._normalizes = normalizes
        self.register_buffer("moments", torch.zeros(3, dtype=torch.float64))
        self.register_buffer("largest", torch.zeros(()))
        self.register_buffer("value", torch.ones(()))

    def update(self, running: Tensor, reward: Tensor, terminated: Tensor, distributed: bool) -> None:
        """`running` [N] is advanced over a rollout [N, T]. Like the critics' values, it goes on through time-outs."""
        reward = torch.where(is_sound(reward), reward, 0.0)
        returns = []
        for step_reward, is_last in zip(reward.unbind(1), terminated.unbind(1)):
            returns.append(torch.add(step_reward, running, alpha=self._gamma))
            running.copy_(returns[-1].masked_fill(is_last, 0.0))
        x = torch.cat(returns).double()
        moments = moments_of(x)
        largest = x.abs().max()
        if distributed:
            dist.all_reduce(moments)
            dist.all_reduce(largest, dist.ReduceOp.MAX)
        self.largest.copy_(torch.maximum(self.largest, largest))
        _, variance = mean_and_variance(self.moments.add_(moments))
        least = variance.sqrt() + 1e-8 if self._normalizes else 1.0
        self.value.copy_((self.largest / self._most).double().clamp(min=least))

    def scaled(self, reward: Tensor, steps: int) -> Tensor:
        """The sum of up to `steps` rewards. Only a spike reaches the clamp."""
        limit = (2 * steps * self.largest / self.value).clamp(min=1.0)
        return (reward / self.value).clamp(-limit, limit)


class ReplayBatch:
    """One draw from a replay buffer, at fixed addresses, followed by any mirrored copies of it.

    `action` is in [-1, 1]. `current` and `next` are the rows of each half of `both_obs()`.
    """

    _not_captured = ("_mirror",)

    def __init__(
        self, count: int, fields: Mapping[Key, Field], distribution: SquashedGaussian, symmetry_cfg: Any, env: Any
    ) -> None:
        self._count = count
        self._distribution = distribution
        device = distribution.range_scale.device
        self._mirror = None
        self._mirror_loss = None
        self._versions = 1
        self._learned_versions = 1
        if symmetry_cfg is not None:
            config = SymmetryConfig.from_settings(symmetry_cfg)
            obs = nest({key: field.zeros(1, 1, device=device) for key, field in fields.items()})
            like = TensorDict({"obs": obs, "action": torch.zeros(1, 1, *distribution.shape, device=device)}, [1, 1])
            self._mirror = Mirror(config.data_augmentation_func, config.env or env, like, list(fields))
            self._mirror_loss = MirrorLoss(config, self._mirror)
            self._versions = 1 + self._mirror.copies
            self._learned_versions = self._versions if config.use_data_augmentation else 1
        rows = self._versions * count
        self.current = slice(0, rows)
        self.next = slice(rows, None)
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
            count = self._count
            distribution = self._distribution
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
            if x.is_floating_point():
                x.uniform_(-1, 1, generator=generator)
            else:
                x.random_(2, generator=generator)
        self._weight[: self._learned_versions * self._count] = 1 / self._count
