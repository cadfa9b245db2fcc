"""What a graph freezes about the objects it was captured from: addresses of tensors, and plain Python values.

From an object the search goes on to its attributes and its class, and from a user's function to its closure, its
defaults and the globals that it names. A class lists in `_not_captured` the attributes that need not be watched.
"""

import itertools
import numbers
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import cache, partial
from logging import Logger
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from isaac_collect.graphs.rules import is_library, refusal
from isaac_collect.utils.imports import package_of

Fingerprint = list[tuple[Any, Any]]  # a name, and what is frozen about its value
_MAX_DEPTH = 12  # of the search. The count starts again at each `nn.Module`.
_MAX_ITEMS = 4096  # A longer container is data, not settings.
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
# Their classes and globals are not searched.
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "tensordict", "gymnasium"}
_PLAIN = (bool, int, float, str, bytes, type(None), numbers.Number, np.generic, Enum, range, slice)
_LEAVES = (Tensor, np.ndarray, *_PLAIN)


def fingerprint(watched: object) -> Fingerprint:
    """Returns what a graph freezes about all that `watched` leads to. If it changes, the graph is stale."""
    return [(name, _frozen(value)) for name, value in _reachable(watched)]


def python_values(watched: object) -> Fingerprint:
    """Returns the fingerprint without tensors' addresses, since code may keep its latest result for inspection."""
    return [(name, None if isinstance(value, Tensor) else _frozen(value)) for name, value in _reachable(watched)]


def _frozen(value: Any) -> object:
    """Returns what a graph freezes about one value, in a form that `==` can compare."""
    if isinstance(value, Tensor):
        return value.data_ptr(), value.dtype, value.shape, value.requires_grad
    if isinstance(value, _PLAIN):
        return value if value == value else "nan"  # NaN would differ from itself.
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.size <= _MAX_ITEMS else id(value)
    return _identity(value)


def _reachable(watched: object) -> Iterator[tuple[Any, Any]]:
    """Yields (name, value) for all that `watched` leads to, breadth first, so that each has its shortest path."""
    seen: dict[int, object] = {}
    queue: deque[tuple[Any, Any, int]] = deque([("", watched, 0)])
    while queue:
        name, value, depth = queue.popleft()
        yield name, value
        if not isinstance(value, _LEAVES) and id(value) not in seen and depth < _MAX_DEPTH:
            seen[id(value)] = value
            depth = 1 if isinstance(value, nn.Module) else depth + 1
            for key, child in _children(value):
                child_name = key if isinstance(key, str) else name  # An element goes by its container's name.
                queue.append((child_name, child, depth))


def first_change(old: Fingerprint, new: Fingerprint) -> str:
    """Returns the name of the first value in which two fingerprints differ."""
    changes = (str(b[0]) for a, b in itertools.zip_longest(old, new, fillvalue=old[-1]) if a != b)
    return next(changes, "a container's length")


def _identity(value: object) -> object:
    """Returns what stands for code, a counter or a random generator. Other objects count only by their children."""
    if isinstance(value, FunctionType):
        return value.__code__
    if isinstance(value, itertools.count):
        return repr(value)
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if type(value) is random.Random:
        return value.getstate()
    if isinstance(value, type | BuiltinFunctionType | torch.dtype):
        return value
    return None


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    """Returns the (key, child) pairs that the search goes on to from `value`."""
    if isinstance(value, TensorDictBase):
        return value.items(True, True)  # the leaves, at any depth
    if isinstance(value, dict | list | tuple | deque | set | frozenset):
        if len(value) > _MAX_ITEMS:
            return []
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return list(items)
    if isinstance(value, partial):
        return [(0, value.func), *enumerate(value.args), *value.keywords.items()]
    if isinstance(value, MethodType):
        return enumerate([value.__self__, value.__func__])
    if isinstance(value, property):
        return [(0, value.fget)]
    if isinstance(value, staticmethod | classmethod):
        return [(0, value.__func__)]
    if isinstance(value, FunctionType):
        return _function_children(value)
    if isinstance(value, type):
        return [pair for cls in _watched_bases(value) for pair in _class_children(cls)]
    if isinstance(value, ModuleType | Logger):
        return []
    skipped = _MODULE_INTERNALS if isinstance(value, nn.Module) else getattr(type(value), "_not_captured", ())
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    attributes = slots | dict(getattr(value, "__dict__", {}))
    return [(0, type(value)), *((name, x) for name, x in attributes.items() if name not in skipped)]


@cache
def _watched_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if package_of(base.__module__) not in _LIBRARIES]


def _class_children(cls: type) -> list[tuple[str, Any]]:
    members = vars(cls).items()
    if package_of(cls.__module__) == "isaac_collect":  # Of our own classes, only constants may change, as a task's do.
        return [(name, x) for name, x in members if name.isupper()]
    return [(name, x) for name, x in members if name == "__call__" or not name.startswith(("__", "_abc_"))]


def _function_children(function: FunctionType) -> list[tuple[Any, Any]]:
    """Returns a function's closure, and for a user's function also its defaults, attributes and globals."""
    code = function.__code__
    scope = function.__globals__
    cells = zip(code.co_freevars, function.__closure__ or ())
    # Reading a cell whose variable is not yet assigned would raise. Its repr says "empty".
    found: list[tuple[Any, Any]] = [(name, cell.cell_contents) for name, cell in cells if "empty" not in repr(cell)]
    if package_of(scope.get("__name__")) in _LIBRARIES | {"isaac_collect"}:
        return found
    found += [
        *enumerate(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).items(),
        *vars(function).items(),
    ]
    found += [(name, scope[name]) for name in _names_used_by(code) if name in scope]
    modules: list[ModuleType] = []
    for _, value in found:  # The list grows as it is read, for `package.settings.GAIN`.
        if isinstance(value, ModuleType) and package_of(value.__name__) not in _LIBRARIES and value not in modules:
            modules.append(value)
            found += [(name, vars(value)[name]) for name in _names_used_by(code) if name in vars(value)]
    return found


@cache
def _names_used_by(code: CodeType) -> tuple[str, ...]:
    """Returns the names of the globals and attributes that the code uses, with those of its nested functions."""
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_used_by(constant)]
    return tuple(dict.fromkeys([*code.co_names, *inner]))


def _python_state(watched: object) -> Fingerprint:
    """Returns `python_values`, and the states of Python's and numpy's global generators."""
    _, keys, position, *_ = np.random.get_state()
    streams: Fingerprint = [("random", random.getstate()), ("numpy.random", (np.asarray(keys).tobytes(), position))]
    return streams + python_values(watched)


class PythonState:
    """Detects the Python values that a function changes. A graph runs no Python, so they would stop changing."""

    def __init__(self, watched: object) -> None:
        self._watched = watched
        self._before = _python_state(watched)

    def check_unchanged_by(self, function: Callable[[], None]) -> None:
        """Raises if `function`, which has run once since this object was made, has changed a Python value.

        To find the line at fault, it runs the function again.
        """
        now = _python_state(self._watched)
        if now != self._before:
            raise refusal(
                self._line_that_writes(function),
                f"This changes the Python value `{first_change(self._before, now)}` on every call, and a graph would "
                "never run it again. Keep the value in a tensor, change that in place, and select with torch.where",
            )

    def _line_that_writes(self, function: Callable[[], None]) -> str:
        """Runs `function` line by line, and returns "file:line" of the first line that changes a value."""
        before = _python_state(self._watched)
        lines: list[str] = []
        is_found = False

        def trace(frame: Any, event: str, argument: Any) -> Any:
            nonlocal is_found
            if is_found or is_library(frame.f_code.co_filename) or frame.f_code.co_name == "__setattr__":
                return None
            is_found = bool(lines) and _python_state(self._watched) != before
            if not is_found:
                lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            return trace

        previous_trace = sys.gettrace()
        sys.settrace(trace)
        try:
            function()
        finally:
            sys.settrace(previous_trace)
        return lines[-1]
