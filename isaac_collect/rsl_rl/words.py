"""Finds the names that a user's function can come to use, by reading its code without running it.

`stock.py` uses them to tell whether it reads what only rsl_rl's loop fills. A scope is a dict in which names are looked
up, such as a module's globals or an object's attributes.
"""

import functools
import sys
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from isaac_collect.utils.imports import class_names, package_of

_HELD = "<held>"  # a scope's key for the objects that are reached without a name, such as a closure's
_LIBRARIES = {"isaac_collect", "rsl_rl", "torch", "tensordict", "numpy", "wandb", "tensorboard", "tqdm", "matplotlib"}
_LIBRARIES |= sys.stdlib_module_names


def reachable_names(code: Any, owners: list[Any]) -> set[str]:
    """Returns the names in a user's function, and in all user code that it can reach through those names.

    owners: objects whose attributes the function may reach, such as the runner.
    """
    names: set[str] = set()
    scopes = [vars(base) for owner in owners for base in type(owner).__mro__ if _is_user_code(base)]
    scopes += [vars(owner) for owner in owners if hasattr(owner, "__dict__")]
    seen: dict[int, Any] = {}
    pending = [code]
    while pending:
        for obj in pending:
            seen[id(obj)] = obj
            new_names, new_scopes = _names_and_scopes(obj)
            names |= new_names
            scopes += new_scopes
        named = (scope[name] for scope in scopes for name in names & scope.keys())
        held = (x for scope in scopes for x in scope.get(_HELD, ()))
        pending = list({id(x): x for x in (*named, *held) if id(x) not in seen}.values())
    return names


def _names_and_scopes(obj: Any) -> tuple[set[str], list[Any]]:
    """Returns the names that an object uses directly, and the scopes in which to look names up."""
    if "RolloutStorage" in class_names(obj):
        return {"storage"}, []
    if isinstance(obj, functools.partial):
        return set(), [{_HELD: [obj.func, *obj.args, *obj.keywords.values()]}]
    if isinstance(obj, MethodType):
        return set(), [{_HELD: [obj.__func__, obj.__self__]}]
    if isinstance(obj, FunctionType):
        is_stock_update = obj.__code__.co_name == "update" and package_of(obj.__globals__.get("__name__")) == "rsl_rl"
        # A direct reference to rsl_rl's `update` bypasses our hook, so its code is followed too.
        if not (_is_user_code(obj) or is_stock_update):
            return set(), []
        # An unset cell raises when it is read, and its repr shows that it is empty.
        cells = [cell.cell_contents for cell in obj.__closure__ or () if not repr(cell).endswith("empty>")]
        defaults = [*(obj.__defaults__ or ()), *(obj.__kwdefaults__ or {}).values()]
        return _names_in(obj.__code__), [obj.__globals__, {_HELD: [*cells, *defaults]}]
    if isinstance(obj, ModuleType):
        if not _is_user_code(obj):
            return set(), []
        return set(), [vars(obj)]
    if isinstance(obj, staticmethod | classmethod):
        return set(), [{_HELD: [obj.__func__]}]
    cls = obj if isinstance(obj, type) else type(obj)
    classes = [vars(base) for base in cls.__mro__ if _is_user_code(base)]
    if not classes or hasattr(type(obj), "step"):  # The names in an env's code do not count.
        return set(), []
    return {"__call__"}, [*classes, getattr(obj, "__dict__", {})]


def _is_user_code(code: Any) -> bool:
    """Whether a function, module or class is from outside Python, rsl_rl and the libraries that scripts log with."""
    if isinstance(code, FunctionType):
        module_name = code.__globals__.get("__name__")
    elif isinstance(code, ModuleType):
        module_name = code.__name__
    else:
        module_name = code.__module__
    return package_of(module_name) not in _LIBRARIES


def _names_in(code: CodeType) -> set[str]:
    """Returns the names in a code object, and its strings, which may be keys or arguments of `getattr`.

    The strings "storage" and "transition" are left out: they are common words, and `UnusedStorage` notices a real use.
    """
    inner = [_names_in(x) for x in code.co_consts if isinstance(x, CodeType)]
    texts = {x for x in code.co_consts if isinstance(x, str)} - {"storage", "transition"}
    return {*code.co_names, *texts}.union(*inner)
