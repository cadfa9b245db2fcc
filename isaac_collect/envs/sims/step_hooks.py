"""Sends the parts of a step through a function of ours, for one call. So nothing else ever meets a hook on the env."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from isaac_collect.envs.sims.step_parts import Part

ABSENT = object()


def call_with(parts: Iterable[Part], run: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Within `function(...)`, a call of a part becomes `run(part, its own function, ...)`."""
    hooks = _Hooks(list(parts), run)
    hooks.put_on()
    try:
        return function(*args, **kwargs)
    finally:
        hooks.take_off()


def put_back(owner: Any, name: str, ours: Any, before: Any) -> None:
    """Unless the task has put something else there meanwhile."""
    attributes = vars(owner)
    if attributes.get(name) is not ours:
        return
    if before is ABSENT:
        del attributes[name]
    else:
        attributes[name] = before


class _Hooks:
    def __init__(self, parts: list[Part], run: Callable[..., Any]) -> None:
        self._parts = parts
        self._run = run
        self._placed: list[tuple[Any, str, Any, Any]] = []

    def put_on(self) -> None:
        for part in self._parts:
            attributes = vars(part.owner)
            hook = partial(self._run_term if part.is_term else self._run, part, getattr(part.owner, part.method))
            self._placed.append((part.owner, part.method, hook, attributes.get(part.method, ABSENT)))
            attributes[part.method] = hook

    def take_off(self) -> None:
        while self._placed:
            put_back(*self._placed.pop())

    def _run_term(self, /, *args: Any, **kwargs: Any) -> Any:
        """A term may look at another one, which it finds in that one's config."""
        self.take_off()
        try:
            return self._run(*args, **kwargs)
        finally:
            self.put_on()
