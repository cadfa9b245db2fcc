"""Turns a `Tape` into a graph. Tensors whose address changes are copied in, and new ones are copied out.

Since results are copied out, the task may keep or rebind any tensor, and the intermediate results of all graphs share
one pool. Resets are not replayed: they pick envs by index, and a graph would need tasks that reset by masks.
"""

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
    """Returns a flat view of all of the storage that `x` lies in."""
    return x.as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies each source to its target, in one launch for each dtype."""
    groups = defaultdict(list)
    for target, source in zip(targets, sources):
        groups[target.dtype].append((target, source))
    for pairs in groups.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def _location(x: Tensor) -> tuple[int, int, int]:
    """Returns the address and size of the tensor's storage, and its offset in it."""
    storage = x.untyped_storage()
    return storage.data_ptr(), storage.nbytes(), int(x.storage_offset())


class Graph:
    """The ops of one recording, captured as a CUDA graph or emulated.

    In every method, `tensors` are the tensors that the guards have read for this call, in their order. A storage that
    changes its address between calls is "moving": the graph works on a static copy of it. Storages go by
    the `storage_id` that they had in the recording.

    A "probe" is a small graph that computes the flag of one `Branch`, to tell if this call takes the recorded path.
    """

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
        self._used = [i for i, x in enumerate(read) if storage_id(x) in self._storages]  # positions in `tensors`
        self._recorded = {i: (storage_id(read[i]), _location(read[i])) for i in self._used}
        self._moving: dict[int, int] = {}  # the storages that are copied in, each with the position of a tensor in it
        self._fixed = self._used  # the positions of the tensors that are used where they lie
        self._addresses = [read[i].data_ptr() for i in self._used]
        self._static_buffers: dict[int, Tensor] = {}  # what each moving storage is copied into
        self._launch: Callable[[], None] | None = None
        self._outputs: list[Tensor] = []
        self._probes: list[tuple[Callable[[], None], list[Tensor]]] = []  # for each branch, a graph and its flag
        self.is_compiled = compile and not self._writes_to_an_alias()

    @property
    def is_captured(self) -> bool:
        return self._launch is not None

    @property
    def nbytes(self) -> int:
        """The memory that the graph keeps, apart from the intermediate results in the pool."""
        return sum(x.nbytes for x in (*self._static_buffers.values(), *self._outputs))

    def fits(self, tensors: list[Tensor]) -> bool:
        """True if the graph can run on these tensors. If one has newly moved, it must be captured again first."""
        if [tensors[i].data_ptr() for i in self._fixed] != self._addresses:
            moved = [i for i, address in zip(self._fixed, self._addresses) if tensors[i].data_ptr() != address]
            moving = self._moving | {self._recorded[i][0]: i for i in moved}
            if not self._can_copy_in(moving, tensors):
                return False
            self._set_moving(moving)
        return not self._moving or self._can_copy_in(self._moving, tensors)

    def _can_copy_in(self, moving: dict[int, int], tensors: list[Tensor]) -> bool:
        """True if each moving tensor lies in its storage as recorded, and no written storage has a new alias.

        Two storages that were apart in the recording may now be one, and the graph would miss a write through it.
        """
        starts: dict[int, int] = {}
        for i, (storage, (_, *recorded_extent)) in self._recorded.items():
            if storage in moving:
                start, *extent = _location(tensors[i])
                if extent != recorded_extent or starts.setdefault(storage, start) != start:
                    return False
        for start in starts.values():
            aliases = {other for other, at in starts.items() if at == start}
            aliases |= {other for other in self._starts.get(start, ()) if other not in moving}
            if len(aliases) > 1 and not aliases.isdisjoint(self.written):
                return False
        return True

    @cached_property
    def _starts(self) -> dict[int, list[int]]:
        """The recorded storages, by their address."""
        starts = defaultdict(list)
        for storage, x in self._storages.items():
            starts[x.untyped_storage().data_ptr()].append(storage)
        return starts

    def _set_moving(self, moving: dict[int, int]) -> None:
        """Gives each moving storage a static buffer, and drops the capture."""
        kept = [(i, address) for i, address in zip(self._fixed, self._addresses) if self._recorded[i][0] not in moving]
        self._fixed = [i for i, _ in kept]
        self._addresses = [address for _, address in kept]
        self._moving = moving
        self._static_buffers = {storage: whole_storage(self._storages[storage]).clone() for storage in moving}
        self._launch = None
        self._probes = []
        self._outputs = []  # They would outlive their pool, if this was its only graph.

    def _writes_to_an_alias(self) -> bool:
        """True if a written input shares its memory with another. Inductor takes its inputs to be apart."""
        starts = [x.untyped_storage().data_ptr() for x in self._inputs if isinstance(x, Tensor)]
        return any(starts.count(self._storages[storage].untyped_storage().data_ptr()) > 1 for storage in self.written)

    def live_storages(self, tensors: list[Tensor]) -> list[Tensor]:
        """Returns the storages that this call writes to, in the order of `written`."""
        return [self._live(storage, tensors) for storage in self.written]

    def _live(self, storage: int, tensors: list[Tensor]) -> Tensor:
        """Returns, as a flat view, the storage that this call has in place of a recorded one."""
        live = tensors[self._moving[storage]] if storage in self._moving else self._storages[storage]
        return whole_storage(live.view(self._storages[storage].dtype))

    @contextmanager
    def undone(self, tensors: list[Tensor]) -> Iterator[Callable[[], None]]:
        """Undoes the graph's writes and random draws after the block. It yields a function that does so earlier."""
        self._copy_in(tensors)
        written = [*self.live_storages(tensors), *self._static_buffers.values()]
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
        default = torch.default_generator
        if self._device.type == "cuda":
            default = torch.cuda.default_generators[self._device.index]
        return [default, *(x for x in self._inputs if isinstance(x, torch.Generator))]

    @torch.no_grad()
    def capture(self, tensors: list[Tensor]) -> None:
        """Captures each branch's probe, and then the whole tape. It stops at a branch that goes otherwise."""
        inputs = [self._static_input(x) for x in self._inputs]
        self._probes = []
        for branch in self._branches:
            flag: list[Tensor] = []
            probe = self._capture_module(branch.module, inputs[: branch.inputs], flag, tensors)
            self._probes.append((probe, flag))
            if not self.branches_match(tensors):
                return
        options: Any = {"fallback_random": True}  # A seed must give the same numbers as in plain code.
        module: Any = self._module
        if self.is_compiled:
            module = torch.compile(module, dynamic=False, options=options)
        self._launch = self._capture_module(module, inputs, self._outputs, tensors)

    def _capture_module(
        self, module: Any, inputs: list, outputs: list[Tensor], tensors: list[Tensor]
    ) -> Callable[[], None]:
        """Returns a function that launches `module(*inputs)`, whose results are then in `outputs`."""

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

    def branches_match(self, tensors: list[Tensor]) -> bool:
        """True if every branch goes as recorded. Each costs one GPU sync, as it does in the plain code."""
        if self._probes:
            self._copy_in(tensors)
        for (probe, flag), branch in zip(self._probes, self._branches):
            probe()
            if bool(flag[0]) != branch.outcome:
                return False
        return True

    def _static_input(self, x: Any) -> Any:
        """Returns the same view into the static buffer if `x` lies in a moving storage, or else `x`."""
        if not isinstance(x, Tensor) or storage_id(x) not in self._static_buffers:
            return x
        return self._static_buffers[storage_id(x)].view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())

    @torch.no_grad()
    def _copy_in(self, tensors: list[Tensor]) -> None:
        _copy(list(self._static_buffers.values()), [self._live(storage, tensors) for storage in self._static_buffers])

    @torch.no_grad()
    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        """Launches the graph, writes the changed moving storages back, and returns copies of the outputs."""
        assert self._launch is not None
        if self._moving and not self._probes:  # With probes, `branches_match` has copied them in.
            self._copy_in(tensors)
        self._launch()
        new = [
            torch.empty_strided(shape, stride, dtype=dtype, device=self._device)
            for shape, stride, dtype in self._layouts
        ]
        changed = [storage for storage in self._moving if storage in self.written]
        targets = [*new, *(self._live(storage, tensors) for storage in changed)]
        _copy(targets, [*self._outputs, *(self._static_buffers[storage] for storage in changed)])
        return new
