"""The scale that keeps discounted returns within a critic's range."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isaac_collect.learn.spikes import is_sound
from isaac_collect.tensors import mean_and_variance, moments_of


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
