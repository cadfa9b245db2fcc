"""What the tracer and the tape of one recording share: whether the call is still known to be safe to replay."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from isaac_collect.graphs.rules import caller, is_library


class Place(NamedTuple):
    """Where something happened: the task's term (of a reward, an observation...), if it is known, and "file:line"."""

    term: str | None = None
    line: str = ""


class Refusal(NamedTuple):
    """Why a call is not replayed, and where. `is_obstacle` is false if it could be, but would gain nothing."""

    reason: str
    place: Place = Place()
    is_obstacle: bool = True


def made_quietly(cls: Any, *fields: Any) -> Any:
    """Makes a named tuple. Its constructor would look like code without hooks, and `unwatched` is slow."""
    return tuple.__new__(cls, fields)


class Proof:
    """The state of one recording. The call is safe to replay for as long as `refusal` is None.

    To "end the proof" is to call `refuse`. That raises nothing, and stops all watching.
    `adapter_file` has the code of the recording's `Library`.
    """

    def __init__(self, adapter_file: str) -> None:
        self.refusal: Refusal | None = None
        self.term: str | None = None  # the term whose config the code has read last, for messages
        self.is_skipping = False  # Ops that a replay has run must be skipped to the last, also after a refusal.
        self._is_paused = False
        # True for a file whose code runs without hooks: the recorder's own, torch's and the like
        self.is_trusted = cache(lambda file: is_library(file) or file == adapter_file)

    @property
    def is_watching(self) -> bool:
        return (self.refusal is None or self.is_skipping) and not self._is_paused

    def place(self) -> Place:
        return made_quietly(Place, self.term, caller(self.is_trusted))

    def refuse(self, reason: str) -> None:
        """Notes the first reason against a replay. The call is a real one, so it goes on as plain code."""
        if self.refusal is None:
            self.refusal = made_quietly(Refusal, reason, self.place(), True)

    def unwatched(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `function` unseen by the recording: it adds no guards, and its torch calls stay off the tape.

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


class Unwatched:
    """A context manager that is entered and left unseen by the recording, since a replay needs neither."""

    def __init__(self, proof: Proof, context: Any) -> None:
        self._proof = proof
        self._context = context

    def __enter__(self) -> Any:
        return self._proof.unwatched(self._context.__enter__)

    def __exit__(self, *error: Any) -> Any:
        return self._proof.unwatched(self._context.__exit__, *error)
