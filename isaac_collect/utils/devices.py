"""The machine: devices and their memory, random streams, the ranks of a job, and timing."""

import errno
import hashlib
import os
import random
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from isaac_collect.utils.errors import UsageError, check_count

_TIMEOUT = timedelta(minutes=20)  # long enough for a simulator's first start
_SMALL_BYTES = 2**16
_PIECE_BYTES = 2**24


def resolve_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"Unknown device {name!r}. Use cpu, cuda or cuda:<index>.") from error
    if device.type not in ("cpu", "cuda", "meta"):
        raise UsageError(f"device={name} is not supported. Use cpu, cuda or cuda:<index>.")
    if device.type != "cuda":
        return torch.device(device.type)
    if not torch.cuda.is_available():
        raise UsageError(f"device={name} needs a GPU, and torch finds none. Use device=cpu, or a CUDA build of torch.")
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise UsageError(f"device={name} does not exist. Use an index below {torch.cuda.device_count()}.")
    return torch.device("cuda", index)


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


def uses_tf32() -> bool:
    """Whether torch's matmuls on a GPU may use TF32."""
    backend = torch.backends.cuda.matmul
    if hasattr(backend, "fp32_precision"):  # From torch 2.9. Once a script has set it, reading allow_tf32 raises.
        return backend.fp32_precision == "tf32"
    return backend.allow_tf32


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


USUAL_ACTIVATIONS = 1024  # numbers for each sample


def rows_per_pass(
    device: torch.device, row_size: int, image_bytes: int = 0, activations: int = USUAL_ACTIVATIONS
) -> int:
    """How many samples go through a network at once: enough to fill the device, few enough to bound memory.

    `image_bytes` is the size of the batch's images. A CNN's pass takes ten times its input, so it is kept small beside.
    """
    most, fewest = (2**22, 2**18) if device.type == "cpu" else (2**28, 2**23)
    values = min(most, max(fewest, image_bytes // 256)) if image_bytes else most
    return max(1, values // max(row_size, activations))


def mix_seed(name: str, seed: int) -> int:
    check_count("seed", seed, least=0)
    return int.from_bytes(hashlib.sha256(f"{name}:{seed}".encode()).digest()[:8], "little") >> 1


def make_generator(name: str, seed: int, device: torch.device) -> torch.Generator:
    """A stream of its own for each component, also where the seeds are equal."""
    return torch.Generator("cpu" if device.type == "meta" else device).manual_seed(mix_seed(name, seed))


def load_generator(generator: torch.Generator, state: Tensor) -> None:
    state = state.cpu()
    if state.shape == generator.get_state().shape:
        generator.set_state(state)
    else:  # CPU and CUDA generators are different algorithms: continue with a stream derived from the saved one.
        generator.manual_seed(mix_seed(state.numpy().tobytes().hex(), 0))


def global_streams(device: torch.device) -> dict[str, Any]:
    """The states of the generators that simulators draw from: Python's, numpy's and torch's."""
    kind, keys, *rest = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": [kind, np.asarray(keys).tolist(), *rest],
        "cpu": torch.get_rng_state(),
    }
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def load_global_streams(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda":
        load_generator(torch.cuda.default_generators[device.index], state.get("cuda", state["cpu"]))


@contextmanager
def forked_rng(device: torch.device) -> Iterator[None]:
    """Puts the global generators back afterwards."""
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    states = [(generator, generator.get_state()) for generator in (torch.default_generator, *on_gpu)]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For building modules on the CPU, without a trace in its global generator."""
    with forked_rng(torch.device("cpu")):
        torch.default_generator.manual_seed(seed)
        yield


def share_rank_zeros(*modules: torch.nn.Module) -> None:
    """Give every rank the first one's weights."""
    if joined_ranks() > 1:
        for module in modules:
            for tensor in module.state_dict().values():
                dist.broadcast(tensor, src=0)


def joined_ranks() -> int:
    """How many processes learn together. One until torch.distributed is initialised."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


LESS_MEMORY = (
    "The batch grows with num_envs and num_steps_per_env, so lower one of them. A higher num_mini_batches or "
    "precision=bf16 shrinks the update, final_obs=early keeps no final observations, resets.storage=host keeps a "
    "dataset off the GPU, and images take a quarter of the room as uint8."
)


# torch's allocators for the GPU and the CPU, cuBLAS and cuDNN, and Warp
_NO_MEMORY = ("out of memory", "DefaultCPUAllocator", "_ALLOC_FAILED", "Failed to allocate", "Cannot allocate memory")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError | OSError) and any(text in str(error) for text in _NO_MEMORY)
    )


@contextmanager
def explaining_memory(advice: str = LESS_MEMORY) -> Iterator[None]:
    """Adds what would help to an out-of-memory error, which keeps its type."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) and not hasattr(error, "__notes__"):
            error.add_note(advice)
        raise


def reading(path: object) -> AbstractContextManager[None]:
    return explaining_memory(f"{path} does not fit in memory. Give the job more, or use a smaller file.")


def is_the_machines_fault(error: BaseException) -> bool:
    """As opposed to the fault of a file that was being read. A seek beyond a cut file's start is EINVAL."""
    return is_out_of_memory(error) or (isinstance(error, OSError) and error.errno not in (None, errno.EINVAL))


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


class Timer:
    """Sums time by name: the clock's on a CPU, the stream's on a GPU. The names also label profiler ranges."""

    def __init__(self, device: torch.device) -> None:
        self.enabled = False  # Nobody reads the timer of a collector that is used on its own.
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._marks: deque[tuple[str | None, Any]] = deque()  # what began, and when
        self._range: Any = None
        self._seconds = defaultdict[str, float](float)

    def switch(self, name: str | None) -> None:
        """End the running section, and begin `name`."""
        if self._range is not None:
            self._range = self._range.__exit__(None, None, None)
        if name and torch.autograd._profiler_enabled():
            self._range = torch.profiler.record_function(name).__enter__()
        if self.enabled:
            self._marks.append((name, mark(self._device) if self._on_gpu else time.perf_counter()))

    def seconds(self) -> dict[str, float]:
        """Since `clear`. Work that the device has not finished yet counts later."""
        while len(self._marks) > 1:
            name, start = self._marks[0]
            _, end = self._marks[1]
            elapsed = seconds_between(start, end) if self._on_gpu else end - start
            if elapsed is None:
                break
            self._marks.popleft()
            if name:
                self._seconds[name] += elapsed
        return dict(self._seconds)

    def clear(self) -> None:
        self._seconds.clear()


def mark(device: torch.device) -> torch.cuda.Event:
    """A timestamp in the current stream. Taking it does not wait for the device."""
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def seconds_between(start: torch.cuda.Event, end: torch.cuda.Event) -> float | None:
    """None while the device has not reached `end`."""
    return start.elapsed_time(end) / 1e3 if end.query() else None


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to the device without waiting for it."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
