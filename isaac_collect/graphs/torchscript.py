"""Runs TorchScript functions op by op.

On a GPU their fuser launches kernels past the dispatcher, where no recording sees them. Switching it off is not enough,
since a function that has run a few times keeps its fused plan.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def _interpret(script: Any, *args: Any, **kwargs: Any) -> Any:
    values = [script.owner, *args] if isinstance(script, torch.ScriptMethod) else list(args)
    for argument in script.schema.arguments[len(values) :]:
        values.append(kwargs.get(argument.name, argument.default_value))
    return torch._C._jit_interpret_graph(script.inlined_graph, tuple(values))  # type: ignore[attr-defined]


@contextmanager
def unfused() -> Iterator[None]:
    kinds: list[Any] = [torch.jit.ScriptFunction, torch.ScriptMethod]
    calls = [kind.__call__ for kind in kinds]
    for kind in kinds:
        kind.__call__ = _interpret
    try:
        yield
    finally:
        for kind, call in zip(kinds, calls):
            kind.__call__ = call
