"""How a recording names its values. A `Slot` is a variable of the replay, and a `Symbol` is a number that has one.

A symbol is a real int or float, so the recorded call computes what the plain call does, also after a refusal. No use
of one goes unseen, since the tracer's hooks see every use of any value.
"""

import operator
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_MAX_DEPTH = 8  # how many containers deep symbols are taken out


class Symbol:
    """A number that may differ in a replay: a count of envs, a step counter, or a value read from the device."""

    __slots__ = ()

    def __reduce__(self) -> tuple:
        """Pickles as a plain number, in case a refused call has left it behind."""
        return type(plain(self)), (plain(self),)


class Int(Symbol, int):
    pass


class Float(Symbol, float):
    pass


@dataclass(frozen=True)
class Slot:
    """A variable of the replay.

    counts: the counts that its shape or number follows from. It is None if that is the same in every replay.
    repeats: for a number, whether it takes few values, so that a graph for each pays.
    is_counter: for a number, whether it follows from Python's state alone, so that the guards compute it.
    """

    name: str
    counts: frozenset[str] | None = None
    repeats: bool = True
    is_counter: bool = False


def new_symbol(number: float) -> Int | Float:
    return Float(number) if type(number) is float else Int(number)


def is_symbol(value: Any) -> bool:
    return type(value) is Int or type(value) is Float


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Returns the arguments or results of a torch call, with `function` applied to each leaf."""
    cls = type(tree)
    if cls is dict:
        return {name: mapped(function, part) for name, part in tree.items()}
    if cls is list:
        return [mapped(function, part) for part in tree]
    if issubclass(cls, tuple):
        return tuple(mapped(function, part) for part in tree)
    if cls is slice:
        return slice(*mapped(function, (tree.start, tree.stop, tree.step)))
    return function(tree)


def leaves(tree: Any, cls: Any = object) -> list[Any]:
    """Returns the leaves of that class."""
    found: list[Any] = []
    mapped(found.append, tree)
    return [leaf for leaf in found if issubclass(type(leaf), cls)]


def plain(value: Any) -> Any:
    """Returns the number for a symbol, and any other value as it is."""
    if type(value) is Int:
        return int(value)
    if type(value) is Float:
        return float(value)
    return value


def sequence_like(cls: Any, elements: list) -> Any:
    """Returns a list, a tuple, a named tuple or a `torch.Size` of these elements."""
    if hasattr(cls, "_make"):
        return cls._make(elements)
    return cls(elements)


def without_symbols(value: Any, is_new: Callable[[Any], bool] | None = None, depth: int = 0) -> Any:
    """Returns what a call has stored or returned, with plain numbers. Containers and new objects change in place."""
    cls = type(value)
    if is_symbol(value) or depth > _MAX_DEPTH:
        return plain(value)
    if cls is slice and leaves(value, Symbol):
        return mapped(plain, value)
    if issubclass(cls, tuple):
        elements = [without_symbols(x, is_new, depth + 1) for x in value]
        if any(map(operator.is_not, elements, value)):
            return sequence_like(cls, elements)
    elif cls in (list, dict, OrderedDict):
        for key, x in list(enumerate(value) if cls is list else value.items()):
            if (clean := without_symbols(x, is_new, depth + 1)) is not x:
                value[key] = clean
    elif is_new and cls.__dictoffset__ and is_new(value):
        without_symbols(vars(value), is_new, depth + 1)
    return value
