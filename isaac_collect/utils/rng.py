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
    """Returns a 63-bit seed that is derived from a component's name and the run's seed."""
    check_count("seed", seed, least=0)
    return int.from_bytes(hashlib.sha256(f"{name}:{seed}".encode()).digest()[:8], "little") >> 1


def make_generator(name: str, seed: int, device: torch.device) -> torch.Generator:
    """Returns a component's generator. Different names give different streams, also for equal seeds."""
    return torch.Generator("cpu" if device.type == "meta" else device).manual_seed(mix_seed(name, seed))


def load_generator(generator: torch.Generator, state: Tensor) -> None:
    """Restores a generator's state, which may have been saved on another type of device."""
    state = state.cpu()
    if state.shape == generator.get_state().shape:
        generator.set_state(state)
    else:  # CPU and CUDA generators are different algorithms: continue with a stream derived from the saved one.
        generator.manual_seed(mix_seed(state.numpy().tobytes().hex(), 0))


def seed_global_streams(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def global_streams(device: torch.device) -> dict[str, Any]:
    """Returns the states of the generators that simulators draw from: Python's, numpy's and torch's."""
    algorithm, keys, *rest = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": [algorithm, np.asarray(keys).tolist(), *rest],
        "cpu": torch.get_rng_state(),
    }
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def load_global_streams(state: dict[str, Any], device: torch.device) -> None:
    """Restores the states that `global_streams` returned."""
    random.setstate(state["python"])
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda":
        load_generator(torch.cuda.default_generators[device.index], state.get("cuda", state["cpu"]))


@contextmanager
def forked_rng(device: torch.device) -> Iterator[None]:
    """Restores torch's global generators after the block."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    states = [(generator, generator.get_state()) for generator in generators]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the global CPU generator for the block, and restores it afterwards. For building modules."""
    with forked_rng(torch.device("cpu")):
        torch.default_generator.manual_seed(seed)
        yield
