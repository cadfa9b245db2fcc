"""Finds the state that an env keeps in its own objects, such as a curriculum's, for checkpoints.

A "path" names a value by the attributes and keys that lead to it from a root object, joined by "/".
"""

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
_DEEPEST = 8  # levels of nesting that a scan follows


def wrappers_of(env: Any) -> dict[str, Any]:
    """Returns an env's Gymnasium wrappers by name, from the outside in. A repeated name gains a prime."""
    found: dict[str, Any] = {}
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        if type(env).__module__ != _BOOKKEEPING:
            name = WRAPPER + type(env).__name__
            repeats = sum(other.startswith(name) for other in found)
            found[name + "'" * repeats] = env
        env = env.env
    return found


def is_library(module: str | None) -> bool:
    """Whether the module is from a simulator, another of `_LIBRARIES` or the standard library."""
    package = package_of(module)
    return package.startswith(_LIBRARIES) or package in sys.stdlib_module_names


class _Slot(NamedTuple):
    """The place where a value is kept."""

    container: Any  # a dict or a list
    key: Any

    @property
    def value(self) -> Any:
        if isinstance(self.container, dict):
            return self.container.get(self.key)
        return self.container[self.key]


@dataclasses.dataclass
class _Scan:
    """All that can be reached from the roots, by path."""

    containers: dict[str, Any] = dataclasses.field(default_factory=dict)
    slots: dict[str, _Slot] = dataclasses.field(default_factory=dict)
    data: dict[str, Any] = dataclasses.field(default_factory=dict)
    opaque: dict[str, Any] = dataclasses.field(default_factory=dict)  # neither data, nor an object to look into


class EnvAttributes:
    """Tracks the plain data that can be reached from some objects, and saves and restores what has changed.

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
        self._first_containers: Collection[str] | None = None  # their paths at wrap. None during the first scan.
        first = self._scan()
        self._first_containers = set(first.containers)
        # What each value's `mark` is compared with. A value without an entry counts as changed.
        self._marks = {path: mark(value) for path, value in first.data.items()}
        self._shapes = {path: value.shape for path, value in first.data.items() if is_array(value)}
        self._opaque = first.opaque
        self._restored: set[str] = set()
        self._has_stepped = False
        self._waiting: dict[str, tuple[Any, Loader]] = {}  # for objects that the task has yet to create

    def changes(self) -> dict[str, Any]:
        """Returns, by path, a stored copy of each value that has changed since the env was wrapped."""
        changes = {path: saved for path, (saved, _) in self._waiting.items()}
        for path, value in self._changed(self._scan()).items():
            if self._is_too_large(value):
                continue
            changes[path] = stored(value)
            if is_array(value) and value.shape != self._shapes.get(path):
                changes[path]["was_resized"] = True
        return changes

    def unsaved_changes(self) -> list[str]:
        """Returns the paths of what has changed, and `changes` lacks."""
        scan = self._scan()
        too_large = [path for path, value in self._changed(scan).items() if self._is_too_large(value)]
        return too_large + [path for path, value in scan.opaque.items() if self._is_new(path, value)]

    def _is_new(self, path: str, opaque: Any) -> bool:
        """Whether an object that cannot be saved has appeared or been replaced. This package's own do not count."""
        is_from_this_package = package_of(type(opaque).__module__) == "isaac_collect"
        return not is_from_this_package and self._opaque.get(path) is not opaque

    def _changed(self, scan: _Scan) -> dict[str, Any]:
        return {path: value for path, value in scan.data.items() if mark(value) != self._marks.get(path)}

    def _is_too_large(self, value: Any) -> bool:
        return self._has_limit and is_too_large(value)

    @contextmanager
    def kept(self, device: torch.device, num_envs: int) -> Iterator[None]:
        """A context that undoes the changes made in it. A list of tensors is taken for a log, and may grow."""
        data = {path: x for path, x in self._scan().data.items() if not holds_arrays(x) and not is_too_large(x)}
        before = {path: (mark(value), stored(value)) for path, value in data.items()}
        try:
            yield
        finally:
            load = Loader(device, num_envs, num_envs)
            scan = self._scan()
            for path, (old_mark, saved) in before.items():
                if path in scan.data and mark(scan.data[path]) != old_mark:
                    if is_array(data[path]):
                        saved = saved | {"was_resized": True}  # so it is put back even if its shape has changed
                    _put(scan.slots[path], saved, load)

    def restore(self, changes: dict[str, Any], load: Loader, can_wait: bool = False) -> None:
        """Puts saved values back. With `can_wait`, one that has no place yet gets a second try after the next step."""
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
        """Finishes what had to wait for a step, by which the task has set itself up."""
        self.awaits_step = False
        if not self._has_stepped:
            self._has_stepped = True
            self._ignore_setup_flags()
        waiting, self._waiting = self._waiting, {}
        if waiting:
            self._put_all(waiting, can_wait=False)

    def _ignore_setup_flags(self) -> None:
        """Treats flags that the first step changed as unchanged. They mark set-up that a new env has yet to do."""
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
            """Adds the entries of a container to the scan.

            Each also gets a slot under `by_index`, the path with list indices in place of `names`, since older
            checkpoints use that path. `is_in_data`: the container is part of a value that is saved whole.
            """
            scan.containers[path] = scan.containers[by_index] = container
            entries = container.items() if isinstance(container, dict) else enumerate(container)
            for key, value in list(entries):
                name = key
                if isinstance(container, list):
                    name = names.get(id(value), key)
                child_path = f"{path}/{name}"
                if child_path in self._skip:
                    continue
                scan.slots[child_path] = scan.slots[f"{by_index}/{key}"] = _Slot(container, key)
                is_whole = not is_in_data and is_data(value) and not self._is_saved_by_entry(child_path, value)
                children = _children(value) if depth < _DEEPEST else None
                if is_whole:
                    scan.data[child_path] = value
                elif children is None and not is_in_data:
                    scan.opaque[child_path] = value
                if children is not None and id(children) not in seen:
                    seen.add(id(children))
                    walk(child_path, f"{by_index}/{key}", children, depth + 1, is_in_data or is_whole)

        for name, root in roots.items():
            walk(name, name, root, 0, False)
        return scan

    def _is_saved_by_entry(self, path: str, value: Any) -> bool:
        """Whether `value` is a dict of settings, saved by entry so that a resume restores only those that changed."""
        existed_at_wrap = self._first_containers is None or path in self._first_containers
        has_names = isinstance(value, dict) and all(isinstance(key, str) and "/" not in key for key in value)
        return existed_at_wrap and has_names and len(value) > 0


def _children(value: Any) -> dict | list | None:
    """Returns the dict or list to look into for `value`, or None.

    Containers, configs and the user's objects are looked into. The rest leads into a library.
    """
    if isinstance(value, dict | list):
        return value if len(value) <= MOST_ITEMS else None
    if isinstance(value, _NEVER_ENTERED) or not isinstance(getattr(value, "__dict__", None), dict) or is_data(value):
        return None
    if isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value):
        if package_of(type(value).__module__) == "isaac_collect":
            return None
        return vars(value)
    if is_library(type(value).__module__) or not SIMULATOR_CLASSES.isdisjoint(class_names(value)):
        return None
    return vars(value)


def _put(slot: _Slot, saved: Any, load: Loader) -> bool:
    """Loads a saved value into its slot. Returns whether it fitted."""
    try:
        slot.container[slot.key] = load(saved, slot.value)
    except DoesNotFit:
        return False
    return True
