"""The scale that keeps discounted returns within a critic's range."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isaac_collect.tensors import mean_and_variance, moments_of


class RewardScale(nn.Module):
    """The deviation of the running return, or more if the largest one would otherwise exceed `most`."""

    moments: Tensor  # the count, the sum and the sum of squares
    largest: Tensor
    value: Tensor

    def __init__(self, gamma: float, most: float) -> None:
        super().__init__()
        self._gamma, self._most = gamma, most
        self.register_buffer("moments", torch.zeros(3, dtype=torch.float64))
        self.register_buffer("largest", torch.zeros(()))
        self.register_buffer("value", torch.ones(()))

    def update(self, running: Tensor, reward: Tensor, done: Tensor, distributed: bool) -> None:
        """`running` [N] is advanced over the rollout's `reward` and `done`, each [N, T]."""
        returns = []
        for step_reward, is_last in zip(reward.unbind(1), done.unbind(1)):
            returns.append(torch.add(step_reward, running, alpha=self._gamma))
            running.copy_(returns[-1].masked_fill(is_last, 0.0))
        x = torch.cat(returns).double()
        moments, largest = moments_of(x), x.abs().max()
        if distributed:
            dist.all_reduce(moments)
            dist.all_reduce(largest, dist.ReduceOp.MAX)
        self.largest.copy_(torch.maximum(self.largest, largest))
        deviation = mean_and_variance(self.moments.add_(moments))[1].sqrt()
        self.value.copy_(torch.maximum(deviation + 1e-8, self.largest / self._most))
