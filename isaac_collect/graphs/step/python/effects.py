"""Generates the Python source that repeats a recorded call's side effects, and builds its result.

A replay stands in for the call. Its first half, the guards, checks that what the call read is unchanged. The graph
repeats the tensor operations. This is the second half: the writes to attributes and items, and the warnings.

An object is "old" if it existed before the call. Each new object that the call stored or returned is made anew, so
that nobody can tell a replay from the call.
"""

from types import FunctionType
from typing import Any

from torch import Tensor

from isaac_collect.graphs.journal import storage_id
from isaac_collect.graphs.step.python import trusted
from isaac_collect.graphs.step.python.tracer import Tracer
from isaac_collect.graphs.step.symbols import is_symbol, plain


class Effects:
    """The source lines that repeat a call's writes to old objects, and then yield its result."""

    def __init__(self, tracer: Tracer, tape: Any, result: Any) -> None:
        self.lines: list[str] = []
        self.outputs: list[str] = []  # the slots that the graph must return, which the source calls `new[i]`
        self.constants: list[str] = []  # the repr of each constant in the source, for an audit to compare
        self._tracer = tracer
        self._guards = tracer.guards
        self._proof = tracer.proof  # Its `refuse` notes why the call cannot be replayed, and does not raise.
        self._tape = tape
        self._made: dict[int, str] = {}  # the variable in the source for each new object, by id
        self._host_storages: set[int] = set()
        for owner, name, value in tracer.attributes.writes.values():
            setter = "type" if issubclass(type(owner), type) else "object"
            self.lines.append(f"{setter}.__setattr__({self._source(owner)}, {name!r}, {self._source(value)})")
        for owner, key, value in tracer.item_writes.values():
            self.lines.append(f"{self._source(owner)}[{self._source(key)}] = {self._source(value)}")
        self.lines += [f"{self._guards.constant(warn)}()" for warn in tracer.known_calls.warnings]
        self.lines.append(f"yield {self._source(result)}")

    def _source(self, value: Any) -> str:
        """Returns an expression for `value`. For a new object, it first adds the lines that make it."""
        if is_symbol(value):
            return self._symbol_source(value)
        if trusted.is_constant(value):
            self.constants.append(repr(value))
            return self._guards.constant(value)
        if self._guards.library.is_handle(value) and not self._tracer.library.can_be_left_behind(value):
            self._proof.refuse(f"leaves a new {type(value).__qualname__} behind, which we cannot make again")
        may_hold_new_things = type(value) is FunctionType and (value.__closure__ or value.__defaults__)
        if self._guards.is_old(value) and not may_hold_new_things:
            return self._guards.name_of(value)
        if id(value) not in self._made:
            self._made[id(value)] = f"m{len(self._made)}"
            self._make(self._made[id(value)], value)
        return self._made[id(value)]

    def _symbol_source(self, symbol: Any) -> str:
        if id(symbol) in self._tape.unread:
            self._tracer.torch_calls.read_items()
        slot = self._tape.slot_of(symbol)
        if slot is None:
            return self._source(plain(symbol))
        return slot.name if slot.is_counter else self._output(slot.name)

    def _output(self, name: str) -> str:
        if name not in self.outputs:
            self.outputs.append(name)
        return f"new[{self.outputs.index(name)}]"

    def _make(self, variable: str, value: Any) -> None:
        """Adds the lines that build a new object like `value` in `variable`."""
        class_name = self._guards.constant(type(value))
        if type(value) is Tensor:
            self.lines.append(f"{variable} = {self._tensor_source(value)}")
        elif type(value) in trusted.DICTS:
            self.lines.append(f"{variable} = {class_name}()")
            for key, x in value.items():
                self.lines.append(f"{variable}[{self._source(key)}] = {self._source(x)}")
        elif trusted.is_container(value):
            elements = ", ".join(map(self._source, value))
            is_namedtuple = hasattr(value, "_fields")
            build = f"{class_name}._make" if is_namedtuple else class_name
            self.lines.append(f"{variable} = {build}([{elements}])")
        elif _is_only_attributes(value):
            self.lines.append(f"{variable} = object.__new__({class_name})")
            for name, x in vars(value).items():
                self.lines.append(f"object.__setattr__({variable}, {name!r}, {self._source(x)})")
        else:
            self._proof.refuse(f"leaves a new {type(value).__qualname__} behind, which we cannot make again")

    def _tensor_source(self, x: Tensor) -> str:
        """Returns an expression for a new tensor object."""
        slot = self._tape.slot_of(x)
        if slot is not None:
            return self._output(slot.name)
        if x.device.type == self._tape.device.type:  # a library's view of its own memory
            return f"{self._guards.constant(x.detach())}.detach()"
        if storage_id(x) in self._host_storages:
            self._proof.refuse("leaves two views of a tensor behind that is on the host")
        self._host_storages.add(storage_id(x))
        return f"{self._guards.constant(x.clone())}.clone()"  # It was built from Python data alone.


def _is_only_attributes(value: Any) -> bool:
    """True if `object.__new__` and the attributes in `vars(value)` are enough to make it again."""
    cls = type(value)
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    has_dict = bool(cls.__dictoffset__)
    return cls.__new__ is object.__new__ and has_dict and not has_slots
