"""How an adapter teaches the tracer a library that it cannot follow by its source, such as Warp or a physics engine."""

from collections.abc import Callable
from typing import Any


class Library:
    """One recording's view of such a library. This base class knows none.

    A "handle" is one of the library's objects, such as an array, a kernel or a device. The tracer never looks inside.
    """

    def __init__(self, tracer: Any) -> None:
        self.tracer = tracer

    @staticmethod
    def is_handle(value: Any) -> bool:
        return False

    @staticmethod
    def is_same(handle: Any, other: Any) -> bool:
        """True if `other` can stand for a handle of the recording."""
        return handle is other

    def can_be_left_behind(self, handle: Any) -> bool:
        """True if a replay may store or return this very handle."""
        return True

    def attribute(self, handle: Any, name: str) -> Any:
        """Returns `handle.name`, and guards it."""
        raise NotImplementedError

    def callee(self, function: Any) -> Callable[..., Any] | None:
        """Returns what to call in place of one of the library's functions, or None for any other function."""
        return None
