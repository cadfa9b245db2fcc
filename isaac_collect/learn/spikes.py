"""Finite numbers from a simulator that has blown up. One would ruin a running scale or an optimizer's moments."""

import torch
from torch import Tensor

from isaac_collect.tensors import finite

_LEAST_SPIKE = 1000.0  # Smaller values always count, so that a rare reward is not taken for a fault.
_FACTOR = 100.0
_FEWEST_ENVS, _ENVS_PER_SPIKE = 4, 100


def spike_limit(x: Tensor) -> Tensor:
    """For x [N, T]: a hundred times the size that all but a few envs stay within. With too few envs, steps stand in."""
    size = finite(x).abs()
    reach = size.amax(1) if len(size) >= _FEWEST_ENVS else size.flatten()
    usual = reach.topk(min(len(reach), 2 + len(reach) // _ENVS_PER_SPIKE)).values[-1]
    return (_FACTOR * usual).clamp(min=_LEAST_SPIKE)


def is_sound(x: Tensor) -> Tensor:
    """Which steps of x [N, T, ...] are finite and have no spike."""
    if not x.is_floating_point():
        return torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
    size = torch.linalg.vector_norm(x.reshape(*x.shape[:2], -1), torch.inf, -1)
    return size <= spike_limit(size)


def without_spikes(x: Tensor) -> Tensor:
    """x [N, T], with each spike cut down to the limit."""
    limit = spike_limit(x)
    return x.clamp(-limit, limit)
