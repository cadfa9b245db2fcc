"""What stands on a tape for Warp's work: a kernel's launch, and a call of a physics engine.

Warp does not tell which arrays a kernel writes, and Isaac Lab writes to those that it lists as inputs. So a launch says
that it reads and writes all of them, and an audit undoes and compares all of them.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from isaac_collect.graphs.journal import announce_launch
from isaac_collect.graphs.step.device.nodes import Described
from isaac_collect.utils.patching import replaced


@cache
def warp() -> Any:
    return importlib.import_module("warp")


def array_layout(array: Any) -> tuple:
    """Returns a Warp array's memory. Arrays with the same layout can stand for each other."""
    return array.ptr, array.shape, array.strides, array.dtype, array.requires_grad


class OldArray(Described):
    """A Warp array whose memory is older than the call."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __repr__(self) -> str:
        return f"array{array_layout(self.array)}"

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)


class AsArray(Described):
    """In the pair `(AsArray(dtype), tensor)`, it stands for a Warp array on the memory of a tape's tensor."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype

    def __repr__(self) -> str:
        return f"as array of {self.dtype}"


def _for_warp(value: Any) -> Any:
    """Returns the argument that Warp gets for one of a node."""
    if type(value) is OldArray:
        return value.array
    if type(value) is tuple and value and type(value[0]) is AsArray:
        wrapper, tensor = value
        return warp().from_torch(tensor, dtype=wrapper.dtype)
    return value


def _announced(memory: list[Tensor]) -> AbstractContextManager[Any]:
    """Tells audits and the profiler of one launch. Returns a context that hides its inner work from them."""
    if not torch._C._len_torch_dispatch_stack():
        return nullcontext()
    announce_launch(memory)
    return _disable_current_modes()


@cache
def _warp_stream(stream: torch.cuda.Stream) -> Any:
    return warp().stream_from_torch(stream)


def _on_torchs_stream(device: torch.device) -> AbstractContextManager[Any]:
    """Returns a context in which Warp launches on torch's stream, which is the only one that a capture records."""
    if device.type != "cuda":
        return nullcontext()
    return warp().ScopedStream(_warp_stream(torch.cuda.current_stream(device)), sync_enter=False)


class KernelLaunch(Described):
    """Launches one kernel. `memory` has a tensor for each of its arrays."""

    __name__ = "launch"

    def __init__(self, kernel: Any, warp_device: Any, device: torch.device) -> None:
        self._kernel = kernel
        self._warp_device = warp_device
        self._device = device
        self._binaries: set[Any] = set()

    def __repr__(self) -> str:
        return f"launch {id(self._kernel)} on {self._warp_device}"

    def __call__(self, dim: Any, arguments: list, memory: list[Tensor], **options: Any) -> None:
        with _announced(memory), _on_torchs_stream(self._device):
            warp().launch(self._kernel, dim, list(map(_for_warp, arguments)), device=self._warp_device, **options)
        # Warp unloads a module's binary when the module gets another kernel, but a graph still points to it.
        self._binaries.update(self._kernel.module.execs.values())


def command_state(command: Any) -> list[bytes]:
    """Returns the size and the arguments of a `warp.Launch`, which its owner may change at any time."""
    return list(map(bytes, command.params))


class CachedLaunch(Described):
    """Launches a `warp.Launch`, which has its arguments packed."""

    __name__ = "launch"

    def __init__(self, command: Any, device: torch.device) -> None:
        self._command = command
        self._device = device
        self._text = f"launch {id(command)} with {command_state(command)}"

    def __repr__(self) -> str:
        return self._text

    def __call__(self, memory: list[Tensor]) -> None:
        with _announced(memory), _on_torchs_stream(self._device):
            self._command.launch()


class EngineCall(Described):
    """Calls a physics engine as the plain code does: on Warp's stream, and outside every capture."""

    def __init__(self, function: Callable[..., Any], warp_device: Any) -> None:
        self.__name__ = getattr(function, "__qualname__", "the physics")
        self._function = function
        self._warp_device = warp_device

    def __repr__(self) -> str:
        owner = getattr(self._function, "__self__", self._function)  # Each read makes a new bound method.
        return f"{self.__name__} of {id(owner)} on {self._warp_device}"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with _announced([]), warp().ScopedDevice(self._warp_device):
            result = self._function(*map(_for_warp, args), **{name: _for_warp(x) for name, x in kwargs.items()})
        return OldArray(result) if isinstance(result, warp().array) else result


@contextmanager
def announcing_warps_work() -> Iterator[None]:
    """Makes each of Warp's launches, copies and fills tell the active dispatch modes of itself, for the profiler."""
    wp = warp()
    places = [(wp, name) for name in ("launch", "launch_tiled", "capture_launch", "copy")]
    places += [(wp.Launch, "launch"), (wp.array, "zero_"), (wp.array, "fill_")]
    with ExitStack() as stack:
        for owner, name in places:
            stack.enter_context(replaced(owner, name, _announcing(getattr(owner, name))))
        yield


def _announcing(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("record_cmd"):  # It only packs the arguments.
            return function(*args, **kwargs)
        with _announced([]):
            return function(*args, **kwargs)

    return call
