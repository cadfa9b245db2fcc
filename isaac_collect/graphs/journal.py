"""Run code, then undo every write it made to tensors that existed before, and every random draw."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from isaac_collect.graphs.saved import Saved


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def generator_id(generator: Any) -> int:
    return generator._cdata


def leaves_in(tree: Any) -> list[Any]:
    """Of an op's arguments or results. torch's own `tree_leaves` would take a third of a capture's time."""
    if not isinstance(tree, tuple | list | dict):
        return [tree]
    return [leaf for part in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves_in(part)]


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_in(tree) if isinstance(leaf, Tensor)]


def written_by(op: Any, args: tuple, kwargs: dict) -> list[Tensor]:
    if "batch_norm" in op._schema.name and "backward" not in op._schema.name:
        return tensors_in(args[3:5])  # The running statistics change, although the schema does not say so.
    if not op._schema.is_mutable:
        return []
    values = dict(zip((a.name for a in op._schema.arguments), args)) | kwargs
    return tensors_in([values.get(a.name) for a in op._schema.arguments if a.alias_info and a.alias_info.is_write])


class Journal(TorchDispatchMode):
    """Finds the state of a function by watching it, so that users need not declare theirs."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.saved: dict[int, Saved] = {}  # the storages that have been written
        self._created: set[int] = set()
        self._streams: dict[int, tuple[torch.Generator, Tensor]] = {}
        self._note_generator(torch.default_generator)
        if device.type == "cuda":
            self._note_generator(torch.cuda.default_generators[device.index])

    @property
    def generators(self) -> list[torch.Generator]:
        return [generator for generator, _ in self._streams.values()]

    def undo(self) -> None:
        with torch.no_grad():
            for saved in self.saved.values():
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
                self._note_generator(value)
        for tensor in written_by(op, args, kwargs):
            key = storage_id(tensor)
            if key not in self.saved and key not in self._created:
                self.saved[key] = Saved(tensor)
        result = op(*args, **kwargs)
        inputs = {storage_id(t) for t in tensors_in((args, kwargs))}
        self._created.update({storage_id(t) for t in tensors_in(result)} - inputs)
        return result

    def _note_generator(self, generator: torch.Generator) -> None:
        if generator_id(generator) not in self._streams:
            self._streams[generator_id(generator)] = (generator, generator.get_state())


@contextmanager
def undone(device: torch.device) -> Iterator[None]:
    journal = Journal(device)
    try:
        with journal:
            yield
    finally:
        journal.undo()
