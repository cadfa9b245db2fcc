"""Generalised advantage estimation on the batch's shifted values."""

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.batch import check_batch
from isaac_collect.errors import check_number
from isaac_collect.tensors import Leaves, flatten


def shifted_gae(batch: TensorDict, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """(advantage, value_target), each [N, T] and not normalised.

        delta[t] = reward[t] + gamma * next_value[t] - value[t]
        advantage[t] = delta[t] + gamma * lam * advantage[t + 1]

    The sum stops at every episode end. An invalid step has advantage 0, and passes nothing back.
    """
    check_batch(batch)
    check_number("gamma", gamma, 0.0, 1.0)
    check_number("lam", lam, 0.0, 1.0)
    return gae(flatten(batch["steps"]), gamma, lam)


def gae(steps: Leaves, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    value, valid, terminated = steps["value",], steps["valid",], steps["terminated",]
    delta = steps["reward",] + gamma * steps["next_value",].masked_fill(terminated, 0.0) - value
    delta = torch.where(valid, delta, 0.0).T.contiguous()
    goes_on = (valid & ~terminated & ~steps["truncated",]).T.contiguous()
    tails = [delta[-1]]
    for t in reversed(range(len(delta) - 1)):
        tails.append(torch.where(goes_on[t], torch.add(delta[t], tails[-1], alpha=gamma * lam), delta[t]))
    advantage = torch.stack(tails[::-1], 1)
    return advantage, advantage + value
