"""Follows the Python of one call. Each read of something older becomes a guard, and each write is noted.

An object is "old" if it existed before the call. A "guard" is a check, run before each replay, that a read would still
give what it gave in the recorded call: that `cfg.weight` is still 0.5, say. A replay skips the call's Python, so it
makes the noted writes itself.
"""

import operator
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor

from isaac_collect.graphs.step.proof import Proof
from isaac_collect.graphs.step.python import hooks, trusted
from isaac_collect.graphs.step.python.attributes import Attributes, name_of
from isaac_collect.graphs.step.python.following import (
    FunctionInstrumenter,
    in_classes,
    is_in_python,
)
from isaac_collect.graphs.step.python.guards import Guards, is_method
from isaac_collect.graphs.step.python.known_calls import KnownCalls
from isaac_collect.graphs.step.python.numbers import Numbers, is_number
from isaac_collect.graphs.step.symbols import Symbol, is_symbol, leaves, plain, without_symbols

_MAX_ELEMENTS = 10_000  # in a container that is guarded whole
_MAX_DEPTH = 20  # of containers within each other


class Tracer:
    """Collects the guards and the writes of one call, as the hooks report them. Torch calls go to `torch_calls`.

    `terms` names the task's terms, by the id of the object that stands for each. Messages blame the last one read.
    """

    def __init__(
        self, proof: Proof, guards: Guards, numbers: Numbers, torch_calls: Any, terms: Mapping[int, str]
    ) -> None:
        self.proof = proof
        self.guards = guards
        self.numbers = numbers
        self.torch_calls = torch_calls
        self.library = guards.library(self)
        self.attributes = Attributes(proof, guards, self.callee)
        # The last write to each item of an old container: (id(owner), key) -> (owner, key, value)
        self.item_writes: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}
        self.known_calls = KnownCalls(self)
        self._terms = terms
        self._has_removed_symbols = False
        self._containers: dict[int, tuple[Any, Any]] = {}  # each old one that was touched, with a copy from before
        self.iterators: dict[int, tuple[Any, Any]] = {}  # each that a builtin has made, with what it goes through
        self._instrumenter = FunctionInstrumenter(proof, guards)

    def run(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        """Calls `function` with hooks, and returns its result."""
        guards = self.guards
        guards.read("function", "the function", function)
        guards.check(f"len(args) == {len(args)} and tuple(kwargs) == {tuple(kwargs)}", "the arguments")
        args = tuple(guards.read_or_count(f"args[{i}]", "an argument", x) for i, x in enumerate(args))
        kwargs = {name: guards.read_or_count(f"kwargs[{name!r}]", name, x) for name, x in kwargs.items()}
        hooks.active.tracer = self
        try:
            result = self._instrumenter.run(lambda: self.callee(function)(*args, **kwargs))
        finally:
            hooks.active.tracer = None
        self._check_containers()
        return result

    def remove_symbols(self, result: Any) -> Any:
        """Puts plain numbers into all that the call has stored, and returns its result with plain numbers."""
        # After a refusal, an old object may not have been seen as one.
        is_new = None if self.proof.refusal else lambda value: not self.guards.is_old(value)
        cleaned = partial(without_symbols, is_new=is_new)
        for owner, name, value in self.attributes.writes.values():
            if (clean := cleaned(value)) is not value and getattr(owner, name, None) is value:
                self.attributes.store(owner, name, clean)
        for container, _ in self._containers.values():
            cleaned(container)
        return cleaned(result)

    def plain_argument(self, value: Any) -> Any:
        """Returns an argument for a call after a refusal. That callee has no hooks, and must meet no symbol."""
        if not self._has_removed_symbols:
            self._has_removed_symbols = True
            self.remove_symbols(None)
        return without_symbols(value)

    # Values

    def use(self, value: Any, pins: bool = True, depth: int = 0) -> Any:
        """Guards all of `value` and returns it, since code without hooks may read any part.

        A tensor or a constant needs nothing more here. If it is old, the read that gave it has added its guard. With
        `pins`, that code may also read the numbers in it, so a replay must have the same.
        """
        if trusted.is_tensor(value) or trusted.is_constant(value) or trusted.is_opaque_handle(value):
            pass
        elif is_symbol(value):
            if pins:
                return self.numbers.pin(value)
        elif trusted.is_container(value):
            self._use_container(value, pins, depth)
        elif type(value) is slice:
            self.use((value.start, value.stop, value.step), pins)
        elif type(value) in weakref.ProxyTypes:
            self.use(self.attributes.referent(value), pins, depth + 1)
        elif id(value) in self.iterators:
            self.use(self.iterators[id(value)][1], pins)
        elif trusted.is_known_by_identity(value) or is_method(value) or self.library.is_handle(value):
            pass
        elif is_in_python(type(value)):
            self._instrumenter.instrument_special_methods(type(value))
        elif self.guards.is_old(value) or issubclass(type(value), Tensor):
            self.proof.refuse(f"uses a {type(value).__qualname__}, whose state we cannot see")
        return value

    def peek(self, value: Any) -> Any:
        """Like `use`, for a loop, an unpacking or a test for truth."""
        if is_symbol(value):
            self.numbers.apply(bool, value)
        return self.use(value, pins=False)

    def _use_container(self, container: Any, pins: bool, depth: int) -> None:
        if len(container) > _MAX_ELEMENTS or depth > _MAX_DEPTH:
            return self.proof.refuse(f"uses a {type(container).__name__} that is too large to check on every step")
        if self.guards.is_old(container):
            self.guards.contents(container, self._content_before_call(container))
        for element in _keys_and_values(container):
            self.use(element, pins, depth + 1)

    def _content_before_call(self, container: Any) -> Any:
        """Returns the copy of an old container that was made when the call first touched it."""
        if isinstance(container, tuple | frozenset):
            return container
        return self._containers.setdefault(id(container), (container, container.copy()))[1]

    def _check_containers(self) -> None:
        """Ends the proof if `append` or its like has changed an old container. Only assignments can be replayed."""
        expected = {key: before.copy() for key, (_, before) in self._containers.items()}
        for container, key, value in self.item_writes.values():
            expected[id(container)][key] = value
        for key, (container, _) in self._containers.items():
            if type(container) is set:
                is_changed = container != expected[key]
            else:
                is_changed = not _identical(_keys_and_values(container), _keys_and_values(expected[key]))
            if is_changed:
                self.proof.refuse(f"changes a {type(container).__name__} in place, other than by assigning to an entry")

    def operate(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Returns the result of an operator. Symbols stay symbols beside numbers, beside tensors and in shapes."""
        has_symbol = any(map(is_symbol, operands))
        if has_symbol and all(map(is_number, operands)):
            return self.numbers.apply(function, *operands)
        if has_symbol and any(map(trusted.is_tensor, operands)):
            return self.torch_calls.call(function, *operands)
        are_tuples = all(trusted.is_container(x) and isinstance(x, tuple) for x in operands)
        if are_tuples and function in (operator.eq, operator.ne) and leaves(operands, Symbol):
            left, right = self.use(operands, pins=False)
            is_equal = len(left) == len(right) and all(self.operate(operator.eq, *pair) for pair in zip(left, right))
            return is_equal == (function is operator.eq)
        self.use(operands, pins=not (are_tuples and function is operator.add))
        return function(*map(plain, operands))

    # Entries

    def get_item(self, owner: Any, key: Any) -> Any:
        """Returns `owner[key]`."""
        if trusted.is_tensor(owner):
            return self.known_calls.call_torch(operator.getitem, owner, key)
        if self.library.is_handle(owner):
            return self.callee(self.get_attribute(owner, "__getitem__"))(key)
        if _has_method_in_python(owner, "__getitem__"):
            self.use(owner)
        else:
            self.look_up(owner, key)
        return owner[key]

    def look_up(self, owner: Any, key: Any, needs_value: bool = True) -> None:
        """Guards the read `owner[key]`, or without `needs_value` the test `key in owner`."""
        is_old = self.guards.is_old(owner)
        if type(owner) in trusted.DICTS and trusted.is_constant(key):
            if is_old and (id(owner), key) not in self.item_writes:
                self.guards.entry(owner, key, needs_value)
        elif needs_value and _is_an_element(owner, key) and id(owner) not in self._containers:
            if is_old:
                self.guards.read(f"{self.guards.name_of(owner)}[{key}]", "an element of a list", owner[key])
        else:
            self.use(owner, pins=not (needs_value and trusted.is_container(owner)))
            self.use(key)

    def set_item(self, owner: Any, key: Any, value: Any) -> None:
        """Makes the write `owner[key] = value`, and notes it if the owner is old."""
        if trusted.is_tensor(owner):
            return self.known_calls.call_torch(operator.setitem, owner, key, value)
        is_entry = type(owner) in trusted.DICTS and trusted.is_constant(key)
        is_element = type(owner) is list and _is_an_element(owner, key)
        if is_element:
            self.use(owner, pins=False)
            key %= len(owner)  # so that a negative index names the same entry
        if not is_entry and not is_element:
            self.use(owner if _has_method_in_python(owner, "__setitem__") else (owner, key, value))
        elif self.guards.is_old(owner):
            self._content_before_call(owner)
            self.item_writes[id(owner), key] = owner, key, value
        owner[key] = value

    # Attributes

    def get_attribute(self, owner: Any, name: str) -> Any:
        """Returns `owner.name`, and guards the read."""
        self.proof.term = self._terms.get(id(owner), self.proof.term)
        if self.library.is_handle(owner):
            return self.proof.unwatched(self.library.attribute, owner, name)
        if not issubclass(type(owner), Tensor):
            value = self.attributes.get(self.numbers.pin(owner), name)
            if _has_method_in_python(value, "__getattribute__"):  # Even `isinstance` runs that.
                self.use(value)
            return value
        if not trusted.is_tensor(owner):
            self.proof.refuse(f"reads `{name}` of a {type(owner).__name__}")
        elif not callable(in_classes(Tensor.__mro__, name)):
            return self.proof.unwatched(self.torch_calls.attribute, owner, name)
        return getattr(owner, name)

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        if self.library.is_handle(owner):
            self.proof.refuse(f"sets `{name}` of {name_of(owner)}")
        self.attributes.set(owner, name, value)

    # Calls

    def callee(self, function: Any) -> Callable[..., Any]:
        """Returns what to call in place of `function`. A function that cannot be followed ends the proof."""
        if not self.proof.is_watching or function is hooks.is_recording:
            return function
        return self.proof.unwatched(self.known_calls.traced, function) or self.follow(function)

    def follow(self, function: Any) -> Callable[..., Any]:
        """Returns the function, with hooks in the Python code that a call of it runs."""
        cls = type(function)
        if cls is MethodType:
            return partial(self.callee(function.__func__), function.__self__)
        if cls is FunctionType:
            if not self._instrumenter.instrument_function(function):
                self.proof.refuse(f"calls {name_of(function)}, whose source is not at hand")
        elif cls is partial:
            inner, args, kwargs = (self.get_attribute(function, name) for name in ("func", "args", "keywords"))
            return partial(self.callee(inner), *self.use(args), **self.use(kwargs))
        elif issubclass(cls, type):
            self._instrumenter.instrument_constructor(function)
        elif _has_method_in_python(function, "__call__"):
            self._instrumenter.instrument_special_methods(cls)
        else:
            self.proof.refuse(f"calls {name_of(function)}, which may read or change what we cannot see")
        return function


def _has_method_in_python(value: Any, name: str) -> bool:
    return is_in_python(type(value)) and type(in_classes(type(value).__mro__, name)) is FunctionType


def _is_an_element(owner: Any, key: Any) -> bool:
    return type(owner) in (list, tuple) and type(key) is int and -len(owner) <= key < len(owner)


def _keys_and_values(container: Any) -> list:
    if isinstance(container, dict):
        return [*container, *container.values()]
    return [*container]


def _identical(a: list, b: list) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))
