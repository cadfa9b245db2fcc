"""Makes a simulator usable outside `inference_mode` again, after it has been stepped under it.

A simulator keeps some of the tensors that a step creates, and writes to them later. Outside `inference_mode` that is an
error, so the user's own `env.reset()` would fail. Each such tensor is replaced by an ordinary one on the same memory.
"""

from collections import deque
from functools import cache
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from gymnasium import Env
from torch import Tensor

_MAX_DEPTH, _MAX_ITEMS = 10, 256  # A longer container is data, not state.
_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType)
_LIBRARIES = {"warp", "newton", "mujoco", "mujoco_warp", "pxr", "omni", "numpy", "logging", "isaac_collect"}


def make_tensors_writable(env: Any) -> None:
    """`env` is the outermost wrapper, from which the others and the simulator are reached."""
    if not torch.is_inference_mode_enabled():
        _visit(vars(env), {id(env)}, {}, 0)


def _visit(container: Any, seen: set[int], ordinary: dict[int, tuple[Tensor, Tensor]], depth: int) -> None:
    for key, value in container.items() if isinstance(container, dict) else enumerate(list(container)):
        kind = _kind(type(value))  # type: ignore[arg-type]
        if kind == "tensor":
            if value.is_inference() and not isinstance(container, tuple):
                if id(value) not in ordinary:  # The old tensor is held too, so that no other can take its id.
                    ordinary[id(value)] = value, _on_the_same_memory(value)
                container[key] = ordinary[id(value)][1]
        elif kind and depth < _MAX_DEPTH and id(value) not in seen:
            seen.add(id(value))
            inner = vars(value) if kind == "object" else value
            if kind == "object" or len(inner) <= _MAX_ITEMS:
                _visit(inner, seen, ordinary, depth + (not isinstance(value, Env)))  # Wrappers do not count.


@cache
def _kind(cls: type) -> str | None:
    if cls is Tensor:
        return "tensor"
    if issubclass(cls, dict | list | deque | tuple):
        return "container"
    is_foreign = issubclass(cls, (*_CODE, Tensor)) or str(cls.__module__).partition(".")[0] in _LIBRARIES
    # A term's config holds the term itself, if that is an object.
    is_config = cls.__name__.endswith("Cfg") and not cls.__name__.endswith("TermCfg")
    return None if is_foreign or is_config or not cls.__dictoffset__ else "object"


def _on_the_same_memory(x: Tensor) -> Tensor:
    empty = torch.empty(0, dtype=x.dtype, device=x.device)
    return empty.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
