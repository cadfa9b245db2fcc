"""The calls that the tracer understands without their source: torch's, the builtins, caches and warnings."""

import sys
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from itertools import islice
from types import BuiltinFunctionType, MethodWrapperType
from typing import Any

import torch
from torch import Tensor

from isaac_collect.graphs.step.proof import Proof
from isaac_collect.graphs.step.python import hooks, trusted
from isaac_collect.graphs.step.python.following import (
    ABSENT,
    is_recorder_code,
)
from isaac_collect.graphs.step.python.guards import Guards
from isaac_collect.graphs.step.python.numbers import FUNCTIONS, is_number
from isaac_collect.graphs.step.symbols import is_symbol, leaves, mapped, plain

# The builtins that turn a tensor into a number, which must stay a symbol
_TENSOR_METHODS = {len: Tensor.__len__, int: Tensor.__int__, float: Tensor.__float__}
_PAST_THE_CLASS = {"__getattribute__": "get_past_its_class", "__setattr__": "set_past_its_class"}


def _with_hooks(callback: Any) -> Callable[..., Any]:
    return lambda *args: hooks.use(hooks.callee(callback)(*args))


class KnownCalls:
    """Makes those calls for one tracer, with their guards."""

    def __init__(self, tracer: Any) -> None:
        self.warnings: list[Callable[[], None]] = []  # each gives one of the call's warnings again
        self._tracer = tracer
        self._proof: Proof = tracer.proof
        self._guards: Guards = tracer.guards

    def traced(self, function: Any) -> Callable[..., Any] | None:
        """Returns the traced form of a function that is understood without its source, or else None."""
        builtins: list[tuple[Any, Callable[..., Any]]] = [
            (getattr, self._getattr),
            (hasattr, lambda owner, name: self._getattr(owner, name, ABSENT) is not ABSENT),
            (vars, self._vars),
            (setattr, self._tracer.set_attribute),
            (object.__setattr__, self._tracer.attributes.set_past_its_class),
            (object.__getattribute__, self._tracer.attributes.get_past_its_class),
            (id, self._id),
            (warnings.warn, self._warn),
            (type, lambda value, *more: type(plain(value), *more)),
        ]
        for builtin, traced in builtins:
            if function is builtin:
                return traced
        if type(function) is BuiltinFunctionType:
            owner = function.__self__
            if trusted.is_tensor(owner):
                return partial(self.call_torch, getattr(Tensor, function.__name__), owner)
            if type(owner) in trusted.DICTS and function.__name__ in ("get", "setdefault", "update", "pop"):
                return partial(getattr(self, f"_{function.__name__}"), owner)
        is_inherited = type(function) is MethodWrapperType and function.__objclass__ in (object, str)
        if is_inherited and function.__name__ in _PAST_THE_CLASS:  # as from `super()`
            return partial(getattr(self._tracer.attributes, _PAST_THE_CLASS[function.__name__]), function.__self__)
        if trusted.can_be_asked_again(function):
            return partial(self._ask, function)
        if trusted.reads_only_types(function):
            return function
        if trusted.is_off_the_tape(function):
            return partial(self._proof.unwatched, function)
        if trusted.is_torch_function(function):
            return partial(self.call_torch, function)
        if trusted.is_pure(function):
            return partial(self._call_pure, function)
        return self._tracer.library.callee(function)

    def call_torch(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Puts a torch call on the tape. One with a wrapper of a tensor comes back here once that has unwrapped it."""
        if issubclass(type(function), torch.jit.ScriptModule):
            self._proof.unwatched(self._guard_script_module, function)
        is_direct = all(map(trusted.is_torch_argument, leaves((args, kwargs))))
        self._tracer.use((args, kwargs), pins=not is_direct)
        if is_direct and self._proof.is_watching:
            return self._tracer.torch_calls.call(function, *args, **kwargs)
        return function(*args, **kwargs)

    def _guard_script_module(self, module: Any) -> None:
        guards = self._guards
        read = trusted.script_state_reader(module)
        guards.check(f"{guards.name_of(module)} is {guards.constant(module)}", "a TorchScript module")
        guards.check(f"{guards.constant(read)}() == {guards.constant(read())}", "a TorchScript module's weights")
        self._tracer.torch_calls.tape.unseen_state.append(repr(read()))

    def _ask(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Looks something up in a cache or in torch's settings. A guard asks again, and must get the like of it."""
        guards = self._guards
        args, kwargs = mapped(self._tracer.numbers.pin, (args, kwargs))
        misses = getattr(function, "cache_info", None) and self._proof.unwatched(function.cache_info).misses
        if not all(trusted.is_constant(x) or trusted.is_known_by_identity(x) for x in leaves((args, kwargs))):
            self._proof.refuse(f"calls {function.__name__} with arguments that may change")
        result = self._proof.unwatched(function, *args, **kwargs)
        if misses is not None and self._proof.unwatched(function.cache_info).misses != misses:
            self._proof.refuse(f"calls {function.__name__}, whose cache does not have the answer")
        guards.check(f"{guards.name_of(function)} is {guards.constant(function)}", function.__name__)
        source = f"{guards.constant(function)}(*{guards.constant(args)}, **{guards.constant(kwargs)})"
        guards.read(source, function.__name__, result)
        return result

    def _id(self, value: Any) -> int:
        if not self._guards.is_old(value):
            self._proof.refuse("calls id on an object that it has made")
        self._guards.check(f"{self._guards.name_of(value)} is {self._guards.constant(value)}", "an object's id")
        return id(value)

    def _warn(self, message: Any, category: Any = None, stacklevel: int = 1, *more: Any, **options: Any) -> None:
        """Gives a warning, and notes it for the replays, as from the line that it names now."""
        if type(message) is not str:
            self._proof.refuse("warns with an object, and not with a text")
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if not is_recorder_code(frame.f_code))
        *_, frame = islice(frames, max(stacklevel, 1))
        registry = frame.f_globals.setdefault("__warningregistry__", {})
        place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__"), registry
        self.warnings.append(partial(warnings.warn_explicit, message, category or UserWarning, *place))
        try:
            self._proof.unwatched(self.warnings[-1])
        except Warning:
            self._proof.refuse("gives a warning that is set to be an error")
            raise

    def _call_pure(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a trusted builtin. Its arguments are guarded whole, and its callbacks get hooks."""
        if len(args) == 1 and trusted.is_tensor(args[0]) and function in _TENSOR_METHODS:
            return self._tracer.torch_calls.call(_TENSOR_METHODS[function], *args)
        if function in FUNCTIONS and not kwargs and any(map(is_symbol, args)) and all(map(is_number, args)):
            return self._tracer.numbers.apply(function, *args)
        arguments = [getattr(function, "__self__", None), *args, *kwargs.values()]
        has_a_start = function is enumerate and len(args) + len(kwargs) > 1
        only_moves = trusted.only_moves_elements(function) and not has_a_start
        self._tracer.use(arguments, pins=not only_moves)
        if (function is map or function is filter) and args[0] is not None:
            args = (_with_hooks(args[0]), *args[1:])
        elif kwargs.get("key"):
            kwargs["key"] = _with_hooks(kwargs["key"])
        elif function is iter and len(args) > 1:
            self._proof.refuse("calls iter with a sentinel")
        if not only_moves:  # They are pinned.
            args = tuple(map(plain, args))
        result = function(*args, **kwargs)
        if only_moves and not (trusted.is_container(result) or trusted.is_constant(result)):
            self._tracer.iterators[id(result)] = result, [x for x in arguments if not trusted.is_tensor(x)]
        return result

    # Reads and writes by another spelling

    def _getattr(self, owner: Any, name: str, *default: Any) -> Any:
        try:
            return self._tracer.get_attribute(owner, name)
        except AttributeError:
            if not default:
                raise
            return default[0]

    def _vars(self, owner: Any = ABSENT) -> dict[str, Any]:
        if owner is ABSENT or self._guards.is_old(owner):
            self._proof.refuse("reads all variables or attributes at once")
        if owner is ABSENT:
            return sys._getframe(1).f_locals  # The traced code must call this method directly.
        return vars(owner)

    def _get(self, table: dict, key: Any, default: Any = None) -> Any:
        self._tracer.look_up(table, key)
        return table.get(key, default)

    def _setdefault(self, table: dict, key: Any, default: Any = None) -> Any:
        self._tracer.look_up(table, key)
        if key not in table:
            self._tracer.set_item(table, key, default)
        return table[key]

    def _update(self, table: dict, entries: Any = (), /, **more: Any) -> None:
        for key, value in dict(self._tracer.use(entries, pins=type(entries) not in trusted.DICTS), **more).items():
            self._tracer.set_item(table, key, value)

    def _pop(self, table: dict, key: Any, *default: Any) -> Any:
        self._tracer.use(table, pins=False)
        return table.pop(self._tracer.use(key), *default)
