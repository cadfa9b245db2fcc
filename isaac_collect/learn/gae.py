"""Generalised advantage estimation on the batch's shifted values: `next_value[t]` values what followed step t."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.batch import check_batch
from isaac_collect.utils.errors import UsageError, check_number


def shifted_gae(batch: TensorDict, gamma: float, lam: float, *, reward_scale: float = 1.0) -> tuple[Tensor, Tensor]:
    """Returns (advantage, value_target), each [N, T] and not normalised.

        delta[t] = reward_scale * reward[t] + gamma * next_value[t] - value[t]
        advantage[t] = delta[t] + gamma * lam * advantage[t + 1]

    The sum stops at every episode end. An invalid step has advantage 0, and passes nothing back.
    """
    check_batch(batch)
    check_number("gamma", gamma, 0.0, 1.0)
    check_number("lam", lam, 0.0, 1.0)
    if "value" not in batch["steps"]:
        raise UsageError("The batch has no values, since its policy has no critic. Build one without critic=False.")
    return gae(batch["steps"], gamma, lam, reward_scale)


def gae(steps: Any, gamma: float, lam: float, reward_scale: float) -> tuple[Tensor, Tensor]:
    """Returns (advantage, value_target). Entries [N, T] may have further dimensions, over which they broadcast."""
    value = steps["value"]
    valid = steps["valid"]
    terminated = steps["terminated"]
    reward = steps["reward"] if reward_scale == 1 else reward_scale * steps["reward"]
    delta = reward + gamma * steps["next_value"].masked_fill(terminated, 0.0) - value
    delta = torch.where(valid, delta, 0.0).transpose(0, 1).contiguous()
    continues = (valid & ~terminated & ~steps["truncated"]).transpose(0, 1).contiguous()
    backwards = [delta[-1]]  # the advantages, from the last step to the first
    for t in reversed(range(len(delta) - 1)):
        backwards.append(torch.where(continues[t], torch.add(delta[t], backwards[-1], alpha=gamma * lam), delta[t]))
    advantage = torch.stack(backwards[::-1], 1)
    return advantage, advantage + value


def explained_variance(value: Tensor, value_target: Tensor, valid: Tensor) -> Tensor:
    """Returns 1 for a perfect critic, and 0 for one that does no better than a constant."""
    both = torch.where(valid, torch.stack([value_target - value, value_target]), 0.0)
    count = valid.sum().clamp(min=1)
    centred = (both - both.sum((1, 2), keepdim=True) / count) * valid
    unexplained, total = centred.square().sum((1, 2)).unbind()
    return 1 - unexplained / total.clamp(min=1e-20)
