"""Python objects that are not ours: their names, their classes, and hooks on their methods."""

import numbers
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType)  # A search for state does not enter these.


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
