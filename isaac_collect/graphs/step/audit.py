"""Checks a replay against the plain code, which is the function itself, on the same state."""

from itertools import zip_longest

import torch
from torch import Tensor

from isaac_collect.graphs.journal import storage_id
from isaac_collect.graphs.step.device.graph import Graph
from isaac_collect.graphs.step.proof import Place, Refusal
from isaac_collect.graphs.step.recording import Recording

_ROUNDING = 1e-4  # the relative and the absolute tolerance
_FLIPPED_SHARE = 0.01  # This share may differ, since compiled kernels' rounding can tip a comparison.


class Audit:
    """Compares a variant's replay with a plain call. The replay runs first and is undone. The plain call is real."""

    def __init__(self, recording: Recording) -> None:
        tape = recording.tape
        self._kernels = tape.kernels
        self._constants = recording.effects.constants
        self._last_write = tape.last_write
        self._outputs = [storage_id(x) for x in recording.effects.outputs]

    def try_replay(self, graph: Graph, tensors: list[Tensor]) -> None:
        """Runs the graph, keeps its results and the generators' states, and undoes it."""
        self._live = graph.live_storages(tensors)
        with graph.undone(tensors):
            self._found = [*graph(tensors), *(x.clone() for x in self._live)]
            self._streams = [generator.get_state() for generator in graph.generators]

    def mismatch(self, graph: Graph, plain: Recording) -> Refusal | None:
        """Returns the first difference between the tried replay and the `plain` call after it, or None."""
        found = self._found
        self._found = []
        live = self._live
        self._live = []
        if plain.proof.refusal:  # Its tape stops early, so nothing can be compared. A signal handler can cause that.
            return None
        for recorded, current in zip_longest(self._kernels, plain.tape.kernels):
            if recorded is None or current is None or recorded.text != current.text:
                return Refusal("its ops are others", (current or recorded).place)
        last_line = Place(None, self._kernels[-1].place.line if self._kernels else "")  # A path may have no ops.
        if self._constants != plain.effects.constants or len(self._outputs) != len(plain.effects.outputs):
            return Refusal("it leaves other Python values behind", last_line)
        expected = [*plain.effects.outputs, *live]
        storages = [*self._outputs, *graph.written]
        wrong = [storage for storage, a, b in zip(storages, found, expected) if not _agree(a, b, graph.is_compiled)]
        if wrong:  # The wrong storage whose last write came first is nearest to the cause.
            first = min(self._last_write.get(storage, 0) for storage in wrong)
            return Refusal("its values are others", self._kernels[first].place)
        if not all(torch.equal(a, generator.get_state()) for a, generator in zip(self._streams, graph.generators)):
            return Refusal("it draws other random numbers", last_line)
        return None


def _agree(found: Tensor, expected: Tensor, is_compiled: bool) -> bool:
    """True if two results are equal, up to the rounding that a GPU or compiled kernels bring."""
    if found.shape != expected.shape:
        return False
    is_rounded = is_compiled or found.is_cuda  # Some CUDA kernels add in no fixed order.
    tolerance = _ROUNDING if is_rounded and found.is_floating_point() else 0.0
    differing = int((~torch.isclose(found, expected, tolerance, tolerance, equal_nan=True)).sum())
    if is_compiled and found.numel() > 1:
        return differing <= _FLIPPED_SHARE * found.numel() + 1
    return differing == 0
