"""Which names a lab's function can come to use, read from its code without running it."""

import functools
import sys
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from isaac_collect.utils.imports import class_names, package_of

_HELD = "<held>"  # in a scope: what is reached under no name
_LIBRARIES = {"isaac_collect", "rsl_rl", "torch", "tensordict", "numpy", "wandb", "tensorboard", "tqdm", "matplotlib"}
_LIBRARIES |= sys.stdlib_module_names


def words_in(code: Any, owners: list[Any]) -> set[str]:
    """The names in a lab's function, and in all code of the lab's that it can reach by them."""
    words: set[str] = set()
    scopes = [vars(base) for owner in owners for base in type(owner).__mro__ if _is_the_labs(base)]
    scopes += [vars(owner) for owner in owners if hasattr(owner, "__dict__")]
    seen: dict[int, Any] = {}
    pending = [code]
    while pending:
        for thing in pending:
            seen[id(thing)] = thing
            own, holds = _look_into(thing)
            words |= own
            scopes += holds
        found = (scope[word] for scope in scopes for word in words & scope.keys())
        held = (x for scope in scopes for x in scope.get(_HELD, ()))
        pending = list({id(x): x for x in (*found, *held) if id(x) not in seen}.values())
    return words


def _look_into(thing: Any) -> tuple[set[str], list[Any]]:
    """Its own names, and the scopes in which to look names up."""
    if "RolloutStorage" in class_names(thing):
        return {"storage"}, []
    if isinstance(thing, functools.partial):
        return set(), [{_HELD: [thing.func, *thing.args, *thing.keywords.values()]}]
    if isinstance(thing, MethodType):
        return set(), [{_HELD: [thing.__func__, thing.__self__]}]
    if isinstance(thing, FunctionType):
        is_an_update = thing.__code__.co_name == "update" and package_of(thing.__globals__.get("__name__")) == "rsl_rl"
        if not (_is_the_labs(thing) or is_an_update):  # That one is not ours in disguise.
            return set(), []
        cells = [cell.cell_contents for cell in thing.__closure__ or () if not repr(cell).endswith("empty>")]
        defaults = [*(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()]
        return _names_in(thing.__code__), [thing.__globals__, {_HELD: [*cells, *defaults]}]
    if isinstance(thing, ModuleType):
        return set(), [vars(thing)] if _is_the_labs(thing) else []
    if isinstance(thing, staticmethod | classmethod):
        return set(), [{_HELD: [thing.__func__]}]
    classes = [vars(base) for base in (thing if isinstance(thing, type) else type(thing)).__mro__ if _is_the_labs(base)]
    if not classes or hasattr(type(thing), "step"):  # An env's own words are no business of ours.
        return set(), []
    return {"__call__"}, [*classes, getattr(thing, "__dict__", {})]


def _is_the_labs(code: Any) -> bool:
    """Anything but Python's own, rsl_rl and the libraries that scripts log with."""
    if isinstance(code, FunctionType):
        return package_of(code.__globals__.get("__name__")) not in _LIBRARIES
    return package_of(code.__name__ if isinstance(code, ModuleType) else code.__module__) not in _LIBRARIES


def _names_in(code: CodeType) -> set[str]:
    """With its texts, for `getattr` and for keys. The storage has a trap of its own, and its name is a usual word."""
    inner = [_names_in(x) for x in code.co_consts if isinstance(x, CodeType)]
    texts = {x for x in code.co_consts if isinstance(x, str)} - {"storage", "transition"}
    return {*code.co_names, *texts}.union(*inner)
