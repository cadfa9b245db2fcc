"""Turns functions that take no arguments into graphs, and proves that the graphs do what the functions do."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import torch

from isaac_collect.graphs.cuda import CudaCapturer, forget_autograd_nodes
from isaac_collect.graphs.emulator import Recording
from isaac_collect.graphs.fingerprint import Fingerprint, PythonState, fingerprint, first_change
from isaac_collect.graphs.journal import FirstCall, Journal
from isaac_collect.graphs.rules import USE_FUSED, unfused
from isaac_collect.utils.errors import CaptureError, UsageError, check_choice, check_flag

EXECUTIONS = ("auto", "eager", "cuda_graph", "emulated")
_COMPARED_RUNS = 2
_SUSPECT_RECAPTURES = 3  # in a row
_paused = 0  # Not thread-local: on a GPU, backward passes run in autograd's own thread.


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


def _name_of(function: Callable[[], None]) -> str:
    return function.__name__.lstrip("_")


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
    """The graphs of one component. With `made_up_data`, their warm-up does not see what their first launch will."""

    _not_captured = ("graphs", "_fingerprint", "_recaptures", "_calls")

    def __init__(self, execution: str, device: torch.device, compile: bool, made_up_data: bool = False) -> None:
        check_flag("compile", compile)
        self.mode = resolve_execution(execution, device)
        self.device = device
        self.graphs: dict[str, Graph] = {}
        self.compile = compile
        self._made_up_data = made_up_data
        self._recaptures = 0
        self._cuda = CudaCapturer(device) if self.mode == "cuda_graph" else None
        self._fingerprint: Fingerprint | None = None
        self.checks_every = 1
        self._calls = 0  # of `ensure`

    @property
    def captures(self) -> bool:
        return self.mode != "eager"

    def ensure(self, functions: Callable[[], list[Callable[[], None]]], *watched: object) -> None:
        """Capture `functions()`, unless that was done and nothing that graphs freeze about `watched` has changed."""
        self._calls += 1
        if self._fingerprint is not None:
            if self._calls % self.checks_every:
                return
            if not self.captures or self._fingerprint == (now := fingerprint(watched)):
                self._recaptures = 0
                return
            self._recaptures += 1
            if self._recaptures == _SUSPECT_RECAPTURES:
                logging.getLogger("isaac_collect").warning(
                    "Graphs are captured again and again, which is slow, since `%s` keeps changing. Keep it in a "
                    "tensor, and change that in place.",
                    first_change(self._fingerprint, now),
                )
        self.invalidate()
        if self._cuda:
            self._cuda.new_pool()
        for function in functions():
            name = _name_of(function)
            self.graphs[name] = self._capture(name, function, watched) if self.captures else Graph(function, function)
        self._fingerprint = fingerprint(watched) if self.captures else []

    def run(self, function: Callable[[], None]) -> None:
        """Launch the graph of one of the functions that `ensure` was given."""
        self.graphs[_name_of(function)]()

    def invalidate(self) -> None:
        self._fingerprint = None
        self.graphs.clear()

    @unfused()
    def _capture(self, name: str, function: Callable[[], None], watched: object) -> Graph:
        cuda = self._cuda
        started = time.perf_counter()
        journal = Journal(self.device)
        try:
            with uncompiled():
                first_call = FirstCall(function, journal)  # Unchecked: a real capture also allows set-up there.
                with journal:
                    second = Recording(function, replayable=False)
                python_state = PythonState(watched)
                with journal:
                    recording = Recording(function, replayable=cuda is None)
                journal.undo()
                second.check_same(recording)
                python_state.check_unchanged_by(function)
                first_call.settle(name, recording.older_storages, recording.writes, self._made_up_data)
            if cuda:
                recording.check_device(self.device)
                forget_autograd_nodes(recording.parameters)
                replay = cuda.capture(function, journal.generators, journal.undo)
                _compare(name, function, replay, journal)
            else:
                replay = recording.replay
                with uncompiled():
                    _compare(name, function, replay, journal)
                if self.compile:
                    function()  # The emulator cannot see compiled kernels, but this shows that they build and run.
        except AssertionError as error:
            if "capturable=True" not in str(error):
                raise
            raise CaptureError(f"torch refuses an optimizer with capturable=True on a CPU. {USE_FUSED}.") from error
        finally:
            journal.undo()
        return Graph(function, replay, len(recording), time.perf_counter() - started)


def _compare(name: str, function: Callable[[], None], replay: Callable[[], None], journal: Journal) -> None:
    outcomes = []
    for run in (function, replay):
        journal.undo()
        for _ in range(_COMPARED_RUNS):
            run()
        outcomes.append([saved.summary() for saved in journal.saved.values()])
    journal.undo()
    for saved, eager, replayed in zip(journal.saved.values(), *outcomes):
        if not saved.agree(eager, replayed):
            raise CaptureError(
                f"Replaying the graph {name!r} does not give what running its code gives. The code depends on Python "
                "state (a counter, a random number, a branch) or rebinds a tensor. Keep state in tensors and change "
                "them in place, or use execution=eager."
            )


@contextmanager
def uncompiled() -> Iterator[None]:
    global _paused
    _paused += 1
    try:
        yield
    finally:
        _paused -= 1


def is_fused() -> bool:
    """Whether this code is being traced for Inductor. Exporters trace too, so they run within `uncompiled`."""
    return torch.compiler.is_compiling() and not _paused


def compiled(function: Any, enabled: bool) -> Callable[..., Any]:
    """Compile a function or method for fixed shapes. Under a dispatch mode, which must see every op, run it as is."""
    if not enabled:
        return function
    # Dynamo stops compiling a code object after eight variants, so each user gets a copy of its own.
    plain = getattr(function, "__func__", function)
    copy: Any = FunctionType(plain.__code__.replace(), plain.__globals__, None, plain.__defaults__, plain.__closure__)
    fast = torch.compile(MethodType(copy, function.__self__) if plain is not function else copy, dynamic=False)

    def call(*args: Any) -> Any:
        as_is = torch.compiler.is_compiling() or _paused or torch._C._len_torch_dispatch_stack()
        return (function if as_is else fast)(*args)

    return call
