"""Computes an observation and leaves no trace: histories, filters, commands and random streams stay as they were.

A final observation is computed before a reset, on top of the step's own, so it must not advance any of those.
"""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isaac_collect.envs.attributes import SIMULATOR_CLASSES
from isaac_collect.utils.imports import package_of
from isaac_collect.utils.objects import CODE
from isaac_collect.utils.rng import forked_rng
from isaac_collect.utils.tensors import copy_together

_DISPLAYS = ("viser", "pxr", "omni")  # Viewers' packages. Other threads may change a command's handles to them.
_MAX_SMALL_NUMEL = 4096  # Above this a tensor is large, for `num_envs` of `Snapshot`.
_OPAQUE = (*CODE, str, bytes)
_MAX_DEPTH = 6  # how many containers or objects deep a snapshot looks


def _is_shared(value: Any) -> bool:
    """True for what a snapshot leaves out: configs, frozen weights, code, and the simulator's own objects."""
    is_config = dataclasses.is_dataclass(value) and type(value).__name__.endswith("Cfg")
    is_frozen_weight = isinstance(value, nn.Parameter) and not value.requires_grad
    cls: Any = type(value)
    return is_config or is_frozen_weight or _is_shared_class(cls)


@cache
def _is_shared_class(cls: Any) -> bool:
    names = {base.__name__ for base in cls.__mro__}
    is_simulator_class = not names.isdisjoint({*SIMULATOR_CLASSES, "VisualizationMarkers"})
    return is_simulator_class or issubclass(cls, _OPAQUE) or package_of(str(cls.__module__)) in _DISPLAYS


def _same_objects(now: Collection[Any], before: Collection[Any]) -> bool:
    return len(now) == len(before) and all(a is b for a, b in zip(now, before))


class Snapshot:
    """A copy of every tensor, array, generator, container and plain object that `roots` lead to.

    weights: include trainable parameters.
    num_envs: if set, a large tensor counts only if it has a row for each env. Others are data, such as a clip.
    """

    def __init__(self, roots: Iterable[Any], weights: bool = False, num_envs: int | None = None) -> None:
        self._num_envs = num_envs
        self._saved: dict[int, tuple[Any, Any]] = {}  # id -> (the live object, a copy of its contents)
        self._weights = weights  # Weights are large, so only the start-up probe looks at them.
        self._versions: dict[int, int] = {}  # id -> torch's count of in-place writes. Inference tensors have none.
        for root in roots:
            self._save(root, 0)

    def _save(self, value: Any, depth: int) -> None:
        if value is None or isinstance(value, int | float) or id(value) in self._saved or depth > _MAX_DEPTH:
            return
        if _is_shared(value) or (isinstance(value, nn.Parameter) and not self._weights):
            return
        children: Iterable[Any] = ()
        if isinstance(value, Tensor):
            if self._num_envs and value.numel() > _MAX_SMALL_NUMEL and len(value) != self._num_envs:
                return
            self._saved[id(value)] = (value, value.detach().clone())
            self._versions[id(value)] = 0 if value.is_inference() else value._version
        elif isinstance(value, torch.Generator):
            self._saved[id(value)] = (value, value.get_state())
        elif isinstance(value, np.ndarray | dict | list | deque):
            self._saved[id(value)] = (value, copy.copy(value))
            if isinstance(value, dict):
                children = value.values()
            elif not isinstance(value, np.ndarray):
                children = value
        elif isinstance(value, tuple):
            children = value
        elif isinstance(getattr(value, "__dict__", None), dict):
            self._save(vars(value), depth - isinstance(value, nn.Module))
        for child in children:  # Nested modules do not count towards the depth.
            self._save(child, depth + (not isinstance(child, nn.Module)))

    def changed(self) -> bool:
        """True if anything has been changed since the snapshot was taken."""
        for key, (live, saved) in self._saved.items():
            if isinstance(live, Tensor):
                written = not live.is_inference() and live._version != self._versions[key]
                same = not written and live.shape == saved.shape and bool(((live == saved) | (live != live)).all())
            elif isinstance(live, torch.Generator):
                same = torch.equal(live.get_state(), saved)
            elif isinstance(live, np.ndarray):
                same = live.tobytes() == saved.tobytes()
            elif isinstance(live, dict):
                same = _same_objects(live.values(), saved.values())
            else:
                same = _same_objects(live, saved)
            if not same:
                return True
        return False

    @torch.no_grad()
    def restore(self) -> None:
        """Puts the saved contents back, in place."""
        tensors = []
        for key, (live, saved) in self._saved.items():
            if isinstance(live, Tensor):
                # An expanded tensor (stride 0) cannot be copied into, so it is skipped if it shows no write.
                if live.is_inference() or live._version != self._versions[key] or 0 not in live.stride():
                    tensors.append((live, saved))
            elif isinstance(live, torch.Generator):
                live.set_state(saved)
            elif isinstance(live, np.ndarray):
                if live.flags.writeable:
                    live[...] = saved
            else:
                live.clear()
                if isinstance(live, dict):
                    live.update(saved)
                else:
                    live.extend(saved)
        copy_together(tensors)


class SideEffectGuard:
    """Undoes what observation code does to its stateful objects, to the env's attributes and to random streams."""

    def __init__(self, env: Any, device: torch.device) -> None:
        self._env = env
        self._device = device
        self._written: list[str] = []  # tensors on the env that the code changes in place

    @contextmanager
    def __call__(self, stateful: Iterable[Any]) -> Iterator[None]:
        """Undoes the block's side effects. `stateful` are the objects that it advances, such as history buffers."""
        attributes = dict(vars(self._env))
        snapshot = Snapshot([*stateful, *(attributes.get(name) for name in self._written)])
        try:
            with forked_rng(self._device):
                yield
        finally:
            snapshot.restore()
            for name in vars(self._env).keys() - attributes.keys():
                del vars(self._env)[name]
            vars(self._env).update(attributes)

    def probe(self, compute: Callable[[], dict], stateful: list[Any]) -> str | None:
        """Runs `compute` at start-up to learn what it changes. Returns what cannot be undone, if anything."""
        known = {id(value) for value in stateful}
        others = {name: value for name, value in vars(self._env).items() if id(value) not in known and name != "extras"}
        snapshots = {name: Snapshot([value], weights=True) for name, value in others.items()}
        with self(stateful):
            first = compute()
        changed = [name for name, snapshot in snapshots.items() if snapshot.changed()]
        for name in changed:
            snapshots[name].restore()
        self._written = [name for name in changed if isinstance(others[name], Tensor | torch.Generator)]
        # An object may also act on a schedule, or keep state where no snapshot reaches. It is not safe to call twice.
        irreversible = [name for name in changed if name not in self._written]
        if irreversible:
            return f"changes self.{irreversible[0]}"
        with self(stateful):
            second = compute()
        if any(not torch.equal(x.nan_to_num(), second[key].nan_to_num()) for key, x in first.items()):
            return "gives another result on each call"
        return None
