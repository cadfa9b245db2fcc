"""The capture of real CUDA graphs. Only a GPU can run this code."""

import gc
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from isaac_collect.graphs.journal import generator_id
from isaac_collect.utils.devices import is_out_of_memory
from isaac_collect.utils.errors import CaptureError

_WARM_UP_RUNS = 3


class CudaCapturer:
    """Captures graphs on one side stream, into one memory pool.

    They can share the pool in any replay order, because none leaves a result in it: each writes to buffers that were
    allocated before.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Little other code uses high-priority streams, so this class gets to place the stream's cuBLAS workspace.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self.new_pool()

    def new_pool(self) -> None:
        """Starts a memory pool for the next captures, since a pool ends with its last graph."""
        self._pool = torch.cuda.graph_pool_handle()
        self._first_graph: torch.cuda.CUDAGraph | None = None  # It keeps the pool while others come and go.

    def pool_bytes(self) -> int:
        """Returns the memory that the graphs' intermediate results take."""
        segments = torch.cuda.memory_snapshot()
        return sum(x["total_size"] for x in segments if tuple(x["segment_pool_id"]) == tuple(self._pool))

    @contextmanager
    def on_its_stream(self) -> Iterator[None]:
        """Runs the block on the stream of the captures, in order with what comes before and after it."""
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        try:
            with (
                torch.cuda.device(self._device),
                torch.cuda.stream(self._stream),  # It also brings the process back to its own stream after a failure.
                torch.autograd.set_multithreading_enabled(False),  # Another thread has another cuBLAS workspace.
            ):
                _place_cublas_workspace(self._device)
                yield
        finally:
            main.wait_stream(self._stream)

    def capture(
        self, function: Callable[[], None], generators: Iterable[torch.Generator], undo: Callable[[], None]
    ) -> Callable[[], None]:
        """Warms `function` up, captures it, and returns its replay. `undo` is called after each warm-up run."""
        with self.on_its_stream():
            for _ in range(_WARM_UP_RUNS):  # Libraries set themselves up for each stream, which a capture forbids.
                function()
                undo()
            with _explaining_refusals():
                graph = self._record(function, generators)
        return graph.replay  # It runs on the current stream, in order with the simulator's kernels.

    def capture_quickly(
        self, function: Callable[[], Any], generators: Iterable[torch.Generator]
    ) -> tuple[Callable[[], None], Any]:
        """Returns the replay and the result of a function that has just run within `on_its_stream`, as this must.

        It is for captures in mid-run, so it neither collects garbage nor empties torch's cache, which takes long.
        """
        is_inference = torch.is_inference_mode_enabled()
        with (
            _explaining_refusals(),
            torch.inference_mode(False),  # as in `_record`
            _without_garbage_collection(),
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            graph = torch.cuda.CUDAGraph()
            self._register(graph, generators)
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                with torch.inference_mode(is_inference), torch.no_grad(), refusing_waits():
                    result = function()
            finally:
                graph.capture_end()
                self._first_graph = self._first_graph or graph
        if any("Graph is empty" in str(warning.message) for warning in caught):  # All its ops were on empty tensors.
            return lambda: None, result
        return graph.replay, result

    def _record(self, function: Callable[[], None], generators: Iterable[torch.Generator]) -> torch.cuda.CUDAGraph:
        is_inference = torch.is_inference_mode_enabled()
        has_grad = torch.is_grad_enabled()
        # A first capture gives each generator tensors that all later ones write. Before torch 2.11 those would be
        # inference tensors, if made in that mode (pytorch issue 166792).
        gc.collect()
        with torch.inference_mode(False), _without_garbage_collection():
            graph = torch.cuda.CUDAGraph()
            self._register(graph, generators)
            with (
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
                torch.inference_mode(is_inference),
                torch.set_grad_enabled(has_grad),
            ):
                function()
        return graph

    def _register(self, graph: torch.cuda.CUDAGraph, generators: Iterable[torch.Generator]) -> None:
        """Tells the graph of the other CUDA generators, so that each replay draws new numbers from them."""
        if torch.__version__ >= "2.14.0":  # The capture finds the generators itself.
            return
        default = torch.cuda.default_generators[self._device.index]  # The capture registers this one.
        for generator in generators:
            if generator.device.type == "cuda" and generator_id(generator) != generator_id(default):
                graph.register_generator_state(generator)


@cache
def _workspace_pool(device: torch.device) -> torch.cuda.MemPool:
    return torch.cuda.MemPool()


def _place_cublas_workspace(device: torch.device) -> None:
    """Allocates the current stream's cuBLAS workspace in a pool that lasts and serves nothing else.

    Graphs point to their stream's workspace, which torch frees whenever `torch.compile` records a graph in its
    `reduce-overhead` mode. In such a pool, no other tensor can take that memory.
    """
    x = torch.ones(16, 16, device=device)
    with torch.cuda.use_mem_pool(_workspace_pool(device)):
        torch.mm(x, x)
        torch.addmm(x[0], x, x)  # cuBLASLt has its own.


def forget_autograd_nodes(parameters: Iterable[torch.Tensor]) -> None:
    """Drops the autograd node (`AccumulateGrad`) of each parameter.

    A tensor that the user has computed from a parameter keeps that node alive, and with it the stream of that time. A
    backward pass would then wait for that stream, which breaks a capture.
    """
    for parameter in parameters:
        data = parameter.data
        other_dtype = torch.float32 if data.dtype == torch.float64 else torch.float64
        parameter.data = data.new_empty(0, dtype=other_dtype)  # torch drops the node when the dtype changes.
        parameter.data = data


@contextmanager
def _explaining_refusals() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error) or isinstance(error, CaptureError):
            raise
        raise CaptureError(f"CUDA refused the capture: {error}\nStart again with execution=eager.") from error


@contextmanager
def refusing_waits() -> Iterator[None]:
    """Turns a GPU sync within the block into a `CaptureError`. A sync would also fail a capture, but less cleanly."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # It calls itself a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        raise CaptureError("has an op that waits for the device") from error
    finally:
        torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pauses the garbage collector, since freeing an old graph in mid-capture would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
