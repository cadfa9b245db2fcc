"""Where the time goes, measured without waiting for the device."""

import time
from collections import defaultdict, deque
from typing import Any

import torch

from isaac_collect.graphs import cuda


class Timer:
    """Sums time by name: the clock's on a CPU, the stream's on a GPU. The names also label profiler ranges."""

    def __init__(self, device: torch.device) -> None:
        self.enabled = False  # Nobody drains the timer of a collector that is used on its own.
        self._device, self._on_gpu = device, device.type == "cuda"
        self._marks: deque[tuple[str | None, Any]] = deque()  # what began, and when
        self._range: Any = None

    def switch(self, name: str | None) -> None:
        """End the running section, and begin `name`."""
        if self._range is not None:
            self._range = self._range.__exit__(None, None, None)
        if name and torch.autograd._profiler_enabled():
            self._range = torch.profiler.record_function(name).__enter__()
        if self.enabled:
            self._marks.append((name, cuda.mark(self._device) if self._on_gpu else time.perf_counter()))

    def drain(self) -> dict[str, float]:
        """Seconds since the last call. Work that the device has not finished counts towards the next one."""
        seconds: defaultdict[str, float] = defaultdict(float)
        while len(self._marks) > 1:
            (name, start), (_, end) = self._marks[0], self._marks[1]
            elapsed = cuda.seconds_between(start, end) if self._on_gpu else end - start
            if elapsed is None:
                break
            self._marks.popleft()
            if name:
                seconds[name] += elapsed
        return dict(seconds)
