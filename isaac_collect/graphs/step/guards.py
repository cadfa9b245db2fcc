"""The first half of a replay, as Python source: it reads again all that the recorded call has read.

Each object that is older than the call gets a variable, so that another object that holds the same will do as well:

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
from isaac_collect.graphs.step.trusted import DICTS, TENSORS, is_constant, is_known_by_identity


class Changed(Exception):
    """The line of its traceback tells which guard has failed."""


class Line(NamedTuple):
    source: str
    what: str
    place: Place


def same(a: Any, b: Any) -> bool:
    """For constants. It tells 1 from 1.0 and 0.0 from -0.0, and takes NaN for itself."""
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    return type(a) is type(b) and repr(a) == repr(b)


def facts(x: Tensor) -> tuple:
    return x.shape, x.stride(), x.dtype, x.device, x.requires_grad


def is_method(value: Any) -> bool:
    if type(value) is BuiltinMethodType:
        return not isinstance(value.__self__, ModuleType | None)
    return type(value) is MethodType


class Guards:
    def __init__(self, proof: Proof) -> None:
        self.lines: list[Line] = []
        self.namespace: dict[str, Any] = {"Changed": Changed, "same": same, "facts": facts}
        self.tensors: dict[str, Tensor] = {}  # by variable. Their addresses are the graph's concern.
        self._proof = proof
        self._variables: dict[int, str] = {}
        self._held: list[Any] = []  # so that no other object can take one of those ids
        self._checked: set[str] = set()
        self._whole: set[int] = set()  # the containers whose content is guarded

    def constant(self, value: Any) -> str:
        self.namespace[name := f"c{id(value)}"] = value
        return name

    def is_old(self, value: Any) -> bool:
        """An object that no read has led to was made by the call itself."""
        return id(value) in self._variables or is_known_by_identity(value)

    def has_reached(self, function: Any) -> bool:
        """A function always counts as old, and this tells whether it is known to be."""
        return f"c{id(function)}" in self.namespace

    def name_of(self, value: Any) -> str:
        return self._variables.get(id(value)) or self.constant(value)

    def check(self, condition: str, what: str) -> None:
        self._add(f"if not ({condition}): raise Changed", what)

    def _add(self, source: str, what: str) -> None:
        if source not in self._checked:
            self._checked.add(source)
            self.lines.append(self._proof.unwatched(Line, source, what, self._proof.place()))

    def read(self, source: str, what: str, value: Any) -> None:
        """The expression `source` has given `value`, and must give the like of it again."""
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
        part = "__func__" if type(method) is MethodType else "__name__"
        for name in (part, "__self__"):
            self.read(f"{source}.{name}", what, getattr(method, name))

    def _read_object(self, source: str, what: str, value: Any) -> None:
        self._variables[id(value)] = variable = f"v{len(self._variables)}"
        self._held.append(value)
        self._add(f"{variable} = {source}", what)
        self.check(f"type({variable}) is {self.constant(type(value))}", what)
        if type(value) in TENSORS:
            self.tensors[variable] = value
            self.check(f"facts({variable}) == {self.constant(self._proof.unwatched(facts, value))}", what)

    def attribute(self, owner: Any, name: str, value: Any) -> None:
        is_plain = name.isidentifier() and not keyword.iskeyword(name)
        source = f"{self.name_of(owner)}.{name}" if is_plain else f"getattr({self.name_of(owner)}, {name!r})"
        self.read(source, name, value)

    def entry(self, table: Any, key: Any, needs_value: bool = True) -> None:
        """For a dict that is old, or is a module's namespace."""
        if id(table) in self._whole:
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
        """`content` is what the container held before the call."""
        if id(container) in self._whole:
            return
        self._whole.add(id(container))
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
        """Two objects that were apart must still be, since the code may compare them, or write to one of them."""
        ids = ", ".join(f"id({variable})" for variable in self._variables.values())
        self.check(f"len({{{ids}}}) == {len(self._variables)}", "which objects are the same")
