"""Turns functions that take no arguments into graphs, and checks that the graphs do what the functions do.

Such a function changes buffers in place. Eager mode calls it and the other modes record it, so there is one code path.

The "emulated" mode needs no GPU: it records the ATen calls and replays those, under the rules of a CUDA graph.
The emulator cannot see compiled kernels, so with `compile` it runs them once and replays the uncompiled ops.
"""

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
_COMPARED_RUNS = 2  # More than one, so that state which is not carried from run to run shows.
_SUSPECT_RECAPTURES = 3  # So many in a row draw a warning.
_uncompiled_depth = 0  # Not thread-local: on a GPU, backward passes run in autograd's thread.


@dataclass
class Graph:
    """A function, what replays it, and statistics. In eager mode, `replay` is the function itself."""

    function: Callable[[], None]
    replay: Callable[[], None]
    ops: int = 0  # the ATen calls in one run
    capture_seconds: float = 0.0
    launches: int = 0

    def __call__(self) -> None:
        self.launches += 1
        self.replay()


def _name_of(function: Callable[[], None]) -> str:
    return function.__name__.lstrip("_")


def resolve_execution(execution: str, device: torch.device) -> str:
    """Returns the checked execution mode. "auto" means CUDA graphs on a GPU, and eager elsewhere."""
    check_choice("execution", execution, EXECUTIONS)
    if execution == "cuda_graph" and device.type != "cuda":
        raise UsageError(
            f"execution=cuda_graph needs a GPU, and the device is {device}. Use execution=emulated or eager."
        )
    if execution == "auto":
        return "cuda_graph" if device.type == "cuda" else "eager"
    return execution


class Executor:
    """Captures and launches the graphs of one component.

    `on_fake_batch` says that the warm-up runs on a fake batch, and so does not see what the first launch will.
    """

    _not_captured = ("graphs", "_fingerprint", "_recaptures", "_calls")  # what a fingerprint skips

    def __init__(self, execution: str, device: torch.device, compile: bool, on_fake_batch: bool = False) -> None:
        check_flag("compile", compile)
        self.mode = resolve_execution(execution, device)
        self.device = device
        self.graphs: dict[str, Graph] = {}
        self.compile = compile
        self._on_fake_batch = on_fake_batch
        self._recaptures = 0
        self._cuda = CudaCapturer(device) if self.mode == "cuda_graph" else None
        self._fingerprint: Fingerprint | None = None
        self.checks_every = 1  # `ensure` compares the fingerprint once in so many calls.
        self._calls = 0  # of `ensure`

    @property
    def captures(self) -> bool:
        return self.mode != "eager"

    def ensure(self, functions: Callable[[], list[Callable[[], None]]], *watched: object) -> None:
        """Captures `functions()`, unless that was done and the fingerprint of `watched` is unchanged.

        `watched` are the objects whose tensors and settings the functions use.
        """
        self._calls += 1
        if self._fingerprint is not None:
            if self._calls % self.checks_every:
                return
            if not self.captures:
                return
            current = fingerprint(watched)
            if self._fingerprint == current:
                self._recaptures = 0
                return
            self._recaptures += 1
            if self._recaptures == _SUSPECT_RECAPTURES:
                logging.getLogger("isaac_collect").warning(
                    "Graphs are captured again and again, which is slow, since `%s` keeps changing. Keep it in a "
                    "tensor, and change that in place.",
                    first_change(self._fingerprint, current),
                )
        self.invalidate()
        if self._cuda:
            self._cuda.new_pool()
        for function in functions():
            name = _name_of(function)
            if self.captures:
                self.graphs[name] = self._capture(name, function, watched)
            else:
                self.graphs[name] = Graph(function, replay=function)
        self._fingerprint = fingerprint(watched) if self.captures else []

    def run(self, function: Callable[[], None]) -> None:
        """Launches the graph of one of the functions that `ensure` has captured."""
        self.graphs[_name_of(function)]()

    def invalidate(self) -> None:
        """Drops the graphs, so that the next `ensure` captures them again."""
        self._fingerprint = None
        self.graphs.clear()

    @unfused()
    def _capture(self, name: str, function: Callable[[], None], watched: object) -> Graph:
        """Returns the checked graph of `function`, and leaves tensors and generators as they were.

        The first call may set things up. The second and third must run the same ops on the same tensors, and the third
        must change no Python value. Then the graph is built, and its results are compared with the function's.
        """
        cuda = self._cuda
        started = time.perf_counter()
        journal = Journal(self.device)
        try:
            with uncompiled():
                first_call = FirstCall(function, journal)  # Unchecked: a real capture also allows set-up there.
                with journal:
                    second_call = Recording(function, replayable=False)
                python_state = PythonState(watched)
                with journal:
                    recording = Recording(function, replayable=cuda is None)
                journal.undo()
                second_call.check_same(recording)
                python_state.check_unchanged_by(function)
                first_call.settle(name, recording.older_storages, recording.writes, self._on_fake_batch)
            if cuda:
                recording.check_device(self.device)
                forget_autograd_nodes(recording.parameters)
                replay = cuda.capture(function, journal.generators, journal.undo)
                _check_replay(name, function, replay, journal)
            else:
                replay = recording.replay
                with uncompiled():
                    _check_replay(name, function, replay, journal)
                if self.compile:
                    function()  # The emulator cannot see compiled kernels, but this shows that they build and run.
        except AssertionError as error:
            if "capturable=True" not in str(error):
                raise
            raise CaptureError(f"torch refuses an optimizer with capturable=True on a CPU. {USE_FUSED}.") from error
        finally:
            journal.undo()
        return Graph(function, replay, len(recording), time.perf_counter() - started)


def _check_replay(name: str, function: Callable[[], None], replay: Callable[[], None], journal: Journal) -> None:
    """Raises unless the replay and the function, run from the same state, write the same values."""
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
    """Makes the functions from `compiled` run uncompiled for the length of the block."""
    global _uncompiled_depth
    _uncompiled_depth += 1
    try:
        yield
    finally:
        _uncompiled_depth -= 1


def is_fused() -> bool:
    """True while this code is being traced for Inductor. Exporters trace too, so they run within `uncompiled`."""
    return torch.compiler.is_compiling() and not _uncompiled_depth


def compiled(function: Any, enabled: bool) -> Callable[..., Any]:
    """Compiles a function or method for fixed shapes. Under a dispatch mode it runs uncompiled, to show each op."""
    if not enabled:
        return function
    # Dynamo stops compiling a code object after eight variants, so each caller gets a separate copy.
    plain = getattr(function, "__func__", function)
    copy: Any = FunctionType(plain.__code__.replace(), plain.__globals__, None, plain.__defaults__, plain.__closure__)
    if plain is not function:
        copy = MethodType(copy, function.__self__)
    compiled_function = torch.compile(copy, dynamic=False)

    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling() or _uncompiled_depth or torch._C._len_torch_dispatch_stack():
            return function(*args)
        return compiled_function(*args)

    return call
