"""A CUDA graph's semantics on any device: record ATen calls with their tensors, and run the list again."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from isaac_collect.graphs.journal import generator_id, leaves_in, storage_id, tensors_in
from isaac_collect.graphs.replay import Replay
from isaac_collect.graphs.rules import PythonRules, caller, objection, refusal


@dataclass
class _Signature:
    """What a graph freezes about one call."""

    op: Any
    values: list[Any]
    addresses: list[tuple[int, int]]
    where: str


class Recording(TorchDispatchMode):
    """One checked run of a function. With `replayable`, `replay()` runs its calls again."""

    def __init__(self, function: Callable[[], None], replayable: bool) -> None:
        super().__init__()
        self._replayable = replayable
        self.replay, self.writes = Replay(), 0
        self.signatures: list[_Signature] = []
        self.parameters: set[Tensor] = set()  # what a backward pass can end at
        self._created: set[int] = set()
        self._scalars: dict[int, Tensor] = {}
        self._outside: dict[int, Any] = {}  # Held, so that a rebound buffer cannot get the old one's address.
        self._rules = PythonRules()
        try:
            with self._rules, self:
                function()
        except Exception:
            if self._rules.refused is None:
                raise
        if self._rules.refused is not None:
            raise self._rules.refused
        self.replay.finish()

    def __len__(self) -> int:
        return len(self.signatures)

    @property
    def older_storages(self) -> set[int]:
        return set(self._outside)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = op._schema.name
        if reason := objection(op, args, kwargs):
            raise self._rules.refuse(name.removeprefix("aten::"), reason)
        if name == "aten::lift_fresh":
            self._scalars[storage_id(args[0])] = args[0]
        pinned = self.replay.pin((args, kwargs)) if self._replayable else None
        result = op(*args, **kwargs)
        self.writes += op._schema.is_mutable
        given = tensors_in((args, kwargs))
        self.parameters.update(x for x in given if x.requires_grad and x.is_leaf and storage_id(x) not in self._created)
        inputs = {storage_id(t) for t in given}
        fresh = [(i, t) for i, t in enumerate(tensors_in(result)) if storage_id(t) not in inputs]
        if fresh or (op._schema.is_mutable and torch.Tag.inplace_view not in op.tags):
            self.signatures.append(self._sign(op, (args, kwargs)))
            self._created.update(storage_id(t) for _, t in fresh)
            if pinned is not None:
                self.replay.add(op, pinned, fresh)
        return result

    def _sign(self, op: Any, arguments: Any) -> _Signature:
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
                    self._outside[key] = leaf.untyped_storage()
                    signature.addresses.append((len(signature.values), key))
        return signature

    def check_same(self, other: "Recording") -> None:
        """Raise at the first line where two runs differ, since a graph would repeat just one of them."""
        for ours, theirs in zip_longest(self.signatures, other.signatures):
            if ours is None or theirs is None or ours.op != theirs.op or ours.where != theirs.where:
                problem = "Two calls ran different code near this line. Replace the Python branch with torch.where"
            elif ours.values != theirs.values:
                problem = "A Python value changes between calls. Keep it in a tensor, and change that in place"
            elif ours.addresses != theirs.addresses:
                problem = "A tensor used here is rebound between calls. Write `x.copy_(new)` in place of `x = new`"
            else:
                continue
            raise refusal((ours or theirs).where, problem)

    def check_device(self, device: torch.device) -> None:
        """A kernel takes a 0-d host tensor by value, so a graph would freeze it, and would never run host ops."""
        for signature in self.signatures:
            if any(self._outside[key].device.type != device.type for _, key in signature.addresses):
                raise refusal(signature.where, f"A tensor used here is not on {device}. Create it with device=")
