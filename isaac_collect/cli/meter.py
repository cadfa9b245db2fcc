"""Counts what the host launches and waits for, by the part of the program that it is in."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from isaac_collect.graphs.journal import storage_id
from isaac_collect.graphs.rules import caller, is_library
from isaac_collect.graphs.step.device.nodes import REPLAY_FILE
from isaac_collect.graphs.step.device.watcher import is_composite, is_kernel, waits
from isaac_collect.utils.devices import synchronize

aten = torch.ops.aten


def _is_not_the_tasks(file: str) -> bool:
    return is_library(file) or file in (__file__, REPLAY_FILE)


@dataclass
class Cost:
    """The kernel launches, GPU syncs and time of one part of the program."""

    launches: float = 0
    waits: float = 0
    seconds: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.launches + other.launches, self.waits + other.waits, self.seconds + other.seconds)


class Meter(TorchDispatchMode):
    """Counts launches and syncs from torch's ops, and so tells on a CPU what a GPU would do.

    It counts within its `with` block. That slows each op, so times are taken outside it, while `is_timing` is set.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.costs = defaultdict[str, Cost](Cost)  # without what the parts within each have cost
        self.waiting_lines = Counter[tuple[str, str]]()  # the syncs, by ("file:line", cause)
        self.is_timing = False
        self.part = ""
        self._device = device
        self._since = 0.0
        self._last_literal: torch.Tensor | None = None  # the latest tensor that was built from Python data

    def within(self, part: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `function`, and books its cost to `part`."""
        outer = self._switch(part)
        try:
            return function(*args, **kwargs)
        finally:
            self._switch(outer)

    def _switch(self, part: str) -> str:
        """Makes `part` the current one, and returns the previous one."""
        if self.is_timing:
            synchronize(self._device)
            now = time.perf_counter()
            if self.part:
                self.costs[self.part].seconds += now - self._since
            self._since = now
        previous = self.part
        self.part = part
        return previous

    def launch(self, count: int = 1) -> None:
        """Counts launches for the current part. Call it for a kernel that is not a torch op."""
        if not self.is_timing:
            self.costs[self.part].launches += count

    def note_launch(self, written: list[torch.Tensor]) -> None:
        """Counts a kernel of Warp's, or a call of the physics. See `journal.announce_launch`."""
        self.launch()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if is_composite(op):  # Run its decomposition under this mode, to count the ops within.
            with self:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        cause = self._sync_cause(op, args, kwargs)
        self.launch(bool(cause) or is_kernel(op))
        if cause:
            self.costs[self.part].waits += 1
            self.waiting_lines[caller(_is_not_the_tasks), cause] += 1
        return op(*args, **kwargs)

    def _sync_cause(self, op: Any, args: tuple, kwargs: dict) -> str | None:
        """Returns why this op would make the host wait for a GPU, or None."""
        if op is aten.lift_fresh.default:
            self._last_literal = args[0]
            return "uploads a list" if args[0].dim() else None
        # `x[index] = 1.0` uploads the number, unless the index is one mask.
        is_index_put = op is aten.index_put_.default
        if is_index_put and self._last_literal is not None and storage_id(args[2]) == storage_id(self._last_literal):
            is_a_mask = len(args[1]) == 1 and args[1][0].dtype == torch.bool
            return None if is_a_mask else "uploads a number"
        if waits(op, args, kwargs) or "linalg_eig" in op.name():
            return "reads from the device"
        return None
