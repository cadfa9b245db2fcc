"""Buffers at fixed addresses for the tensors that go into and out of graphs.

A graph leaves nothing in its memory pool, so all graphs share one. Whole storages move, so views stay views of each
other. Python only ever gets copies, and may keep or rebind them.
"""

from bisect import bisect_left
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from isaac_collect.graphs.step.symbols import leaves, mapped

_MIN_BYTES = 512
_MAX_BORROWED_BYTES = 2**26  # A larger storage is used where it lies, with a graph for each address.


def _bytes_of(x: Tensor) -> Tensor:
    return x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())


def _view_like(x: Tensor, buffer: Tensor) -> Tensor:
    """Returns the view into the buffer's storage that `x` is into its own."""
    return x.new_empty(0).set_(buffer.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def _copy(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copies each source to its target, in one launch."""
    if pairs:
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


class Homes:
    """The buffers of one region. A tensor from Python is "borrowed": copied in for one call, and back if written."""

    def __init__(self, device: torch.device) -> None:
        self.must_copy_back = False
        self._device = device
        self._buffers: dict[tuple[Hashable, int], Tensor] = {}
        self._by_address: dict[int, Tensor] = {}
        self._borrowed: dict[int, tuple[Tensor, Tensor]] = {}  # by the original's address: its bytes at home, and own

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def begin(self) -> None:
        """Starts a call, in which nothing is borrowed yet."""
        self._borrowed = {}
        self.must_copy_back = False

    def _room(self, name: Hashable, nbytes: int) -> Tensor:
        """Returns so many bytes of the home for `name`. Its size is a power of two, so that many counts share it."""
        size = max(_MIN_BYTES, 1 << (nbytes - 1).bit_length())
        if (name, size) not in self._buffers:
            with torch.inference_mode(False):
                buffer = torch.zeros(size, dtype=torch.uint8, device=self._device)
            self._buffers[name, size] = self._by_address[buffer.data_ptr()] = buffer
        return self._buffers[name, size][:nbytes]

    def borrow(self, tensors: list[Tensor], names: Sequence[str], fixed: list[int]) -> list[Tensor]:
        """Returns the tensors as views into homes. `fixed` has the sorted addresses that the tape uses in place."""
        views = []
        pairs = []
        for x, name in zip(tensors, names):
            storage = x.untyped_storage()
            address = storage.data_ptr()
            if address not in self._borrowed and _can_move(storage, fixed):
                self._borrowed[address] = self._room(name, storage.nbytes()), _bytes_of(x)
                pairs.append(self._borrowed[address])
            views.append(_view_like(x, self._borrowed[address][0]) if address in self._borrowed else x)
        _copy(pairs)
        return views

    def carry(self, results: tuple, names: Sequence[Hashable], inputs: Any) -> tuple:
        """Returns the results with each new storage moved to a home. Those in the storages of `inputs` stay."""
        older = {x.untyped_storage().data_ptr() for x in leaves(inputs, Tensor)}
        moved: dict[int, tuple[Tensor, Tensor]] = {}
        views: dict[int, Tensor] = {}
        for result, name in zip(results, names):
            for position, x in enumerate(leaves(result, Tensor)):
                storage = x.untyped_storage()
                address = storage.data_ptr()
                if address not in older and storage.nbytes():
                    if address not in moved:
                        moved[address] = self._room((name, position), storage.nbytes()), _bytes_of(x)
                    views[id(x)] = _view_like(x, moved[address][0])
        _copy(list(moved.values()))
        return mapped(lambda x: views.get(id(x), x), results)

    def hand_over(self, values: Sequence[Any]) -> list[Any]:
        """Ends a call. Returns the values as new tensors that lie in no home, and copies borrowed ones back."""
        targets = {at_home.data_ptr(): original for at_home, original in self._borrowed.values()}
        pairs = []
        if self.must_copy_back:
            pairs = [(original, at_home) for at_home, original in self._borrowed.values()]
        self.begin()

        def handed_over(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            address = x.untyped_storage().data_ptr()
            if address not in self._by_address:
                return x.detach()  # A graph may keep `x` for its next launch.
            if address not in targets:
                targets[address] = torch.empty_like(self._by_address[address])
                pairs.append((targets[address], self._by_address[address]))
            return _view_like(x, targets[address])

        results = [mapped(handed_over, value) for value in values]
        _copy(pairs)
        return results


def _can_move(storage: Any, fixed: list[int]) -> bool:
    """True for a storage that torch owns, unless the tape also reaches it by another way."""
    start = storage.data_ptr()
    size = storage.nbytes()
    is_also_fixed = bisect_left(fixed, start) != bisect_left(fixed, start + size)
    return storage.resizable() and 0 < size <= _MAX_BORROWED_BYTES and not is_also_fixed
