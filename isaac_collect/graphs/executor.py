"""Turns functions that take no arguments into graphs, and proves that the graphs do what the functions do."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from isaac_collect.errors import CaptureError, UsageError, check_choice, check_flag
from isaac_collect.graphs.compiler import uncompiled
from isaac_collect.graphs.cuda import CudaCapturer
from isaac_collect.graphs.emulator import Recording
from isaac_collect.graphs.fingerprint import fingerprint
from isaac_collect.graphs.journal import Journal
from isaac_collect.graphs.saved import Saved

EXECUTIONS = ("auto", "eager", "cuda_graph", "emulated")
_COMPARED_RUNS = 2


@dataclass
class Graph:
    function: Callable[[], None]
    replay: Callable[[], None]
    ops: int = 0
    capture_seconds: float = 0.0
    launches: int = 0

    def __call__(self) -> None:
        self.launches += 1
        self.replay()


def in_turn(first: Callable[[], None], second: Callable[[], None]) -> Callable[[], None]:
    def both() -> None:
        first()
        second()

    return both


def resolve_execution(execution: str, device: torch.device) -> str:
    check_choice("execution", execution, EXECUTIONS)
    if execution == "cuda_graph" and device.type != "cuda":
        raise UsageError(
            f"execution=cuda_graph needs a GPU, and the device is {device}. Use execution=emulated or eager."
        )
    if execution == "auto":
        return "cuda_graph" if device.type == "cuda" else "eager"
    return execution


class Executor:
    """The graphs of one component."""

    def __init__(self, execution: str, device: torch.device, compile: bool) -> None:
        check_flag("compile", compile)
        self.mode = resolve_execution(execution, device)
        self.device = device
        self.graphs: dict[str, Graph] = {}
        self._compile = compile
        self._cuda = CudaCapturer(device) if self.mode == "cuda_graph" else None
        self._fingerprint: list | None = None

    @property
    def captures(self) -> bool:
        return self.mode != "eager"

    def ensure(self, functions: Callable[[], dict[str, Callable[[], None]]], *watched: object) -> None:
        """Capture `functions()`, unless that was done and nothing that graphs freeze about `watched` has changed."""
        if self._fingerprint is not None and (not self.captures or self._fingerprint == fingerprint(watched)):
            return
        self.invalidate()
        if cuda := self._cuda:
            cuda.new_pool()
        for name, function in functions().items():
            self.graphs[name] = self._capture(name, function, cuda) if self.captures else Graph(function, function)
        self._fingerprint = fingerprint(watched) if self.captures else []

    def invalidate(self) -> None:
        self._fingerprint = None
        self.graphs.clear()

    def _capture(self, name: str, function: Callable[[], None], cuda: CudaCapturer | None) -> Graph:
        started = time.perf_counter()
        journal = Journal(self.device)
        try:
            with uncompiled(), journal:
                function()  # Unchecked, since a real capture also allows set-up on the first call.
                first = Recording(function, replayable=False)
            journal.undo()
            with uncompiled(), journal:
                recording = Recording(function, replayable=cuda is None)
            journal.undo()
            first.check_same(recording)
            if cuda:
                recording.check_device(self.device)
                replay = cuda.capture(function, journal.generators, journal.undo)
                _compare(name, function, replay, journal)
            else:
                replay = recording.replay
                with uncompiled():
                    _compare(name, function, replay, journal)
                if self._compile:
                    function()  # The emulator cannot see compiled kernels, but this shows that they build and run.
        finally:
            journal.undo()
        return Graph(function, replay, len(recording), time.perf_counter() - started)


def _compare(name: str, function: Callable[[], None], replay: Callable[[], None], journal: Journal) -> None:
    outcomes = []
    for run in (function, replay):
        journal.undo()
        for _ in range(_COMPARED_RUNS):
            run()
        outcomes.append([saved.summary() for saved in journal.saved])
    journal.undo()
    for saved, eager, replayed in zip(journal.saved, *outcomes):
        if not _agree(saved, eager, replayed):
            raise CaptureError(
                f"Replaying the graph {name!r} does not give what running its code gives. The code depends on Python "
                "state (a counter, a random number, a branch) or rebinds a tensor. Keep state in tensors and change "
                "them in place, or use execution=eager."
            )


def _agree(saved: Saved, eager: Tensor, replayed: Tensor) -> bool:
    differs = (eager != replayed) & ((eager == eager) | (replayed == replayed))
    if not differs.any():
        return True
    if not saved.is_rounded:
        return False
    # Allow an error that is small beside what the runs changed.
    error = (eager - replayed)[differs].double().norm()
    return bool(error <= 1e-2 * (eager - saved.summary()).nan_to_num(0.0, 0.0, 0.0).double().norm())
