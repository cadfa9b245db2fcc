"""Runs code, and then undoes every write it made to tensors that existed before, and every random draw.

Capturing a graph means running it a few times, and those runs must leave no trace. The journal watches which tensors
and generators a function changes, so no code has to declare its state, and users' code is covered too.
A storage is "older" if it existed before the run that is being watched.

The journal and the emulator see only what passes through torch's dispatcher. So a custom kernel must be a registered
op, or call `announce_launch`.
"""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack

from isaac_collect.graphs.rules import caller, refusal, unfused
from isaac_collect.utils.errors import CaptureError
from isaac_collect.utils.tensors import is_zero

_LARGE_BYTES = 2**20  # From this size on, a storage is compared by block sums, and is not copied if all zeros.
_HUGE_BYTES = 2**28  # From this size on, a GPU storage's copy is kept on the host.
_BLOCK = 256  # elements per sum in a summary
_CHUNK_BLOCKS = 4096  # blocks converted to float64 at a time, on a GPU
_FIX = "Set it up in __init__, and change it in place"


class Saved:
    """One storage as it was before a warm-up, held in little memory: a batch of images can fill most of a GPU."""

    def __init__(self, tensor: Tensor) -> None:
        self._live = live = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())
        self._is_large = live.nbytes >= _LARGE_BYTES and not live.is_meta and not live.is_complex()
        self._is_rounded = live.is_cuda and live.is_floating_point()  # Some CUDA kernels add in no fixed order.
        self._before: Tensor | None = None  # None stands for all zeros, as buffers are at start-up
        if not (self._is_large and is_zero(live)):
            is_offloaded = live.is_cuda and live.nbytes >= _HUGE_BYTES
            self._before = live.to("cpu" if is_offloaded else live.device, copy=True)

    def restore(self) -> None:
        if self._before is None:
            self._live.zero_()
        else:
            self._live.copy_(self._before)

    def zeroed(self) -> "Saved":
        """Returns a copy that restores the same storage to zeros."""
        twin = copy.copy(self)
        twin.forget()
        return twin

    def forget(self) -> None:
        """Drops the saved values, so that `restore` writes zeros."""
        self._before = None

    def agree(self, expected: Tensor, found: Tensor) -> bool:
        """True if two summaries are equal, or on a GPU differ only by rounding. The storage must be restored first."""
        not_both_nan = (expected == expected) | (found == found)
        differs = (expected != found) & not_both_nan
        if not differs.any():
            return True
        if not self._is_rounded:
            return False
        # Allow an error that is small beside what the runs changed.
        error = (expected - found)[differs].double().norm()
        change = (expected - self.summary()).nan_to_num(0.0, 0.0, 0.0).double().norm()
        return bool(error <= 1e-2 * change)

    def summary(self) -> Tensor:
        """Returns the current values, or for a large storage a weighted sum of each block, computed in chunks."""
        live = self._live
        if not self._is_large:
            return live.clone()
        weights = torch.arange(_BLOCK, 2 * _BLOCK, dtype=torch.float64, device=live.device)
        whole = len(live) // _BLOCK * _BLOCK
        blocks = live[:whole].view(-1, _BLOCK)
        sums = weights.new_empty(len(blocks))
        per_chunk = _CHUNK_BLOCKS if live.is_cuda else _CHUNK_BLOCKS // 16
        for chunk, out in zip(blocks.split(per_chunk), sums.split(per_chunk)):
            # Finite stand-ins keep a NaN or an infinity from turning its whole block's sum into one.
            values = chunk.to(torch.float64, copy=True).nan_to_num_(0.5, 2.0**200, -(2.0**200))
            torch.sum(values.mul_(weights), 1, out=out)
            del values  # so that only one chunk's copy exists at a time
        return torch.cat([sums, live[whole:].double()])


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def generator_id(generator: Any) -> int:
    return generator._cdata


def leaves_in(tree: Any) -> list[Any]:
    """Returns the leaves of an op's arguments or results.

    torch's `tree_leaves` would take a third of a capture's time.
    """
    if not isinstance(tree, tuple | list | dict):
        return [tree]
    parts = tree.values() if isinstance(tree, dict) else tree
    return [leaf for part in parts for leaf in leaves_in(part)]


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_in(tree) if isinstance(leaf, Tensor)]


def map_leaves(leaf_type: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """Returns an op's arguments with `function` applied to each leaf of this type."""
    if isinstance(tree, dict):
        return {name: map_leaves(leaf_type, function, part) for name, part in tree.items()}
    if type(tree) in (tuple, list):
        return type(tree)([map_leaves(leaf_type, function, part) for part in tree])
    if isinstance(tree, leaf_type):
        return function(tree)
    return tree


def written_by(op: Any, args: tuple, kwargs: dict) -> list[Tensor]:
    """Returns the tensors that this ATen call writes to."""
    if "batch_norm" in op._schema.name and "backward" not in op._schema.name:
        return tensors_in(args[3:5])  # The running statistics change, although the schema does not say so.
    if not op._schema.is_mutable:
        return []
    values = dict(zip((a.name for a in op._schema.arguments), args)) | kwargs
    return tensors_in([values.get(a.name) for a in op._schema.arguments if a.alias_info and a.alias_info.is_write])


class Journal(TorchDispatchMode):
    """Saves each older storage before its first write, and each generator before its first draw, for `undo`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.saved: dict[int, Saved] = {}  # the storages that have been written
        self._created: set[int] = set()
        self._streams: dict[int, tuple[torch.Generator, Tensor]] = {}
        self._save_generator(torch.default_generator)
        if device.type == "cuda":
            self._save_generator(torch.cuda.default_generators[device.index])

    @property
    def generators(self) -> list[torch.Generator]:
        return [generator for generator, _ in self._streams.values()]

    def undo(self) -> None:
        with torch.no_grad():
            for saved in reversed(self.saved.values()):  # The views of a Warp array are storages that overlap.
                saved.restore()
        for generator, state in self._streams.values():
            generator.set_state(state)

    def __enter__(self) -> "Journal":
        self._created.clear()  # What an earlier run created and kept is state by now.
        return super().__enter__()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Generator):
                self._save_generator(value)
        self.note_launch(written_by(op, args, kwargs))
        result = op(*args, **kwargs)
        inputs = {storage_id(t) for t in tensors_in((args, kwargs))}
        self._created.update({storage_id(t) for t in tensors_in(result)} - inputs)
        return result

    def note_launch(self, written: list[Tensor]) -> None:
        """Saves the older storages among those that a kernel is about to write."""
        for tensor in written:
            key = storage_id(tensor)
            if key not in self.saved and key not in self._created:
                self.saved[key] = Saved(tensor)

    def _save_generator(self, generator: torch.Generator) -> None:
        if generator_id(generator) not in self._streams:
            self._streams[generator_id(generator)] = (generator, generator.get_state())


def announce_launch(written: list[Tensor]) -> None:
    """Tells the active dispatch modes of a kernel that is not a torch op, and of all that it may write."""
    modes = _get_current_dispatch_mode_stack()
    with _disable_current_modes():
        for mode in modes:
            if hasattr(mode, "note_launch"):
                mode.note_launch(written)


@contextmanager
def undone(device: torch.device) -> Iterator[None]:
    """Undoes the block's writes to older tensors, and its random draws."""
    journal = Journal(device)
    try:
        with journal:
            yield
    finally:
        journal.undo()


@dataclass
class _Allocation:
    """A new storage, and the "file:line" that created it."""

    storage: StorageWeakRef
    dtype: torch.dtype
    where: str


class AllocationTracker(TorchDispatchMode):
    """Notes where each tensor is created, and which older tensors its values come from."""

    def __init__(self) -> None:
        super().__init__()
        self.writes = 0  # the number of in-place ops
        self._allocations: dict[int, _Allocation] = {}
        self._sources: dict[int, int] = {}  # for each storage, a bit mask of the older storages that it comes from
        self._bits: dict[int, int] = {}  # the bit of each older storage

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = op(*args, **kwargs or {})
        inputs = {storage_id(x) for x in tensors_in((args, kwargs))}
        sources = 0
        takes_shape_only = op._schema.name.endswith("_like") or "::new_" in op._schema.name
        if not takes_shape_only:
            for key in inputs:
                if key in self._allocations:
                    sources |= self._sources[key]
                else:
                    sources |= self._bits.setdefault(key, 1 << len(self._bits))
        for x in tensors_in(result):
            if storage_id(x) not in inputs or op._schema.name == "aten::lift_fresh":
                self._allocations[storage_id(x)] = _Allocation(StorageWeakRef(x.untyped_storage()), x.dtype, caller())
        for x in [*tensors_in(result), *written_by(op, args, kwargs or {})]:
            self._sources[storage_id(x)] = self._sources.get(storage_id(x), 0) | sources
        self.writes += op._schema.is_mutable
        return result

    def kept(self) -> dict[int, Tensor]:
        """Returns a tensor for each new storage that is still referenced, by storage id."""
        found = {}
        for key, allocation in self._allocations.items():
            storage = torch.UntypedStorage._new_with_weak_ptr(allocation.storage.cdata)
            if storage is not None:
                found[key] = torch.empty(0, dtype=allocation.dtype, device=storage.device).set_(storage)
        return found

    def where(self, key: int) -> str:
        """Returns the "file:line" that created this storage."""
        return self._allocations[key].where

    def comes_from(self, key: int, older: set[int]) -> bool:
        """True if the values of this storage were computed from any of the `older` storages."""
        return any(self._sources[key] & self._bits.get(source, 0) for source in older)


class FirstCall:
    """State that a function creates on its first call, such as a lazy tensor or the moments of a torch optimizer.

    That call is a warm-up, so such state would start the real run with the warm-up's values.
    """

    def __init__(self, function: Callable[[], None], journal: Journal) -> None:
        self._function = function
        self._journal = journal
        self._tracker = AllocationTracker()
        with journal, self._tracker:
            function()
        self._kept = self._tracker.kept()
        self._outcome = {key: saved.summary() for key, saved in journal.saved.items()}
        self._outcome |= {key: Saved(x).summary() for key, x in self._kept.items()}
        journal.undo()

    def settle(self, name: str, used_later: set[int], later_writes: int, on_fake_batch: bool) -> None:
        """Gives the lazy state the values from which a later call does what the first call did, or refuses it.

        `used_later` are the older storages that a later call uses, and `later_writes` is its number of in-place ops.
        `name` is the graph's, for the error. `on_fake_batch` says that the warm-up ran on made-up data.
        """
        saved = self._journal.saved
        tracker = self._tracker
        lazy = [key for key in self._kept if key in used_later]
        if on_fake_batch:
            for key in lazy:
                if key not in saved and tracker.comes_from(key, set(saved)):
                    raise refusal(tracker.where(key), f"This tensor would keep the warm-up's made-up values. {_FIX}")
        if not lazy and later_writes == tracker.writes:
            return
        after_first_call = {key: saved[key] for key in lazy if key in saved}
        zeroed = {key: x.zeroed() for key, x in after_first_call.items()}
        # Try the lazy state as zeros, then as the first call left it. The journal keeps the start that works.
        for start in (zeroed, after_first_call):
            saved.update(start)
            if self._repeats_the_first_call():
                return
        if lazy:
            where = tracker.where(next(iter(after_first_call), lazy[0]))
            raise refusal(where, f"This state is created by the first call, which is only a warm-up. {_FIX}")
        raise CaptureError(
            f"The first call of the graph {name!r} does something that later calls do not, and it is only a warm-up. "
            "Move that set-up from behind its Python flag into __init__, or use execution=eager."
        )

    def _repeats_the_first_call(self) -> bool:
        """True if a call from the journal's saved state ends as the first call did. The call is undone."""
        journal = self._journal
        journal.undo()
        self._function()
        outcome = {key: saved.summary() for key, saved in journal.saved.items() if key in self._outcome}
        journal.undo()
        return all(journal.saved[key].agree(self._outcome[key], x) for key, x in outcome.items())


def zeros_like_result(function: Callable[[], TensorDict], device: torch.device) -> TensorDict:
    """Returns zeros like the result of `function`, and undoes the call.

    State that the call creates cannot be undone, so that draws a warning.
    """
    with unfused(), undone(device), AllocationTracker() as tracker:
        result = function()
    result = result.apply(torch.zeros_like, filter_empty=False)
    kept = list(tracker.kept())
    if kept:
        warnings.warn(f"{tracker.where(kept[0])} keeps a tensor from a call on the fake batch. {_FIX}.", stacklevel=2)
    return result
