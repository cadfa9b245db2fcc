"""Cuts a tape into stretches, and generates the source that runs them in turn.

A tape is cut at each call that needs the host, at each "fork" (a check that has gone both ways), and where another
count comes into use. Without that last cut, a stretch would need a graph for every combination of counts.
"""

import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from isaac_collect.graphs.step.device.homes import Homes
from isaac_collect.graphs.step.device.nodes import Described, Missed, Node, compile_function, describe
from isaac_collect.graphs.step.device.stretch import Backend, Ops, Stretch
from isaac_collect.graphs.step.device.tape import Tape
from isaac_collect.graphs.step.proof import Refusal
from isaac_collect.graphs.step.symbols import Slot, leaves


class Stop(NamedTuple):
    """Where a replay has left its tape: after a check that went another way, or before a call that raised."""

    position: int  # how many nodes have run
    values: dict[str, Any]
    is_miss: bool


class Shared:
    """What the graphs of one region share: their homes, their forks, and each stretch that they have in common."""

    def __init__(self, backend: Backend, give_up: Callable[[Refusal], None]) -> None:
        self.backend = backend
        self.give_up = give_up
        self.homes = Homes(backend.device)
        self.fixed_addresses: list[int] = []  # sorted. They are those of all variants, since a call may go on in any.
        self.forks: set[int] = set()  # each by the `Graph.prefixes` of its check
        self.stretches = WeakValueDictionary[Hashable, Stretch]()
        self.uploads: dict[Any, Tensor] = {}


class _Piece(NamedTuple):
    """A range of nodes. Without a stretch, they run as they are."""

    start: int
    stop: int
    stretch: Stretch | None = None
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()


class Graph:
    """Replays one tape. `outputs` names the values that Python needs at its end, and `modes` are torch's settings."""

    def __init__(self, tape: Tape, outputs: list[str], modes: Hashable, shared: Shared) -> None:
        self.nodes = tape.nodes
        self.prefixes = _prefixes(tape.nodes)
        self.fixed_addresses = {address for node in tape.nodes for address in _addresses_in(node)}
        # What a call writes may follow from a count, or from the data that it reads.
        self.may_write_inputs = any(
            node.behaviour.writes_an_input or node.behaviour.cuts or node.counts is not None for node in tape.nodes
        )
        self._outputs = outputs
        self._modes = modes, *tape.unseen_state
        self._shared = shared
        self._needed_until = _needed_until(tape, outputs)
        self._home_names = _home_names(tape.nodes)
        self.cut()

    def cut(self) -> None:
        """Cuts the tape, as must be done again after a new fork."""
        self.pieces = [self._piece(start, stop) for start, stop in self._ranges()]
        self._runners: dict[int, tuple[Any, list[tuple[_Piece, int]]]] = {}

    def _runs_as_it_is(self, position: int) -> bool:
        return self.nodes[position].behaviour.cuts or self.prefixes[position] in self._shared.forks

    def _ranges(self) -> Iterator[tuple[int, int]]:
        start = 0
        in_use = frozenset[str]()
        for position, node in enumerate(self.nodes):
            counts = node.counts or frozenset()
            has_another_count = bool(in_use) and not counts <= in_use
            is_beside_a_cut = position > 0 and (self._runs_as_it_is(position) or self._runs_as_it_is(position - 1))
            if has_another_count or is_beside_a_cut:
                yield start, position
                start = position
                in_use = frozenset()
            in_use |= counts
        if self.nodes:
            yield start, len(self.nodes)

    def _piece(self, start: int, stop: int) -> _Piece:
        """Returns the piece for a range of nodes. Its source names nothing outside it, so that tapes can share it."""
        nodes = self.nodes[start:stop]
        if self._runs_as_it_is(start) or not any(node.behaviour.launches for node in nodes):
            return _Piece(start, stop)
        made = {node.name: f"x{offset}" for offset, node in enumerate(nodes)}
        slots = {slot.name: slot for node in nodes for slot in node.slots if slot.name not in made}
        variables = made | {name: f"input{i}" for i, name in enumerate(slots)}
        constants: dict[str, tuple[str, Any]] = {}

        def name_of(value: Any) -> str:
            if type(value) is Slot:
                return variables[value.name]
            return constants.setdefault(describe(value), (f"c{len(constants)}", value))[0]

        lines = []
        for position, node in enumerate(nodes, start):
            # A capture's pool can use a result's memory again once it is deleted.
            freed = [made[x.name] for x in nodes if self._needed_until[x.name] == position + 1 and not x.is_check]
            lines.append(f"{made[node.name]} = {node.call_source(name_of)}")
            lines.append(node.check_source(name_of) if node.is_check else f"del [{', '.join(freed)}]")
        outputs = [name for name in made if self._needed_until[name] > stop]
        lines.append(f"return ({''.join(f'{made[name]}, ' for name in outputs)})")
        home_names = tuple(self._home_names[name] for name in outputs)
        identity = tuple(lines), tuple(constants), home_names, self._modes
        stretch = self._shared.stretches.get(identity)
        if stretch is None:
            namespace = dict(constants.values())
            fixed = {name: x for name, x in namespace.items() if isinstance(x, Tensor)}
            function = compile_function([*fixed, *(variables[name] for name in slots)], lines, namespace)
            has_fixed_shapes = all(node.counts is None and not node.is_check for node in nodes)
            is_all_torch = not any(isinstance(x, Described | torch.Generator) for x in namespace.values())
            ops = Ops(function, tuple(fixed.values()), home_names, nodes[0].place, has_fixed_shapes and is_all_torch)
            stretch = Stretch(ops, self._shared.homes, self._shared.backend, self._shared.give_up)
            self._shared.stretches[identity] = stretch
        return _Piece(start, stop, stretch, list(slots), outputs)

    def _runner(self, start: int) -> tuple[Any, list[tuple[_Piece, int]]]:
        """Returns the function that runs the tape from `start` on, and the piece and node of each of its lines."""
        namespace: dict[str, Any] = {"carry": self._shared.homes.carry}

        def name_of(value: Any) -> str:
            if type(value) is Slot:
                return value.name
            namespace[f"c{id(value)}"] = value
            return f"c{id(value)}"

        body = []
        for piece in (piece for piece in self.pieces if piece.start >= start):
            if piece.stretch:
                call = f"[{', '.join(piece.outputs)}] = {name_of(piece.stretch)}({', '.join(piece.inputs)})"
                body.append((call, piece, piece.start))
                continue
            for position in range(piece.start, piece.stop):
                body += [(line, piece, position) for line in self._lines_of(self.nodes[position], name_of)]
        rest = self.nodes[start:]
        needed = {*self._outputs, *(slot.name for node in rest for slot in node.slots)} - {x.name for x in rest}
        first_line = "; ".join(f"{name} = values[{name!r}]" for name in sorted(needed))
        lines = [first_line, *(line for line, _, _ in body), f"return [{', '.join(self._outputs)}]"]
        return compile_function(["values"], lines, namespace), [(piece, position) for _, piece, position in body]

    def _lines_of(self, node: Node, name_of: Callable[[Any], str]) -> list[str]:
        """Returns the source of a node that runs as it is."""
        call = node.call_source(name_of)
        if node.is_check:
            return [f"{node.name} = {call}", node.check_source(name_of)]
        if node.behaviour.launches and node.behaviour.makes_tensors:
            inputs = ", ".join(map(name_of, leaves((node.args, node.kwargs), Slot | Tensor)))
            return [f"[{node.name}] = carry(({call},), [{name_of(self._home_names[node.name])}], [{inputs}])"]
        return [f"{node.name} = {call}"]

    def run(self, start: int, values: dict[str, Any]) -> list[Any] | Stop:
        """Runs the tape from node `start` on. Returns its outputs, or where it has stopped."""
        if start not in self._runners:
            self._runners[start] = self._runner(start)
        runner, places = self._runners[start]
        try:
            return runner(values)
        except Exception as error:
            frames = {frame.f_code: (frame, number - 2) for frame, number in traceback.walk_tb(error.__traceback__)}
            frame, line = frames[runner.__code__]
            piece, position = places[line - 1]
            values = values | frame.f_locals
            del values["values"]
            if piece.stretch:
                if piece.stretch.ops.function.__code__ not in frames:  # not an error of the task's
                    raise
                frame, line = frames[piece.stretch.ops.function.__code__]
                position += line // 2
                values |= {f"t{piece.start + int(name[1:])}": x for name, x in frame.f_locals.items() if name[0] == "x"}
            is_miss = type(error) is Missed
            return Stop(position + is_miss, values, is_miss)


def _prefixes(nodes: Sequence[Node]) -> list[int]:
    """Returns for each node a hash of the tape up to it, without its own outcome."""
    prefixes = []
    so_far = 0
    for node in nodes:
        prefixes.append(hash((so_far, node.text)))
        so_far = hash((prefixes[-1], describe(node.expected)))
    return prefixes


def _addresses_in(node: Node) -> list[int]:
    return [x.data_ptr() for x in leaves((node.args, node.kwargs), Tensor)]


def _needed_until(tape: Tape, outputs: list[str]) -> dict[str, float]:
    """Returns for each result how many nodes have run when nothing can need it any more, on any path."""
    until: dict[str, float] = {node.name: tape.dropped.get(node.name, len(tape.nodes)) for node in tape.nodes}
    for count, node in enumerate(tape.nodes, 1):
        for slot in node.slots:
            until[slot.name] = max(until.get(slot.name, 0), count)
    return until | dict.fromkeys(outputs, torch.inf)


def _home_names(nodes: Sequence[Node]) -> dict[str, Hashable]:
    """Names each result's home after its line of source, so that it has the same address on every path."""
    seen = Counter[str]()
    names: dict[str, Hashable] = {}
    for node in nodes:
        seen[node.place.line] += 1
        names[node.name] = node.place.line, seen[node.place.line]
    return names
