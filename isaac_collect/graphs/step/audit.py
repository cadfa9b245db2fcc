"""The two audits. A tape is compared with a new recording of the plain code, and a graph with the tape's ops."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from isaac_collect.graphs.journal import Journal
from isaac_collect.graphs.step.device.nodes import Node, position_among
from isaac_collect.graphs.step.proof import Place, Refusal
from isaac_collect.graphs.step.symbols import leaves
from isaac_collect.utils.errors import CaptureError

_ROUNDING = 1e-4  # the relative and the absolute tolerance
_FLIPPED_SHARE = 0.01  # This share may differ, since compiled kernels' rounding can tip a comparison.


def late_mismatch(mismatch: Refusal, name: str = "a part of the step") -> CaptureError:
    """Returns the error for a mismatch that was found after replays."""
    return CaptureError(
        f"The graph of {mismatch.place.term or name} does not match its plain code at {mismatch.place.line}: it "
        f"{mismatch.reason}. The steps since its last check may be wrong. Go back to an earlier checkpoint with "
        "step_graphs=false, and please report this."
    )


def part_ways(old: Sequence[Node], new: Sequence[Node]) -> bool:
    """True if two tapes are the same up to a check that has gone two ways."""
    for a, b in zip_longest(old, new):
        if a is None or b is None or a.text != b.text:
            # Only a call that has given back its input may have the check of that.
            return any(node.function is position_among for node in (a, b) if node)
        if a.expected != b.expected:
            return True
    return False


def tape_mismatch(old: Sequence[Node], new: Sequence[Node], has_same_effects: bool) -> Refusal | None:
    """Returns the first difference between two tapes that should be the same, or None."""
    for a, b in zip_longest(old, new):
        if a is None or b is None or a.text != b.text:
            return Refusal("runs other ops than were recorded", (b or a).place)
    if not has_same_effects:
        last_line = old[-1].place.line if old else ""
        return Refusal("leaves other Python values behind than were recorded", Place(None, last_line))
    return None


class Outcome:
    """What a run of a stretch has given: its results, all that the journal saw written, and the generators' states."""

    def __init__(self, results: Any, journal: Journal) -> None:
        self.tensors = [x.clone(memory_format=torch.contiguous_format) for x in leaves(results, Tensor)]
        self.tensors += [saved.summary() for saved in journal.saved.values()]
        self.streams = [generator.get_state() for generator in journal.generators]

    def mismatch(self, found: "Outcome", is_compiled: bool) -> str | None:
        """Returns how another run's outcome differs from this one, or None."""
        if not all(map(torch.equal, self.streams, found.streams)):
            return "draws other random numbers in a graph"
        if [x.shape for x in self.tensors] != [x.shape for x in found.tensors]:
            return "gives other shapes in a graph"
        if not self.tensors or torch.equal(self.bytes(), found.bytes()):  # One wait settles the usual case.
            return None
        if all(_agree(a, b, is_compiled) for a, b in zip(found.tensors, self.tensors)):
            return None
        return "gives other values in a graph"

    def bytes(self) -> Tensor:
        return torch.cat([x.as_strided((x.numel(),), (1,)).view(torch.uint8) for x in self.tensors])


def _agree(found: Tensor, expected: Tensor, is_compiled: bool) -> bool:
    """True if two results are equal, up to the rounding that a GPU or compiled kernels bring."""
    is_rounded = is_compiled or found.is_cuda  # Some CUDA kernels add in no fixed order.
    tolerance = _ROUNDING if is_rounded and found.is_floating_point() else 0.0
    differing = int((~torch.isclose(found, expected, tolerance, tolerance, equal_nan=True)).sum())
    if is_compiled and found.numel() > 1:
        return differing <= _FLIPPED_SHARE * found.numel() + 1
    return differing == 0
