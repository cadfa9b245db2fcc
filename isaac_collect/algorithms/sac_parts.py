"""What SAC's losses work with: the critics and their values, the reward's scale, and a batch of transitions."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.algorithms.sac_config import SACConfig
from isaac_collect.algorithms.symmetry import Mirror, MirrorLoss, SymmetryConfig
from isaac_collect.envs.spec import Field
from isaac_collect.guards import is_finite_and_not_outlier
from isaac_collect.learn.replay import Transitions
from isaac_collect.policy.actor_critic import ActorCritic
from isaac_collect.policy.bounded import SquashedGaussian
from isaac_collect.policy.layers import ResidualMLP
from isaac_collect.policy.network import Network, StockNetwork
from isaac_collect.utils.rng import make_generator
from isaac_collect.utils.tensors import Key, Leaves, mean_and_variance, moments_of, nest


class SACModel(nn.Module):
    """All that SAC learns beside the actor: the critics, their targets, the temperature and the reward's scale."""

    def __init__(self, policy: ActorCritic, config: SACConfig) -> None:
        super().__init__()
        self.value: CategoricalValue | ScalarValue
        if config.critic_loss_type == "categorical":
            self.value = CategoricalValue(config.num_bins, config.value_range)
        else:
            self.value = ScalarValue()
        actor_config = getattr(policy.actor, "config", policy.network_config)
        hidden_dims = config.critic_hidden_dims or [2 * width for width in actor_config.hidden_dims]
        critic_config = replace(actor_config, hidden_dims=hidden_dims)
        inputs = policy.input_spec_of("critic")
        num_actions = policy.actor.distribution.actions
        self.critics: Any = nn.ModuleList(
            StockNetwork(inputs, critic_config, None, side_input=num_actions, output_dim=self.value.width)
            for _ in range(config.num_critics)
        )
        self.targets: Any = copy.deepcopy(self.critics).requires_grad_(False)
        for network in (*self.critics, *self.targets):
            network.normalizer = self.critics[0].normalizer  # one for all, which `SAC._store` updates
        self.temperature = nn.ParameterDict({"log_alpha": torch.tensor(math.log(config.init_alpha))})
        self.reward_scale = RewardScale(config.gamma, config.max_return(), config.reward_normalization)


def run_network(network: Network, obs: Leaves, action: Tensor | None = None, rows: slice | None = None) -> Tensor:
    """Returns the actor's output for `obs` [B, ...], or a critic's for `obs` and `action`.

    With `rows`, it returns only those. A batch norm then takes its statistics from all of the rows.
    """
    has_batch_norm = isinstance(getattr(network, "mlp", None), ResidualMLP)
    if rows is not None and not has_batch_norm:  # The other rows have no effect, so they need not run.
        obs = {key: x[rows] for key, x in obs.items()}
        if action is not None:
            action = action[rows]
        rows = None
    if not isinstance(network, StockNetwork) or (action is None and rows is None):
        return network(obs, {})[0].float()
    x = network.encode(obs)[0]
    if action is not None:
        x = torch.cat([x, action], -1)
    if rows is None:
        return network.mlp(x).float()
    return network.mlp(x, rows).float()


def average_batch_norms(modules: Sequence[nn.Module], world_size: int) -> None:
    """Averages the running statistics of all batch norms in `modules` over the ranks, in one all-reduce."""
    buffers = [x for module in modules for name, x in module.named_buffers() if "running_" in name]
    if buffers:
        total = torch.cat(buffers)
        dist.all_reduce(total)
        torch._foreach_copy_(buffers, (total / world_size).split([len(x) for x in buffers]))


class CategoricalValue(nn.Module):
    """Reads a critic's outputs [..., num_bins] as the logits of evenly spaced returns."""

    bins: Tensor

    def __init__(self, num_bins: int, value_range: Sequence[float]) -> None:
        super().__init__()
        self.low, self.high = value_range
        self.width = num_bins
        self.register_buffer("bins", torch.linspace(self.low, self.high, num_bins), persistent=False)

    def mean(self, output: Tensor) -> Tensor:
        return (output.softmax(-1) * self.bins).sum(-1)

    def target(self, next_output: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        """Returns the target distribution [B, num_bins].

        Each bin moves to `reward + discount * bin`, and its probability is shared by the two bins around that.
        """
        moved = torch.addcmul(reward[:, None], discount[:, None], self.bins).clamp_(self.low, self.high)
        position = (moved - self.low) / ((self.high - self.low) / (self.width - 1))
        lower = position.long().clamp_(0, self.width - 2)  # a valid index, even for NaN
        probability = next_output.softmax(-1)
        upper_share = probability * (position - lower)
        target = torch.zeros_like(probability).scatter_add_(1, lower, probability - upper_share)
        return target.scatter_add_(1, lower + 1, upper_share)

    def is_beyond(self, value: Tensor) -> Tensor:
        """Returns whether each value lies more than half a bin outside the range."""
        half_a_bin = (self.high - self.low) / (self.width - 1) / 2
        return (value < self.low - half_a_bin) | (value > self.high + half_a_bin)

    def error(self, output: Tensor, target: Tensor) -> Tensor:
        return -(target * output.log_softmax(-1)).sum(-1)


class ScalarValue(nn.Module):
    """Reads a critic's one output as the return, with a squared error."""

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
    """The number that rewards are divided by.

    It is the deviation of the running return, or 1 without `normalize`, and more if a return would exceed `max_return`.
    """

    moments: Tensor  # the count, the sum and the sum of squares
    largest: Tensor  # the largest absolute return so far
    value: Tensor  # the scale itself

    def __init__(self, gamma: float, max_return: float, normalize: bool) -> None:
        super().__init__()
        self._gamma = gamma
        self._max_return = max_return
        self._normalize = normalize
        self.register_buffer("moments", torch.zeros(3, dtype=torch.float64))
        self.register_buffer("largest", torch.zeros(()))
        self.register_buffer("value", torch.ones(()))

    def update(self, running: Tensor, reward: Tensor, terminated: Tensor, distributed: bool) -> None:
        """Advances the return `running` [N] over a rollout [N, T], and updates the scale from it.

        Like the critics' values, the return goes on through time-outs.
        """
        reward = torch.where(is_finite_and_not_outlier(reward), reward, 0.0)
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
        min_scale = variance.sqrt() + 1e-8 if self._normalize else 1.0
        self.value.copy_((self.largest / self._max_return).double().clamp(min=min_scale))

    def scaled(self, reward: Tensor, steps: int) -> Tensor:
        """Scales a sum of up to `steps` rewards. Only a spike reaches the clamp."""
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
        self._num_versions = 1  # the draw itself, and its mirrored copies
        self._num_learned_versions = 1  # how many of them count in `mean`
        if symmetry_cfg is not None:
            config = SymmetryConfig.from_settings(symmetry_cfg)
            obs = nest({key: field.zeros(1, 1, device=device) for key, field in fields.items()})
            example = TensorDict({"obs": obs, "action": torch.zeros(1, 1, *distribution.shape, device=device)}, [1, 1])
            self._mirror = Mirror(config.data_augmentation_func, config.env or env, example, list(fields))
            self._mirror_loss = MirrorLoss(config, self._mirror)
            self._num_versions = 1 + self._mirror.copies
            if config.use_data_augmentation:
                self._num_learned_versions = self._num_versions
        rows = self._num_versions * count
        self.current = slice(0, rows)
        self.next = slice(rows, None)
        self._obs = {key: field.zeros(2, rows, device=device) for key, field in fields.items()}
        self.action = torch.zeros(rows, distribution.actions, device=device)
        self.noise = torch.zeros(2, rows, distribution.actions, device=device)  # for the actor's loss, and the critics'
        # `_weight` is each row's share in `mean`. It is 0 for an unusable row, and for a copy that is not learned from.
        self.reward, self.discount, self._weight = (torch.zeros(rows, device=device) for _ in range(3))

    def obs(self, which: int) -> Leaves:
        """Returns the observations before the transition (0), or after it (1)."""
        return {key: x[which] for key, x in self._obs.items()}

    def both_obs(self) -> Leaves:
        """Returns the observations before the transitions, followed by those after them."""
        return {key: x.flatten(0, 1) for key, x in self._obs.items()}

    def mean(self, x: Tensor) -> Tensor:
        """Returns the mean of `x` over the rows that are learned from."""
        return (self._weight * x).sum()

    def load(self, drawn: Transitions, generator: torch.Generator) -> None:
        """Copies in a draw, and draws the noise of both losses."""
        count = self._count
        for key, x in self._obs.items():
            x[:, :count].copy_(drawn.obs[key])
        self.action[:count].copy_(drawn.action)
        self.reward.view(-1, count).copy_(drawn.reward)
        self.discount.view(-1, count).copy_(drawn.discount)
        share = drawn.is_usable / (self._num_learned_versions * drawn.is_usable.sum().clamp(min=1))
        self._weight.view(-1, count)[: self._num_learned_versions].copy_(share)
        self.noise.normal_(generator=generator)

    def mirror(self) -> None:
        """Fills in the mirrored copies of the draw. The user's function runs outside the graphs, as for PPO."""
        if self._mirror is None:
            return
        count = self._count
        distribution = self._distribution
        # The observations before and after are mirrored in one call, so each action is passed twice.
        action = distribution.from_unit(self.action[:count].expand(2, -1, -1))
        drawn = nest({key: x[:, :count] for key, x in self._obs.items()})
        obs, action = self._mirror(TensorDict({"obs": drawn, "action": action}, [2, count]))
        for key, x in self._obs.items():
            x[:, count:].copy_(obs[key].transpose(0, 1).flatten(1, 2))
        self.action[count:].copy_(distribution.to_unit(action[:, 0]).flatten(0, 1))

    def mirror_loss(self, params: Tensor) -> tuple[Tensor | float, dict[str, Tensor]]:
        if self._mirror_loss is None:
            return 0.0, {}
        actions = self._distribution.mode(params).unflatten(0, (self._num_versions, -1))
        return self._mirror_loss(actions[0], actions[1:], self._weight[: self._count] * self._num_learned_versions)

    def make_up(self) -> None:
        """Fills the buffers with random data, to capture graphs on."""
        generator = make_generator("warm-up", 0, self.action.device)
        for x in (*self._obs.values(), self.action, self.noise, self.reward, self.discount):
            if x.is_floating_point():
                x.uniform_(-1, 1, generator=generator)
            else:
                x.random_(2, generator=generator)
        self._weight[: self._num_learned_versions * self._count] = 1 / self._count
