"""The first half of a replay, as Python source: it reads again all that the recorded call has read.

A "guard" is one such check. Each object that is older than the call gets a variable (`v3`), so that another object
that holds the same will do as well. Names with `c` are constants, kept from the recording:

    v3 = v2.cfg
    if not (type(v3) is c5): raise Changed
    if not ((x := v3.weight) is c6 or same(x, c6)): raise Changed

A number that keeps changing is a "counter" (`n1`). It is not compared, but computed with, here and on the tape.
"""

import keyword
import operator
import re
from collections.abc import Callable
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isaac_collect.graphs.step.proof import Place, Proof, made_quietly
from isaac_collect.graphs.step.python.history import History
from isaac_collect.graphs.step.python.library import Library
from isaac_collect.graphs.step.python.trusted import DICTS, is_constant, is_dense, is_known_by_identity
from isaac_collect.graphs.step.symbols import Slot, new_symbol, plain

_VARIABLE = re.compile(r"\b[vn]\d+\b")


class Changed(Exception):
    """Raised by a guard that fails. The line of its traceback tells which one."""


class Line(NamedTuple):
    """One line of the guards' source, with what it reads, in words, and where the recorded call read it."""

    source: str
    what: str
    place: Place


def same(a: Any, b: Any) -> bool:
    """True if two constants are equal. It tells 1 from 1.0 and 0.0 from -0.0, and takes NaN for itself."""
    a = plain(a)
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    return type(a) is type(b) and repr(a) == repr(b)


def layout(x: Tensor) -> tuple:
    """Returns a tensor's memory. Tensors with the same layout can stand for each other."""
    return x.data_ptr(), x.shape, x.stride(), x.dtype


# What must stay the same about a tensor, as source: one that is fixed, one that moves, and one whose size changes too
_FIXED = "({x}.data_ptr(), {x}.shape, {x}.stride(), {x}.dtype, {x}.requires_grad)"
_MOVING = "({x}.device, {x}.shape, {x}.stride(), {x}.dtype, {x}.requires_grad)"
_RESIZING = "({x}.device, {x}.layout, {x}.ndim, {x}.dtype, {x}.requires_grad)"


def is_method(value: Any) -> bool:
    """True for a bound method, whether it is written in Python or in C."""
    if type(value) is BuiltinMethodType:
        return not issubclass(type(value.__self__), ModuleType | None)
    return type(value) is MethodType


class Guards:
    """The source lines that check that a new call would read what the recorded call has read."""

    def __init__(self, proof: Proof, history: History, device: torch.device, library: type[Library]) -> None:
        self.lines: list[Line] = []
        self.namespace: dict[str, Any] = {"Changed": Changed, "same": same}
        self.library = library
        self.slots: dict[int, Slot] = {}  # of each counter and each tensor that moves, by id
        self.counters: list[str] = []
        self.moving: list[Tensor] = []
        self.tensor_inputs: dict[str, str] = {}  # the source of each tensor that has a slot, by the slot's name
        self.origins: dict[str, str] = {}  # for each variable, the chain of reads that leads to it
        self.fixed_origins: set[str] = set()  # of the numbers and tensors that are taken not to change
        self._counter_names: dict[str, str] = {}  # what each counter is called in messages
        self._history = history
        self._device = device
        self._computed: dict[str, Any] = {}  # each counter, and each input that is made of one, by its source
        self._proof = proof
        self._variables: dict[int, str] = {}  # each old object's variable, by the object's id
        self._held: list[Any] = []  # so that no other object can take one of those ids
        self._checked: set[str] = set()  # the lines and expressions so far, so that none is added twice
        self._guarded_containers: set[int] = set()  # those whose whole content is guarded

    def constant(self, value: Any) -> str:
        """Puts `value` into the program's namespace, and returns its name there."""
        name = f"c{id(value)}"
        self.namespace[name] = value
        return name

    def is_old(self, value: Any) -> bool:
        """True if `value` is older than the call. An object that no read has led to was made by the call."""
        return id(value) in self._variables or is_known_by_identity(value) or self.library.is_handle(value)

    def has_reached(self, function: Any) -> bool:
        """True if a function is known to be older than the call. `is_old` is true for every function."""
        return f"c{id(function)}" in self.namespace

    def name_of(self, value: Any) -> str:
        """Returns the variable or the constant that stands for `value` in the source."""
        return self._variables.get(id(value)) or self.constant(value)

    def check(self, condition: str, what: str) -> None:
        """Adds a guard that `condition` holds. `what` names its subject in messages."""
        self._add(f"if not ({condition}): raise Changed", what)

    def _add(self, source: str, what: str) -> None:
        if source not in self._checked:
            self._checked.add(source)
            self.lines.append(made_quietly(Line, source, what, self._proof.place()))

    def read(self, source: str, what: str, value: Any) -> None:
        """Guards that the expression `source`, which has given `value`, gives the like of it again."""
        value = plain(value)
        if source in self._checked:
            if not (is_constant(value) or is_method(value) or self.is_old(value)):
                self._proof.refuse(f"reads `{what}`, which gives another object each time")
            return
        self._checked.add(source)
        if is_constant(value):
            name = self.constant(value)
            self.check(f"(x := {source}) is {name} or same(x, {name})", what)
        elif self.library.is_handle(value):
            name = self.constant(value)
            self.check(f"(x := {source}) is {name} or {self.constant(self.library.is_same)}({name}, x)", what)
        elif is_method(value):
            self._read_method(source, what, value)
        elif self.is_old(value):
            self.check(f"{source} is {self.name_of(value)}", what)
        else:
            self._read_object(source, what, value)

    def _read_method(self, source: str, what: str, method: Any) -> None:
        """Guards a bound method by its parts, since each read makes a new method object."""
        part = "__func__" if type(method) is MethodType else "__name__"
        for name in (part, "__self__"):
            self.read(f"{source}.{name}", what, getattr(method, name))

    def _read_object(self, source: str, what: str, value: Any) -> None:
        """Gives an object a variable, which marks it as old, and guards its type. Later reads guard its content."""
        variable = f"v{len(self._variables)}"
        self._variables[id(value)] = variable
        self._held.append(value)
        self._add(f"{variable} = {source}", what)
        self.check(f"type({variable}) is {self.constant(type(value))}", what)
        self.origins[variable] = self._origin(source)
        if issubclass(type(value), Tensor):
            with torch._C.DisableTorchFunction():
                self._proof.unwatched(self._read_tensor, variable, source, what, value)
        elif issubclass(type(value), str):  # Its text is no attribute.
            self.check(f"{variable} is {self.constant(value)}", what)

    def _origin(self, source: str) -> str:
        return str(hash(_VARIABLE.sub(lambda match: self.origins.get(match[0], match[0]), source)))

    def _is_changing(self, origin: str, value: Any) -> bool:
        if self._history.is_changing(origin, value, self._proof.is_skipping):
            return True
        self.fixed_origins.add(origin)
        return False

    def _read_tensor(self, variable: str, source: str, what: str, x: Tensor) -> None:
        """Guards a tensor's layout, but for the parts of it that keep changing. Its data is read anew by the graph."""
        if not is_dense(x):
            return self._proof.refuse(f"reads `{what}`, which is a sparse tensor or a subclass of one")
        origin = self.origins[variable]
        is_env_ids = source.startswith(("args", "kwargs")) and x.dim() == 1 and x.dtype in (torch.int32, torch.int64)
        resizes = is_env_ids or self._is_changing(f"{origin} shape", (x.shape, x.stride()))
        facts = _FIXED
        if x.device.type == self._device.type and (resizes or self._is_changing(origin, x.data_ptr())):
            facts = _RESIZING if resizes else _MOVING
            self.slots[id(x)] = Slot(variable, frozenset([variable]) if resizes else None)
            self.tensor_inputs[variable] = variable
            self.moving.append(x)
        self.check(f"{facts.format(x=variable)} == {self.constant(eval(facts.format(x='x')))}", what)

    def read_or_count(self, source: str, what: str, value: Any) -> Any:
        """Like `read`, and returns the value. For a number that keeps changing it returns a symbol."""
        value = plain(value)
        if type(value) in (int, float) and self._is_changing(self._origin(source), value):
            return self._proof.unwatched(self._counter, source, what, value, repeats=False)
        self.read(source, what, value)
        return value

    def _counter(self, source: str, what: str, value: float, repeats: bool) -> Any:
        if source not in self._computed:
            name = f"n{len(self.counters)}"
            self.counters.append(name)
            self.origins[name] = self._origin(source)
            self._counter_names[name] = what
            self.check(f"type({name} := {source}) is {type(value).__name__}", what)
            symbol = self._computed[source] = new_symbol(value)
            self.slots[id(symbol)] = Slot(name, frozenset(["counters"]), repeats, is_counter=True)
        return self._computed[source]

    def _call_source(self, function: Callable[..., Any], args: tuple) -> tuple[str, str]:
        """Returns the source of a call on counters and constants, and the first counter's name for messages."""
        slots = [self.slots.get(id(x)) for x in args]
        names = [slot.name if slot else self.constant(plain(x)) for slot, x in zip(slots, args)]
        what = next(self._counter_names[slot.name] for slot in slots if slot)
        return f"{self.constant(function)}({', '.join(names)})", what

    def computed(self, function: Callable[..., Any], numbers: tuple, repeats: bool) -> Any:
        """Returns `function(*numbers)` as a counter. Any result but a number must be the same in a replay."""
        source, what = self._call_source(function, numbers)
        try:
            value = function(*map(plain, numbers))
        except Exception:
            self._proof.refuse(f"computes with `{what}`, which raises an error")
            raise
        if type(value) in (int, float):
            return self._counter(source, what, value, repeats)
        self.read(source, what, value)
        return value

    def computed_input(self, function: Callable[..., Tensor], *args: Any) -> Tensor:
        """Returns a tensor that a replay makes from a counter, once its guards have passed."""
        source, _ = self._call_source(function, args)
        if source not in self._computed:
            name = f"input{len(self._computed)}"
            x = self._computed[source] = function(*map(plain, args))
            self.slots[id(x)] = Slot(name)
            self.tensor_inputs[name] = source
            self.origins[name] = self._origin(source)
        return self._computed[source]

    def pin(self, counter: Slot, value: float) -> None:
        self.read(counter.name, self._counter_names[counter.name], value)

    def attribute(self, owner: Any, name: str, value: Any) -> None:
        """Guards the read of `owner.name`, which has given `value`."""
        self.read(self.attribute_source(owner, name), name, value)

    def attribute_source(self, owner: Any, name: str) -> str:
        if name.isidentifier() and not keyword.iskeyword(name):
            return f"{self.name_of(owner)}.{name}"
        return f"getattr({self.name_of(owner)}, {name!r})"

    def entry(self, table: Any, key: Any, needs_value: bool = True) -> None:
        """Guards one key of an old dict or a namespace. Without `needs_value`, only whether the key is there."""
        if id(table) in self._guarded_containers:
            return
        owner = self.name_of(table)
        name = repr(key) if type(key) is str else self.constant(key)
        if key not in table:
            self.check(f"{name} not in {owner}", str(key))
        elif needs_value:
            self.read(f"{owner}[{name}]", str(key), table[key])
        else:
            self.check(f"{name} in {owner}", str(key))

    def contents(self, container: Any, content: Any) -> None:
        """Guards all of a container. `content` is what it held before the call."""
        if id(container) in self._guarded_containers:
            return
        self._guarded_containers.add(id(container))
        owner = self.name_of(container)
        what = f"the content of a {type(container).__name__}"
        parts = {f"tuple({owner})": tuple(content)}
        if type(container) in DICTS:
            parts[f"tuple({owner}.values())"] = tuple(content.values())
        for source, elements in parts.items():
            self.read(source, what, elements)
            if is_constant(elements):
                continue
            variable = self.name_of(elements)
            self.check(f"len({variable}) == {len(elements)}", what)
            for position, element in enumerate(elements):
                self.read(f"{variable}[{position}]", what, element)

    def finish(self) -> None:
        """Guards that distinct objects are still distinct, since the code may compare them, or write to one."""
        ids = ", ".join(f"id({variable})" for variable in self._variables.values())
        self.check(f"len({{{ids}}}) == {len(self._variables)}", "which objects are the same")
