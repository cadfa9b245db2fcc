"""What a CUDA graph cannot capture, and where in the user's code it happened."""

import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensordict
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from isaac_collect.utils.errors import CaptureError

_LIBRARIES = tuple(
    os.path.dirname(m.__file__ or "") + os.sep for m in (torch, tensordict, np, sys.modules[__package__])
)
USE_FUSED = "Build the optimizer with fused=True, and on a GPU also with capturable=True"
# Reasons for a refusal. In the message, each follows the name of the op.
_HOST_READ = "reads a tensor on the host. Keep the value on the device, and select with torch.where"
_DATA_SHAPE = "has a shape that depends on the data. Keep all rows, and select with torch.where"
_MASK = "comes from x[mask], whose shape depends on the data. Keep all rows, and use torch.where(mask, x, other)"
_PYTHON_DATA = "builds a tensor from Python data. Build it once, in __init__, or use torch.full"
_ASSIGNMENT = "copies from the host. Use masked_fill_, index_fill_ or x[i, j].fill_"
_HOST_METHODS = {"tolist", "numpy", "cpu", "__array__", "__repr__", "__format__"}
_CONSTRUCTORS = {"tensor": 0, "as_tensor": 0, "asarray": 0, "new_tensor": 1}  # with the position of the data
_REFUSED_OPS = {
    "aten::multinomial": "checks its input on the host. Sample with (logits - log(-log(rand))).argmax(-1)",
    "aten::_linalg_check_errors": "checks its result on the host. Use the _ex form, such as torch.linalg.inv_ex",
    "aten::_assert_async": "is an argument check. Pass validate_args=False, or sample by hand",
}


def is_library(file: str) -> bool:
    """True for a source file of torch, tensordict, numpy, `graphs/` or the top level of the standard library."""
    return file.startswith(_LIBRARIES) or "<frozen" in file or os.path.dirname(file) == os.path.dirname(os.__file__)


def _is_within_an_optimizer() -> bool:
    optimizers = os.path.dirname(torch.optim.__file__)
    return any(frame.f_code.co_filename.startswith(optimizers) for frame, _ in traceback.walk_stack(None))


def caller(skips: Callable[[str], bool] = is_library) -> str:
    """Returns "file:line" of the innermost frame whose file it does not skip."""
    frame: Any = sys._getframe(1)
    while frame.f_back and skips(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def refusal(where: str, what: str) -> CaptureError:
    """Returns the error for the line at `where` ("file:line"), with its source and the reason `what`."""
    file, _, line = where.rpartition(":")
    source = linecache.getline(file, int(line)).strip()
    return CaptureError(
        f"{where}: cannot be captured in a CUDA graph.\n    {source}\n"
        f"{what}. To run without graphs, use execution=eager."
    )


def objection(op: Any, args: tuple, kwargs: dict) -> str | None:
    """Returns why this ATen call cannot be captured, or None if it can."""
    name = op._schema.name
    if name in ("aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"):
        if any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1]):
            return _MASK
        return None
    if name == "aten::normal" and len(args) > 1 and isinstance(args[1], Tensor):
        return "checks a tensor std on the host. Sample as mean + std * torch.randn(...)"
    if name == "aten::repeat_interleave" and kwargs.get("output_size") is not None:
        return None
    # `lift_fresh` is the op by which a tensor that was built from Python data reaches the dispatcher.
    if name == "aten::lift_fresh" and args[0].dim() > 0:  # 0-d ones come from `x[:, i] = 1.0`, which is a fill.
        return _PYTHON_DATA
    if torch.Tag.data_dependent_output in op.tags:
        return _HOST_READ
    if torch.Tag.dynamic_output_shape in op.tags:
        return _DATA_SHAPE
    return _REFUSED_OPS.get(name)


class PythonRules(TorchFunctionMode):
    """Refuses the calls that a GPU could not capture, but that on a CPU show no such op to the dispatcher."""

    def __init__(self) -> None:
        super().__init__()
        self.refused: CaptureError | None = None

    def refuse(self, name: str, reason: str) -> CaptureError:
        """Returns the error to raise. The first one is kept in `refused`, and later calls return it again."""
        if _is_within_an_optimizer():
            reason = f"reads the optimizer's step count on the host. {USE_FUSED}"
        # Kept, since user code or tensordict may swallow the exception on its way up.
        if self.refused is None:
            self.refused = refusal(caller(), f"`{name}` {reason}")
        return self.refused

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _HOST_METHODS:
            raise self.refuse(name, _HOST_READ)
        if name in _CONSTRUCTORS and not any(isinstance(a, Tensor) for a in args[_CONSTRUCTORS[name] :]):
            raise self.refuse(name, _PYTHON_DATA)
        if name == "__setitem__" and not isinstance(args[2], Tensor):
            # Checked here, so that every version of torch gets the same answer: some copy the number from the host.
            target, index = args[:2]
            indices = index if isinstance(index, tuple) else (index,)
            if any(isinstance(i, Tensor) for i in indices) or target[index].dim() == 0:
                raise self.refuse("x[index] = number", _ASSIGNMENT)
        if name == "one_hot":
            num_classes = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
            if num_classes > 0:  # Only the CPU kernel reads the indices to check them.
                return (args[0].unsqueeze(-1) == torch.arange(num_classes, device=args[0].device)).long()
        return func(*args, **kwargs)


_NUMBERS = {"FloatType": float, "IntType": int, "BoolType": bool}


def _interpret(script: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls a TorchScript function or method through the interpreter, which fuses nothing."""
    values = list(args)
    if isinstance(script, torch.ScriptMethod):
        values.insert(0, script.owner)
    for argument in script.schema.arguments[len(values) :]:
        values.append(kwargs.get(argument.name, argument.default_value))
    values = [_as_declared(value, argument.type) for value, argument in zip(values, script.schema.arguments)]
    return torch._C._jit_interpret_graph(script.inlined_graph, tuple(values))  # type: ignore[attr-defined]


def _as_declared(value: Any, declared: Any) -> Any:
    """Converts an argument to its declared type, such as an int to a float, which the interpreter does not do."""
    kind = declared.kind()
    if kind in _NUMBERS:
        return _NUMBERS[kind](value)
    if kind == "OptionalType" and value is not None:
        return _as_declared(value, declared.getElementType())
    if kind == "ListType" and declared.getElementType().kind() in _NUMBERS:
        return [_as_declared(item, declared.getElementType()) for item in value]
    if kind == "TupleType" and not hasattr(value, "_fields"):
        return tuple(map(_as_declared, value, declared.elements()))
    if kind == "DictType":
        return {key: _as_declared(item, declared.getValueType()) for key, item in value.items()}
    if kind == "DeviceObjType":
        return torch.device(value)
    return value


@contextmanager
def unfused() -> Iterator[None]:
    """Runs TorchScript functions op by op.

    On a GPU their fuser launches kernels past the dispatcher, where no recording sees them. Switching it off is not
    enough, since a function that has run a few times keeps its fused plan.
    """
    classes: list[Any] = [torch.jit.ScriptFunction, torch.ScriptMethod]
    calls = [cls.__call__ for cls in classes]
    for cls in classes:
        cls.__call__ = _interpret
    try:
        yield
    finally:
        for cls, call in zip(classes, calls):
            cls.__call__ = call
