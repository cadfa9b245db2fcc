"""Imports by name, and the names of classes and functions."""

import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from isaac_collect.utils.errors import UsageError, unknown


def package_of(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def class_names(value: object) -> set[str]:
    """Returns the names of a value's class and its bases, to recognise a simulator without importing it."""
    return {cls.__name__ for cls in type(value).__mro__}


def qualified(name: Any) -> str:
    """Returns a class, a function or a dotted name as `module:name`.

    rsl_rl also takes names with dots alone, and the bare names of its own classes. A bare name is returned as it is.
    """
    if callable(name) and not isinstance(name, str):
        return f"{name.__module__}:{name.__qualname__}"
    module, dot, attribute = str(name).rpartition(".")
    if ":" in name or not dot:
        return str(name)
    return f"{module}:{attribute}"


def class_names_in(config: Any) -> Iterator[str]:
    """Yields each `class_name` entry of a nested config, as `qualified` spells it."""
    if isinstance(config, Mapping):
        for key, value in config.items():
            if key == "class_name":
                yield qualified(value)
            else:
                yield from class_names_in(value)


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f'This needs {module} ({error}). Install it with `pip install ".[{extra}]"` in the isaac_collect checkout.'
        ) from error


def import_callable(key: str, name: object) -> Any:
    """Imports the function or class that the setting `key` names as `module:name`."""
    found = None
    if isinstance(name, str) and ":" in name:
        found = import_named(name)
    if not callable(found):
        raise UsageError(f"{key}={name} is no function or class. Name one as module:name.")
    return found


def add_cwd_to_path() -> None:
    """Adds the working directory to `sys.path`, for the modules that settings name.

    It comes last, so that it hides no installed package.
    """
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def import_named(name: str) -> Any:
    """Imports `module` or `module:attribute`."""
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
