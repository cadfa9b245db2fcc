"""Python values that a function changes as it runs. A graph runs no Python, so they would stop for good."""

import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from isaac_collect.graphs.fingerprint import Fingerprint, first_change, python_values
from isaac_collect.graphs.rules import is_library, refusal


def _values(watched: object) -> Fingerprint:
    _, keys, position, *_ = np.random.get_state()
    streams: Fingerprint = [("random", random.getstate()), ("numpy.random", (np.asarray(keys).tobytes(), position))]
    return streams + python_values(watched)


class PythonState:
    def __init__(self, watched: object) -> None:
        self._watched = watched
        self._before = _values(watched)

    def check_unchanged_by(self, function: Callable[[], None]) -> None:
        """`function` has run once since this object was made. To find the line, it may run again."""
        if (now := _values(self._watched)) != self._before:
            raise refusal(
                self._line_that_writes(function),
                f"This changes the Python value `{first_change(self._before, now)}` on every call, and a graph would "
                "never run it again. Keep the value in a tensor, change that in place, and select with torch.where",
            )

    def _line_that_writes(self, function: Callable[[], None]) -> str:
        before = _values(self._watched)
        lines: list[str] = []
        is_found = False

        def trace(frame: Any, event: str, argument: Any) -> Any:
            nonlocal is_found
            if is_found or is_library(frame.f_code.co_filename) or frame.f_code.co_name == "__setattr__":
                return None
            is_found = bool(lines) and _values(self._watched) != before
            if not is_found:
                lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            return trace

        debugger = sys.gettrace()
        sys.settrace(trace)
        try:
            function()
        finally:
            sys.settrace(debugger)
        return lines[-1]
