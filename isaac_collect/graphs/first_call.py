"""State that a function creates on its first call, such as a lazy tensor or the moments of a torch optimizer.

That call is a warm-up, so such state would start the real run with the warm-up's values.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from isaac_collect.errors import CaptureError
from isaac_collect.graphs.journal import Journal, storage_id, tensors_in, undone, written_by
from isaac_collect.graphs.rules import caller, refusal
from isaac_collect.graphs.saved import Saved
from isaac_collect.graphs.torchscript import unfused

_FIX = "Set it up in __init__, and change it in place"


@dataclass
class _Birth:
    storage: StorageWeakRef
    dtype: torch.dtype
    where: str


class Births(TorchDispatchMode):
    """Notes where each tensor is created, and which older tensors its values come from."""

    def __init__(self) -> None:
        super().__init__()
        self.writes = 0
        self._births: dict[int, _Birth] = {}
        self._sources: dict[int, int] = {}  # a bit for each older storage
        self._bits: dict[int, int] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = op(*args, **kwargs or {})
        inputs, sources = {storage_id(x) for x in tensors_in((args, kwargs))}, 0
        takes_shape_only = op._schema.name.endswith("_like") or "::new_" in op._schema.name
        for key in () if takes_shape_only else inputs:
            sources |= self._sources[key] if key in self._births else self._bits.setdefault(key, 1 << len(self._bits))
        for x in tensors_in(result):
            if storage_id(x) not in inputs or op._schema.name == "aten::lift_fresh":
                self._births[storage_id(x)] = _Birth(StorageWeakRef(x.untyped_storage()), x.dtype, caller())
        for x in [*tensors_in(result), *written_by(op, args, kwargs or {})]:
            self._sources[storage_id(x)] = self._sources.get(storage_id(x), 0) | sources
        self.writes += op._schema.is_mutable
        return result

    def kept(self) -> dict[int, Tensor]:
        """The new storages that someone still holds."""
        found = {}
        for key, birth in self._births.items():
            if (storage := torch.UntypedStorage._new_with_weak_ptr(birth.storage.cdata)) is not None:
                found[key] = torch.empty(0, dtype=birth.dtype, device=storage.device).set_(storage)
        return found

    def where(self, key: int) -> str:
        return self._births[key].where

    def comes_from(self, key: int, older: set[int]) -> bool:
        return any(self._sources[key] & self._bits.get(source, 0) for source in older)


class FirstCall:
    def __init__(self, function: Callable[[], None], journal: Journal) -> None:
        self._function, self._journal, self._births = function, journal, Births()
        with journal, self._births:
            function()
        self._kept = self._births.kept()
        self._outcome = {key: saved.summary() for key, saved in journal.saved.items()}
        self._outcome |= {key: Saved(x).summary() for key, x in self._kept.items()}
        journal.undo()

    def settle(self, name: str, used_later: set[int], later_writes: int, made_up_data: bool) -> None:
        """Give that state the values from which a later call does what the first call did, or refuse it."""
        saved, births = self._journal.saved, self._births
        lazy = [key for key in self._kept if key in used_later]
        for key in lazy if made_up_data else ():
            if key not in saved and births.comes_from(key, set(saved)):
                raise refusal(births.where(key), f"This tensor would keep the warm-up's made-up values. {_FIX}")
        if not lazy and later_writes == births.writes:
            return
        as_left = {key: saved[key] for key in lazy if key in saved}
        for start in ({key: x.zeroed() for key, x in as_left.items()}, as_left):
            saved.update(start)
            if self._repeats_the_first_call():
                return
        if lazy:
            where = births.where(next(iter(as_left), lazy[0]))
            raise refusal(where, f"This state is created by the first call, which is only a warm-up. {_FIX}")
        raise CaptureError(
            f"The first call of the graph {name!r} does something that later calls do not, and it is only a warm-up. "
            "Move that set-up from behind its Python flag into __init__, or use execution=eager."
        )

    def _repeats_the_first_call(self) -> bool:
        journal = self._journal
        journal.undo()
        self._function()
        outcome = {key: saved.summary() for key, saved in journal.saved.items() if key in self._outcome}
        journal.undo()
        return all(journal.saved[key].agree(self._outcome[key], x) for key, x in outcome.items())


def zeros_like_result(function: Callable[[], TensorDict], device: torch.device) -> TensorDict:
    """Call it and undo it. State that it creates cannot be undone, so that draws a warning."""
    with unfused(), undone(device), Births() as births:
        result = function()
    result = result.apply(torch.zeros_like, filter_empty=False)
    for key in list(births.kept())[:1]:
        warnings.warn(f"{births.where(key)} keeps a tensor from a call on the fake batch. {_FIX}.", stacklevel=2)
    return result
