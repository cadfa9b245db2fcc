"""The values that cannot change, and the functions whose result follows from their arguments alone.

The tracer need not look inside these. To "guard" a value is to check, before each replay, that it is still as it was in
the recorded call.

Values are told by their type, since `isinstance` could run their `__getattribute__`.
"""

import builtins
import math
import operator
import sys
from collections import OrderedDict
from enum import Enum
from types import BuiltinFunctionType, CellType, EllipsisType, FunctionType, ModuleType, NoneType, NotImplementedType
from typing import Any

import numpy as np
import torch
from torch import Tensor

TENSORS = (Tensor, torch.nn.Parameter)
DICTS = (dict, OrderedDict)
# The attributes of a tensor that recorded code may read, beside its methods
TENSOR_FIELDS = ("shape", "ndim", "dtype", "device", "layout", "is_cuda", "requires_grad", "T", "mT", "data")
# Tensor methods that give Python values without reading the data. `__get__` is the read of an attribute.
TENSOR_FACTS = ("size", "dim", "ndimension", "numel", "nelement", "stride", "__len__", "__get__", "__hash__")
TENSOR_FACTS += ("is_contiguous", "is_floating_point", "is_complex", "element_size")  # type: ignore[assignment]

_SCALARS = (bool, int, float, complex, str, bytes, range, NoneType, EllipsisType, NotImplementedType)
_TORCH_CONSTANTS = (torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format, torch.finfo, torch.iinfo)
_CODE = (type, FunctionType, ModuleType, BuiltinFunctionType, property, CellType, torch.jit.ScriptFunction)
_HANDLES = (torch.Generator, torch.Stream)
_CONTEXTS = (torch.no_grad, torch.cuda.StreamContext)

_BUILTINS = "abs all any bool dict divmod enumerate filter float frozenset int iter len list map max min next pow range"
_BUILTINS += " reversed round set slice sorted str sum tuple zip"
_OPERATORS = "add sub mul truediv floordiv mod pow neg and_ or_ invert lt le eq ne ge gt"
_PURE = {
    *(getattr(builtins, name) for name in _BUILTINS.split()),
    *(getattr(operator, name) for name in _OPERATORS.split()),
    *(x for x in vars(math).values() if callable(x)),
    *(OrderedDict, dict.fromkeys, torch.device, torch.Size, torch.finfo, torch.iinfo),
}
_TYPE_QUERIES = (isinstance, issubclass, callable, type, super, torch.is_tensor)
_TORCH_MODULES = ("torch.functional", "torch.nn.functional", "torch._tensor")
_TORCH_NAMESPACES = [getattr(torch._C, name) for name in ("_VariableFunctions", "_nn", "_linalg", "_special", "_fft")]


def is_constant(value: Any) -> bool:
    """True for a value that cannot change, and so is guarded by equality."""
    if type(value) is tuple:
        return all(map(is_constant, value))
    if type(value) is slice:
        return is_constant((value.start, value.stop, value.step))
    return type(value) in _SCALARS or issubclass(type(value), (Enum, np.number, np.bool_, *_TORCH_CONSTANTS))


def is_known_by_identity(value: Any) -> bool:
    """True for a value that is guarded with `is`: code, a `torch.Generator`, a stream or a Warp array.

    A replay needs that very object. For other objects, a new one passes if its type and all that the call read from it
    are the same.
    """
    return issubclass(type(value), _CODE + _HANDLES) or is_warp_array(value)


def is_warp_array(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("warp"), "array", ()))


def is_container(value: Any) -> bool:
    is_named_tuple = issubclass(type(value), tuple) and hasattr(type(value), "_fields")
    return type(value) in (tuple, list, set, frozenset, *DICTS) or is_named_tuple


def is_opaque_handle(value: Any) -> bool:
    """True for a generator, a stream, a trusted context or a Warp array. Using one adds no guard."""
    return issubclass(type(value), _HANDLES + _CONTEXTS) or is_warp_array(value)


def reads_only_types(function: Any) -> bool:
    """True if the function looks only at the types of its arguments, which are always guarded."""
    return any(function is known for known in _TYPE_QUERIES)


def is_off_the_tape(function: Any) -> bool:
    """True for `torch.cuda.stream`, `torch.no_grad` and `warp.to_torch`, which compute nothing to record.

    A replay runs on one stream, without gradients, and on the memory of the same Warp array.
    """
    to_torch = getattr(sys.modules.get("warp"), "to_torch", torch.no_grad)  # Without Warp, a harmless repeat.
    return any(function is known for known in (torch.cuda.stream, torch.no_grad, to_torch))


def is_pure(function: Any) -> bool:
    """True if the function's result follows from its arguments, and it has no effect that goes unseen.

    The tape sees its torch ops, and the tracer sees its changes to containers.
    """
    if isinstance(function, torch.jit.ScriptFunction):
        graph = str(function.inlined_graph)
        return not any(f"prim::{op}" in graph for op in ("tolist", "Print", "PythonOp"))
    if isinstance(function, type | BuiltinFunctionType) and function in _PURE:
        return True
    if isinstance(function, type):
        return issubclass(function, BaseException)
    if isinstance(function, FunctionType):
        return function.__module__ in _TORCH_MODULES
    if getattr(function, "__objclass__", None) is torch._C.TensorBase:
        return True
    if not isinstance(function, BuiltinFunctionType):
        return False
    if any(getattr(namespace, function.__name__, None) is function for namespace in _TORCH_NAMESPACES):
        return True
    owner = function.__self__
    return owner is not None and (type(owner) in TENSORS or is_constant(owner) or is_container(owner))
