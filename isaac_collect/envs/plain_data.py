"""Plain data in the objects of users and libraries: how to tell that it has changed, store it, and put it back.

It is numbers, text, enums, arrays and random generators, in lists, tuples, sets, deques and dicts.
"""

import random
from collections import deque
from collections.abc import Iterable
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isaac_collect.utils.rng import load_generator

MOST_ITEMS = 2**16  # in one container
MOST_NUMBERS = 2**24  # in one array
_DEEPEST = 8  # levels of nested containers
_SCALARS = (bool, int, float, str, type(None), np.bool_, np.integer, np.floating)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "deque": deque, "set": set, "dict": dict}


class DoesNotFit(Exception):
    """A stored value has no place in the env as it is now."""


def is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return isinstance(value, Tensor) and value.layout == torch.strided


def is_data(value: Any, depth: int = 0) -> bool:
    """Whether `value` is plain data throughout, and so can be stored."""
    if isinstance(value, (*_SCALARS, Enum, *_GENERATORS)) or is_array(value):
        return not isinstance(value, random.SystemRandom)
    if _container_name(value) is None or len(value) > MOST_ITEMS or depth == _DEEPEST:
        return False
    return all(is_data(item, depth + 1) for item in _items(value))


def holds_arrays(data: Any) -> bool:
    """Whether `data` is a container with an array somewhere in it."""
    return any(is_array(item) or holds_arrays(item) for item in _items(data))


def is_too_large(data: Any) -> bool:
    if is_array(data):
        return np.prod(data.shape) > MOST_NUMBERS
    return any(map(is_too_large, _items(data)))


def _container_name(value: Any) -> str | None:
    if hasattr(type(value), "_fields"):  # A named tuple could not be built again.
        return None
    return next((name for name, cls in _CONTAINERS.items() if isinstance(value, cls)), None)


def _items(value: Any) -> Iterable[Any]:
    if _container_name(value) is None:
        return ()
    if isinstance(value, dict):
        return [*value, *value.values()]
    return value


def mark(data: Any) -> Any:
    """Returns a value that differs once the data has changed. A tensor may be large, so its write count is used."""
    if isinstance(data, Tensor):
        if data.is_inference():  # It has no count of writes, so it always counts as changed.
            return object()
        return data.data_ptr(), data._version
    if isinstance(data, np.ndarray):
        return hash(data.tobytes())
    if isinstance(data, torch.Generator):
        return mark(data.get_state().numpy())
    if isinstance(data, _GENERATORS):
        return mark(_state_of(data))
    if _container_name(data):
        return list(map(mark, _items(data)))
    return repr(data)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        load_generator(generator, state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def stored(data: Any) -> Any:
    """Returns a copy that loads with `weights_only`. `Loader` turns it back.

    Numbers, text, lists and tuples keep their form. All else becomes a dict of its "values" and a tag: "home" for an
    array, which is "numpy" or the device's type, and "kind" for the rest. "most" is a deque's `maxlen`.
    """
    if isinstance(data, np.ndarray):
        is_narrow = data.dtype.kind != "u" or data.itemsize == 1  # torch saves no wider unsigned type.
        return {"home": "numpy", "values": torch.from_numpy(data.astype(data.dtype if is_narrow else np.int64))}
    if isinstance(data, Tensor):
        return {"home": data.device.type, "values": data.detach().clone()}
    if isinstance(data, Enum):
        return {"kind": "enum", "values": data.name}
    if isinstance(data, _GENERATORS):
        return {"kind": "generator", "values": stored(_state_of(data))}
    kind = _container_name(data)
    if kind is None:
        return data.item() if isinstance(data, np.generic) else data
    items = [stored(item) for item in (data.items() if kind == "dict" else data)]
    if kind in ("list", "tuple"):
        return _CONTAINERS[kind](items)
    return {"kind": kind, "values": items, "most": getattr(data, "maxlen", None)}


class Loader:
    """Turns stored data back into what it was. Where the env has such an object already, that is filled in place.

    It is called with the `saved` value and the `live` one that the env has now. Per-env data is fitted to `num_envs`.
    """

    def __init__(self, device: torch.device, num_envs: int, saved_num_envs: int | None) -> None:
        self._device = device
        self._num_envs = num_envs
        self._saved_num_envs = saved_num_envs

    def __call__(self, saved: Any, live: Any) -> Any:
        if isinstance(saved, list | tuple):
            return self._sequence(saved, live)
        if not isinstance(saved, dict):
            return saved
        if "home" in saved:
            return self._array(saved, live)
        if saved["kind"] in _CONTAINERS:
            return self._container(saved, live)
        if saved["kind"] == "generator" and isinstance(live, _GENERATORS):
            _set_state(live, self(saved["values"], None))
            return live
        if isinstance(live, Enum) and saved["values"] in type(live).__members__:
            return type(live)[saved["values"]]
        raise DoesNotFit

    def _sequence(self, saved: list | tuple, live: Any) -> Any:
        if isinstance(live, list) and len(live) == self._num_envs and len(saved) == self._saved_num_envs:
            saved = [saved[place] for place in self._places(len(saved))]
        has_same_length = isinstance(live, list | tuple) and len(live) == len(saved)
        live_items = live if has_same_length else [None] * len(saved)
        items = type(saved)(map(self, saved, live_items))
        if not (isinstance(live, list) and isinstance(saved, list)):
            return items
        live[:] = items
        return live

    def _container(self, saved: dict[str, Any], live: Any) -> Any:
        cls = _CONTAINERS[saved["kind"]]
        if not isinstance(live, cls):
            live = deque(maxlen=saved["most"]) if cls is deque else cls()
        if cls is dict:
            keys = [self(key, None) for key, _ in saved["values"]]
            items: Any = {key: self(x, live.get(key)) for key, (_, x) in zip(keys, saved["values"])}
        else:
            items = [self(item, None) for item in saved["values"]]
        live.clear()
        if cls is deque:
            live.extend(items)
        else:
            live.update(items)
        return live

    def _array(self, saved: dict[str, Any], live: Any) -> Any:
        device = "cpu" if saved["home"] in ("numpy", "cpu") else self._device
        values = saved["values"].to(device, copy=True)
        # "was_resized" marks an array whose shape the task may change, so the live shape is no guide.
        is_per_env = values.shape[:1] == (self._saved_num_envs,)
        if is_array(live) and not saved.get("was_resized"):
            is_per_env = live.shape[:1] == (self._num_envs,) and values.ndim > 0 and len(values) > 0
        if is_per_env:
            values = values[self._places(len(values))]
        if saved["home"] == "numpy":
            values = values.numpy()
        if not is_array(live) or (saved.get("was_resized") and live.shape != values.shape):
            return values
        if live.shape != values.shape:
            raise DoesNotFit
        return _fill_in_place(live, values)

    def _places(self, count: int) -> np.ndarray:
        """Returns, for each env, the saved env at the same relative place among `count`, whose value it takes."""
        return np.arange(self._num_envs) * count // self._num_envs


def _fill_in_place(live: Any, values: Any) -> Any:
    """Returns `live` filled with `values` if it can hold them, since others may have a view of it. Else `values`."""
    if isinstance(live, np.ndarray) and isinstance(values, np.ndarray) and live.flags.writeable:
        if live.dtype.kind == values.dtype.kind or live.dtype.kind == "u":
            live[...] = values
            return live
    elif isinstance(live, Tensor) and live.dtype == values.dtype and 0 not in live.stride():
        # A stride of 0, ruled out above, means an expanded tensor, which cannot be written.
        with torch.inference_mode(live.is_inference()), torch.no_grad():
            return live.copy_(values)
    return values
