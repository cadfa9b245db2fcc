"""Emulates a CUDA graph on any device: it records ATen calls with their tensors, and runs the list again."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from isaac_collect.graphs.journal import generator_id, leaves_in, map_leaves, storage_id, tensors_in
from isaac_collect.graphs.rules import PythonRules, caller, objection, refusal

_POOLED_BYTES = 2**16  # Intermediate results from this size on are freed after their last use, as in a graph's pool.


@dataclass
class _Signature:
    """What a graph freezes about one call."""

    op: Any
    values: list[Any]  # for each argument its value, or for a tensor its shape and offset
    addresses: list[tuple[int, int]]  # for each older tensor, its position in `values` (from 1) and its storage id
    where: str  # "file:line"


class Recording(TorchDispatchMode):
    """Runs a function once, on construction, and raises if it does something that a CUDA graph cannot capture.

    With `replayable`, `replay()` runs its ATen calls again. A storage is "older" if it existed before this run.
    """

    def __init__(self, function: Callable[[], None], replayable: bool) -> None:
        super().__init__()
        self._replayable = replayable
        self.replay = Replay()
        self.writes = 0  # the number of in-place ops
        self.signatures: list[_Signature] = []
        self.parameters: set[Tensor] = set()  # what a backward pass can end at
        self._created: set[int] = set()
        self._scalars: dict[int, Tensor] = {}  # tensors made from Python numbers, which are compared by value
        self._older: dict[int, Any] = {}  # Held, so that a rebound buffer cannot get the old one's address.
        self._rules = PythonRules()
        try:
            with self._rules, self:
                function()
        except Exception:
            if self._rules.refused is None:
                raise
        # A refusal counts even if the function caught it, or raised another error in its place.
        if self._rules.refused is not None:
            raise self._rules.refused
        self.replay.finish()

    def __len__(self) -> int:
        return len(self.signatures)

    @property
    def older_storages(self) -> set[int]:
        """The ids of the storages that the run has used and has not created."""
        return set(self._older)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = op._schema.name
        reason = objection(op, args, kwargs)
        if reason:
            raise self._rules.refuse(name.removeprefix("aten::"), reason)
        if name == "aten::lift_fresh":  # how `torch.tensor(...)` reaches the dispatcher
            self._scalars[storage_id(args[0])] = args[0]
        pinned = self.replay.pin((args, kwargs)) if self._replayable else None
        result = op(*args, **kwargs)
        self.writes += op._schema.is_mutable
        tensors = tensors_in((args, kwargs))
        for x in tensors:
            if x.requires_grad and x.is_leaf and storage_id(x) not in self._created:
                self.parameters.add(x)
        inputs = {storage_id(t) for t in tensors}
        fresh = [(i, t) for i, t in enumerate(tensors_in(result)) if storage_id(t) not in inputs]
        writes_values = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
        if fresh or writes_values:  # Views launch no kernel, so a graph does not hold them.
            self.signatures.append(self._signature_of(op, (args, kwargs)))
            self._created.update(storage_id(t) for _, t in fresh)
            if pinned is not None:
                self.replay.add(op, pinned, fresh)
        return result

    def _signature_of(self, op: Any, arguments: Any) -> _Signature:
        signature = _Signature(op, [], [], caller())
        for leaf in leaves_in(arguments):
            if isinstance(leaf, torch.Generator):
                signature.values.append(generator_id(leaf))
            elif not isinstance(leaf, Tensor):
                signature.values.append(repr(leaf))
            elif (key := storage_id(leaf)) in self._scalars:
                signature.values.append(repr(leaf.item()))
            else:
                signature.values.append((leaf.shape, leaf.storage_offset()))
                if key not in self._created and leaf.numel():
                    self._older[key] = leaf.untyped_storage()
                    signature.addresses.append((len(signature.values), key))
        return signature

    def check_same(self, other: "Recording") -> None:
        """Raises at the first line where two runs differ, since a graph would repeat just one of them."""
        for first, second in zip_longest(self.signatures, other.signatures):
            if first is None or second is None or first.op != second.op or first.where != second.where:
                problem = "Two calls ran different code near this line. Replace the Python branch with torch.where"
            elif first.values != second.values:
                problem = "A Python value changes between calls. Keep it in a tensor, and change that in place"
            elif first.addresses != second.addresses:
                problem = "A tensor used here is rebound between calls. Write `x.copy_(new)` in place of `x = new`"
            else:
                continue
            raise refusal((first or second).where, problem)

    def check_device(self, device: torch.device) -> None:
        """Raises at the first use of an older tensor that is not on `device`.

        A kernel takes a 0-d host tensor by value, so a graph would freeze it. And a graph never runs host ops.
        """
        for signature in self.signatures:
            if any(self._older[key].device.type != device.type for _, key in signature.addresses):
                raise refusal(signature.where, f"A tensor used here is not on {device}. Create it with device=")


@dataclass(frozen=True)
class _Pooled:
    """Where a tensor lies in an intermediate result that exists only during a replay."""

    storage: int
    dtype: torch.dtype
    geometry: tuple  # (offset, shape, stride)

    def within(self, pool: dict[int, Any]) -> Tensor:
        storage = pool[self.storage]
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.geometry)


@dataclass
class _Call:
    """One ATen call of a replay. `last_uses` are the pooled storages that are freed after it."""

    op: Any
    arguments: Any  # (args, kwargs)
    outputs: list[tuple[int, Tensor | _Pooled]]  # position among the results, and what was recorded for it
    grad_enabled: bool  # oneDNN's LSTM keeps its workspace only in grad mode
    reads_pool: bool
    last_uses: list[int] = field(default_factory=list)


class Replay:
    """A list of ATen calls that runs again on the same memory, as a CUDA graph does."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._pooled: dict[int, StorageWeakRef] = {}
        self._last_use: dict[int, _Call] = {}
        self._kept: dict[int, Any] = {}  # pooled storages that are still referenced after the function returns

    def pin(self, arguments: Any) -> Any:
        """Returns the arguments with their addresses and shapes fixed, whatever is rebound or reshaped later."""
        return map_leaves(Tensor, self._pin, arguments)

    def _pin(self, x: Tensor) -> Tensor | _Pooled:
        key = storage_id(x)
        if key in self._pooled:
            return _Pooled(key, x.dtype, (x.storage_offset(), x.shape, x.stride()))
        return x.detach()

    def add(self, op: Any, pinned: Any, fresh: Iterable[tuple[int, Tensor]]) -> None:
        """Appends a call. `fresh` has the results that lie in new storages, each with its position."""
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
        """Ends the recording. A result that the function has kept must be written where it is, as a graph would."""
        for key, reference in self._pooled.items():
            storage = torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
            if storage is not None:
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
            args, kwargs = map_leaves(_Pooled, lambda part: part.within(pool), call.arguments)
        torch._C._set_grad_enabled(call.grad_enabled)
        result = call.op(*args, **kwargs)
        if not call.outputs:
            return
        results = [result] if isinstance(result, Tensor) else tensors_in(result)
        for position, output in call.outputs:
            if isinstance(output, Tensor):
                output.copy_(results[position])
            elif output.storage in self._kept:
                output.within(pool).copy_(results[position])
            else:
                pool[output.storage] = results[position].untyped_storage()
