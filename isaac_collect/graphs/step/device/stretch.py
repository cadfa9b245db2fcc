"""A stretch of a tape between two cuts. It keeps a graph for each "key": its inputs' addresses, shapes and numbers.

It runs op by op at the first sight of a key, and is captured at the second.
"""

import operator
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import _disable_current_modes

from isaac_collect.graphs.cuda import CudaCapturer
from isaac_collect.graphs.journal import Journal, storage_id
from isaac_collect.graphs.rules import unfused
from isaac_collect.graphs.step.audit import Outcome, late_mismatch
from isaac_collect.graphs.step.device.homes import Homes
from isaac_collect.graphs.step.proof import Place, Refusal
from isaac_collect.graphs.step.python.library import Library
from isaac_collect.utils.errors import CaptureError

MAX_GRAPHS = 2048  # of one env. Beyond that, the half that has been launched least is dropped.
AUDIT_INTERVAL = 4096  # A graph is compared with its ops at its capture, and then once in so many launches.
_AUDIT_TRIES = 8


@dataclass
class Backend:
    """Where and how the graphs of all regions run, and what they share."""

    device: torch.device
    cuda: CudaCapturer | None  # Without it, graphs are emulated.
    compile: bool
    library: type[Library] = Library
    drops_small_parts: bool = False  # whether a part that gains less than its guards cost runs as it is
    is_frozen: bool = False  # While the profiler measures, nothing is captured or audited.
    launch: Callable[[Callable[[], Any]], Any] = operator.call  # launches a graph. The profiler puts its own here.
    sightings_needed: int = 2
    stretches: WeakSet["Stretch"] = field(default_factory=WeakSet)

    @property
    def num_graphs(self) -> int:
        return sum(len(stretch.graphs) for stretch in self.stretches)

    def make_room(self) -> None:
        """Keeps the graphs within `MAX_GRAPHS`. Each time that some must go, a new one has to be seen more often."""
        if self.num_graphs < MAX_GRAPHS:
            return
        graphs = [(stretch, key) for stretch in self.stretches for key in stretch.graphs]
        graphs.sort(key=lambda x: x[0].graphs[x[1]].launches)
        for stretch, key in graphs[: len(graphs) // 2]:
            del stretch.graphs[key]
        self.sightings_needed *= 2


@dataclass(slots=True)
class _Captured:
    launch: Callable[[], Any]
    outputs: tuple  # the numbers, and the views into homes, that each launch stands for
    launches: int = 0


class Ops(NamedTuple):
    """A stretch's calls, as the generated `function(*fixed, *inputs)`, which returns its outputs."""

    function: Callable[..., tuple]
    fixed: tuple[Tensor, ...]
    home_names: tuple[Hashable, ...]  # one for each output
    place: Place
    can_be_fused: bool


def _key(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape, value.stride(), value.dtype
    if isinstance(value, tuple | list):
        return tuple(map(_key, value))
    return repr(value)  # It tells 1 from 1.0, and 0.0 from -0.0.


class Stretch:
    """Runs its ops, as a graph where it has one. `give_up` is told if a graph cannot be trusted."""

    def __init__(self, ops: Ops, homes: Homes, backend: Backend, give_up: Callable[[Refusal], None]) -> None:
        self.ops = ops
        self.graphs: dict[Hashable, _Captured] = {}
        self.fused: Callable[..., tuple] | None = None
        self._homes = homes
        self._backend = backend
        self._give_up = give_up
        self._sightings = Counter[Hashable]()
        backend.stretches.add(self)

    def __call__(self, *inputs: Any) -> tuple:
        key = tuple(map(_key, inputs))
        graph = self.graphs.get(key)
        if graph is None:
            return self._without_graph(key, inputs)
        graph.launches += 1
        if graph.launches % AUDIT_INTERVAL == 0 and not self._backend.is_frozen:
            return self._audit(graph, inputs)
        self._backend.launch(graph.launch)
        return graph.outputs

    def _run(self, function: Callable[..., tuple], inputs: tuple) -> tuple:
        results = function(*self.ops.fixed, *inputs)
        return self._homes.carry(results, self.ops.home_names, (self.ops.fixed, inputs))

    def _run_op_by_op(self, inputs: tuple) -> tuple:
        with unfused() if self._backend.cuda else nullcontext():  # as in a graph
            return self._run(self.ops.function, inputs)

    def _without_graph(self, key: Hashable, inputs: tuple) -> tuple:
        if self._sightings[key] + 1 >= self._backend.sightings_needed and not self._backend.is_frozen:
            return self._capture(key, inputs)
        outputs = self._run_op_by_op(inputs)
        if len(self._sightings) > MAX_GRAPHS:
            self._sightings.clear()
        self._sightings[key] += 1  # only now, since a key at which a check misses must never be captured
        return outputs

    def _capture(self, key: Hashable, inputs: tuple) -> tuple:
        """Runs the ops and undoes them. Then it captures and launches the graph, which must give the same."""
        cuda = self._backend.cuda
        del self._sightings[key]
        self._backend.make_room()
        journal = Journal(self._backend.device)
        with _disable_current_modes(), cuda.on_its_stream() if cuda else nullcontext():
            try:
                expected = self._try_ops(inputs, journal)
                graph = self._new_graph(inputs, journal)
                graph.launch()
                mismatch = expected.mismatch(Outcome(graph.outputs, journal), self.fused is not None)
            except CaptureError as error:
                mismatch = f"cannot be captured: {error.__cause__ or error}".partition("\n")[0]
            except torch.OutOfMemoryError:
                mismatch = "needs more memory for its capture than is free"
            if mismatch:
                journal.undo()
                self._give_up(Refusal(mismatch, self.ops.place))
                return self._run_op_by_op(inputs)
        self.graphs[key] = graph
        return graph.outputs

    def _try_ops(self, inputs: tuple, journal: Journal) -> Outcome:
        """Returns what the ops give, and undoes them."""
        with journal, unfused():
            results = self.ops.function(*self.ops.fixed, *inputs)
        outcome = Outcome(results, journal)
        journal.undo()
        return outcome

    def _new_graph(self, inputs: tuple, journal: Journal) -> _Captured:
        if self._backend.compile and self.ops.can_be_fused:
            self.ops = self.ops._replace(can_be_fused=False)  # One try is enough.
            self.fused = self._fuse(inputs, journal)
        run = partial(self._run, self.fused or self.ops.function, inputs)
        if self._backend.cuda is None or self.fused:  # This also makes the homes of fused results.
            outputs = run()
            journal.undo()
        if self._backend.cuda is None:
            return _Captured(_disable_current_modes()(run), outputs)  # As with a CUDA graph, no mode sees its ops.
        with unfused():
            return _Captured(*self._backend.cuda.capture_quickly(run, journal.generators))

    def _fuse(self, inputs: tuple, journal: Journal) -> Callable[..., tuple] | None:
        """Returns the ops compiled, or None if a written tensor overlaps another. Inductor takes them to be apart."""
        tensors = [*self.ops.fixed, *inputs]
        spans = [(x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()) for x in tensors]
        for x, (start, size) in zip(tensors, spans):
            overlapping = [other for other, length in spans if other < start + size and start < other + length]
            if storage_id(x) in journal.saved and len(overlapping) > 1:
                return None
        options: Any = {"fallback_random": True}  # A seed must give the same numbers as in plain code.
        try:
            with unfused():
                module = make_fx(self.ops.function)(*tensors)
            module.to(self._backend.device)  # A number that is assigned to a slice has become a tensor on the host.
            fused: Any = torch.compile(module, dynamic=False, options=options)
            journal.undo()
            fused(*tensors)  # compiles
        except Exception:  # It stays a graph of its own ops, and `report()` counts it as not compiled.
            return None
        finally:
            journal.undo()
        return fused.__call__

    def _audit(self, graph: _Captured, inputs: tuple) -> tuple:
        """Launches a graph that has been in use, and raises if its ops keep giving something else.

        Some CUDA kernels give another result on each run, as a write to one index from two rows does. So a mismatch
        counts only if it comes back on every try, while the ops agree with themselves.
        """
        journal = Journal(self._backend.device)
        first = None
        for _ in range(_AUDIT_TRIES):
            journal.undo()
            expected = self._try_ops(inputs, journal)
            first = first or expected
            graph.launch()
            mismatch = expected.mismatch(Outcome(graph.outputs, journal), self.fused is not None)
            if mismatch is None or first.mismatch(expected, is_compiled=False):
                return graph.outputs
        raise late_mismatch(Refusal(str(mismatch), self.ops.place))
