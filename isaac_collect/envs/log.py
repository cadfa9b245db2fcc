"""Means of the terms in `extras["log"]`, without a host read per step."""

import numbers
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


class EnvLog:
    """Counts each value once. Simulators leave old values in the dict until the next reset replaces them."""

    def __init__(self) -> None:
        self.always_new = False  # for an env that overwrites its values on every step, where torch cannot see it
        self.images: Mapping[str, Tensor] = {}  # the latest, for rsl_rl's logger
        self._last_dict: object = None
        self._last: dict[str, tuple[Any, int]] = {}
        self.clear()

    def clear(self) -> None:
        self._numbers: defaultdict[str, list[float]] = defaultdict(list)
        self._stacks: defaultdict[torch.device, list[tuple[list[str], Tensor]]] = defaultdict(list)
        self._counts: defaultdict[str, int] = defaultdict(int)  # of the values that the sums above hold

    def add(self, extras: Any, count: bool = True) -> None:
        """Take a step's new values. Without `count`, only remember them as seen."""
        self.images = extras.get("images", self.images)
        terms = extras.get("episode") or extras.get("log")
        if not isinstance(terms, Mapping):
            return
        fresh: defaultdict[torch.device, dict[str, Tensor]] = defaultdict(dict)
        for name, value in terms.items():
            version = value._version if isinstance(value, Tensor) and not value.is_inference() else 0
            last, last_version = self._last.get(name, (None, 0))
            self._last[name] = (value, version)
            is_stale = terms is self._last_dict and value is last and version == last_version
            if not count or (is_stale and not self.always_new):
                continue
            if isinstance(value, Tensor) and value.numel():
                fresh[value.device][name] = value.float().sum() if value.dim() else value
                self._counts[name] += value.numel()
            elif isinstance(value, (float, int, numbers.Real)):  # The first two are far quicker to test for.
                self._numbers[name].append(float(value))
                self._counts[name] += 1
            elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
                self._numbers[name].append(float(value.sum()))
                self._counts[name] += value.size
        self._last_dict = terms
        for device, values in fresh.items():
            self._stacks[device].append((list(values), torch.stack(list(values.values())).detach()))

    def means(self) -> dict[str, float]:
        """Each term's mean over all of its values since `clear`. One host read."""
        values = defaultdict(list, {name: list(seen) for name, seen in self._numbers.items()})
        for stacks in self._stacks.values():
            names = [name for step_names, _ in stacks for name in step_names]
            for name, value in zip(names, torch.cat([stack for _, stack in stacks]).tolist()):
                values[name].append(value)
        return {name: sum(sums) / self._counts[name] for name, sums in values.items() if self._counts[name]}
