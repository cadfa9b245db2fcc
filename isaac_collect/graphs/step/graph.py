"""A tape as a graph. Tensors that lie elsewhere on each call are copied in, and new ones are copied out."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from isaac_collect.graphs.cuda import CudaCapturer, refusing_waits
from isaac_collect.graphs.journal import storage_id
from isaac_collect.graphs.step.recording import Recording


def whole_storage(x: Tensor) -> Tensor:
    return x.as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In one launch for each dtype."""
    groups = defaultdict(list)
    for target, source in zip(targets, sources):
        groups[target.dtype].append((target, source))
    for pairs in groups.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def _place(x: Tensor) -> tuple[int, int, int]:
    storage = x.untyped_storage()
    return storage.data_ptr(), storage.nbytes(), int(x.storage_offset())


class Graph:
    """Its `tensors` are always those that the guards have read, in their order."""

    def __init__(self, recording: Recording, cuda: CudaCapturer | None, compile: bool) -> None:
        tape = recording.tape
        self._module = tape.finish(recording.effects.outputs)
        self._inputs = tape.inputs
        self._branches = tape.branches
        self._cuda = cuda
        self._device = tape.device
        self._layouts = [(x.shape, x.stride(), x.dtype) for x in recording.effects.outputs]
        self._storages = {storage_id(x): x for x in self._inputs if isinstance(x, Tensor) and x.numel()}
        self.written = [storage for storage in self._storages if storage in tape.written]

        read = list(recording.guards.tensors.values())
        self._used = [i for i, x in enumerate(read) if storage_id(x) in self._storages]
        self._recorded = {i: (storage_id(read[i]), _place(read[i])) for i in self._used}
        self._moving: dict[int, int] = {}  # the storages that are copied in, each with a tensor that lies in it
        self._fixed = self._used
        self._addresses = [read[i].data_ptr() for i in self._used]
        self._stand_ins: dict[int, Tensor] = {}
        self._launch: Callable[[], None] | None = None
        self._outputs: list[Tensor] = []
        self._probes: list[tuple[Callable[[], None], list[Tensor]]] = []  # for each branch, a graph and its flag
        self.is_compiled = compile and not self._writes_to_an_alias()

    @property
    def is_captured(self) -> bool:
        return self._launch is not None

    @property
    def nbytes(self) -> int:
        """What it keeps, apart from the intermediate results in the pool."""
        return sum(x.nbytes for x in (*self._stand_ins.values(), *self._outputs))

    def fits(self, tensors: list[Tensor]) -> bool:
        """Whether it can run on them. If one has newly moved, it must be captured again first."""
        if [tensors[i].data_ptr() for i in self._fixed] != self._addresses:
            moved = [i for i, address in zip(self._fixed, self._addresses) if tensors[i].data_ptr() != address]
            moving = self._moving | {self._recorded[i][0]: i for i in moved}
            if not self._can_copy_in(moving, tensors):
                return False
            self._let_move(moving)
        return not self._moving or self._can_copy_in(self._moving, tensors)

    def _can_copy_in(self, moving: dict[int, int], tensors: list[Tensor]) -> bool:
        """Each must lie in its storage as it did, and what is written must have no alias that the graph would miss."""
        starts: dict[int, int] = {}
        for i, (storage, (_, *place)) in self._recorded.items():
            if storage in moving:
                start, *now = _place(tensors[i])
                if now != place or starts.setdefault(storage, start) != start:
                    return False
        for start in starts.values():
            aliases = {other for other, at in starts.items() if at == start}
            aliases |= {other for other in self._starts.get(start, ()) if other not in moving}
            if len(aliases) > 1 and not aliases.isdisjoint(self.written):
                return False
        return True

    @cached_property
    def _starts(self) -> dict[int, list[int]]:
        starts = defaultdict(list)
        for storage, x in self._storages.items():
            starts[x.untyped_storage().data_ptr()].append(storage)
        return starts

    def _let_move(self, moving: dict[int, int]) -> None:
        kept = [(i, address) for i, address in zip(self._fixed, self._addresses) if self._recorded[i][0] not in moving]
        self._fixed = [i for i, _ in kept]
        self._addresses = [address for _, address in kept]
        self._moving = moving
        self._stand_ins = {storage: whole_storage(self._storages[storage]).clone() for storage in moving}
        self._launch = None
        self._probes = []
        self._outputs = []  # They would outlive their pool, if this was its only graph.

    def _writes_to_an_alias(self) -> bool:
        """Inductor takes its inputs to be apart."""
        starts = [x.untyped_storage().data_ptr() for x in self._inputs if isinstance(x, Tensor)]
        return any(starts.count(self._storages[storage].untyped_storage().data_ptr()) > 1 for storage in self.written)

    def live_storages(self, tensors: list[Tensor]) -> list[Tensor]:
        """Where the call writes, in the order of `written`."""
        return [self._live(storage, tensors) for storage in self.written]

    def _live(self, storage: int, tensors: list[Tensor]) -> Tensor:
        live = tensors[self._moving[storage]] if storage in self._moving else self._storages[storage]
        return whole_storage(live.view(self._storages[storage].dtype))

    @contextmanager
    def undone(self, tensors: list[Tensor]) -> Iterator[Callable[[], None]]:
        self._copy_in(tensors)
        written = [*self.live_storages(tensors), *self._stand_ins.values()]
        before = [x.clone() for x in written]
        states = [generator.get_state() for generator in self.generators]

        def undo() -> None:
            _copy(written, before)
            for generator, state in zip(self.generators, states):
                generator.set_state(state)

        try:
            yield undo
        finally:
            undo()

    @property
    def generators(self) -> list[torch.Generator]:
        default = torch.cuda.default_generators[self._device.index] if self._device.type == "cuda" else None
        return [default or torch.default_generator, *(x for x in self._inputs if isinstance(x, torch.Generator))]

    @torch.no_grad()
    def capture(self, tensors: list[Tensor]) -> None:
        """It stops at a branch that this call takes otherwise."""
        inputs = [self._in_its_stand_in(x) for x in self._inputs]
        self._probes = []
        for branch in self._branches:
            flag: list[Tensor] = []
            self._probes.append((self._captured(branch.module, inputs[: branch.inputs], flag, tensors), flag))
            if not self.takes_its_branches(tensors):
                return
        options: Any = {"fallback_random": True}  # A seed must give the same numbers as in plain code.
        module = torch.compile(self._module, dynamic=False, options=options) if self.is_compiled else self._module
        self._launch = self._captured(module, inputs, self._outputs, tensors)

    def _captured(self, module: Any, inputs: list, outputs: list[Tensor], tensors: list[Tensor]) -> Callable[[], None]:
        def run() -> None:
            outputs[:] = module(*inputs)

        if self._cuda is None:
            return _disable_current_modes()(run)  # As with a CUDA graph, no mode sees its ops.
        with self.undone(tensors) as undo, _disable_current_modes():
            run()  # It may compile, or set a library up.
            undo()
            with refusing_waits():
                run()
            undo()
            return self._cuda.capture(run, self.generators, undo)

    def takes_its_branches(self, tensors: list[Tensor]) -> bool:
        """Each costs the wait that the plain code has there."""
        if self._probes:
            self._copy_in(tensors)
        for (probe, flag), branch in zip(self._probes, self._branches):
            probe()
            if bool(flag[0]) != branch.outcome:
                return False
        return True

    def _in_its_stand_in(self, x: Any) -> Any:
        if not isinstance(x, Tensor) or storage_id(x) not in self._stand_ins:
            return x
        return self._stand_ins[storage_id(x)].view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())

    @torch.no_grad()
    def _copy_in(self, tensors: list[Tensor]) -> None:
        _copy(list(self._stand_ins.values()), [self._live(storage, tensors) for storage in self._stand_ins])

    @torch.no_grad()
    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        assert self._launch is not None
        if self._moving and not self._probes:  # Otherwise they have been copied in for those.
            self._copy_in(tensors)
        self._launch()
        new = [torch.empty_strided(*layout[:2], dtype=layout[2], device=self._device) for layout in self._layouts]
        changed = [storage for storage in self._moving if storage in self.written]
        targets = [*new, *(self._live(storage, tensors) for storage in changed)]
        _copy(targets, [*self._outputs, *(self._stand_ins[storage] for storage in changed)])
        return new
