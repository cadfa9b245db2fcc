"""What a graph freezes about the objects it was captured from: addresses of tensors, and plain Python values."""

from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn

_MAX_DEPTH = 4  # Modules do not count towards it.
_MAX_ITEMS = 256  # A longer container is data, not settings.
_MODULE_PLUMBING = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}


def fingerprint(watched: object) -> list:
    found: list = []
    _visit(watched, found, set(), 0)
    return found


def _visit(value: Any, found: list, seen: set[int], depth: int) -> None:
    if isinstance(value, Tensor):
        found.append((value.data_ptr(), value.dtype, value.shape, value.requires_grad))
    elif value is None or isinstance(value, bool | int | float | str):
        found.append(value if value == value else "nan")
    elif id(value) not in seen and (depth <= _MAX_DEPTH or isinstance(value, nn.Module)):
        seen.add(id(value))
        for child in _children(value):
            _visit(child, found, seen, 1 if isinstance(value, nn.Module) else depth + 1)


def _children(value: Any) -> list:
    if isinstance(value, TensorDictBase):
        return list(value.values(True, True))
    if isinstance(value, dict | list | tuple):
        if len(value) > _MAX_ITEMS:
            return []
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, FunctionType):
        used_globals = [value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__]
        return [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)] + used_globals
    if isinstance(value, type | ModuleType):
        return []
    skipped = _MODULE_PLUMBING if isinstance(value, nn.Module) else getattr(type(value), "_not_captured", ())
    return [child for name, child in getattr(value, "__dict__", {}).items() if name not in skipped]
