"""The first half of a replay, as Python source: it reads again all that the recorded call has read.

A "guard" is one such check. Each object that is older than the call gets a variable (`v3`), so that another object
that holds the same will do as well. Names with `c` are constants, kept from the recording:

    v3 = v2.cfg
    if not (type(v3) is c5): raise Changed
    if not ((x := v3.weight) is c6 or same(x, c6)): raise Changed
"""

import keyword
import operator
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from isaac_collect.graphs.step.proof import Place, Proof
from isaac_collect.graphs.step.python.trusted import DICTS, TENSORS, is_constant, is_known_by_identity


class Changed(Exception):
    """Raised by a guard that fails. The line of its traceback tells which one."""


class Line(NamedTuple):
    """One line of the guards' source, with what it reads, in words, and where the recorded call read it."""

    source: str
    what: str
    place: Place


def same(a: Any, b: Any) -> bool:
    """True if two constants are equal. It tells 1 from 1.0 and 0.0 from -0.0, and takes NaN for itself."""
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    return type(a) is type(b) and repr(a) == repr(b)


def facts(x: Tensor) -> tuple:
    """Returns what must stay the same about a tensor that the call reads."""
    return x.shape, x.stride(), x.dtype, x.device, x.requires_grad


def is_method(value: Any) -> bool:
    """True for a bound method, whether it is written in Python or in C."""
    if type(value) is BuiltinMethodType:
        return not isinstance(value.__self__, ModuleType | None)
    return type(value) is MethodType


class Guards:
    """The source lines that check that a new call would read what the recorded call has read."""

    def __init__(self, proof: Proof) -> None:
        self.lines: list[Line] = []
        self.namespace: dict[str, Any] = {"Changed": Changed, "same": same, "facts": facts}
        self.tensors: dict[str, Tensor] = {}  # by variable. Their addresses are the graph's concern.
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
        return id(value) in self._variables or is_known_by_identity(value)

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
            self.lines.append(self._proof.unwatched(Line, source, what, self._proof.place()))

    def read(self, source: str, what: str, value: Any) -> None:
        """Guards that the expression `source`, which has given `value`, gives the like of it again."""
        if source in self._checked:
            if not (is_constant(value) or is_method(value) or self.is_old(value)):
                self._proof.refuse(f"reads `{what}`, which gives another object each time")
            return
        self._checked.add(source)
        if is_constant(value):
            name = self.constant(value)
            self.check(f"(x := {source}) is {name} or same(x, {name})", what)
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
        if type(value) in TENSORS:
            self.tensors[variable] = value
            self.check(f"facts({variable}) == {self.constant(self._proof.unwatched(facts, value))}", what)

    def attribute(self, owner: Any, name: str, value: Any) -> None:
        """Guards the read of `owner.name`, which has given `value`."""
        if name.isidentifier() and not keyword.iskeyword(name):
            source = f"{self.name_of(owner)}.{name}"
        else:
            source = f"getattr({self.name_of(owner)}, {name!r})"
        self.read(source, name, value)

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
