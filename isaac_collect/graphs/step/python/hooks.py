"""What rewritten code calls. Without a tracer at work in this thread, each hook changes nothing.

After a refusal, they only keep symbols from being stored or passed on.
"""

import operator
import threading
from functools import partialmethod
from typing import Any

from isaac_collect.graphs.step.python.rewriting import OPERATORS
from isaac_collect.graphs.step.symbols import plain, without_symbols

active = threading.local()  # Its `tracer` is set while a call is being recorded.


def _tracer() -> Any:
    """Returns this thread's tracer while it is watching, or else None."""
    tracer = getattr(active, "tracer", None)
    if tracer is not None and tracer.proof.is_watching:
        return tracer
    return None


def is_recording() -> bool:
    return getattr(active, "tracer", None) is not None


def use(value: Any) -> Any:
    """Returns `value`, and reports that any part of it may now be read, as by an operator or a loop."""
    tracer = _tracer()
    return plain(value) if tracer is None else tracer.use(value)


def peek(value: Any) -> Any:
    """Like `use`, for a loop, an unpacking or a test for truth. Those never look at the numbers in a container."""
    tracer = _tracer()
    return value if tracer is None else tracer.peek(value)


def operate(name: str, *operands: Any) -> Any:
    """Returns the result of the operator with that name, such as "add"."""
    tracer = _tracer()
    if tracer is None:
        return getattr(operator, name)(*map(argument, operands))
    return tracer.operate(getattr(operator, name), *operands)


def callee(function: Any) -> Any:
    """Returns what to call in place of `function`, so that the tracer can follow the call."""
    tracer = _tracer()
    return function if tracer is None else tracer.callee(function)


def argument(value: Any) -> Any:
    """Returns what to pass to a call. NumPy, for one, takes a symbol for a float64 where a float would adapt."""
    tracer = getattr(active, "tracer", None)
    if tracer is None or tracer.proof.refusal is None or tracer.proof.is_skipping:
        return value
    return tracer.plain_argument(value)


def refuse(reason: str) -> None:
    tracer = _tracer()
    if tracer:
        tracer.proof.refuse(reason)


def attributes(owner: Any) -> Any:
    """Returns what stands for `owner` in `owner.name`."""
    return _Attributes(owner, _identity) if is_recording() else owner


def used_attributes(owner: Any) -> Any:
    """Like `attributes`, for `owner.name += x`, which also computes with the value that it loads."""
    return _Attributes(owner, _Target) if is_recording() else owner


def items(owner: Any) -> Any:
    """Returns what stands for `owner` in `owner[key]` and `key in owner`."""
    return _Items(owner, _identity) if is_recording() else owner


def used_items(owner: Any) -> Any:
    """Like `items`, for `owner[key] += x`, which also computes with the value that it loads."""
    return _Items(owner, _Target) if is_recording() else owner


def _identity(value: Any) -> Any:
    return value


class _Target:
    """What `owner.name += x` or `owner[key] += x` has loaded. It passes that operator through the tracer."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def apply(self, name: str, other: Any) -> Any:
        return operate(name, self._value, other)


for _name in OPERATORS.values():
    setattr(_Target, f"__i{_name.rstrip('_')}__", partialmethod(_Target.apply, f"i{_name.rstrip('_')}"))


class _Attributes:
    """A proxy that passes each read and write of the owner's attributes through the tracer."""

    def __init__(self, owner: Any, on_load: Any) -> None:
        object.__setattr__(self, "parts", (owner, on_load))  # past the methods below, which forward every name

    def __getattribute__(self, name: str) -> Any:
        owner, on_load = object.__getattribute__(self, "parts")
        tracer = _tracer()
        if tracer is None:
            return on_load(getattr(owner, name))
        return on_load(tracer.get_attribute(owner, name))

    def __setattr__(self, name: str, value: Any) -> None:
        owner, _ = object.__getattribute__(self, "parts")
        tracer = _tracer()
        if tracer is None:
            setattr(owner, name, without_symbols(value))
        else:
            tracer.set_attribute(owner, name, value)

    def __delattr__(self, name: str) -> None:
        owner, _ = object.__getattribute__(self, "parts")
        refuse(f"deletes the attribute `{name}`")
        delattr(owner, name)


class _Items:
    """A proxy that reports each read and write of the owner's items to the tracer."""

    def __init__(self, owner: Any, on_load: Any) -> None:
        self._owner = owner
        self._on_load = on_load

    def __getitem__(self, key: Any) -> Any:
        tracer = _tracer()
        if tracer is None:
            return self._on_load(self._owner[key])
        return self._on_load(tracer.get_item(self._owner, key))

    def __contains__(self, key: Any) -> bool:
        tracer = _tracer()
        if tracer:
            tracer.look_up(self._owner, key, needs_value=False)
        return key in self._owner

    def __setitem__(self, key: Any, value: Any) -> None:
        tracer = _tracer()
        if tracer is None:
            self._owner[key] = without_symbols(value)
        else:
            tracer.set_item(self._owner, key, value)

    def __delitem__(self, key: Any) -> None:
        del use(self._owner)[use(key)]
