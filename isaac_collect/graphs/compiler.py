"""`torch.compile`, in the form that goes inside a graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any

import torch

_paused = 0  # Not thread-local: on a GPU, backward passes run in autograd's own thread.


@contextmanager
def uncompiled() -> Iterator[None]:
    global _paused
    _paused += 1
    try:
        yield
    finally:
        _paused -= 1


def is_fused() -> bool:
    """Whether this code is being traced for Inductor. Exporters trace too, so they run within `uncompiled`."""
    return torch.compiler.is_compiling() and not _paused


def compiled(function: Any, enabled: bool) -> Callable[..., Any]:
    """Compile a function or method for fixed shapes. Under a dispatch mode, which must see every op, run it as is."""
    if not enabled:
        return function
    # Dynamo stops compiling a code object after eight variants, so each user gets a copy of its own.
    plain = getattr(function, "__func__", function)
    copy: Any = FunctionType(plain.__code__.replace(), plain.__globals__, None, plain.__defaults__, plain.__closure__)
    fast = torch.compile(MethodType(copy, function.__self__) if plain is not function else copy, dynamic=False)

    def call(*args: Any) -> Any:
        as_is = torch.compiler.is_compiling() or _paused or torch._C._len_torch_dispatch_stack()
        return (function if as_is else fast)(*args)

    return call
