"""The code that only a GPU can run."""

import gc
from collections.abc import Callable, Iterable

import torch

from isaac_collect.errors import CaptureError
from isaac_collect.graphs.journal import generator_id

_WARM_UP_RUNS = 3


class CudaCapturer:
    """Captures graphs on one side stream, into one memory pool.

    They can share the pool in any replay order, because none leaves a result in it: each writes to buffers that were
    allocated before.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def capture(
        self, function: Callable[[], None], generators: Iterable[torch.Generator], undo: Callable[[], None]
    ) -> Callable[[], None]:
        with torch.cuda.device(self._device):
            # cuBLAS and cuDNN allocate a workspace per stream on first use, which must not happen in the capture.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                for _ in range(_WARM_UP_RUNS):
                    function()
                    undo()
            torch.cuda.current_stream().wait_stream(self._stream)

            graph = torch.cuda.CUDAGraph()
            default = torch.cuda.default_generators[self._device.index]  # The capture registers this one itself.
            for generator in generators:
                if generator.device.type == "cuda" and generator_id(generator) != generator_id(default):
                    graph.register_generator_state(generator)
            collecting = gc.isenabled()
            gc.collect()
            gc.disable()  # Freeing an old graph in mid-capture would invalidate the capture.
            try:
                with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
                    function()
            except RuntimeError as error:
                raise CaptureError(f"CUDA refused the capture: {error}\nUse execution=eager to go on.") from error
            finally:
                if collecting:
                    gc.enable()
        return graph.replay  # It runs on the current stream, in order with the simulator's kernels.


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
