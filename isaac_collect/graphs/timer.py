"""Where the time goes, measured without waiting for the device."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from isaac_collect.graphs import cuda


class Timer:
    """Sums time by name: the clock's on a CPU, the stream's on a GPU. The names also label profiler ranges."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._pending: deque[tuple[str, Any, Any]] = deque()

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        with torch.profiler.record_function(name) if torch.autograd._profiler_enabled() else nullcontext():
            if self._device.type == "cuda":
                mark = cuda.mark(self._device)
                yield
                self._pending.append((name, mark, cuda.mark(self._device)))
                self._settle()
            else:
                started = time.perf_counter()
                yield
                self._seconds[name] += time.perf_counter() - started

    def drain(self) -> dict[str, float]:
        """Seconds since the last call. Work that the device has not finished counts towards the next one."""
        self._settle()
        seconds, self._seconds = dict(self._seconds), defaultdict(float)
        return seconds

    def _settle(self) -> None:
        while self._pending and (seconds := cuda.seconds_between(*self._pending[0][1:])) is not None:
            self._seconds[self._pending.popleft()[0]] += seconds
