"""Routes the calls of a step's parts through `run(part, function, ...)`, for step graphs and for the profiler."""

from collections.abc import Callable, Iterable
from functools import wraps
from types import FunctionType
from typing import Any

from isaac_collect.graphs.step.python.hooks import is_recording
from isaac_collect.sims.step_parts import Part
from isaac_collect.utils.patching import ABSENT, put_back


class PartHooks:
    """Hooks on the methods of an env and its managers. They stay between steps, and act only while `are_on`."""

    def __init__(self, parts: Iterable[Part], run: Callable[..., Any]) -> None:
        self.are_on = False
        self._run = run
        self._placed: dict[tuple[int, str], tuple[Any, str, Any, Any]] = {}  # the arguments of `put_back`
        self._expected: dict[tuple[int, str], Any] = {}  # what each owner should have under that name
        for part in parts:
            before = vars(part.owner).get(part.method, ABSENT)
            hook = vars(part.owner)[part.method] = self._hook(part, _plain_function(part))
            self._placed[id(part.owner), part.method] = part.owner, part.method, hook, before
            self._expected[id(part.owner), part.method] = hook

    def _hook(self, part: Part, plain: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a hook. It is a plain function, which a recording can follow and a snapshot passes over."""

        @wraps(getattr(part.owner, part.method))
        def hook(*args: Any, **kwargs: Any) -> Any:
            if is_recording() or not self.are_on:
                return plain(*args, **kwargs)
            return self._run(part, plain, *args, **kwargs)

        return hook

    def is_wrapped(self, part: Part) -> bool:
        """True if other code has put a hook of its own on the part, as ours for start states does in each reset."""
        return vars(part.owner).get(part.method, ABSENT) is not self._expected[id(part.owner), part.method]

    def remove(self, part: Part) -> None:
        """Takes a part's hook off, unless another lies over it."""
        if not self.is_wrapped(part):
            owner, method, hook, before = self._placed[id(part.owner), part.method]
            put_back(owner, method, hook, before)
            self._expected[id(owner), method] = before

    def remove_all(self) -> None:
        self.are_on = False
        for placed in self._placed.values():
            put_back(*placed)


def _plain_function(part: Part) -> Callable[..., Any]:
    """Returns what the part is without its hook. A method is looked up anew, since its class may be patched later."""
    owner = part.owner
    method = part.method
    bound = getattr(owner, method)
    if method in vars(owner) or getattr(bound, "__self__", None) is not owner:
        return bound
    assert isinstance(bound.__func__, FunctionType)
    return lambda *args, **kwargs: getattr(type(owner), method)(owner, *args, **kwargs)


def call_with_terms(terms: list[Part], run: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a manager's `function` with hooks on these terms. They last for that call, so nothing else meets one."""
    hooks: list[_TermHook] = []
    hooks += [_TermHook(term, run, hooks) for term in terms if not isinstance(term.owner.func, type)]
    _place(hooks)
    try:
        return function(*args, **kwargs)
    finally:
        _take_off(hooks)


class _TermHook:
    """Stands in a term's config in place of its `func`."""

    def __init__(self, term: Part, run: Callable[..., Any], all_hooks: list["_TermHook"]) -> None:
        self.term = term
        self.func = term.owner.func
        self._run = run
        self._all_hooks = all_hooks

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the term with all hooks off, since it may look up another term in that one's config."""
        _take_off(self._all_hooks)
        try:
            return self._run(self.term, self.func, *args, **kwargs)
        finally:
            _place(self._all_hooks)


def _place(hooks: list[_TermHook]) -> None:
    for hook in hooks:
        config = vars(hook.term.owner)
        if config["func"] is hook.func:
            config["func"] = hook


def _take_off(hooks: list[_TermHook]) -> None:
    for hook in hooks:
        config = vars(hook.term.owner)
        if config["func"] is hook:
            config["func"] = hook.func
