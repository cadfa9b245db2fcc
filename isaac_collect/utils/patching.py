"""Temporary changes to other libraries' objects."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

ABSENT = object()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def put_back(owner: Any, name: str, ours: Any, before: Any) -> None:
    """Unless someone has put something else there meanwhile."""
    attributes = vars(owner)
    if attributes.get(name) is not ours:
        return
    if before is ABSENT:
        del attributes[name]
    else:
        attributes[name] = before


@contextmanager
def hooked(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Within this, that method is `around(the method, ...)`. Whatever others put on top of it meanwhile stays."""
    method = getattr(owner, name)
    before = vars(owner).get(name, ABSENT)
    is_on = True

    def hook(*arguments: Any, **options: Any) -> Any:
        return around(method, *arguments, **options) if is_on else method(*arguments, **options)

    setattr(owner, name, hook)
    try:
        yield
    finally:
        is_on = False
        put_back(owner, name, hook, before)
