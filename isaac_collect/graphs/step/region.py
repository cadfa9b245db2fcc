"""Decides for each call of a function whether it is replayed, recorded, audited or run as it is."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from isaac_collect.graphs.cuda import CudaCapturer
from isaac_collect.graphs.step.audit import Audit
from isaac_collect.graphs.step.device.graph import Graph
from isaac_collect.graphs.step.proof import Place, Refusal
from isaac_collect.graphs.step.python import hooks
from isaac_collect.graphs.step.python.guards import Line
from isaac_collect.graphs.step.recording import Program, Recording
from isaac_collect.utils.errors import CaptureError

_MAX_VARIANTS = 16  # per region, such as one for each position of a ring buffer
_MAX_RECORDINGS = 24  # A region gives up when it has spent this budget. Replays earn it back.
_REPLAYS_PER_RECORDING = 200  # So many replays earn one recording, which is about what it costs.
_MAX_REFUSALS = 2  # in a row, since the first may come from a cache that is being filled
_MIN_KERNELS = 2  # With fewer, a graph would save no launch.
_EARLY_AUDITS = (1, 16, 512)  # A variant is audited on these calls after its capture,
_AUDIT_INTERVAL = 4096  # and then once in so many.


@dataclass
class Backend:
    """Where and how the graphs of all regions run."""

    device: torch.device
    cuda: CudaCapturer | None  # Without it, graphs are emulated.
    compile: bool


class Variant:
    """One recorded path through the function: its guards and effects, its graph, and its audit."""

    def __init__(self, recording: Recording, backend: Backend) -> None:
        self.program = Program(recording)
        self.graph = Graph(recording, backend.cuda, backend.compile)
        self.audit = Audit(recording)
        self.kernels = len(recording.tape.kernels)
        self.calls = 0

    @property
    def is_due_for_an_audit(self) -> bool:
        return self.calls in _EARLY_AUDITS or self.calls % _AUDIT_INTERVAL == 0


class Region:
    """A function that is called again and again, with the variants that have been recorded of it.

    A call replays the newest variant whose guards pass, or else records a new one. Once `refusal` or
    `has_too_few_kernels` is set, every call runs as plain code. So does a call within another's recording.

    `terms` returns the names of the task's terms, for `Recording`.
    """

    def __init__(self, name: str, backend: Backend, terms: Callable[[], Mapping[int, str]] = dict) -> None:
        self.name = name
        self.variants: list[Variant] = []
        self.refusal: Refusal | None = None
        self.has_too_few_kernels = False
        self.counts = Counter[str]()  # of "calls" and "replays"
        self.backend = backend
        self._terms = terms
        self._recordings_left: float = _MAX_RECORDINGS
        self._refusals = 0

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.counts["calls"] += 1
        is_first = self.counts["calls"] == 1  # The first call may create lazy state.
        if self.refusal or self.has_too_few_kernels or is_first or getattr(hooks.active, "tracer", None):
            return function(*args, **kwargs)
        failures = []
        for variant in self.variants:
            program = variant.program.start(function, args, kwargs)
            try:
                tensors = next(program)  # runs the guards
            except Exception as error:  # A guard may also find an attribute or an entry gone.
                failures.append(variant.program.failed_guard(error))
                continue
            if not self._can_run(variant, tensors):
                continue
            variant.calls += 1
            if variant.is_due_for_an_audit:
                return self._audit(variant, tensors, function, args, kwargs)
            self.counts["replays"] += 1
            self._recordings_left = min(self._recordings_left + 1 / _REPLAYS_PER_RECORDING, _MAX_RECORDINGS)
            return program.send(variant.graph(tensors))  # runs the graph, and then the effects
        if self.refusal or self._recordings_left < 1:
            self._give_up(self.refusal or _refusal_for_failed_guards(failures))
            return function(*args, **kwargs)
        return self._add_variant(self._record(function, args, kwargs))

    def _can_run(self, variant: Variant, tensors: list[Tensor]) -> bool:
        """True if the variant's graph fits these tensors. It captures the graph first if that is needed."""
        graph = variant.graph
        if not graph.fits(tensors) or not graph.branches_match(tensors):
            return False
        if not graph.is_captured:
            variant.calls = 0
            try:
                graph.capture(tensors)
            except CaptureError as error:
                self._give_up(Refusal(str(error).partition("\n")[0], Place(None, "")))
        return graph.is_captured

    def _record(self, function: Callable[..., Any], args: tuple, kwargs: dict) -> Recording:
        return Recording(function, args, kwargs, self.backend.device, self._terms())

    def _add_variant(self, recording: Recording) -> Any:
        """Keeps the recording as a variant if it can be replayed and is worth it. Returns the call's result."""
        self._recordings_left -= 1
        if recording.proof.refusal:
            self._refusals += 1
            if self._refusals == _MAX_REFUSALS or self._recordings_left < 1:
                self._give_up(recording.proof.refusal)
            return recording.result
        self._refusals = 0
        if len(recording.tape.kernels) < _MIN_KERNELS and not self.variants:
            self.has_too_few_kernels = True
        else:
            variant = Variant(recording, self.backend)
            if recording.proof.refusal is None:  # Finishing the tape can still refuse.
                self.variants = [variant, *self.variants][:_MAX_VARIANTS]
        return recording.result

    def _audit(self, variant: Variant, tensors: list[Tensor], function: Any, args: tuple, kwargs: dict) -> Any:
        """Runs the plain code and returns its result. Raises if a replay on the same state gives another."""
        variant.audit.try_replay(variant.graph, tensors)
        plain = self._record(function, args, kwargs)
        mismatch = variant.audit.mismatch(variant.graph, plain)
        if mismatch:
            self._give_up(mismatch)
            raise CaptureError(
                f"The graph of {mismatch.place.term or self.name} does not match its plain code at "
                f"{mismatch.place.line}: {mismatch.reason}. The steps since its last check may be wrong. Go back to "
                "an earlier checkpoint with step_graphs=false, and please report this."
            )
        if plain.proof.refusal:
            self.variants.remove(variant)
        return plain.result

    def _give_up(self, refusal: Refusal) -> None:
        self.refusal = refusal
        self.variants = []


def _refusal_for_failed_guards(failures: list[Line]) -> Refusal:
    """Returns why a region has used up its recordings. `failures` has each variant's failed guard, newest first."""
    if not failures:
        return Refusal("reads a tensor whose place in memory keeps changing", Place(None, ""))
    newest = failures[0]
    return Refusal(f"reads `{newest.what}`, which keeps changing", newest.place)
