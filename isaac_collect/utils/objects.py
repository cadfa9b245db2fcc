"""Python objects that are not ours: their names, their classes, and hooks on their methods."""

import importlib
import numbers
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from isaac_collect.utils.errors import UsageError, unknown

CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType)  # A search for state does not enter these.
ABSENT = object()


def package_of(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def class_names(value: object) -> set[str]:
    """Recognises a simulator's classes without importing it."""
    return {cls.__name__ for cls in type(value).__mro__}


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


def qualified(name: Any) -> str:
    """A class or function as module:name. rsl_rl also takes dots alone, and the bare names of its own classes."""
    if callable(name) and not isinstance(name, str):
        return f"{name.__module__}:{name.__qualname__}"
    module, dot, attribute = str(name).rpartition(".")
    return str(name) if ":" in name or not dot else f"{module}:{attribute}"


def class_names_in(config: Any) -> Iterator[str]:
    if isinstance(config, Mapping):
        for key, value in config.items():
            yield from [qualified(value)] if key == "class_name" else class_names_in(value)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f'This needs {module} ({error}). Install it with `pip install ".[{extra}]"` in the isaac_collect checkout.'
        ) from error


def import_callable(key: str, name: object) -> Any:
    found = import_named(name) if isinstance(name, str) and ":" in name else None
    if not callable(found):
        raise UsageError(f"{key}={name} is no function or class. Name one as module:name.")
    return found


def reach_the_current_folder() -> None:
    """For the modules that settings name. It comes last, so that it hides no installed package."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def import_named(name: str) -> Any:
    """Import `module` or `module:attribute`."""
    module_name, _, attribute = name.partition(":")
    if module_name.endswith(".py"):
        raise UsageError(f"{name} names a file. Name the module, without .py, and run from the folder that holds it.")
    try:
        found = importlib.import_module(module_name)
    except (ModuleNotFoundError, ValueError, TypeError) as error:
        raise UsageError(
            f"Cannot import {module_name!r} ({error}). Install it, or run from the folder that holds it."
        ) from error
    for part in filter(None, attribute.split(".")):
        if not hasattr(found, part):
            raise unknown(f"name in {module_name}:", part, (n for n in dir(found) if not n.startswith("_")))
        found = getattr(found, part)
    return found


def innermost(env: Any) -> Any:
    """Our adapter may be around an rsl_rl wrapper, and that around the env."""
    inner = getattr(env, "unwrapped", env)
    return env if inner is env else innermost(inner)


def is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    return type(value) in (bool, int, float) or (isinstance(value, np.generic) and isinstance(value, numbers.Real))


def plain_attributes(owner: Any) -> dict[str, Any]:
    """Its public numbers, which for an env are mostly its settings. Those that each run chooses are left out."""
    public = {name: x for name, x in vars(owner).items() if not name.startswith("_")}
    return {name: repr(x) for name, x in public.items() if is_plain(x) and name not in ("num_envs", "seed")}
