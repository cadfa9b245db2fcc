"""What a region's recordings have read, so that it learns which numbers and which tensors keep changing.

Each read goes by its "origin": the chain of attributes and items that leads to it. At first a number is a constant
and a tensor is fixed, which makes the fastest graph. One that keeps changing becomes an input of the replay.
"""

from typing import Any

_SOON = 8  # A change within so many calls is no single event, such as a curriculum's next stage.


class History:
    """The last value of each origin, and the origins that are known to change."""

    def __init__(self) -> None:
        self.changing: set[str] = set()
        self._seen: dict[str, tuple[Any, int]] = {}  # each origin's value, and the call that has read it
        self._changed_once: set[str] = set()
        self._call = 0
        self._may_learn = True

    def begin(self, call: int, may_learn: bool) -> None:
        """Starts the recording of that call. An audit must match a variant, and so may not learn. Nor may a skip."""
        self._call = call
        self._may_learn = may_learn

    def is_changing(self, origin: str, value: Any, is_skipping: bool) -> bool:
        """Notes a read, and returns whether a replay must take its value as an input."""
        before, call = self._seen.setdefault(origin, (value, self._call))
        if self._may_learn and not is_skipping:
            if value != before:
                if origin in self._changed_once or self._call - call <= _SOON:
                    self.changing.add(origin)
                self._changed_once.add(origin)
            self._seen[origin] = value, self._call
        return origin in self.changing
