"""Decides for each call of a function whether it is replayed, recorded, audited or run as it is."""

from collections import Counter
from collections.abc import Callable, Generator, Mapping
from typing import Any

import torch

from isaac_collect.graphs.step.audit import late_mismatch, part_ways, tape_mismatch
from isaac_collect.graphs.step.device.graph import Shared, Stop
from isaac_collect.graphs.step.device.stretch import Backend
from isaac_collect.graphs.step.device.tape import Progress
from isaac_collect.graphs.step.proof import Refusal
from isaac_collect.graphs.step.python import hooks
from isaac_collect.graphs.step.python.guards import Line
from isaac_collect.graphs.step.python.history import History
from isaac_collect.graphs.step.recording import Call, Recording, Variant

_MAX_VARIANTS = 32  # per region
_MAX_WAYS = 10  # in which one check may go
_MAX_RECORDINGS = 40  # A region gives up when it has spent this budget. Replays earn it back.
_REPLAYS_PER_RECORDING = 200  # So many replays earn one recording, which is about what it costs.
_MAX_REFUSALS = 3  # in a row, since the first ones may come from caches that are being filled
_GUARDS_PER_LAUNCH = 200  # So many guards take about as long as one launch from Python.
_EARLY_AUDITS = (1, 512)  # A variant's tape is audited on these calls,
_AUDIT_INTERVAL = 4096  # and then once in so many.


class Region:
    """A function that is called again and again, with the variants that have been recorded of it.

    A call replays the first variant whose guards pass, or else records a new one. Once `refusal` is set, every call
    runs as plain code. So does a call within another's recording.

    `terms` returns the names of the task's terms, for `Recording`.
    """

    def __init__(self, name: str, backend: Backend, terms: Callable[[], Mapping[int, str]] = dict) -> None:
        self.name = name
        self.variants: list[Variant] = []
        self.refusal: Refusal | None = None
        self.counts = Counter[str]()  # of "calls", "replays" and "recordings"
        self.backend = backend
        self.shared = Shared(backend, self._give_up)
        self._terms = terms
        self._history = History()
        self._recordings_left: float = _MAX_RECORDINGS
        self._refusals = 0

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if hooks.is_recording():
            return function(*args, **kwargs)
        self.counts["calls"] += 1
        if self.refusal or self.counts["calls"] == 1:  # The first call may create lazy state.
            return function(*args, **kwargs)
        call = Call(function, args, kwargs)
        failed_guard = None
        for variant in self.variants:
            program = variant.start(function, args, kwargs)
            try:
                inputs = next(program)  # runs the guards
            except Exception as error:  # A guard may also find an attribute or an entry gone.
                failed_guard = failed_guard or variant.failed_guard(error)
                continue
            return self._replay(call, variant, program, inputs)
        if self._recordings_left < 1:
            self._give_up(_keeps_changing(failed_guard))
        if self.refusal or self.backend.is_frozen:
            return function(*args, **kwargs)
        return self._record_variant(call)

    def _replay(self, call: Call, variant: Variant, program: Generator[Any, Any, None], inputs: tuple) -> Any:
        """Runs a variant whose guards have passed. At a check that goes another way, it goes on in a sibling."""
        first = variant
        shared = self.shared
        shared.homes.begin()
        stop = Stop(0, {}, is_miss=False)
        while True:
            variant.calls += 1
            if not self.backend.is_frozen and (variant.calls in _EARLY_AUDITS or variant.calls % _AUDIT_INTERVAL == 0):
                return self._record_rest(call, variant, stop, shared, is_audit=True)
            outcome = self._run(variant, inputs, stop, shared)
            if not isinstance(outcome, Stop):
                break
            stop = outcome
            sibling = self._sibling(call, variant, stop)
            if sibling is None:
                return self._record_rest(call, variant, stop, shared, is_audit=False)
            variant, program, inputs = sibling
        self.counts["replays"] += 1
        self._recordings_left = min(self._recordings_left + 1 / _REPLAYS_PER_RECORDING, _MAX_RECORDINGS)
        variant.replays += 1
        if variant.replays > first.replays:  # The likeliest path is tried first.
            self.variants.sort(key=lambda x: x is not variant)
        return program.send(shared.homes.hand_over(outcome))  # runs the effects

    def _run(self, variant: Variant, inputs: tuple, stop: Stop, shared: Shared) -> list[Any] | Stop:
        """Runs a variant's graph, from where an earlier one has stopped."""
        tensors, numbers = inputs
        graph = variant.graph
        with torch.no_grad():
            borrowed = shared.homes.borrow(tensors, variant.origins, shared.fixed_addresses)
            shared.homes.must_copy_back |= graph.may_write_inputs
            return graph.run(stop.position, {**stop.values, **numbers, **dict(zip(variant.tensor_names, borrowed))})

    def _sibling(self, call: Call, variant: Variant, stop: Stop) -> tuple[Variant, Generator, tuple] | None:
        """Returns the variant that has taken the way of the missed check, if there is one and its guards pass."""
        if not stop.is_miss:
            return None
        position = stop.position - 1
        fork = variant.graph.prefixes[position]
        if fork not in self.shared.forks:
            self.shared.forks.add(fork)
            for other in self.variants:
                other.graph.cut()
        outcome = stop.values[variant.graph.nodes[position].name]
        for other in self.variants:
            graph = other.graph
            takes_that_way = (
                fork in graph.prefixes[position : stop.position] and graph.nodes[position].expected == outcome
            )
            if takes_that_way and (started := _started(other, call)):
                return other, *started
        return None

    def _record(self, call: Call, shared: Shared, done: Progress, may_learn: bool) -> Recording:
        self.counts["recordings"] += 1
        self._history.begin(self.counts["calls"], may_learn)
        recording = Recording(call, shared, self._history, self._terms(), done)
        # A variant that took a number or an address for fixed is outdated once that is known to change.
        self.variants = [x for x in self.variants if self._history.changing.isdisjoint(x.fixed_origins)]
        return recording

    def _record_variant(self, call: Call) -> Any:
        """Records a call that no variant's guards fit, and returns its result."""
        recording = self._record(call, self.shared, Progress((), {}), may_learn=True)
        self._add_variant(recording, position=0)
        return recording.result

    def _record_rest(self, call: Call, variant: Variant, stop: Stop, shared: Shared, is_audit: bool) -> Any:
        """Runs the call's Python, which skips the ops that have run. No effect has happened yet, so none is undone."""
        names = [name for name in stop.values if name.startswith("t")]
        done = dict(zip(names, shared.homes.hand_over([stop.values[name] for name in names])))
        stop.values.clear()
        nodes = variant.graph.nodes
        recording = self._record(call, shared, Progress(nodes[: stop.position], done), may_learn=not is_audit)
        if is_audit and recording.proof.refusal:  # Its tape stops early. A signal handler can cause that.
            self.variants = [x for x in self.variants if x is not variant]
            self._note_refusal(recording.proof.refusal)
        elif is_audit and not part_ways(nodes, recording.tape.nodes):
            self._audit(variant, recording)
        elif not is_audit:
            self._add_variant(recording, position=len(self.variants))
            self._check_fork(variant, stop.position - 1)
        return recording.result

    def _check_fork(self, variant: Variant, position: int) -> None:
        """Gives up at a check that goes a new way for each count, as `range(len(env_ids))` does."""
        fork = variant.graph.prefixes[position : position + 1]
        ways = {
            repr(x.graph.nodes[position].expected) for x in self.variants if x.graph.prefixes[position:][:1] == fork
        }
        if fork and len(ways) > _MAX_WAYS:
            self._give_up(Refusal("keeps taking new branches", variant.graph.nodes[position].place))

    def _audit(self, variant: Variant, recording: Recording) -> None:
        """Gives up if the new recording differs from the variant, and raises if the variant has been replayed."""
        effects = recording.effects
        has_same_effects = (variant.constants, variant.outputs) == (effects.constants, effects.outputs)
        mismatch = tape_mismatch(variant.graph.nodes, recording.tape.nodes, has_same_effects)
        if mismatch:
            self._give_up(mismatch)
            if variant.replays:
                raise late_mismatch(mismatch, self.name)

    def _add_variant(self, recording: Recording, position: int) -> None:
        """Keeps the recording as a variant if it can be replayed and is worth it."""
        self._recordings_left -= 1
        if recording.proof.refusal:
            return self._note_refusal(recording.proof.refusal)
        self._refusals = 0
        variant = Variant(recording, self.shared)
        is_first = not self.counts["replays"] and not self.variants
        if is_first and self.backend.drops_small_parts and not _pays(variant):
            self._give_up(Refusal("gains less than its guards cost", is_obstacle=False))
        elif self._recordings_left < 0:
            self._give_up(Refusal("has too many paths"))
        elif self.refusal is None and self._history.changing.isdisjoint(variant.fixed_origins):
            self.variants = self.variants[: _MAX_VARIANTS - 1]
            self.variants.insert(position, variant)
            self.shared.fixed_addresses = sorted(set().union(*(x.graph.fixed_addresses for x in self.variants)))

    def _note_refusal(self, refusal: Refusal) -> None:
        self._refusals += 1
        if self._refusals == _MAX_REFUSALS or self._recordings_left < 1:
            self._give_up(refusal)

    def _give_up(self, refusal: Refusal) -> None:
        self.refusal = refusal
        self.variants = []
        self.shared = Shared(self.backend, self._give_up)  # frees the homes


def _started(variant: Variant, call: Call) -> tuple[Generator, tuple] | None:
    """Returns the variant's program and its inputs, or None if a guard fails."""
    program = variant.start(*call)
    try:
        return program, next(program)
    except Exception:
        return None


def _pays(variant: Variant) -> bool:
    """True if a replay saves more launches than its copies and guards cost. A path with branches gets the benefit."""
    graph = variant.graph
    if any(node.is_check and (node.counts or node.behaviour.cuts) for node in graph.nodes):
        return True
    in_graphs = [graph.nodes[piece.start : piece.stop] for piece in graph.pieces if piece.stretch]
    saved = sum(node.host_cost for nodes in in_graphs for node in nodes) - len(in_graphs)
    copies = bool(variant.tensor_names) + bool(variant.outputs)
    return saved - copies > len(variant.guards) / _GUARDS_PER_LAUNCH


def _keeps_changing(guard: Line | None) -> Refusal:
    """Returns why a region has used up its recordings. `guard` is the one that has failed in its first variant."""
    if guard is None:
        return Refusal("reads something that keeps changing")
    return Refusal(f"reads `{guard.what}`, which keeps changing", guard.place)
