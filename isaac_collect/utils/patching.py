"""Temporary changes to other libraries' objects."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

ABSENT = object()  # stands for an attribute that the instance did not have


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets `owner.name` to `value` for the length of the block."""
    before = vars(owner).get(name, ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def put_back(owner: Any, name: str, patch: Any, before: Any) -> None:
    """Restores the attribute to `before`, unless other code has replaced `patch` meanwhile."""
    attributes = vars(owner)
    if attributes.get(name) is not patch:
        return
    if before is ABSENT:
        del attributes[name]
    else:
        attributes[name] = before


@contextmanager
def hooked(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Routes calls of the method `owner.name` through `around(method, ...)` for the length of the block.

    If other code wraps the hook meanwhile, its wrapper stays, and the hook only passes calls on.
    """
    method = getattr(owner, name)
    before = vars(owner).get(name, ABSENT)
    is_active = True

    def hook(*args: Any, **kwargs: Any) -> Any:
        if is_active:
            return around(method, *args, **kwargs)
        return method(*args, **kwargs)

    setattr(owner, name, hook)
    try:
        yield
    finally:
        is_active = False
        put_back(owner, name, hook, before)


@contextmanager
def preceded(owner: Any, name: str, call: Callable[[], object]) -> Iterator[None]:
    """Calls `call` before each call of the method `owner.name`, for the length of the block."""

    def around(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call()
        return method(*args, **kwargs)

    with hooked(owner, name, around):
        yield
