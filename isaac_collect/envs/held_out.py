"""Which envs play held-out rows: the start states of the validation dataset, which are never learned from."""

from typing import Any

import torch
from torch import Tensor

from isaac_collect.utils.errors import UsageError, check_count


def count_held_out(validation: Any, wanted: int | None, num_envs: int) -> int:
    """Returns how many envs play the `validation` dataset: `wanted`, or by default one in sixteen."""
    if validation is None:
        if wanted is not None:
            raise UsageError("validation_envs needs held-out rows. Add validation=<a dataset>.")
        return 0
    count = max(1, num_envs // 16) if wanted is None else wanted
    check_count("The number of validation envs", count)
    if count >= num_envs:
        raise UsageError(f"{count} validation envs leave none of the {num_envs} to train. Lower that, or add envs.")
    return count


class HeldOutEnvs:
    """The `count` envs that play held-out rows.

    There is one from each of `count` equal stretches of the envs, since simulators give neighbours the same terrain.
    Its place shifts by one from stretch to stretch, since tasks also assign things by the env's index modulo a count.
    The collector's buffers have a row for each env: first the training envs, which are the batch, and then these.
    """

    def __init__(self, count: int, num_envs: int, device: torch.device) -> None:
        edges = torch.arange(count + 1) * num_envs // count
        held_out = edges[1:] - 1 - torch.arange(count).flip(0) % edges.diff()
        mask = torch.zeros(num_envs, dtype=torch.bool).index_fill_(0, held_out, True)
        self.count = count
        self.mask = mask.to(device)
        self.env_of_row = self.mask.argsort(stable=True)
        self.row_of_env = self.env_of_row.argsort()
        self.envs = held_out.to(device)
        self.place = (self.mask.cumsum(0) - 1).clamp(min=0)  # of each env among `envs`, where it is one of them

    def by_row(self, by_env: Tensor) -> Tensor:
        """Reorders [N, ...] from the env's order to that of the collector's rows."""
        return by_env.index_select(0, self.env_of_row)

    def by_env(self, by_row: Tensor) -> Tensor:
        """Reorders [N, ...] from the order of the collector's rows to the env's."""
        return by_row.index_select(0, self.row_of_env)
