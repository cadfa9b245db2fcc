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
_SMALL_BYTES = 2**16  # `gather` pickles a tensor up to this size with the rest of the state.
_PIECE_BYTES = 2**24  # It sends a larger one in pieces of this size.


def rank_device(name: str | torch.device) -> torch.device:
    """Returns this process's device. Each of several ranks takes its local rank's GPU, or the only one it sees."""
    device = resolve_device(name)
    if device.type != "cuda" or world_size() == 1:
        return device
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    visible = torch.cuda.device_count()
    if 1 < visible <= local_rank:
        raise UsageError(f"Local rank {local_rank} has no GPU: it sees {visible}. Start one process for each GPU.")
    return torch.device("cuda", local_rank if visible > 1 else 0)


def world_size() -> int:
    """Returns the number of ranks that torchrun or the like has started, whether or not they have joined."""
    return int(os.environ.get("WORLD_SIZE", 1))


def broadcast_from_main(*modules: torch.nn.Module) -> None:
    """Broadcasts the parameters and buffers of rank 0 to every rank."""
    if num_joined_ranks() == 1:
        return
    for module in modules:
        for tensor in module.state_dict().values():
            dist.broadcast(tensor, src=0)


def num_joined_ranks() -> int:
    """Returns how many processes learn together. It is 1 until torch.distributed is initialised."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return 1


@dataclass(frozen=True)
class Ranks:
    """This process's place in the job, and the collectives between ranks. Every rank must make the same calls."""

    rank: int
    world_size: int
    device: torch.device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        """Sums `values` over the ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def any(self, flag: bool) -> bool:
        """True if the flag is true on any rank."""
        if self.world_size == 1:
            return flag
        return bool(self.sum(torch.full((), int(flag), device=self.device)))

    def any_each(self, *flags: bool) -> list[bool]:
        """Returns `any` of each flag, with one all-reduce."""
        if self.world_size == 1:
            return list(flags)
        return self.sum(torch.tensor(flags, dtype=torch.int64, device=self.device)).bool().tolist()

    def from_main(self, value: Any) -> Any:
        """Returns rank 0's value on every rank."""
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]

    def gather(self, state: Any) -> list[Any]:
        """Returns every rank's state on the host to rank 0, and an empty list to the others.

        NCCL passes objects through the GPUs, which have no room for a replay buffer. So large tensors go in pieces of
        16 MiB, and no GPU holds another rank's whole state.
        """
        if self.world_size == 1:
            return [tree_map_only(Tensor, Tensor.cpu, state)]
        states = []
        for sender in range(self.world_size):
            is_sender = sender == self.rank
            box: list[Any] = [None]
            if is_sender:
                box[0] = tree_map_only(Tensor, _placeholder, state)
            dist.broadcast_object_list(box, src=sender)
            tree = state if is_sender else box[0]
            states.append(tree_map_only(Tensor, partial(self._send_to_main, sender), tree))
        return states if self.is_main else []

    def _send_to_main(self, sender: int, x: Tensor) -> Tensor:
        """Moves one tensor to rank 0's host. `x` is the tensor on the sender, and its placeholder elsewhere."""
        if x.nbytes <= _SMALL_BYTES or sender == 0:
            return x.cpu() if self.is_main else x
        result = torch.empty(x.shape, dtype=x.dtype, device="cpu" if self.is_main else "meta")
        for source, target in zip(_pieces(x), _pieces(result)):
            piece = source.to(self.device) if sender == self.rank else torch.empty_like(source, device=self.device)
            dist.broadcast(piece, src=sender)
            if self.is_main:
                target.copy_(piece)
        return result


def _placeholder(x: Tensor) -> Tensor:
    """Returns a meta tensor for a large tensor. A small one travels whole.

    The small one is copied, since a view would bring all of its base along.
    """
    if x.nbytes <= _SMALL_BYTES:
        return x.to("cpu", copy=True)
    return torch.empty_like(x, device="meta")


def _pieces(x: Tensor) -> tuple[Tensor, ...]:
    return x.contiguous().view(-1).view(torch.uint8).split(_PIECE_BYTES)


@contextmanager
def join_ranks(device_name: str) -> Iterator[Ranks]:
    """Joins the job's process group for the block, unless there is one rank or the caller has joined already."""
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
