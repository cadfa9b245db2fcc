"""The emulator's graph: a list of ATen calls with their tensors, which can be run again."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_map_only

from isaac_collect.graphs.journal import leaves_in, storage_id, tensors_in

_POOLED_BYTES = 2**16  # Intermediate results from this size on are freed after their last use, as in a graph's pool.


@dataclass(frozen=True)
class _Pooled:
    """Where a tensor lies in an intermediate result that exists only during a replay."""

    storage: int
    dtype: torch.dtype
    geometry: tuple

    def within(self, pool: dict[int, Any]) -> Tensor:
        storage = pool[self.storage]
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.geometry)


@dataclass
class _Call:
    op: Any
    arguments: Any  # (args, kwargs)
    outputs: list[tuple[int, Tensor | _Pooled]]  # position among the results, and what was recorded for it
    grad_enabled: bool  # oneDNN's LSTM keeps its workspace only in grad mode
    reads_pool: bool
    last_uses: list[int] = field(default_factory=list)


class Replay:
    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._pooled: dict[int, StorageWeakRef] = {}
        self._last_use: dict[int, _Call] = {}
        self._kept: dict[int, Any] = {}

    def pin(self, arguments: Any) -> Any:
        """Fix the addresses and shapes of this moment, whatever is rebound or reshaped later."""
        return tree_map_only(Tensor, self._pin, arguments)

    def _pin(self, x: Tensor) -> Tensor | _Pooled:
        if (key := storage_id(x)) in self._pooled:
            return _Pooled(key, x.dtype, (x.storage_offset(), x.shape, x.stride()))
        return x.detach()

    def add(self, op: Any, pinned: Any, fresh: Iterable[tuple[int, Tensor]]) -> None:
        outputs = []
        for position, x in fresh:
            if x.untyped_storage().nbytes() >= _POOLED_BYTES:
                self._pooled[storage_id(x)] = StorageWeakRef(x.untyped_storage())
            outputs.append((position, self._pin(x)))
        read = [leaf for leaf in leaves_in(pinned) if isinstance(leaf, _Pooled)]
        self._calls.append(_Call(op, pinned, outputs, torch.is_grad_enabled(), bool(read)))
        for part in (*read, *(output for _, output in outputs if isinstance(output, _Pooled))):
            self._last_use[part.storage] = self._calls[-1]

    def finish(self) -> None:
        """A result that the function has kept must be written where it is, as a graph would."""
        for key, reference in self._pooled.items():
            if (storage := torch.UntypedStorage._new_with_weak_ptr(reference.cdata)) is not None:
                self._kept[key] = storage
            self._last_use[key].last_uses.append(key)

    @torch.no_grad()
    def __call__(self) -> None:
        pool = dict(self._kept)
        for call in self._calls:
            self._run(call, pool)
            for key in call.last_uses:
                del pool[key]

    def _run(self, call: _Call, pool: dict[int, Any]) -> None:
        args, kwargs = call.arguments
        if call.reads_pool:
            args, kwargs = tree_map_only(_Pooled, lambda part: part.within(pool), call.arguments)
        torch._C._set_grad_enabled(call.grad_enabled)
        result = call.op(*args, **kwargs)
        results = [result] if isinstance(result, Tensor) else tensors_in(result) if call.outputs else []
        for position, output in call.outputs:
            if isinstance(output, Tensor):
                output.copy_(results[position])
            elif output.storage in self._kept:
                output.within(pool).copy_(results[position])
            else:
                pool[output.storage] = results[position].untyped_storage()
