"""The code that only a GPU can run."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch

from isaac_collect.errors import CaptureError, is_out_of_memory
from isaac_collect.graphs.journal import generator_id

_WARM_UP_RUNS = 3


class CudaCapturer:
    """Captures graphs on one side stream, into one memory pool.

    They can share the pool in any replay order, because none leaves a result in it: each writes to buffers that were
    allocated before.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Destroying a graph frees the cuBLAS workspace of its stream, so two live capturers should not share one.
        # torch hands streams out in turn, from a pool.
        taken = [other.stream for other in _capturers]
        offered = [torch.cuda.Stream(device) for _ in range(len(taken) + 1)]
        self.stream: torch.cuda.Stream = next((s for s in offered if s not in taken), offered[0])
        _capturers.add(self)
        self.new_pool()

    def new_pool(self) -> None:
        """A pool ends with its last graph."""
        self._pool = torch.cuda.graph_pool_handle()

    def capture(
        self, function: Callable[[], None], generators: Iterable[torch.Generator], undo: Callable[[], None]
    ) -> Callable[[], None]:
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self.stream.wait_stream(main)
        # The outer stream context also brings the process back to its own stream after a failed capture.
        with torch.cuda.device(self._device), torch.cuda.stream(self.stream):
            # cuBLAS and cuDNN allocate a workspace per stream on first use, which must not happen in the capture.
            for _ in range(_WARM_UP_RUNS):
                function()
                undo()
            default = torch.cuda.default_generators[self._device.index]  # The capture registers this one itself.
            for generator in generators if torch.__version__ < "2.14.0" else ():  # Newer torch finds them itself.
                if generator.device.type == "cuda" and generator_id(generator) != generator_id(default):
                    graph.register_generator_state(generator)
            try:
                with (
                    _undisturbed(),
                    torch.cuda.graph(graph, self._pool, self.stream, capture_error_mode="thread_local"),
                ):
                    function()
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                raise CaptureError(
                    f"CUDA refused the capture: {error}\nIf you hold a tensor that was computed from the policy with "
                    "gradients on, detach or delete it. Otherwise start again with execution=eager."
                ) from error
        main.wait_stream(self.stream)
        return graph.replay  # It runs on the current stream, in order with the simulator's kernels.


_capturers: WeakSet[CudaCapturer] = WeakSet()


@contextmanager
def _undisturbed() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.collect()
    gc.disable()  # Freeing an old graph in mid-capture would invalidate the capture.
    # So would an autograd node that a user's tensor keeps tied to the default stream. Newer torch can move it.
    override = getattr(torch.autograd.graph, "set_override_stale_capture_stream", lambda enabled: None)
    was_overriding = getattr(torch._C, "_override_stale_capture_stream", bool)()
    override(True)
    try:
        yield
    finally:
        override(was_overriding)
        if collecting:
            gc.enable()


def mark(device: torch.device) -> torch.cuda.Event:
    """A timestamp in the current stream. Taking it does not wait for the device."""
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def seconds_between(start: torch.cuda.Event, end: torch.cuda.Event) -> float | None:
    """None while the device has not reached `end`."""
    return start.elapsed_time(end) / 1e3 if end.query() else None


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to the device without waiting for it."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
