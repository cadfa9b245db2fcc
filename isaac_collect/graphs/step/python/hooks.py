"""What rewritten code calls. Without a tracer at work in this thread, each hook changes nothing."""

import threading
from typing import Any

active = threading.local()  # Its `tracer` is set while a call is being recorded.


def _tracer() -> Any:
    """Returns this thread's tracer while it is watching, or else None."""
    tracer = getattr(active, "tracer", None)
    if tracer is not None and tracer.proof.is_watching:
        return tracer
    return None


def use(value: Any) -> Any:
    """Returns `value`, and reports that any part of it may now be read, as by an operator or a loop."""
    tracer = _tracer()
    return value if tracer is None else tracer.use(value)


def callee(function: Any) -> Any:
    """Returns what to call in place of `function`, so that the tracer can follow the call."""
    tracer = _tracer()
    return function if tracer is None else tracer.callee(function)


def refuse(reason: str) -> None:
    tracer = _tracer()
    if tracer:
        tracer.proof.refuse(reason)


def attributes(owner: Any) -> Any:
    """Returns what stands for `owner` in `owner.name`."""
    return owner if _tracer() is None else _Attributes(owner, _identity)


def used_attributes(owner: Any) -> Any:
    """Like `attributes`, for `owner.name += x`, which also uses the value that it loads."""
    return owner if _tracer() is None else _Attributes(owner, use)


def items(owner: Any) -> Any:
    """Returns what stands for `owner` in `owner[key]` and `key in owner`."""
    return owner if _tracer() is None else _Items(owner, _identity)


def used_items(owner: Any) -> Any:
    """Like `items`, for `owner[key] += x`, which also uses the value that it loads."""
    return owner if _tracer() is None else _Items(owner, use)


def _identity(value: Any) -> Any:
    return value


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
            setattr(owner, name, value)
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
        if tracer:
            tracer.look_up(self._owner, key)
        return self._on_load(self._owner[key])

    def __contains__(self, key: Any) -> bool:
        tracer = _tracer()
        if tracer:
            tracer.look_up(self._owner, key, needs_value=False)
        return key in self._owner

    def __setitem__(self, key: Any, value: Any) -> None:
        tracer = _tracer()
        if tracer:
            tracer.note_item(self._owner, key, value)
        self._owner[key] = value

    def __delitem__(self, key: Any) -> None:
        del use(self._owner)[use(key)]
