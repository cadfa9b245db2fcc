"""Running statistics of observations."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isaac_collect.tensors import select

_EPSILON = 1e-2  # rsl_rl's, so that its checkpoints give the same actions


class Normalizer(nn.Module):
    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("var", torch.ones(width))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / (self.var.sqrt() + _EPSILON)

    @torch.no_grad()
    def update(self, x: Tensor, valid: Tensor, distributed: bool) -> None:
        """Merge in the rows of x [n, width] that are `valid`, from all ranks if `distributed`."""
        count = valid.sum()
        total = select(valid, x, 0.0).sum(0)
        if distributed:
            dist.all_reduce(count)
            dist.all_reduce(total)
        mean = total / count.clamp(min=1)
        squares = select(valid, x - mean, 0.0).square_().sum(0)
        if distributed:
            dist.all_reduce(squares)
        share = count / (self.count + count).clamp(min=1)
        shift = mean - self.mean
        var = (1 - share) * (self.var + share * shift.square()) + share * squares / count.clamp(min=1)
        usable = var.isfinite().all()  # Huge values can overflow, although each is finite.
        self.mean.copy_(torch.where(usable, self.mean + share * shift, self.mean))
        self.var.copy_(torch.where(usable, var, self.var))
        self.count.add_(count * usable)
