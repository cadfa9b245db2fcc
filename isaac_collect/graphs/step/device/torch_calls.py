"""Puts each torch call on the tape, in a form that waits for the device as seldom as it can.

Python data is uploaded once, `nonzero` fills a buffer of fixed size, and all `item`s are read together at the end.
"""

import operator
from collections.abc import Callable
from contextlib import nullcontext
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from isaac_collect.graphs.step.device.tape import Tape
from isaac_collect.graphs.step.device.watcher import Watcher
from isaac_collect.graphs.step.proof import Proof
from isaac_collect.graphs.step.python import trusted
from isaac_collect.graphs.step.python.guards import Guards
from isaac_collect.graphs.step.python.numbers import Numbers
from isaac_collect.graphs.step.symbols import Symbol, is_symbol, leaves, mapped, new_symbol, plain

_SIZES = ("size", "numel", "nelement", "__len__")  # They give symbols.
_FACTS = ("dim", "ndimension", "stride", "is_contiguous", "is_floating_point", "is_complex", "element_size")
_HOST_READS = ("tolist", "numpy", "cpu", "data_ptr", "storage_offset", "__array__", "__repr__", "__format__")
_CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor")
_UNINITIALIZED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_READ_SIZES_FROM_DATA = ("tensor_split", "_pack_padded_sequence")  # On a CPU they show no op that does.
_CONVERSIONS: dict[str, Callable[..., Any]] = {"__float__": float, "__int__": int, "__index__": operator.index}
_NOT_ABOUT_DATA = ("_set_grad_enabled", "__hash__", "device")
_INDEXING = ("getitem", "__getitem__")
_ASSIGNING = ("setitem", "__setitem__")


class TorchCalls(TorchFunctionMode):
    """Takes the torch calls that the tracer finds. As a mode, it also takes those that Python makes by itself.

    uploads: the tensors that were built from Python data, by their content. All recordings of a region share them.
    """

    def __init__(self, proof: Proof, guards: Guards, tape: Tape, numbers: Numbers, uploads: dict[Any, Tensor]) -> None:
        super().__init__()
        self._proof = proof
        self._guards = guards
        self.tape = tape
        self._numbers = numbers
        self._uploads = uploads
        self._items: list[tuple[Symbol, Tensor]] = []  # the result of each `item`, with its bits on the device

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if not self._proof.is_watching or getattr(func, "__name__", "") in _NOT_ABOUT_DATA:
            return func(*args, **kwargs)
        if not all(issubclass(cls, Tensor) for cls in types):
            return NotImplemented  # A wrapper, such as mjlab's TorchArray, calls again with its tensor.
        result = self.call(func, *args, **kwargs)
        for symbol in leaves(result, Symbol):  # It goes to code without hooks.
            self._numbers.pin(symbol)
        return plain(result)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Makes a torch call whose arguments are tensors, constants and symbols."""
        return self._proof.unwatched(self._call_past_this_mode, function, args, kwargs)

    def _call_past_this_mode(self, function: Any, args: tuple, kwargs: dict) -> Any:
        """Takes this mode off meanwhile, since it would slow down each read of a shape."""
        with _pop_mode_temporarily() if _get_current_function_mode() is self else nullcontext():
            return self._call(function, args, kwargs)

    def _call(self, function: Any, args: tuple, kwargs: dict) -> Any:
        name = getattr(function, "__name__", "").partition(".")[0]
        tensors = leaves((args, kwargs), Tensor)
        obstacle = self._obstacle(name, args, kwargs, tensors)
        if obstacle:
            self._proof.refuse(f"calls `{name}`, which {obstacle}")
            return function(*args, **kwargs)
        if self._stays_on_the_host(name, args, kwargs, tensors):
            return self._fold(name, function, args, kwargs)
        if name in _SIZES or name in _FACTS or name == "__get__":
            return self._fact(name, function, args, kwargs)
        if name == "item" or name in _CONVERSIONS:
            return self._item(args[0], function)
        if "out" in kwargs:  # Another count would resize it.
            for x in filter(self.tape.varies, tensors):
                self.tape.check(Tensor.size, x)
        data = tensors[1:] if name == "new_tensor" else tensors
        is_python_data = all(map(self._is_on_the_host, data)) and not leaves((args, kwargs), Symbol)
        if name in (*_CONSTRUCTORS, "to", "cuda") and is_python_data:
            return self.tape.add(Tensor.clone, self._upload(function(*args, **kwargs)))
        args, kwargs = mapped(self._snapshot, (args, kwargs))
        return self._add(name, function, args, kwargs)

    def _obstacle(self, name: str, args: tuple, kwargs: dict, tensors: list[Tensor]) -> str | None:
        """Returns why the call cannot go on a tape, or None if it can."""
        if not all(map(trusted.is_torch_argument, leaves((args, kwargs)))):
            return "takes an object whose state we cannot see"
        if kwargs.get("requires_grad"):
            return "computes with gradients"
        is_on_the_host = list(map(self._is_on_the_host, tensors))
        if any(on_the_host and self._guards.is_old(x) for x, on_the_host in zip(tensors, is_on_the_host)):
            return "works on a tensor that is on the host"
        if name in _HOST_READS and (not all(is_on_the_host) or name in ("numpy", "data_ptr", "__array__")):
            return "reads a tensor on the host"
        is_in_place = name in _ASSIGNING or name.startswith("__i") or (name.endswith("_") and name[-2:] != "__")
        targets = leaves([args[:1] if is_in_place else (), kwargs.get("out")], Tensor)
        if any(map(self._is_on_the_host, targets)) and not all(is_on_the_host):
            return "writes to a tensor that is on the host"
        if name == "new" or (name in (*_SIZES, *_FACTS) and not args):  # `new` tells a size from a tuple.
            return "we do not record in this form"
        if (name == "item" or name in _CONVERSIONS) and args[0].numel() != 1:
            return "raises an error"
        return None

    def _add(self, name: str, function: Any, args: tuple, kwargs: dict) -> Any:
        """Adds the call, or an equivalent of it that can be captured."""
        add = self.tape.add
        if name in _INDEXING:
            return self._index(*args)
        if name in _ASSIGNING:
            return self._assign(*args)
        if name == "index_fill_" and len(args) == 4 and is_symbol(args[3]):
            x, dim, index, number = args
            self._assign(x, (*[slice(None)] * (self._numbers.pin(dim) % self._rank(x)), index), number)
            return x
        finds_indices = name in ("nonzero", "where") and len(args) == 1 and kwargs.keys() <= {"as_tuple"}
        if finds_indices and self._rank(args[0]) == 1:
            rows = self._first_rows(add(_nonzero_padded, args[0]), args[0])
            if name == "where" or kwargs.get("as_tuple"):
                return (add(Tensor.select, rows, 1, 0),)
            return rows
        if name in _UNINITIALIZED:  # An audit compares every byte.
            return add(Tensor.zero_, add(function, *args, **kwargs))
        builds_from_data = name in _CONSTRUCTORS and not issubclass(type(args[-1] if args else None), Tensor)
        if builds_from_data or name in _READ_SIZES_FROM_DATA or trusted.script_needs_the_host(function):
            return self.tape.add_cut(function, *args, **kwargs)
        return self._checked_result(name, function, add(function, *args, **kwargs))

    def _checked_result(self, name: str, function: Any, result: Any) -> Any:
        """Ends the proof at Python data that no op has given, as from `is_pinned` or `untyped_storage`."""
        data = [x for x in leaves(result) if not issubclass(type(x), Tensor) and x not in (None, NotImplemented)]
        is_from_an_op = self.tape.nodes[-1].behaviour.cuts or trusted.is_script(function)
        is_known = all(trusted.is_constant(plain(x)) for x in data) and type(result) is not dict
        if not is_known or (data and not is_from_an_op and type(result) is not torch.dtype):
            self._proof.refuse(f"calls `{name}`, which reads a tensor on the host")
        return result

    # Tensors on the host

    def _is_on_the_host(self, x: Tensor) -> bool:
        return x.device.type != self.tape.device.type

    def _stays_on_the_host(self, name: str, args: tuple, kwargs: dict, tensors: list[Tensor]) -> bool:
        """True if the call works on Python data alone, while the task runs on a GPU."""
        target = self.tape.device.type
        names_the_device = any(type(x) in (str, torch.device) and target in str(x) for x in leaves((args, kwargs)))
        may_upload = names_the_device or name == "cuda" or type(kwargs.get("device")) is int
        is_default_device = torch.get_default_device().type == target and not kwargs.get("device") and not tensors
        return all(map(self._is_on_the_host, tensors)) and not may_upload and not is_default_device

    def _fold(self, name: str, function: Any, args: tuple, kwargs: dict) -> Any:
        """Makes a call on the host. The guards cover its data, so its result is a constant."""
        for symbol in leaves((args, kwargs), Symbol):
            self._numbers.pin(symbol)
        with Watcher(self.tape.device) as watcher:
            result = function(*args, **kwargs)
        if watcher.draws or not all(map(self._is_on_the_host, leaves(result, Tensor))):
            self._proof.refuse(f"calls `{name}`, which draws or keeps a tensor on the host")
        return result

    def _snapshot(self, value: Any) -> Any:
        """Returns a constant with the present content of a tensor on the host, and any other value as it is."""
        if issubclass(type(value), Tensor) and self._is_on_the_host(value):
            return self._upload(value)
        return value

    def _upload(self, x: Tensor) -> Tensor:
        """Returns a constant that is equal to `x`, and the same one for the same content."""
        content = repr(x.tolist()), x.dtype, x.shape, x.device
        if content not in self._uploads:
            self._uploads[content] = x.detach().clone()
        return self._uploads[content]

    # Shapes

    def _fact(self, name: str, function: Any, args: tuple, kwargs: dict) -> Any:
        """Returns a size or another fact about a tensor. The guards cover it, unless it follows from a count."""
        if name == "__get__":  # an attribute, such as `shape`
            return self.attribute(args[0], getattr(function.__self__, "__name__", "a property"))
        if name in _SIZES and (self.tape.varies(args[0]) or leaves((args, kwargs), Symbol)):
            return self.tape.add(function, *args, **kwargs)
        args, kwargs = mapped(self._numbers.pin, (args, kwargs))
        if self.tape.varies(args[0]):
            return self.tape.check(_called, function, args, list(kwargs.items()))
        return function(*args, **kwargs)

    def attribute(self, x: Tensor, name: str) -> Any:
        """Returns one of a tensor's `TENSOR_FIELDS`."""
        if name not in trusted.TENSOR_FIELDS:
            self._proof.refuse(f"reads `{name}` of a tensor")
        elif name in ("T", "mT", "data"):
            return self._call(getattr, (x, name), {})
        elif name == "shape":
            return self._call(Tensor.size, (x,), {})
        elif name in ("ndim", "dtype") and self.tape.varies(x):
            return self.tape.check(getattr, x, name)
        return getattr(x, name)

    def _rank(self, x: Tensor) -> int:
        return self.attribute(x, "ndim")

    # Indexing

    def _index(self, x: Tensor, key: Any) -> Tensor:
        key = self._uploaded_key(x, key)
        if self._is_mask(key) and self._rank(key) == 1:
            return self._first_rows(self.tape.add(_picked_padded, x, key), key)
        return self._adder_for(key)(operator.getitem, x, key)

    def _assign(self, x: Tensor, key: Any, value: Any) -> None:
        key = self._uploaded_key(x, key)
        is_number = type(plain(value)) in (bool, int, float)
        if is_number and self._is_mask(key):
            self.tape.add(_fill_rows, x, key, value)
            return
        slot = self.tape.slot_of(value)
        fills_a_slice = not leaves(key, Tensor) and any(type(part) in (slice, EllipsisType) for part in _parts(key))
        if is_number and slot and slot.is_counter:  # It is put on the device before the replay.
            value = self._guards.computed_input(_scalar, value, x.dtype, x.device)
        elif is_number and slot:
            value = self.tape.add(_scalar, value, x.dtype, x.device)
        elif is_number and not fills_a_slice:  # torch would upload it, and wait.
            value = self._upload(_scalar(value, x.dtype, x.device))
        self._adder_for(key, value)(operator.setitem, x, key, value)

    def _adder_for(self, key: Any, value: Any = None) -> Callable[..., Any]:
        """Returns how to add an indexing. A list that is left among its parts is read and uploaded on each call."""
        if self._has_one_index(key) or any(type(part) in (list, tuple, range) for part in (*_parts(key), value)):
            return self.tape.add_cut
        return self.tape.add

    def _has_one_index(self, key: Any) -> bool:
        """True if a part of the key is a 0-d tensor, which torch reads as a number. `squeeze` may make one."""
        return 0 in [self._rank(part) for part in leaves(key, Tensor)]

    def _uploaded_key(self, x: Tensor, key: Any) -> Any:
        if type(key) is tuple:
            return tuple(self._uploaded_key(x, part) for part in key)
        if type(key) is list and key and all(type(part) is int for part in key):
            return self._upload(torch.tensor(key, device=x.device))
        return key

    def _is_mask(self, key: Any) -> bool:
        return issubclass(type(key), Tensor) and key.dtype == torch.bool and not self._is_on_the_host(key)

    def _first_rows(self, rows: Tensor, mask: Tensor) -> Tensor:
        """Returns as many rows as the mask has set. Reading that count is the only wait."""
        return self.tape.add_cut(_narrowed, rows, self.tape.add(torch.count_nonzero, mask))

    # Numbers from the device

    def _item(self, x: Tensor, function: Any) -> Any:
        """Returns a symbol for the tensor's number. A replay reads it at the end, unless Python computes with it."""
        if x.dtype == torch.bool or x.is_complex():
            return self.tape.check(function, x)
        bits = self.tape.add(_to_bits, x)
        is_float = x.is_floating_point()
        symbol = new_symbol(_from_bits(bits, is_float))
        self._items.append((symbol, bits))
        self.tape.unread[id(symbol)] = lambda: self._rebind(symbol, self.tape.add_cut(_from_bits, bits, is_float))
        if function.__name__ == "item":
            return symbol
        return self._numbers.apply(_CONVERSIONS[function.__name__], symbol)

    def read_items(self) -> None:
        """Adds one read for all the `item`s that Python has only stored."""
        items = [(symbol, bits) for symbol, bits in self._items if self.tape.unread.pop(id(symbol), None)]
        if items:
            stacked = self.tape.add(torch.stack, [bits for _, bits in items])
            are_floats = tuple(isinstance(symbol, float) for symbol, _ in items)
            for (symbol, _), number in zip(items, self.tape.add_cut(_all_from_bits, stacked, are_floats)):
                self._rebind(symbol, number)

    def _rebind(self, symbol: Symbol, number: Symbol) -> None:
        slot = self.tape.slot_of(number)
        assert slot is not None
        self.tape.bind(symbol, slot)


def _called(function: Callable[..., Any], args: tuple, keywords: list) -> Any:
    return function(*args, **dict(keywords))


def _parts(key: Any) -> tuple:
    return key if type(key) is tuple else (key,)


def _scalar(number: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), number, dtype=dtype, device=device)


def _nonzero_padded(mask: Tensor) -> Tensor:
    return torch.nonzero_static(mask, size=len(mask), fill_value=0)


def _picked_padded(x: Tensor, mask: Tensor) -> Tensor:
    if mask.shape != x.shape[:1]:
        return x[mask]  # torch's own error
    return x[_nonzero_padded(mask)[:, 0]]


def _narrowed(rows: Tensor, count: Tensor) -> Tensor:
    return rows[: count.item()]  # type: ignore[misc]


def _fill_rows(x: Tensor, mask: Tensor, number: float) -> None:
    if mask.shape != x.shape[: mask.dim()]:
        x[mask] = number  # torch's own error
    x.masked_fill_(mask.reshape(*mask.shape, *[1] * (x.dim() - mask.dim())) if x.dim() else mask, number)


def _to_bits(x: Tensor) -> Tensor:
    """Returns a copy of the tensor's one number as 64 bits, so that ints and floats stack without rounding."""
    wide = torch.float64 if x.is_floating_point() else torch.int64
    return x.reshape(()).to(wide, copy=True).view(torch.int64)


def _from_bits(bits: Tensor, is_float: bool) -> float:
    return bits.view(torch.float64).item() if is_float else bits.item()


def _all_from_bits(bits: Tensor, are_floats: tuple[bool, ...]) -> list[float]:
    on_the_host = bits.cpu()
    readings = zip(on_the_host.tolist(), on_the_host.view(torch.float64).tolist(), are_floats)
    return [as_float if is_float else as_int for as_int, as_float, is_float in readings]
