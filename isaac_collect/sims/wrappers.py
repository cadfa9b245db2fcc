"""Handles the user's `gymnasium.Wrapper`s around a simulator, and keeps the env usable for the user's code."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import gymnasium
import torch
from gymnasium import Env
from torch import Tensor

from isaac_collect.envs.base import as_groups
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.imports import package_of
from isaac_collect.utils.objects import CODE
from isaac_collect.utils.patching import replaced
from isaac_collect.utils.tensors import Leaves, snapshot

_ADDED_BY_MAKE = (gymnasium.wrappers.OrderEnforcing, gymnasium.wrappers.PassiveEnvChecker)
_MAX_DEPTH = 10
_MAX_ITEMS = 256  # A longer container is data, not state.
_LIBRARIES = {"warp", "newton", "mujoco", "mujoco_warp", "pxr", "omni", "numpy", "logging", "isaac_collect"}


class Wrappers:
    """The wrappers that the user has put around a simulator, without those that `gymnasium.make` adds."""

    def __init__(self, env: Any) -> None:
        self._core = env.unwrapped
        self.user_wrappers = []
        while env is not self._core:
            if not isinstance(env, gymnasium.Wrapper):
                raise UsageError(
                    f"{type(env).__name__} changes what the env returns. Pass the env itself: env.unwrapped."
                )
            if type(env) not in _ADDED_BY_MAKE:
                self.user_wrappers.append(env)
            env = env.env
        self.layers = [*self.user_wrappers, self._core]  # from the outside in
        self.owner = self.layers[0]
        self.names = " or ".join(type(getattr(wrapper, "vec_env", wrapper)).__name__ for wrapper in self.user_wrappers)
        self._unedited: Leaves = {}

    @property
    def action_space(self) -> gymnasium.Space:
        return next(x.single_action_space for x in self.layers if hasattr(x, "single_action_space"))

    def watching(self, method: str) -> AbstractContextManager[None]:
        """Returns a context that keeps the observation which the simulator's `step` or `reset` gives the wrappers."""
        if not self.user_wrappers:
            return nullcontext()
        return self._watching(method)

    @contextmanager
    def _watching(self, method: str) -> Iterator[None]:
        original = getattr(self._core, method)

        def keep(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self._unedited = snapshot(as_groups(result[0]))
            return result

        with replaced(self._core, method, keep):
            yield

    def edited(self, obs: Leaves) -> bool:
        """True if `obs` differs from what `watching` has kept. It costs a host read if there are wrappers."""
        if not self.user_wrappers:
            return False
        before = self._unedited
        return not all(
            key in before and x.dtype == before[key].dtype and torch.equal(x.nan_to_num(), before[key].nan_to_num())
            for key, x in obs.items()
        )


def make_tensors_writable(env: Any) -> None:
    """Makes a simulator usable outside `inference_mode` again. `env` is the outermost wrapper.

    A simulator keeps some of the tensors that a step creates, and writes to them later. Outside that mode this is an
    error, so the user's own `env.reset()` would fail. Each is replaced by an ordinary tensor on the same memory.
    """
    if not torch.is_inference_mode_enabled():
        _replace_inference_tensors(vars(env), {id(env)}, {}, 0)


def _replace_inference_tensors(
    container: Any, seen: set[int], ordinary: dict[int, tuple[Tensor, Tensor]], depth: int
) -> None:
    items = container.items() if isinstance(container, dict) else enumerate(list(container))
    for key, value in items:
        category = _category(type(value))  # type: ignore[arg-type]
        if category == "tensor":
            if value.is_inference() and not isinstance(container, tuple):
                if id(value) not in ordinary:  # The old tensor is held too, so that no other can take its id.
                    ordinary[id(value)] = value, _ordinary_alias(value)
                container[key] = ordinary[id(value)][1]
        elif category and depth < _MAX_DEPTH and id(value) not in seen:
            seen.add(id(value))
            inner = vars(value) if category == "object" else value
            if category == "object" or len(inner) <= _MAX_ITEMS:
                inner_depth = depth + (not isinstance(value, Env))  # Wrappers do not count.
                _replace_inference_tensors(inner, seen, ordinary, inner_depth)


@cache
def _category(cls: type) -> str | None:
    """Returns how the search treats a class: as a "tensor", a "container" or an "object". None skips it."""
    if cls is Tensor:
        return "tensor"
    if issubclass(cls, dict | list | deque | tuple):
        return "container"
    is_foreign = issubclass(cls, (*CODE, Tensor)) or package_of(str(cls.__module__)) in _LIBRARIES
    # A term's config holds the term itself, if that is an object.
    is_config = cls.__name__.endswith("Cfg") and not cls.__name__.endswith("TermCfg")
    if is_foreign or is_config or not cls.__dictoffset__:
        return None
    return "object"


def _ordinary_alias(x: Tensor) -> Tensor:
    """Returns an ordinary tensor on the memory of the inference tensor `x`."""
    empty = torch.empty(0, dtype=x.dtype, device=x.device)
    return empty.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
