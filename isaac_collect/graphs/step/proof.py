"""What the tracer and the tape of one recording share: whether the call is still known to be safe to replay."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from isaac_collect.graphs.rules import caller


class Place(NamedTuple):
    """Where something happened: the task's term (of a reward, an observation...), if it is known, and "file:line"."""

    term: str | None
    line: str


class Refusal(NamedTuple):
    """Why a call cannot be replayed, and where."""

    reason: str
    place: Place


class Proof:
    """The state of one recording. The call is safe to replay for as long as `refusal` is None.

    To "end the proof" is to call `refuse`. That raises nothing, and stops all watching.
    """

    def __init__(self) -> None:
        self.refusal: Refusal | None = None
        self.term: str | None = None  # the term whose config the code has read last, for messages
        self._is_paused = False

    @property
    def is_watching(self) -> bool:
        return self.refusal is None and not self._is_paused

    def place(self) -> Place:
        return self.unwatched(Place, self.term, caller())

    def refuse(self, reason: str) -> None:
        """Notes the first reason against a replay. The call is a real one, so it goes on as plain code."""
        if self.refusal is None:
            self.refusal = self.unwatched(Refusal, reason, self.place())

    def unwatched(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `function` unseen by the recording: it adds no guards, and its torch ops stay off the tape.

        This also pauses the `sys.setprofile` callback of `following`, which ends the proof if code runs without hooks.
        """
        was_paused = self._is_paused
        profiler = sys.getprofile()
        self._is_paused = True
        sys.setprofile(None)
        try:
            return function(*args, **kwargs)
        finally:
            sys.setprofile(profiler)
            self._is_paused = was_paused
