"""Devices, and the random streams that live on them."""

import hashlib
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from isaac_collect.errors import UsageError, check_count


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
    local_rank, visible = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if 1 < visible <= local_rank:
        raise UsageError(f"Local rank {local_rank} has no GPU: it sees {visible}. Start one process for each GPU.")
    return torch.device("cuda", local_rank if visible > 1 else 0)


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
    for module in modules if joined_ranks() > 1 else ():
        for tensor in module.state_dict().values():
            dist.broadcast(tensor, src=0)


def joined_ranks() -> int:
    """How many processes learn together. One until torch.distributed is initialised."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
