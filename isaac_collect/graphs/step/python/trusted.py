"""The values that cannot change, and the functions whose result follows from their arguments alone.

The tracer need not look inside these. To "guard" a value is to check, before each replay, that it is still as it was in
the recorded call.

Values are told by their type, since `isinstance` could run their `__getattribute__`.
"""

import builtins
import math
import operator
from collections import OrderedDict
from collections.abc import Callable
from enum import Enum
from functools import cache, reduce
from types import (
    BuiltinFunctionType,
    CellType,
    EllipsisType,
    FunctionType,
    MethodDescriptorType,
    ModuleType,
    NoneType,
    NotImplementedType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isaac_collect.graphs.rules import is_library
from isaac_collect.graphs.step.proof import Unwatched
from isaac_collect.graphs.step.symbols import leaves, plain

TENSORS = (Tensor, torch.nn.Parameter)
DICTS = (dict, OrderedDict)
# The attributes of a tensor that recorded code may read, beside its methods
TENSOR_FIELDS = ("shape", "ndim", "dtype", "device", "layout", "is_cuda", "requires_grad", "T", "mT", "data")

_SCALARS = (bool, int, float, complex, str, bytes, range, NoneType, EllipsisType, NotImplementedType)
_TORCH_CONSTANTS = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo)
_CODE = (type, FunctionType, ModuleType, BuiltinFunctionType, property, CellType, torch.jit.ScriptFunction)
_HANDLES = (torch.Generator, torch.Stream)
_CONTEXTS = (torch.no_grad, torch.inference_mode, torch.cuda.StreamContext, Unwatched)

_BUILTINS = "abs all any bool dict divmod enumerate filter float frozenset int iter len list map max min next pow range"
_BUILTINS += " reversed round set slice sorted str sum tuple zip"
_OPERATORS = "add sub mul truediv floordiv mod pow neg and_ or_ invert lt le eq ne ge gt"
_PURE = {
    *(getattr(builtins, name) for name in _BUILTINS.split()),
    *(getattr(operator, name) for name in _OPERATORS.split()),
    *(x for x in vars(math).values() if callable(x)),
    *(OrderedDict, dict.fromkeys, torch.device, torch.Size, torch.finfo, torch.iinfo),
}
_MOVING = (len, list, tuple, torch.Size, zip, enumerate, reversed, slice)
_MOVING_METHODS = ("items", "values", "keys", "copy", "append", "extend")
_DESCRIPTORS = (MethodDescriptorType, WrapperDescriptorType)
_CACHE = type(cache(len))
_GETTERS = (
    torch.get_default_dtype,
    torch.cuda.current_device,
    torch.compiler.is_compiling,
    torch.compiler.is_exporting,
)
_SCRIPT_EFFECTS = (
    "prim::Print",
    "prim::PythonOp",
    "prim::SetAttr",
    "prim::CallMethod",
    "aten::manual_seed",
    "aten::save",
)
_TYPE_QUERIES = (isinstance, issubclass, callable, type, super, torch.is_tensor)
_TORCH_MODULES = ("torch.functional", "torch.nn.functional", "torch._tensor")
_TORCH_NAMESPACES = [getattr(torch._C, name) for name in ("_VariableFunctions", "_nn", "_linalg", "_special", "_fft")]


def is_constant(value: Any) -> bool:
    """True for a value that cannot change, and so is guarded by equality."""
    if type(value) in (tuple, torch.Size):
        return all(map(is_constant, value))
    if type(value) is slice:
        return is_constant((value.start, value.stop, value.step))
    if issubclass(type(value), Enum):  # What a member holds is guarded when it is read.
        return type(value)._member_type_ in (object, *_SCALARS)
    return type(value) in _SCALARS or issubclass(type(value), (np.number, np.bool_, *_TORCH_CONSTANTS))


def is_tensor(value: Any) -> bool:
    return type(value) in TENSORS


def is_dense(x: Tensor) -> bool:
    """True for an ordinary tensor, whose memory and strides say all about it."""
    return type(x) in TENSORS and x.layout == torch.strided and not (x.is_nested or x.is_conj() or x.is_neg())


def is_torch_argument(value: Any) -> bool:
    """True for what a torch call on a tape may take."""
    is_dtype = value in (bool, int, float) if type(value) is type else False
    return is_constant(plain(value)) or is_dtype or type(value) in (*TENSORS, torch.Generator)


def is_known_by_identity(value: Any) -> bool:
    """True for a value that is guarded with `is`: code, an Enum's member, a `torch.Generator` or a stream.

    A replay needs that very object. For other objects, a new one passes if its type and all that the call read from it
    are the same.
    """
    return issubclass(type(value), _CODE + _HANDLES) or (issubclass(type(value), Enum) and is_constant(value))


def is_container(value: Any) -> bool:
    is_named_tuple = issubclass(type(value), tuple) and hasattr(type(value), "_fields")
    return type(value) in (tuple, torch.Size, list, set, frozenset, *DICTS) or is_named_tuple


def is_opaque_handle(value: Any) -> bool:
    """True for a generator, a stream or a trusted context. Using one adds no guard."""
    return issubclass(type(value), _HANDLES + _CONTEXTS)


def reads_only_types(function: Any) -> bool:
    """True if the function looks only at the types of its arguments, which are always guarded."""
    return any(function is known for known in _TYPE_QUERIES)


def is_off_the_tape(function: Any) -> bool:
    """True for the contexts of streams and gradients. A replay runs on one stream, and without gradients."""
    return any(function is known for known in (torch.cuda.stream, torch.no_grad, torch.inference_mode))


def can_be_asked_again(function: Any) -> bool:
    """True for a function that only looks something up, so that a guard may call it: a cache or one of torch's."""
    return type(function) is _CACHE or any(function is known for known in _GETTERS)


def is_script(function: Any) -> bool:
    return issubclass(type(function), torch.jit.ScriptFunction | torch.jit.ScriptModule)


def _has_op(script: Any, *ops: str) -> bool:
    graph = str(script.inlined_graph)
    return any(op in graph for op in ops)


def _has_hooks(script: Any) -> bool:
    return bool(getattr(script, "_forward_hooks", None) or getattr(script, "_forward_pre_hooks", None))


def script_state_reader(module: Any) -> Callable[[], list]:
    """Returns a function that gives all that a TorchScript module reads of itself: its weights' memory and more."""
    graph = module.inlined_graph
    paths: dict[int, tuple[str, ...]] = {next(graph.inputs()).unique(): ()}
    for node in graph.findAllNodes("prim::GetAttr"):
        if node.input().unique() in paths:
            paths[node.output().unique()] = (*paths[node.input().unique()], node.s("name"))

    def described(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.data_ptr(), value.shape, value.stride(), value.dtype
        return value if is_constant(value) else None  # A submodule is covered by the paths through it.

    def read() -> list:
        values = [reduce(getattr, path, module._c) for path in paths.values()]  # noqa: SLF001
        return [_has_hooks(module), *map(described, leaves(values))]

    return read


def script_needs_the_host(function: Any) -> bool:
    """True for TorchScript that uploads or reads Python data. On a CPU, no op shows that."""
    return is_script(function) and _has_op(function, "aten::tensor(", "aten::as_tensor(", "prim::tolist")


def is_torch_function(function: Any) -> bool:
    """True for a function of torch, a method of `Tensor` or TorchScript without side effects."""
    if is_script(function):
        return not _has_hooks(function) and not _has_op(function, *_SCRIPT_EFFECTS)
    if type(function) is FunctionType:  # A wrapper may have copied its `__module__`.
        return function.__module__ in _TORCH_MODULES and is_library(function.__code__.co_filename)
    if type(function) is BuiltinFunctionType:
        return any(getattr(namespace, function.__name__, None) is function for namespace in _TORCH_NAMESPACES)
    return type(function) in _DESCRIPTORS and function.__objclass__ is torch._C.TensorBase


def is_pure(function: Any) -> bool:
    """True if a builtin's result follows from its arguments. The tracer sees its changes to containers."""
    if issubclass(type(function), type):
        return function in _PURE or issubclass(function, BaseException)
    if type(function) is not BuiltinFunctionType:
        return False
    owner = function.__self__
    return function in _PURE or (owner is not None and (is_constant(owner) or is_container(owner)))


def only_moves_elements(function: Any) -> bool:
    """True for a pure builtin that never looks at the numbers in a container that it is given."""
    if type(function) is BuiltinFunctionType and type(function.__self__) in (list, *DICTS):
        return function.__name__ in _MOVING_METHODS
    return any(function is known for known in _MOVING)
