"""Looks into other libraries' objects: the env inside its wrappers, and the plain numbers that it holds."""

import numbers
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType)  # A search for state does not enter these.


def innermost(env: Any) -> Any:
    """Returns the env inside all wrappers. An adapter may wrap an rsl_rl wrapper, which wraps the env."""
    inner = getattr(env, "unwrapped", env)
    if inner is env:
        return env
    return innermost(inner)


def is_plain(value: Any) -> bool:
    """True for a Python or numpy number, and for lists and tuples of those."""
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    return type(value) in (bool, int, float) or (isinstance(value, np.generic) and isinstance(value, numbers.Real))


def plain_attributes(owner: Any) -> dict[str, Any]:
    """Returns the repr of each public numeric attribute. For an env, these are mostly its settings.

    `num_envs` and `seed` are left out, since each run chooses them.
    """
    public = {name: x for name, x in vars(owner).items() if not name.startswith("_")}
    return {name: repr(x) for name, x in public.items() if is_plain(x) and name not in ("num_envs", "seed")}
