"""The torch calls of one Python call, in their order. Running them again works out every shape anew.

A "fixed" tensor is older than the call and stays where it is, so it is a constant of the tape. Every other tensor has
a `Slot`, and so has every number that may change.
"""

import operator
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isaac_collect.graphs.journal import storage_id
from isaac_collect.graphs.step.device.nodes import Behaviour, Node, position_among
from isaac_collect.graphs.step.device.watcher import Watcher
from isaac_collect.graphs.step.proof import Proof
from isaac_collect.graphs.step.python.guards import Guards, layout
from isaac_collect.graphs.step.python.trusted import TENSORS, is_dense, is_script
from isaac_collect.graphs.step.symbols import Slot, leaves, mapped, new_symbol, plain, sequence_like
from isaac_collect.utils.errors import CaptureError

# Whether these give back their input, or another tensor, may follow from a count.
_COPY_IF_THEY_MUST = ("contiguous", "flatten", "ravel", "to", "sum_to_size", "atleast_1d", "atleast_2d", "atleast_3d")


def _keeping(position: int | None, result: Tensor) -> int | None:
    """Returns the position. As an argument of a check, `result` lasts for the path on which it is a new tensor."""
    return position


class Progress(NamedTuple):
    """How far a replay got before it met a new branch: the nodes that have run, and the results that Python needs."""

    nodes: Sequence[Node]
    values: dict[str, Any]


class Tape:
    """Makes each call that is added, and keeps it as a node. Its methods must be called unwatched.

    The calls in `done` are not made again. Python is handed their results, and so catches up with the replay.
    """

    def __init__(self, proof: Proof, guards: Guards, device: torch.device, done: Progress) -> None:
        self.nodes: list[Node] = []
        self.device = device
        self.dropped: dict[str, int] = {}  # for each result that Python has let go of, the number of nodes by then
        self.unread: dict[int, Callable[[], None]] = {}  # for each symbol that is still on the device, what reads it
        self.unseen_state: list[str] = []  # what its calls read beside their arguments, as a TorchScript module does
        self._proof = proof
        self._guards = guards
        self._slots: dict[int, tuple[Slot, Any]] = {}  # by id, with the symbol or a weak reference to the tensor
        self._done = done
        proof.is_skipping = bool(done.nodes)

    def slot_of(self, value: Any) -> Slot | None:
        """Returns the slot of a tensor or a symbol, or None for a constant."""
        if id(value) in self.unread:
            self.unread.pop(id(value))()
        if id(value) in self._slots:
            return self._slots[id(value)][0]
        return self._guards.slots.get(id(value))

    def varies(self, x: Tensor) -> bool:
        """True if the tensor's shape may be another in a replay."""
        slot = self.slot_of(x)
        return slot is not None and slot.counts is not None

    def bind(self, value: Any, slot: Slot) -> None:
        """Gives a value its slot. The tape holds no tensor, so that it sees how long Python needs each."""
        key = id(value)

        def drop(_: Any) -> None:
            del self._slots[key]
            self.dropped[slot.name] = len(self.nodes)

        self.dropped.pop(slot.name, None)
        self._slots[key] = slot, (weakref.ref(value, drop) if type(value) in TENSORS else value)

    def add(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Adds a call, and returns its result with symbols for the numbers that may change."""
        return self._add(function, args, kwargs, cuts=False)

    def add_cut(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Like `add`, for a call that is never captured."""
        return self._add(function, args, kwargs, cuts=True)

    def check(self, function: Callable[..., Any], /, *args: Any) -> Any:
        """Adds a call whose result a replay must find again, and returns that result."""
        return self._as_check(self._append(function, args, {}, partial(function, *mapped(plain, args))))

    def _add(self, function: Callable[..., Any], args: tuple, kwargs: dict, cuts: bool) -> Any:
        inputs = leaves((args, kwargs), Tensor)
        call = partial(function, *mapped(plain, args), **mapped(plain, kwargs))
        result = self._append(function, args, kwargs, call, inputs, cuts)
        node = self.nodes[-1]
        slot = Slot(node.name, node.counts)
        if node.behaviour.cuts:  # Its result may have any shape, which makes a new count.
            slot = Slot(node.name, frozenset([node.name]), repeats=False)
        may_return_an_input = is_script(function) or getattr(function, "__name__", "") in _COPY_IF_THEY_MUST
        return self._tracked(result, slot, inputs, may_return_an_input)

    def _append(
        self, function: Any, args: tuple, kwargs: dict, call: Any, inputs: Sequence[Tensor] = (), cuts: bool = False
    ) -> Any:
        """Appends the node of `function(*args, **kwargs)`. `call` gives its result, unless it is skipped."""
        args, kwargs = mapped(self._argument, (args, kwargs))
        node = Node(f"t{len(self.nodes)}", function, args, kwargs, self._proof.place())
        if self._proof.is_skipping:
            result = self._skip(node)
        else:
            node.behaviour = Behaviour(cuts or not all(slot.repeats for slot in node.slots))
            result = self._run(node, call, inputs)
        self.nodes.append(node)
        self.dropped[node.name] = len(self.nodes)  # until `bind` says that Python has it
        self._proof.is_skipping = len(self.nodes) < len(self._done.nodes)
        return result

    def _argument(self, value: Any) -> Any:
        """Returns what stands for a value in a node."""
        slot = self.slot_of(value)
        if slot is not None:
            return slot
        return value.detach() if type(value) in TENSORS else plain(value)

    def _skip(self, node: Node) -> Any:
        done = self._done.nodes[len(self.nodes)]
        if done.text != node.text:
            raise CaptureError(
                f"{node.place.line} ran other ops than its replay had just run. Go back to the last checkpoint with "
                "step_graphs=false, and please report this."
            )
        node.behaviour = done.behaviour
        if node.name in self._done.values:
            return self._done.values.pop(node.name)
        return done.expected if done.is_check else done.behaviour.placeholder()

    def _run(self, node: Node, call: Callable[[], Any], inputs: Sequence[Tensor]) -> Any:
        """Makes the call, notes its behaviour, and ends the proof if a replay could not do the same."""
        name = getattr(node.function, "__name__", "a function")
        layouts = [layout(x) for x in inputs]
        try:
            with Watcher(self.device) as watcher:
                result = call()
        except Exception:
            self._proof.refuse(f"calls `{name}`, which raises an error")
            raise
        results = leaves(result, Tensor)
        new = [x for x in results if not any(x is older for older in inputs)]
        if watcher.has_gradients:
            self._proof.refuse(f"calls `{name}`, which computes with gradients")
        elif not all(map(self._is_ordinary, [*results, *watcher.written])) or any(map(self._guards.is_old, new)):
            self._proof.refuse(f"calls `{name}`, whose result is on the host, is sparse or is kept elsewhere")
        elif layouts != [layout(x) for x in inputs]:
            self._proof.refuse(f"calls `{name}`, which changes a tensor's shape or memory in place")
        elif name.endswith("_") and inputs and not name.endswith("__") and not watcher.launches:
            self._proof.refuse(f"calls `{name}`, which changes a tensor without an op")
        else:
            written = set(map(storage_id, watcher.written))
            node.behaviour.writes_an_input = any(storage_id(x) in written for x in self._guards.moving)
        node.behaviour.cuts |= watcher.needs_the_host
        node.behaviour.writes = bool(watcher.written)
        node.behaviour.launches = watcher.launches
        node.behaviour.makes_tensors = bool(new)
        node.behaviour.result_type = type(result)
        node.behaviour.returned_input = position_among(result, *inputs)
        node.behaviour.placeholder = self._placeholder(result)
        return result

    def _is_ordinary(self, x: Tensor) -> bool:
        return is_dense(x) and x.device.type == self.device.type

    def _placeholder(self, result: Any) -> Callable[[], Any]:
        if issubclass(type(result), Tensor) and self._is_ordinary(result):
            return partial(torch.empty_strided, result.shape, result.stride(), dtype=result.dtype, device=self.device)
        if isinstance(result, tuple | list):  # Its elements have nodes of their own.
            return partial(list, [None] * len(result))
        return type(None)

    def _tracked(self, result: Any, slot: Slot, inputs: list[Tensor], may_return_an_input: bool) -> Any:
        """Gives the last node's result its slot, and returns what Python gets."""
        behaviour = self.nodes[-1].behaviour
        returned = behaviour.returned_input
        may_return_an_input |= returned is not None and not behaviour.writes  # as `dropout` does with no rows
        if may_return_an_input and slot.counts is not None and behaviour.result_type in TENSORS:
            # Identity does not survive a cut, so it is worked out beside the call, and checked apart.
            returned = self._append(position_among, (slot, *inputs), {}, lambda: behaviour.returned_input)
            position = Slot(self.nodes[-1].name, slot.counts)
            returned = self._as_check(self._append(_keeping, (position, slot), {}, lambda: returned))
        if returned is not None:
            return inputs[returned]
        if issubclass(type(result), Tensor):
            if slot.counts and result.dim() == 0:  # such as a mean, which must not tie what follows to the count
                slot = Slot(slot.name, frozenset())
            self.bind(result, Slot(slot.name, slot.counts))
        elif type(result) in (int, float) and slot.counts is not None:
            result = new_symbol(result)
            self.bind(result, slot)
        elif issubclass(behaviour.result_type, tuple | list):
            return sequence_like(behaviour.result_type, self._elements(result, slot, inputs, may_return_an_input))
        elif result is not None:
            self._as_check(result)
        return result

    def _elements(self, sequence: Any, slot: Slot, inputs: list[Tensor], may_return_an_input: bool) -> list[Any]:
        """Gives each element of a result a node of its own. How many there are may follow from a count."""
        length = len(sequence)
        if slot.counts is not None:
            length = self._as_check(self._append(len, (slot,), {}, partial(len, sequence)))
        elements = []
        for i in range(length):
            element = self._append(operator.getitem, (slot, i), {}, partial(operator.getitem, sequence, i), inputs)
            element_slot = Slot(self.nodes[-1].name, slot.counts, slot.repeats)
            elements.append(self._tracked(element, element_slot, inputs, may_return_an_input))
        return elements

    def _as_check(self, result: Any) -> Any:
        """Makes a check of the last node, whose result this is."""
        self.nodes[-1].is_check = True
        self.nodes[-1].expected = result
        return result
