"""The ranks of a job on several GPUs, and what they exchange."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from isaac_collect.utils.devices import resolve_device
from isaac_collect.utils.errors import UsageError

_TIMEOUT = timedelta(minutes=20)  # long enough for a simulator's first start
_SMALL_BYTES = 2**16
_PIECE_BYTES = 2**24


def rank_device(name: str | torch.device) -> torch.device:
    """This process's device. With several ranks each takes the GPU of its local rank, or the only one that it sees."""
    device = resolve_device(name)
    if device.type != "cuda" or world_size() == 1:
        return device
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    visible = torch.cuda.device_count()
    if 1 < visible <= local_rank:
        raise UsageError(f"Local rank {local_rank} has no GPU: it sees {visible}. Start one process for each GPU.")
    return torch.device("cuda", local_rank if visible > 1 else 0)


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def share_rank_zeros(*modules: torch.nn.Module) -> None:
    """Give every rank the first one's weights."""
    if joined_ranks() > 1:
        for module in modules:
            for tensor in module.state_dict().values():
                dist.broadcast(tensor, src=0)


def joined_ranks() -> int:
    """How many processes learn together. One until torch.distributed is initialised."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    device: torch.device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def any(self, flag: bool) -> bool:
        if self.world_size == 1:
            return flag
        return bool(self.sum(torch.full((), int(flag), device=self.device)))

    def any_each(self, *flags: bool) -> list[bool]:
        """`any` for several flags at once."""
        if self.world_size == 1:
            return list(flags)
        return self.sum(torch.tensor(flags, dtype=torch.int64, device=self.device)).bool().tolist()

    def from_main(self, value: Any) -> Any:
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]

    def gather(self, state: Any) -> list[Any]:
        """On the first rank, every rank's state, on the host. The others get an empty list.

        NCCL passes objects through the GPUs, which have no room for a replay buffer, so large tensors go in pieces.
        """
        if self.world_size == 1:
            return [tree_map_only(Tensor, Tensor.cpu, state)]
        states = []
        for sender in range(self.world_size):
            is_sender = sender == self.rank
            box = [tree_map_only(Tensor, _outline, state) if is_sender else None]
            dist.broadcast_object_list(box, src=sender)
            states.append(tree_map_only(Tensor, partial(self._pass_on, sender), state if is_sender else box[0]))
        return states if self.is_main else []

    def _pass_on(self, sender: int, x: Tensor) -> Tensor:
        """`x` is the sender's tensor, and on the other ranks its outline."""
        if x.nbytes <= _SMALL_BYTES or sender == 0:
            return x.cpu() if self.is_main else x
        result = torch.empty(x.shape, dtype=x.dtype, device="cpu" if self.is_main else "meta")
        for source, target in zip(_pieces(x), _pieces(result)):
            piece = source.to(self.device) if sender == self.rank else torch.empty_like(source, device=self.device)
            dist.broadcast(piece, src=sender)
            if self.is_main:
                target.copy_(piece)
        return result


def _outline(x: Tensor) -> Tensor:
    """A small tensor travels whole. It is copied, since a view would bring all of its base along."""
    if x.nbytes <= _SMALL_BYTES:
        return x.to("cpu", copy=True)
    return torch.empty_like(x, device="meta")


def _pieces(x: Tensor) -> tuple[Tensor, ...]:
    return x.contiguous().view(-1).view(torch.uint8).split(_PIECE_BYTES)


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
