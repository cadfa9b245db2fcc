"""Several processes under torchrun. With one process every method is a no-op."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from isaac_collect.devices import rank_device, world_size

_TIMEOUT = timedelta(minutes=20)  # long enough for a simulator's first start


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    device: torch.device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def any(self, flag: bool) -> bool:
        return flag if self.world_size == 1 else bool(self.sum(torch.full((), int(flag), device=self.device)))

    def from_main(self, value: Any) -> Any:
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]

    def gather(self, state: Any) -> list[Any]:
        """Every rank's state, on the host."""
        states = [tree_map_only(torch.Tensor, torch.Tensor.cpu, state)] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(states, states[0])
        return states


@contextmanager
def join_ranks(device_name: str) -> Iterator[Ranks]:
    device = rank_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if dist.is_available() and dist.is_initialized():  # by the program that called us
        yield Ranks(dist.get_rank(), dist.get_world_size(), device)
        return
    if world_size() == 1:
        yield Ranks(0, 1, device)
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
    yield Ranks(dist.get_rank(), world_size(), device)
    # Not after an error: the others may be waiting in a collective, and leaving is what releases them.
    dist.barrier()
    dist.destroy_process_group()
