"""Python objects that are not ours: their names, their classes, and the state that they hold."""

import dataclasses
import importlib
import numbers
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from torch import Tensor

from isaac_collect.errors import UsageError, unknown

CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType)  # A search for state does not enter these.
ABSENT = object()
WRAPPER = "wrapper "
_MAX_DEPTH = 6
_MAX_ITEMS = 1024  # A longer container, or a larger array, is data and not state.
_MAX_ARRAY = 2**20
_ENVS = (gymnasium.Env, gymnasium.vector.VectorEnv, gymnasium.Space, gymnasium.envs.registration.EnvSpec)
_BOOKKEEPING = "gymnasium.wrappers.common"  # TimeLimit and the like, whose state ends with an episode
_FOREIGN_PACKAGES = ("isaac", "mjlab", "mujoco", "warp", "newton", "omni", "pxr", "logging")


def package_of(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def class_names(value: object) -> set[str]:
    """Recognises a simulator's classes without importing it."""
    return {cls.__name__ for cls in type(value).__mro__}


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def put_back(owner: Any, name: str, ours: Any, before: Any) -> None:
    """Unless someone has put something else there meanwhile."""
    attributes = vars(owner)
    if attributes.get(name) is not ours:
        return
    if before is ABSENT:
        del attributes[name]
    else:
        attributes[name] = before


@contextmanager
def hooked(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Within this, that method is `around(the method, ...)`. Whatever others put on top of it meanwhile stays."""
    method = getattr(owner, name)
    before = vars(owner).get(name, ABSENT)
    is_on = True

    def hook(*arguments: Any, **options: Any) -> Any:
        return around(method, *arguments, **options) if is_on else method(*arguments, **options)

    setattr(owner, name, hook)
    try:
        yield
    finally:
        is_on = False
        put_back(owner, name, hook, before)


def qualified(name: Any) -> str:
    """A class or function as module:name. rsl_rl also takes dots alone, and the bare names of its own classes."""
    if callable(name) and not isinstance(name, str):
        return f"{name.__module__}:{name.__qualname__}"
    module, dot, attribute = str(name).rpartition(".")
    return str(name) if ":" in name or not dot else f"{module}:{attribute}"


def class_names_in(config: Any) -> Iterator[str]:
    if isinstance(config, Mapping):
        for key, value in config.items():
            yield from [qualified(value)] if key == "class_name" else class_names_in(value)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f'This needs {module} ({error}). Install it with `pip install ".[{extra}]"` in the isaac_collect checkout.'
        ) from error


def import_callable(key: str, name: object) -> Any:
    found = import_named(name) if isinstance(name, str) and ":" in name else None
    if not callable(found):
        raise UsageError(f"{key}={name} is no function or class. Name one as module:name.")
    return found


def reach_the_current_folder() -> None:
    """For the modules that settings name. It comes last, so that it hides no installed package."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def import_named(name: str) -> Any:
    """Import `module` or `module:attribute`."""
    module_name, _, attribute = name.partition(":")
    if module_name.endswith(".py"):
        raise UsageError(f"{name} names a file. Name the module, without .py, and run from the folder that holds it.")
    try:
        found = importlib.import_module(module_name)
    except (ModuleNotFoundError, ValueError, TypeError) as error:
        raise UsageError(
            f"Cannot import {module_name!r} ({error}). Install it, or run from the folder that holds it."
        ) from error
    for part in filter(None, attribute.split(".")):
        if not hasattr(found, part):
            raise unknown(f"name in {module_name}:", part, (n for n in dir(found) if not n.startswith("_")))
        found = getattr(found, part)
    return found


class _Slot(NamedTuple):
    container: Any  # a dict or a list
    key: Any

    @property
    def value(self) -> Any:
        if isinstance(self.container, dict):
            return self.container.get(self.key)
        return self.container[self.key]


def innermost(env: Any) -> Any:
    """Our adapter may be around an rsl_rl wrapper, and that around the env."""
    inner = getattr(env, "unwrapped", env)
    return env if inner is env else innermost(inner)


def wrappers_of(env: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        if type(env).__module__ != _BOOKKEEPING:
            name = WRAPPER + type(env).__name__
            found[name + "'" * sum(other.startswith(name) for other in found)] = env
        env = env.env
    return found


class EnvAttributes:
    """State in objects that are not ours: wrappers' statistics, a task's attributes, and a curriculum's edits.

    Only what has changed since the env was wrapped is saved, so a setting that is overridden on resume stays as given.
    `roots` returns the objects to look into, by name. Of those in `numbers_only`, only own numbers count.
    """

    def __init__(
        self, roots: Callable[[], dict[str, Any]], skip: Collection[str] = (), numbers_only: Collection[str] = ()
    ) -> None:
        self._roots = roots
        self._skip = skip
        self._numbers_only = numbers_only
        self._marks = {path: _mark(value) for path, value in self._values().items()}

    def changes(self) -> dict[str, Any]:
        return {path: _stored(x) for path, x in self._values().items() if _mark(x) != self._marks.get(path)}

    @contextmanager
    def kept(self, device: torch.device) -> Iterator[None]:
        """Undoes what changes within."""
        before = {path: (_mark(x), _stored(x)) for path, x in self._values().items()}
        try:
            yield
        finally:
            slots = self._scan()[1]
            for path, (mark, saved) in before.items():
                if path in slots and _mark(slots[path].value) != mark:
                    _put(slots[path], _loaded(saved, device))

    def restore(self, changes: dict[str, Any], device: torch.device, num_envs: int) -> None:
        containers, slots = self._scan()
        lost = []
        for path, saved in changes.items():
            parent, _, name = path.rpartition("/")
            if isinstance(containers.get(parent), dict):  # An attribute may be created on first use.
                slots.setdefault(path, _Slot(containers[parent], name))
            if path not in slots or not _put(slots[path], _spread(_loaded(saved, device), slots[path].value, num_envs)):
                lost.append(path)
            self._marks.pop(path, None)
        if lost:
            warnings.warn(
                f"{len(lost)} saved values do not fit this env, and are not restored: {', '.join(lost[:5])}.",
                stacklevel=2,
            )

    def _values(self) -> dict[str, Any]:
        return {path: slot.value for path, slot in self._scan()[1].items() if self._is_state(path, slot.value)}

    def _is_state(self, path: str, value: Any) -> bool:
        parent = path.rpartition("/")[0]
        if isinstance(value, bool):  # An env's own flag says what it has set up, and another one may not have.
            return parent not in (*self._numbers_only, "task")
        return is_plain(value) or (_is_array(value) and parent not in self._numbers_only)

    def _scan(self) -> tuple[dict[str, Any], dict[str, _Slot]]:
        """The dicts and lists that can be reached, and their entries, by path."""
        containers = {}
        slots = {}
        seen = set()

        def walk(path: str, container: dict | list, depth: int) -> None:
            if id(container) in seen or len(container) > _MAX_ITEMS:
                return
            seen.add(id(container))
            containers[path] = container
            for key, value in list(container.items() if isinstance(container, dict) else enumerate(container)):
                if key not in self._skip:
                    slots[f"{path}/{key}"] = _Slot(container, key)
                    if depth and (inner := _inside(value, path.startswith(WRAPPER))) is not None:
                        walk(f"{path}/{key}", inner, depth - 1)

        for name, root in self._roots().items():
            walk(name, root if isinstance(root, dict) else vars(root), 0 if name in self._numbers_only else _MAX_DEPTH)
        return containers, slots


def _inside(value: Any, of_a_wrapper: bool) -> dict | list | None:
    """Configs are entered, and a wrapper's helpers, such as running statistics. The rest leads into the simulator."""
    if isinstance(value, dict | list):
        return None if is_plain(value) else value
    if isinstance(value, (*_ENVS, *CODE, Tensor)) or not isinstance(getattr(value, "__dict__", None), dict):
        return None
    is_helper = of_a_wrapper and not type(value).__module__.startswith(_FOREIGN_PACKAGES)
    if is_helper or (dataclasses.is_dataclass(value) and not callable(value)):
        return vars(value)
    return None


def is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return len(value) <= _MAX_ITEMS and all(map(is_plain, value))
    return type(value) in (bool, int, float) or (isinstance(value, np.generic) and isinstance(value, numbers.Real))


def _is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf" and value.size <= _MAX_ARRAY
    return isinstance(value, Tensor)


def _mark(value: Any) -> Any:
    """Differs once the value has changed. A tensor may be large, so its count of writes stands for it."""
    if isinstance(value, Tensor):
        return object() if value.is_inference() else (value.data_ptr(), value._version)
    return value.tobytes() if isinstance(value, np.ndarray) else repr(value)


def _stored(value: Any) -> Any:
    """In a form that loads with `weights_only`."""
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map(_stored, value))
    if isinstance(value, np.ndarray):
        return {"home": "numpy", "values": torch.from_numpy(value.copy())}
    if isinstance(value, Tensor):
        return {"home": value.device.type, "values": value.detach().clone()}
    return value.item() if isinstance(value, np.generic) else value


def _loaded(saved: Any, device: torch.device) -> Any:
    if not isinstance(saved, dict):
        return _stored(saved)  # a copy
    values = saved["values"].to("cpu" if saved["home"] in ("numpy", "cpu") else device, copy=True)
    return values.numpy() if saved["home"] == "numpy" else values


def _spread(saved: Any, live: Any, num_envs: int) -> Any:
    """With another env count, each env takes the value of the saved env at the same relative place."""
    if not (_is_array(saved) and _is_array(live)) or live.shape[:1] != (num_envs,) or not saved.ndim or not len(saved):
        return saved
    return saved[np.arange(num_envs) * len(saved) // num_envs]


def _put(slot: _Slot, value: Any) -> bool:
    live = slot.value
    if _is_array(live) and _is_array(value) and live.shape != value.shape:
        return False
    if isinstance(live, Tensor) and isinstance(value, Tensor):
        with torch.inference_mode(live.is_inference()), torch.no_grad():
            live.copy_(value)
    else:
        slot.container[slot.key] = value
    return True
