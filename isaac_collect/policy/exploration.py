"""Lets some envs act deterministically within one call of a `TensorDictModule` that explores in the others.

Only the parts that ask for the interaction type run twice, such as a distribution or added noise. The networks run
once, since they may keep a state of their own.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase, probabilistic, set_interaction_type
from torch import Tensor, nn

from isaac_collect.utils.patching import hooked
from isaac_collect.utils.tensors import select


@contextmanager
def record_exploring_parts() -> Iterator[list[nn.Module]]:
    """Yields a list that gains each part which asks for the interaction type, unless a part around it does too."""
    parts: list[nn.Module] = []

    def record_caller(get_mode: Callable[[], Any]) -> Any:
        # tensordict's `interaction_type()` calls `get_mode`. The nearest module up the stack is the one that asks.
        frame: Any = sys._getframe(2)
        if frame.f_code.co_name == "interaction_type":
            while frame and not isinstance(frame.f_locals.get("self"), TensorDictModuleBase):
                frame = frame.f_back
            part = None if frame is None else frame.f_locals["self"]
            if part is not None and not any(part in known.modules() for known in parts):
                parts[:] = [*(known for known in parts if known not in part.modules()), part]
        return get_mode()

    with hooked(probabilistic._interaction_type, "get_mode", record_caller):  # noqa: SLF001
        yield parts


@contextmanager
def without_exploration(parts: list[nn.Module], envs: Tensor | None) -> Iterator[None]:
    """Makes `parts` give their deterministic outputs to the envs in the mask `envs`, inside the `with` block."""
    with ExitStack() as stack:
        for part in parts:
            stack.enter_context(hooked(part, "forward", partial(_forward_in_both_modes, part.out_keys, envs)))
        yield


def _forward_in_both_modes(
    out_keys: Any, envs: Any, forward: Any, inputs: TensorDictBase, *arguments: Any, **options: Any
) -> Any:
    """Runs a part deterministically and as it is, and takes the first result for the envs in the mask."""
    with set_interaction_type(InteractionType.DETERMINISTIC):
        deterministic = forward(inputs.copy(), *arguments, **options)
    result = forward(inputs, *arguments, **options)
    for key in out_keys:
        value = deterministic.get(key, None)
        if isinstance(value, Tensor) and value.shape[:1] == envs.shape:
            result.set(key, select(envs, value, result.get(key)))
    return result
