"""The user's side of a simulator: their `gymnasium.Wrapper`s, and an env that they can still use."""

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
    def __init__(self, env: Any) -> None:
        self._core = env.unwrapped
        self.of_the_user = []
        while env is not self._core:
            if not isinstance(env, gymnasium.Wrapper):
                raise UsageError(
                    f"{type(env).__name__} changes what the env returns. Pass the env itself: env.unwrapped."
                )
            if type(env) not in _ADDED_BY_MAKE:
                self.of_the_user.append(env)
            env = env.env
        self.layers = [*self.of_the_user, self._core]  # from the outside in
        self.owner = self.layers[0]
        self.names = " or ".join(type(getattr(wrapper, "vec_env", wrapper)).__name__ for wrapper in self.of_the_user)
        self._unedited: Leaves = {}

    @property
    def action_space(self) -> gymnasium.Space:
        return next(x.single_action_space for x in self.layers if hasattr(x, "single_action_space"))

    def watching(self, method: str) -> AbstractContextManager[None]:
        """Keeps the observation that the simulator's `step` or `reset` hands to the wrappers."""
        return self._watching(method) if self.of_the_user else nullcontext()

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
        """Whether the wrappers have changed that observation. It costs a host read if there are any."""
        before = self._unedited
        return bool(self.of_the_user) and not all(
            key in before and x.dtype == before[key].dtype and torch.equal(x.nan_to_num(), before[key].nan_to_num())
            for key, x in obs.items()
        )


def make_tensors_writable(env: Any) -> None:
    """Makes a simulator usable outside `inference_mode` again. `env` is the outermost wrapper.

    A simulator keeps some of the tensors that a step creates, and writes to them later. Outside that mode this is an
    error, so the user's own `env.reset()` would fail. Each is replaced by an ordinary tensor on the same memory.
    """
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
    is_foreign = issubclass(cls, (*CODE, Tensor)) or package_of(str(cls.__module__)) in _LIBRARIES
    # A term's config holds the term itself, if that is an object.
    is_config = cls.__name__.endswith("Cfg") and not cls.__name__.endswith("TermCfg")
    return None if is_foreign or is_config or not cls.__dictoffset__ else "object"


def _on_the_same_memory(x: Tensor) -> Tensor:
    empty = torch.empty(0, dtype=x.dtype, device=x.device)
    return empty.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
