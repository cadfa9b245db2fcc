"""Finds the state that an env keeps in its own objects, such as a curriculum's, for checkpoints."""

import dataclasses
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import gymnasium
import torch

from isaac_collect.envs.plain_data import (
    MOST_ITEMS,
    DoesNotFit,
    Loader,
    holds_arrays,
    is_array,
    is_data,
    is_too_large,
    mark,
    stored,
)
from isaac_collect.utils.imports import class_names, package_of
from isaac_collect.utils.objects import CODE

WRAPPER = "wrapper "  # begins the path of a wrapper's attribute
# Parts of a simulator itself. They are far too large to copy, and a new episode sets them anew.
SIMULATOR_CLASSES = frozenset(
    {"ManagerBasedEnv", "DirectRLEnv", "InteractiveScene", "SimulationContext", "AssetBase", "SensorBase"}
    | {"ManagerBasedRlEnv", "Scene", "Simulation", "Entity", "Sensor"}
    | {"ManagerBase", "CommandTerm", "ActionTerm", "TerrainImporter", "Env", "Space", "Logger"}
)
_LIBRARIES = ("isaac", "mjlab", "mujoco", "warp", "newton", "omni", "pxr", "viser", "rsl_rl", "wandb", "tensorboard")
_NEVER_ENTERED = (*CODE, torch.Tensor, gymnasium.vector.VectorEnv, gymnasium.envs.registration.EnvSpec)
_BOOKKEEPING = "gymnasium.wrappers.common"  # TimeLimit and the like, whose state ends with an episode
_DEEPEST = 8


def wrappers_of(env: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        if type(env).__module__ != _BOOKKEEPING:
            name = WRAPPER + type(env).__name__
            found[name + "'" * sum(other.startswith(name) for other in found)] = env
        env = env.env
    return found


def is_library(module: str | None) -> bool:
    package = package_of(module)
    return package.startswith(_LIBRARIES) or package in sys.stdlib_module_names


class _Slot(NamedTuple):
    container: Any  # a dict or a list
    key: Any

    @property
    def value(self) -> Any:
        if isinstance(self.container, dict):
            return self.container.get(self.key)
        return self.container[self.key]


@dataclasses.dataclass
class _Scan:
    """What the roots lead to, by path."""

    containers: dict[str, Any] = dataclasses.field(default_factory=dict)
    slots: dict[str, _Slot] = dataclasses.field(default_factory=dict)
    data: dict[str, Any] = dataclasses.field(default_factory=dict)
    opaque: dict[str, Any] = dataclasses.field(default_factory=dict)  # neither data, nor an object to look into


class EnvAttributes:
    """The plain data that some objects lead to.

    Only what has changed since the env was wrapped is saved, so a setting that is overridden on resume stays as given.

    roots: returns the objects to look into, by name.
    skip: paths to leave alone.
    names: returns, by id, a name for entries of lists. It stays right when the list gains or loses another entry.
    has_limit: arrays beyond a size are not saved.
    """

    def __init__(
        self,
        roots: Callable[[], dict[str, Any]],
        skip: Collection[str] = (),
        names: Callable[[], dict[int, str]] = dict,
        has_limit: bool = False,
    ) -> None:
        self.awaits_step = True  # The adapter then calls `after_step`.
        self._roots = roots
        self._skip = skip
        self._names = names
        self._has_limit = has_limit
        self._first_containers: Collection[str] | None = None
        first = self._scan()
        self._first_containers = set(first.containers)
        self._marks = {path: mark(value) for path, value in first.data.items()}
        self._shapes = {path: value.shape for path, value in first.data.items() if is_array(value)}
        self._opaque = first.opaque
        self._restored: set[str] = set()
        self._has_stepped = False
        self._waiting: dict[str, tuple[Any, Loader]] = {}  # for objects that the task has yet to create

    def changes(self) -> dict[str, Any]:
        changes = {path: saved for path, (saved, _) in self._waiting.items()}
        for path, value in self._changed(self._scan()).items():
            if self._is_too_large(value):
                continue
            changes[path] = stored(value)
            if is_array(value) and value.shape != self._shapes.get(path):
                changes[path]["was_resized"] = True
        return changes

    def unsaved_changes(self) -> list[str]:
        """The paths of what has changed, and `changes` lacks."""
        scan = self._scan()
        too_large = [path for path, value in self._changed(scan).items() if self._is_too_large(value)]
        return too_large + [path for path, value in scan.opaque.items() if self._is_new(path, value)]

    def _is_new(self, path: str, opaque: Any) -> bool:
        is_ours = package_of(type(opaque).__module__) == "isaac_collect"
        return not is_ours and self._opaque.get(path) is not opaque

    def _changed(self, scan: _Scan) -> dict[str, Any]:
        return {path: value for path, value in scan.data.items() if mark(value) != self._marks.get(path)}

    def _is_too_large(self, value: Any) -> bool:
        return self._has_limit and is_too_large(value)

    @contextmanager
    def kept(self, device: torch.device, num_envs: int) -> Iterator[None]:
        """Undoes what changes within. A list of tensors is a log, and may grow."""
        data = {path: x for path, x in self._scan().data.items() if not holds_arrays(x) and not is_too_large(x)}
        before = {path: (mark(value), stored(value)) for path, value in data.items()}
        try:
            yield
        finally:
            load = Loader(device, num_envs, num_envs)
            scan = self._scan()
            for path, (old_mark, saved) in before.items():
                if path in scan.data and mark(scan.data[path]) != old_mark:
                    resizable = saved | {"was_resized": True} if is_array(data[path]) else saved
                    _put(scan.slots[path], resizable, load)

    def restore(self, changes: dict[str, Any], load: Loader, can_wait: bool = False) -> None:
        """With `can_wait`, a value that has no place yet gets a second try after the next step."""
        self._waiting = {}
        self._put_all({path: (saved, load) for path, saved in changes.items()}, can_wait)

    def _put_all(self, changes: dict[str, tuple[Any, Loader]], can_wait: bool) -> None:
        scan = self._scan()
        lost = []
        for path, (saved, load) in changes.items():
            parent, _, name = path.rpartition("/")
            if isinstance(scan.containers.get(parent), dict):  # An attribute may be created on first use.
                scan.slots.setdefault(path, _Slot(scan.containers[parent], name))
            slot = scan.slots.get(path)
            if slot and _put(slot, saved, load):
                self._marks.pop(path, None)
                self._restored.add(path)
            elif can_wait and (slot is None or slot.value is None):
                self._waiting[path] = saved, load
                self.awaits_step = True
            else:
                lost.append(path)
        if lost:
            message = f"{len(lost)} saved values do not fit this env, and are not restored: {', '.join(lost[:5])}."
            warnings.warn(message, stacklevel=3)

    def after_step(self) -> None:
        """By now the task has set itself up."""
        self.awaits_step = False
        if not self._has_stepped:
            self._has_stepped = True
            self._forget_the_set_up()
        waiting, self._waiting = self._waiting, {}
        if waiting:
            self._put_all(waiting, can_wait=False)

    def _forget_the_set_up(self) -> None:
        """A flag that is set at once says what this env has set up, and another one will not have."""
        scan = self._scan()
        self._opaque = scan.opaque
        for path, value in scan.data.items():
            if isinstance(value, bool) and path not in self._restored and not path.startswith(WRAPPER):
                self._marks[path] = mark(value)

    def _scan(self) -> _Scan:
        scan = _Scan()
        names = self._names()
        roots = {name: root if isinstance(root, dict) else vars(root) for name, root in self._roots().items()}
        seen = set(map(id, roots.values()))

        def walk(path: str, by_index: str, container: dict | list, depth: int, is_in_data: bool) -> None:
            """Releases have saved `by_index`, the path without `names`, and the entries of any list."""
            scan.containers[path] = scan.containers[by_index] = container
            for key, value in list(container.items() if isinstance(container, dict) else enumerate(container)):
                name = names.get(id(value), key) if isinstance(container, list) else key
                below = f"{path}/{name}"
                if below in self._skip:
                    continue
                scan.slots[below] = scan.slots[f"{by_index}/{key}"] = _Slot(container, key)
                is_whole = not is_in_data and is_data(value) and not self._is_saved_by_entry(below, value)
                inside = _inside(value) if depth < _DEEPEST else None
                if is_whole:
                    scan.data[below] = value
                elif inside is None and not is_in_data:
                    scan.opaque[below] = value
                if inside is not None and id(inside) not in seen:
                    seen.add(id(inside))
                    walk(below, f"{by_index}/{key}", inside, depth + 1, is_in_data or is_whole)

        for name, root in roots.items():
            walk(name, name, root, 0, False)
        return scan

    def _is_saved_by_entry(self, path: str, value: Any) -> bool:
        """A dict of settings is, so that a change of one entry does not bring back the others."""
        is_from_the_start = self._first_containers is None or path in self._first_containers
        has_names = isinstance(value, dict) and all(isinstance(key, str) and "/" not in key for key in value)
        return is_from_the_start and has_names and len(value) > 0


def _inside(value: Any) -> dict | list | None:
    """Containers, configs and the user's own objects are looked into. The rest leads into a library."""
    if isinstance(value, dict | list):
        return value if len(value) <= MOST_ITEMS else None
    if isinstance(value, _NEVER_ENTERED) or not isinstance(getattr(value, "__dict__", None), dict) or is_data(value):
        return None
    if isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value):
        return vars(value) if package_of(type(value).__module__) != "isaac_collect" else None
    if is_library(type(value).__module__) or not SIMULATOR_CLASSES.isdisjoint(class_names(value)):
        return None
    return vars(value)


def _put(slot: _Slot, saved: Any, load: Loader) -> bool:
    try:
        slot.container[slot.key] = load(saved, slot.value)
    except DoesNotFit:
        return False
    return True
