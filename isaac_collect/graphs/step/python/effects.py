"""Generates the Python source that repeats a recorded call's side effects, and builds its result.

A replay stands in for the call. Its first half, the guards, checks that what the call read is unchanged. The graph
repeats the tensor operations. This is the second half: the writes to attributes and items.

An object is "old" if it existed before the call. Each new object that the call stored or returned is made anew, so
that nobody can tell a replay from the call.
"""

from types import FunctionType
from typing import Any

from torch import Tensor

from isaac_collect.graphs.journal import storage_id
from isaac_collect.graphs.step.device.tape import Tape, view_key
from isaac_collect.graphs.step.python import trusted
from isaac_collect.graphs.step.python.tracer import Tracer


class Effects:
    """The source lines that repeat a call's writes to old objects, and then yield its result."""

    def __init__(self, tracer: Tracer, tape: Tape, result: Any) -> None:
        self.lines: list[str] = []
        self.outputs: list[Tensor] = []  # the tensors that the graph must return, which the source calls `new[i]`
        self.constants: list[str] = []  # the repr of each constant in the source, for an audit to compare
        self._guards = tracer.guards
        self._proof = tracer.proof  # Its `refuse` notes why the call cannot be replayed, and does not raise.
        self._tape = tape
        self._made: dict[int, str] = {}  # the variable in the source for each new object, by id
        for owner, name, value in tracer.attribute_writes.values():
            self.lines.append(f"object.__setattr__({self._source(owner)}, {name!r}, {self._source(value)})")
        for owner, key, value in tracer.item_writes.values():
            self.lines.append(f"{self._source(owner)}[{self._source(key)}] = {self._source(value)}")
        self.lines.append(f"yield {self._source(result)}")

    def _source(self, value: Any) -> str:
        """Returns an expression for `value`. For a new object, it first adds the lines that make it."""
        if trusted.is_constant(value):
            self.constants.append(repr(value))
            return self._guards.constant(value)
        may_hold_new_things = isinstance(value, FunctionType) and (value.__closure__ or value.__defaults__)
        if self._guards.is_old(value) and not may_hold_new_things:
            return self._guards.name_of(value)
        if id(value) not in self._made:
            self._made[id(value)] = f"m{len(self._made)}"
            self._make(self._made[id(value)], value)
        return self._made[id(value)]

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
        """Returns an expression for a new tensor object: an output of the graph, or a view."""
        storage = storage_id(x)
        if storage not in self._tape.made:
            return self._view_of_old(x)
        base = self._tape.made[storage]
        if base.device.type != self._tape.device.type or base.dtype != x.dtype or base.storage_offset():
            self._proof.refuse("leaves a tensor behind that is on the host, or is a view as another type")
        output_storages = [storage_id(output) for output in self.outputs]
        if storage not in output_storages:  # Views of one storage share one output.
            self.outputs.append(base)
            output_storages.append(storage)
        output = f"new[{output_storages.index(storage)}]"
        if view_key(x) == view_key(base):
            return output
        return f"{output}.as_strided({_geometry(x)})"

    def _view_of_old(self, x: Tensor) -> str:
        """Returns an expression for a view into a storage that is older than the call."""
        for variable, read in self._guards.tensors.items():
            if storage_id(read) == storage_id(x):
                if read.dtype != x.dtype:
                    self._proof.refuse("leaves a view as another type behind")
                self._tape.node_of(read)  # Makes it an input of the graph, even if no operation has used it.
                return f"{variable}.as_strided({_geometry(x)})"
        return f"{self._guards.constant(x.detach())}.detach()"


def _geometry(x: Tensor) -> str:
    """Returns the arguments of `as_strided` that give this view, as source."""
    return f"{tuple(x.shape)}, {x.stride()}, {x.storage_offset()}"


def _is_only_attributes(value: Any) -> bool:
    """True if `object.__new__` and the attributes in `vars(value)` are enough to make it again."""
    cls = type(value)
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    has_dict = bool(cls.__dictoffset__)
    return cls.__new__ is object.__new__ and has_dict and not has_slots
