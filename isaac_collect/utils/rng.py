"""Random generators: their seeds, and saving and restoring their states."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isaac_collect.utils.errors import check_count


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
