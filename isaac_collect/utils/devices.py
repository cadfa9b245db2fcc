"""Devices: choosing one, bounding and explaining its memory, and timing its work."""

import errno
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from isaac_collect.utils.errors import UsageError


def resolve_device(name: str | torch.device) -> torch.device:
    """Returns the checked device for a name, or for "auto". A CUDA device always has an index."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"Unknown device {name!r}. Use cpu, cuda or cuda:<index>.") from error
    if device.type not in ("cpu", "cuda", "meta"):
        raise UsageError(f"device={name} is not supported. Use cpu, cuda or cuda:<index>.")
    if device.type != "cuda":
        return torch.device(device.type)
    if not torch.cuda.is_available():
        raise UsageError(f"device={name} needs a GPU, and torch finds none. Use device=cpu, or a CUDA build of torch.")
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise UsageError(f"device={name} does not exist. Use an index below {torch.cuda.device_count()}.")
    return torch.device("cuda", index)


def uses_tf32() -> bool:
    """True if torch's matmuls on a GPU may use TF32."""
    backend = torch.backends.cuda.matmul
    if hasattr(backend, "fp32_precision"):  # From torch 2.9. Once a script has set it, reading allow_tf32 raises.
        return backend.fp32_precision == "tf32"
    return backend.allow_tf32


DEFAULT_ACTIVATIONS = 1024  # the numbers that a network's pass is assumed to hold for each sample


def rows_per_pass(
    device: torch.device, row_size: int, image_bytes: int = 0, activations: int = DEFAULT_ACTIVATIONS
) -> int:
    """Returns how many samples go through a network at once: enough to fill the device, few enough to bound memory.

    A sample costs the larger of `row_size`, the numbers in its input, and `activations`.
    `image_bytes` is the size of the batch's images. A CNN's pass takes ten times the memory of its input, so it is kept
    small compared with the batch.
    """
    if device.type == "cpu":
        min_elements, max_elements = 2**18, 2**22
    else:
        min_elements, max_elements = 2**23, 2**28
    elements = max_elements
    if image_bytes:
        elements = min(max_elements, max(min_elements, image_bytes // 256))
    return max(1, elements // max(row_size, activations))


LESS_MEMORY = (
    "The batch grows with num_envs and num_steps_per_env, so lower one of them. A higher num_mini_batches or "
    "precision=bf16 shrinks the update, final_obs=early keeps no final observations, resets.storage=host keeps a "
    "dataset off the GPU, and images take a quarter of the room as uint8."
)


# From the messages of torch's GPU and CPU allocators, of cuBLAS and cuDNN, and of Warp
_NO_MEMORY = ("out of memory", "DefaultCPUAllocator", "_ALLOC_FAILED", "Failed to allocate", "Cannot allocate memory")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError):
        return True
    return isinstance(error, RuntimeError | OSError) and any(text in str(error) for text in _NO_MEMORY)


@contextmanager
def explain_out_of_memory(advice: str = LESS_MEMORY) -> Iterator[None]:
    """Adds what would help to an out-of-memory error, which keeps its type."""
    try:
        yield
    except Exception as error:
        # An error that has a note, as from a block within this one, gets no second.
        if is_out_of_memory(error) and not hasattr(error, "__notes__"):
            error.add_note(advice)
        raise


def reading(path: object) -> AbstractContextManager[None]:
    """Returns a context in which an out-of-memory error names the file that is being read."""
    return explain_out_of_memory(f"{path} does not fit in memory. Give the job more, or use a smaller file.")


def is_system_error(error: BaseException) -> bool:
    """True if an error in reading a file comes from the system, and not from the file's content.

    EINVAL counts as the file's fault, since a truncated file causes a seek to before its start.
    """
    return is_out_of_memory(error) or (isinstance(error, OSError) and error.errno not in (None, errno.EINVAL))


class Timer:
    """Sums time by section: wall time on a CPU, stream time on a GPU. The names also label profiler ranges."""

    def __init__(self, device: torch.device) -> None:
        self.enabled = False  # Nobody reads the timer of a collector that is used on its own.
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._marks: deque[tuple[str | None, Any]] = deque()  # what began, and when
        self._range: Any = None  # the profiler's range for the running section
        self._seconds = defaultdict[str, float](float)

    def switch(self, name: str | None) -> None:
        """Ends the running section, and begins `name`. With None, the time until the next switch is not counted."""
        if self._range is not None:
            self._range = self._range.__exit__(None, None, None)
        if name and torch.autograd._profiler_enabled():
            self._range = torch.profiler.record_function(name).__enter__()
        if self.enabled:
            now = mark(self._device) if self._on_gpu else time.perf_counter()
            self._marks.append((name, now))

    def seconds(self) -> dict[str, float]:
        """Returns each section's seconds since `clear`. Work that the device has not finished counts later."""
        while len(self._marks) > 1:
            name, start = self._marks[0]
            _, end = self._marks[1]
            elapsed = seconds_between(start, end) if self._on_gpu else end - start
            if elapsed is None:
                break
            self._marks.popleft()
            if name:
                self._seconds[name] += elapsed
        return dict(self._seconds)

    def clear(self) -> None:
        self._seconds.clear()


def mark(device: torch.device) -> torch.cuda.Event:
    """Returns a timestamp in the current stream, without waiting for the device."""
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def seconds_between(start: torch.cuda.Event, end: torch.cuda.Event) -> float | None:
    """Returns the time between two marks, or None while the device has not reached `end`."""
    return start.elapsed_time(end) / 1e3 if end.query() else None


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies a tensor to the device without waiting for it."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
