"""Teaches a recording Warp, and the physics engines that are reached through it.

A launch goes on the tape, and a fill or a copy becomes torch's. A new array is a tensor of the tape under another name,
so its size may follow a count. An engine's call cuts the tape, and runs as it is.
"""

import ctypes
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from isaac_collect.graphs.step.proof import Unwatched
from isaac_collect.graphs.step.python import trusted
from isaac_collect.graphs.step.python.library import Library
from isaac_collect.graphs.step.symbols import Float, Symbol, leaves, mapped, plain
from isaac_collect.sims.warp_launches import (
    AsArray,
    CachedLaunch,
    EngineCall,
    KernelLaunch,
    OldArray,
    array_layout,
    command_state,
    warp,
)

# These change the device's memory and their own objects, and nothing that a task's Python reads.
_ENGINES = ("mujoco_warp.", "newton._src.solvers.", "omni.physics.tensors.", "isaac_collect.sims.c_physics.")
_HANDLES = ("array", "Device", "Stream", "Kernel", "Launch", "Graph")
_LOOK_UPS = ("dtype_from_torch", "dtype_to_torch", "device_from_torch", "device_to_torch")
_VIEWS = ("view", "flatten", "reshape", "transpose", "__getitem__")
_ARRAY_FACTS = ("dtype", "ndim", "device", "requires_grad")
_ARRAY_LAYOUT = ("shape", "size", "strides", "ptr", "is_contiguous", "capacity")
_INTERFACES = ("__cuda_array_interface__", "__array_interface__")
_LAUNCH_OPTIONS = ("max_blocks", "block_dim")
_LAUNCH_PARAMETERS = ("kernel", "dim", "inputs", "outputs")


@cache
def _is_handle_class(cls: type) -> bool:
    return any(base.__name__ in _HANDLES and base.__module__.startswith("warp") for base in cls.__mro__)


def _is_array(value: Any) -> bool:
    return _is_handle_class(type(value)) and isinstance(value, warp().array)  # type: ignore[arg-type]


def _module_of(function: Any) -> str:
    """Returns the module that defines a function or a class, or a bound method's class, with a dot at its end."""
    if type(function) in (MethodType, BuiltinFunctionType) and not inspect.ismodule(function.__self__):
        function = type(function.__self__)
    if not issubclass(type(function), FunctionType | BuiltinFunctionType | type):
        return ""
    return f"{function.__module__}."


def _is_exported_by_an_engine(function: Any) -> bool:
    """True for the physics under its public name, also if a profiler or the like has wrapped it there."""
    exported = vars(sys.modules["mujoco_warp"]).values() if "mujoco_warp" in sys.modules else ()
    return type(function) is FunctionType and any(function is x for x in (*exported, warp().capture_launch))


class _Unknown(Exception):
    """Raised before anything has run, for a use of Warp that cannot go on a tape."""


def _call_if_it_fits(handler: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        inspect.signature(handler).bind(*args, **kwargs)
    except TypeError:
        raise _Unknown(" in a form that we do not record") from None
    return handler(*args, **kwargs)


class WarpCalls(Library):
    """One recording's view of Warp."""

    def __init__(self, tracer: Any) -> None:
        super().__init__(tracer)
        self._proof = tracer.proof
        self._guards = tracer.guards
        self._torch = tracer.torch_calls
        self._tape = tracer.torch_calls.tape
        self._new_arrays: dict[int, tuple[Any, Tensor]] = {}  # each with the tape's tensor that it wraps
        self._held: list[Any] = []  # A view's finalizer would look like a part of the call.
        self._scopes = 0  # how many `ScopedDevice`s the call is within
        self._exposed: Any = None  # the array whose interface was read last

    @staticmethod
    def is_handle(value: Any) -> bool:
        return _is_handle_class(type(value))  # type: ignore[arg-type]

    @staticmethod
    def is_same(handle: Any, other: Any) -> bool:
        """Arrays are the same if their memory is, since Isaac Lab makes a new view of PhysX's buffer on each read."""
        return _is_array(handle) and type(other) is type(handle) and array_layout(handle) == array_layout(other)

    def can_be_left_behind(self, handle: Any) -> bool:
        return id(handle) not in self._new_arrays

    def attribute(self, handle: Any, name: str) -> Any:
        value = getattr(handle, name)
        is_new = id(handle) in self._new_arrays
        if type(value) is MethodType or (_is_array(handle) and name in _ARRAY_FACTS):
            return value
        if _is_array(handle) and name in _INTERFACES:
            self._exposed = handle
        elif is_new and name == "shape":
            return tuple(self._torch.attribute(self._tensor(handle), "shape")[: handle.ndim])
        elif is_new:
            self._proof.refuse(f"reads `{name}` of a new Warp array")
        elif not _is_array(handle) or name not in _ARRAY_LAYOUT:
            self._guards.attribute(handle, name, value)
        return value

    def callee(self, function: Any) -> Callable[..., Any] | None:
        module = _module_of(function)
        if module.startswith(_ENGINES) or _is_exported_by_an_engine(function):
            return partial(self._call, self._call_engine, function)
        if type(function) is MethodType and self.is_handle(function.__self__):
            return partial(self._call, self._call_method, function)
        if function is warp().to_torch and not module.startswith("warp."):
            return partial(self._call_patched_to_torch, function)
        functions: dict[str, Callable[..., Any]] = {
            "launch": self._launch,
            "copy": self._copy,
            "to_torch": self._to_torch,
            "from_torch": self._from_torch,
            "zeros": self._zeros,
            "empty": self._zeros,
            "array": self._upload,
            "get_device": self._get_device,
            "ScopedDevice": self._scoped_device,
            **dict.fromkeys(_LOOK_UPS, self._look_up),
        }
        for name, handler in functions.items():
            if function is getattr(warp(), name) or (module.startswith("warp.") and function.__qualname__ == name):
                return partial(self._call, handler, function)
        if module.startswith("warp."):
            return partial(self._call, self._unknown, function)
        return None

    def _call(self, handler: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Guards the arguments of a call, and hands it to `handler(function, ...)`."""
        if handler == self._launch:
            kwargs |= dict(zip(_LAUNCH_PARAMETERS, args))
            args = args[len(_LAUNCH_PARAMETERS) :]
            self.tracer.use(kwargs, pins=False)
            for name in kwargs.keys() & {"inputs", "outputs"}:
                kwargs[name] = list(map(self._unwrapped, kwargs[name] or ()))
        if handler == self._call_engine:
            self.tracer.use([x for x in (*args, *kwargs.values()) if trusted.is_container(x)], pins=False)
        else:
            self.tracer.use((args, kwargs), pins=False)
        if self._proof.is_watching:
            try:
                return self._proof.unwatched(_call_if_it_fits, handler, function, *args, **kwargs)
            except _Unknown as error:
                self._proof.refuse(f"calls Warp's {function.__name__}{error}")
        return function(*args, **kwargs)

    def _unknown(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise _Unknown(", whose work we do not record")

    def _unwrapped(self, value: Any) -> Any:
        """Returns a tensor for an object that offers Warp an array's memory, and any other value as it is."""
        if issubclass(type(value), Tensor) or self.is_handle(value) or not hasattr(type(value), _INTERFACES[0]):
            return value
        self._exposed = None
        is_on_a_gpu = self._proof.unwatched(lambda: warp().get_device(str(self._tape.device)).is_cuda)
        self.tracer.get_attribute(value, _INTERFACES[0] if is_on_a_gpu else _INTERFACES[1])
        if self._exposed is None or not self._proof.is_watching:
            return value
        return self._proof.unwatched(self._tensor, self._exposed)

    # Devices

    def _device(self, name: Any) -> Any:
        """Returns Warp's device of that name. For None it is the default, which is guarded."""
        if name is None and not self._scopes:
            source = f"{self._guards.constant(warp().get_device)}()"
            self._guards.read(source, "Warp's default device", warp().get_device())
        return warp().get_device(name)

    def _check_device(self, device: Any) -> None:
        if device != warp().get_device(str(self._tape.device)):
            raise _Unknown(f" on {device}, which is not the env's device")

    def _get_device(self, function: Any, ident: Any = None) -> Any:
        return self._device(ident)

    def _look_up(self, function: Any, value: Any) -> Any:
        return function(value)

    def _scoped_device(self, function: Any, device: Any) -> Any:
        return Unwatched(self._proof, self._within(self._device(device)))

    @contextmanager
    def _within(self, device: Any) -> Iterator[Any]:
        self._scopes += 1
        try:
            with warp().ScopedDevice(device):
                yield device
        finally:
            self._scopes -= 1

    # Arrays

    def _tensor(self, array: Any) -> Tensor:
        """Returns a tensor on an array's memory."""
        if id(array) in self._new_arrays:
            return self._new_arrays[id(array)][1]
        return warp().to_torch(array, requires_grad=False)

    def _new_array(self, tensor: Tensor, dtype: Any) -> Any:
        array = warp().from_torch(tensor, dtype=dtype)
        self._held.append(array)
        if self._tape.slot_of(tensor) is not None:  # The view of a fixed tensor is like an old array.
            self._new_arrays[id(array)] = array, tensor
        return array

    def _call_patched_to_torch(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls what another library has put in the place of `to_torch`. It is trusted with a real array alone."""
        if len(args) == 1 and _is_array(args[0]):
            return self._call(self._to_torch, function, *args, **kwargs)
        return self.tracer.follow(function)(*args, **kwargs)

    def _to_torch(self, function: Any, a: Any, requires_grad: bool | None = None) -> Tensor:
        if not _is_array(a) or requires_grad or a.requires_grad:
            raise _Unknown(" on what is not a plain array")
        self._check_device(a.device)
        return self._torch.call(Tensor.detach, self._tensor(a))

    def _from_torch(self, function: Any, t: Tensor, dtype: Any = None, **options: Any) -> Any:
        if any(options.values()) or type(t) is not Tensor or t.requires_grad:
            raise _Unknown(" with gradients, or with options that we do not record")
        return self._new_array(t, dtype)

    def _zeros(self, function: Any, shape: Any = 0, dtype: Any = float, device: Any = None, **options: Any) -> Any:
        dtype = {float: warp().float32, int: warp().int32, bool: warp().bool}.get(dtype, dtype)
        scalar = getattr(dtype, "_wp_scalar_type_", dtype)
        if any(options.values()) or scalar not in (warp().float32, warp().int32, warp().int64, warp().bool):
            raise _Unknown(" with options or a type that we do not record")
        self._check_device(self._device(device))
        size = (*leaves(shape), *getattr(dtype, "_shape_", ()))
        tensor = self._torch.call(torch.zeros, size, dtype=warp().dtype_to_torch(scalar), device=self._tape.device)
        return self._new_array(tensor, dtype)

    def _upload(self, function: Any, data: Any = None, dtype: Any = None, *more: Any, **options: Any) -> Any:
        is_indices = type(data) is list and data and all(type(x) is int for x in data)
        if not is_indices or dtype not in (warp().int32, warp().int64) or more or options.keys() - {"device"}:
            raise _Unknown(" on other data than a list of indices")
        self._check_device(self._device(options.get("device")))
        tensor = self._torch.call(torch.tensor, data, dtype=warp().dtype_to_torch(dtype), device=self._tape.device)
        return self._new_array(tensor, dtype)

    def _call_method(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        handle = method.__self__
        name = method.__name__
        if name == "launch" and not args and not any(kwargs.values()):
            return self._launch_cached(handle)
        if not _is_array(handle) or kwargs:
            self._unknown(method)
        if name == "assign" and len(args) == 1:
            return self._copy(method, handle, *args)
        if name in ("zero_", "fill_") and all(type(plain(x)) in (bool, int, float) for x in args):
            self._check_memory(handle)
            if handle.size or id(handle) in self._new_arrays:
                self._torch.call(getattr(Tensor, name), self._tensor(handle), *args)
            return None
        if name == "__getitem__" and type(args[0]) is slice and leaves(args, Symbol):
            self._check_memory(handle)
            return self._new_array(self._torch.call(Tensor.__getitem__, self._tensor(handle), *args), handle.dtype)
        if name not in _VIEWS or id(handle) in self._new_arrays or any(map(self.is_handle, leaves(args))):
            self._unknown(method)
        self._held.append(method(*mapped(self.tracer.numbers.pin, args)))
        return self._held[-1]

    def _copy(self, function: Any, dest: Any, src: Any, *more: Any, **options: Any) -> None:
        if not _is_array(dest) or not _is_array(src) or any(more) or any(options.values()):
            raise _Unknown(" on a part of an array, or on data from the host")
        shapes = [self.attribute(x, "shape") for x in (dest, src)]
        if dest.dtype != src.dtype or not self.tracer.operate(operator.eq, *shapes):
            raise _Unknown(" between arrays of two shapes or types")
        self._check_memory(dest)
        self._check_memory(src)
        if dest.size or id(dest) in self._new_arrays:
            self._torch.call(Tensor.copy_, self._tensor(dest), self._tensor(src))

    def _check_memory(self, array: Any) -> None:
        self._check_device(array.device)
        if _holds_pointers(array.dtype) or array.requires_grad:
            raise _Unknown(" on an array of structs or with gradients")

    # Launches

    def _argument(self, value: Any) -> Any:
        """Returns what stands on the tape for an argument of Warp's."""
        if id(value) in self._new_arrays:
            return AsArray(value.dtype), self._tensor(value)
        if _is_array(value):
            return OldArray(value)
        return value

    def _memory(self, arguments: list) -> list[Tensor]:
        arrays = [x for x in arguments if _is_array(x) and not _holds_pointers(x.dtype)]
        for array in arrays:
            self._check_memory(array)
        tensors = [self._tensor(x) for x in arrays if x.size or id(x) in self._new_arrays]
        return [*tensors, *leaves(arguments, Tensor)]

    def _adder_for(self, kernel: Any) -> Callable[..., Any]:
        """Returns how to add a kernel's launch. One that may follow a pointer has writes that we cannot know."""
        types = [getattr(parameter.type, "dtype", parameter.type) for parameter in kernel.adj.args]
        if any(map(_holds_pointers, types)):
            return self._tape.add_cut
        return self._tape.add

    def _launch(self, function: Any, *more: Any, kernel: Any, dim: Any, device: Any = None, **options: Any) -> None:
        arguments = [*options.pop("inputs", ()), *options.pop("outputs", ())]
        if more or any(value for name, value in options.items() if name not in _LAUNCH_OPTIONS):
            raise _Unknown(" with a stream, an adjoint or another option that we do not record")
        for value in leaves((arguments, dim)):
            if not _is_array(value) and not trusted.is_torch_argument(value):
                raise _Unknown(f" with a {type(value).__name__}, whose state we cannot see")
        device = self._device(device)
        self._check_device(device)
        options = {name: options[name] for name in options.keys() & _LAUNCH_OPTIONS}
        for i, (parameter, value) in enumerate(zip(kernel.adj.args, arguments)):
            if type(value) is Float and parameter.type is warp().float32:  # Times that round alike share a graph.
                arguments[i] = self.tracer.numbers.apply(_as_float32, value)
        launch = KernelLaunch(kernel, device, self._tape.device)
        self._adder_for(kernel)(launch, dim, list(map(self._argument, arguments)), self._memory(arguments), **options)

    def _launch_cached(self, command: Any) -> None:
        if type(command) is not warp().Launch or command.adjoint:
            self._unknown(command)
        self._check_device(command.device)
        guards = self._guards
        state = f"{guards.constant(command_state)}({guards.constant(command)})"
        guards.check(f"{state} == {guards.constant(command_state(command))}", "the arguments of a Warp launch")
        parameters = zip(command.kernel.adj.args, command.params[1:])
        arrays = [_array_of(packed, x.type, command.device) for x, packed in parameters if hasattr(packed, "strides")]
        memory = self._memory([array for array in arrays if array is not None])
        self._adder_for(command.kernel)(CachedLaunch(command, self._tape.device), memory)

    def _call_engine(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Adds a call that runs as it is. It gets the very objects of the recording, as they were before the call."""
        written = [owner for owner, _, _ in self.tracer.attributes.writes.values()]
        if any(_module_of(type(owner)).startswith(_ENGINES) for owner in written):
            raise _Unknown(" or an engine after a change to the engine's objects")
        for value in leaves((getattr(function, "__self__", None), args, kwargs)):
            if trusted.is_torch_argument(value) or self.is_handle(value):
                continue
            if not self._guards.is_old(value):
                raise _Unknown(f" or an engine with a new {type(value).__name__}")
            self._guards.check(f"{self._guards.name_of(value)} is {self._guards.constant(value)}", "the engine")
        call = EngineCall(function, self._device(None))
        keywords = {name: self._argument(value) for name, value in kwargs.items()}
        result = self._tape.add_cut(call, *map(self._argument, args), **keywords)
        if type(result) is OldArray:
            return result.array
        if not trusted.is_constant(plain(result)):
            self._proof.refuse(f"calls {call.__name__}, which gives a {type(result).__name__}")
        return result


def _as_float32(number: float) -> float:
    return ctypes.c_float(number).value


def _holds_pointers(dtype: Any) -> bool:
    """True for a struct, and for the type of a mesh's id. A kernel may reach any memory through those."""
    return dtype is warp().uint64 or not isinstance(dtype, type)


def _array_of(packed: Any, declared: Any, device: Any) -> Any:
    """Returns an array on the memory of a launch's packed argument, or None if that is empty."""
    shape = tuple(packed.shape[: packed.ndim])
    if not packed.data or 0 in shape:
        return None
    strides = tuple(packed.strides[: packed.ndim])
    return warp().array(ptr=packed.data, dtype=declared.dtype, shape=shape, strides=strides, device=device)
