"""Follows the Python of one call. Each read of something older becomes a guard, and each write is noted.

An object is "old" if it existed before the call. A "guard" is a check, run before each replay, that a read would still
give what it gave in the recorded call: that `cfg.weight` is still 0.5, say. A replay skips the call's Python, so it
makes the noted writes itself.
"""

import operator
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import (
    BuiltinFunctionType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    SimpleNamespace,
)
from typing import Any

from torch import Tensor

from isaac_collect.graphs.step.proof import Proof
from isaac_collect.graphs.step.python import hooks, trusted
from isaac_collect.graphs.step.python.following import (
    ABSENT,
    FunctionInstrumenter,
    in_classes,
    is_in_python,
    is_written_in_c,
)
from isaac_collect.graphs.step.python.guards import Guards, is_method

_MAX_ELEMENTS = 10_000  # in a container that is guarded whole


def _name(value: Any) -> str:
    return getattr(value, "__qualname__", None) or f"a {type(value).__qualname__}"


class Tracer:
    """Collects the guards and the writes of one call, as the hooks report them.

    `terms` names the task's terms, by the id of the object that stands for each. Messages blame the last one read.
    """

    def __init__(self, proof: Proof, terms: Mapping[int, str]) -> None:
        self.proof = proof
        self.guards = Guards(proof)
        # The last write to each attribute or item of an old object: (id(owner), key) -> (owner, key, value)
        self.attribute_writes: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self.item_writes: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}
        self._terms = terms
        self._containers: dict[int, tuple[Any, Any]] = {}  # each old one that was touched, with a copy from before
        self._instrumenter = FunctionInstrumenter(proof, self.guards)

    def run(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        """Calls `function` with hooks, and returns its result."""
        self.guards.read("function", "the function", function)
        self.guards.check(f"len(args) == {len(args)} and tuple(kwargs) == {tuple(kwargs)}", "the arguments")
        for position, value in enumerate(args):
            self.guards.read(f"args[{position}]", "an argument", value)
        for name, value in kwargs.items():
            self.guards.read(f"kwargs[{name!r}]", name, value)
        hooks.active.tracer = self
        try:
            result = self._instrumenter.run(lambda: self.callee(function)(*args, **kwargs))
        finally:
            hooks.active.tracer = None
        self._check_containers()
        return result

    # Values

    def use(self, value: Any, depth: int = 0) -> Any:
        """Guards all of `value` and returns it, since code without hooks, such as an operator, may read any part.

        A tensor or a constant needs nothing more here. If it is old, the read that gave it has added its guard. A
        tensor's data is not guarded, since the graph reads it anew on each replay.
        """
        if type(value) in trusted.TENSORS or trusted.is_constant(value) or trusted.is_opaque_handle(value):
            pass
        elif trusted.is_container(value):
            self._use_container(value, depth)
        elif type(value) is slice:
            self.use((value.start, value.stop, value.step))
        elif trusted.is_known_by_identity(value) or is_method(value):
            pass
        elif is_in_python(type(value)):
            self._instrumenter.instrument_special_methods(type(value))
        elif self.guards.is_old(value) or isinstance(value, Tensor):
            self.proof.refuse(f"uses a {type(value).__qualname__}, whose state we cannot see")
        return value

    def _use_container(self, container: Any, depth: int) -> None:
        if len(container) > _MAX_ELEMENTS or depth > 20:
            return self.proof.refuse(f"uses a {type(container).__name__} that is too large to check on every step")
        if self.guards.is_old(container):
            self.guards.contents(container, self._content_before_call(container))
        elements = container
        if type(container) in trusted.DICTS:
            elements = [*container, *container.values()]
        for element in elements:
            self.use(element, depth + 1)

    def _content_before_call(self, container: Any) -> Any:
        """Returns the copy of an old container that was made when the call first touched it."""
        if isinstance(container, tuple | frozenset):
            return container
        return self._containers.setdefault(id(container), (container, container.copy()))[1]

    def _check_containers(self) -> None:
        """Ends the proof if `append` or its like has changed an old container. Only assignments can be replayed."""
        expected = {key: before.copy() for key, (_, before) in self._containers.items()}
        for container, key, value in self.item_writes.values():
            expected[id(container)][key] = value
        for key, (container, _) in self._containers.items():
            if type(container) is set:
                is_changed = container != expected[key]
            else:
                is_changed = not _identical(_keys_and_values(container), _keys_and_values(expected[key]))
            if is_changed:
                self.proof.refuse(f"changes a {type(container).__name__} in place, other than by assigning to an entry")

    # Entries

    def look_up(self, owner: Any, key: Any, needs_value: bool = True) -> None:
        """Guards the read `owner[key]`, or without `needs_value` the test `key in owner`."""
        is_old = self.guards.is_old(owner)
        if type(owner) in trusted.DICTS and trusted.is_constant(key):
            if is_old and (id(owner), key) not in self.item_writes:
                self.guards.entry(owner, key, needs_value)
        elif needs_value and _is_an_element(owner, key) and id(owner) not in self._containers:
            if is_old:
                self.guards.read(f"{self.guards.name_of(owner)}[{key}]", "an element of a list", owner[key])
        else:
            self.use((owner, key))

    def note_item(self, owner: Any, key: Any, value: Any) -> None:
        """Notes the write `owner[key] = value`, which the caller then makes."""
        is_entry = type(owner) in trusted.DICTS and trusted.is_constant(key)
        is_element = type(owner) is list and _is_an_element(owner, key)
        if not is_entry:
            self.use((owner, key))
        if not is_entry and not is_element:
            self.use(value)
        elif self.guards.is_old(owner):
            self._content_before_call(owner)
            if is_element:
                key %= len(owner)  # so that a negative index names the same entry
            self.item_writes[id(owner), key] = owner, key, value

    # Attributes

    def get_attribute(self, owner: Any, name: str) -> Any:
        """Returns `owner.name`, and guards each step of Python's lookup."""
        self.proof.term = self._terms.get(id(owner), self.proof.term)
        cls = type(owner)
        if cls is super:
            return self._read_inherited(owner, name)
        declared = in_classes(cls.__mro__, name)  # what the class has under that name: a method, a property...
        if isinstance(owner, Tensor):
            if cls not in trusted.TENSORS or not (name in trusted.TENSOR_FIELDS or callable(declared)):
                self.proof.refuse(f"reads `{name}` of a {cls.__name__}")
            return getattr(owner, name)
        if trusted.is_constant(owner) or (trusted.is_container(owner) and callable(declared)):
            return self._read_declared(declared, owner, owner, name)
        if name == "__dict__" or isinstance(in_classes(cls.__mro__, "__getattribute__"), FunctionType):
            self.proof.refuse(f"reads the attributes of a {cls.__qualname__} in a way that we cannot follow")
            return getattr(owner, name)
        if isinstance(declared, property) and isinstance(declared.fget, BuiltinFunctionType):
            return self._read_stored(
                owner, name, is_on_instance=False
            )  # a field of a C struct, which a guard can read again
        if isinstance(declared, property):
            self.guards.attribute(cls, name, declared)
            return self.callee(declared.fget)(owner)
        is_on_instance = name in self.proof.unwatched(_instance_names, owner)
        if not is_on_instance and isinstance(in_classes(type(declared).__mro__, "__get__"), FunctionType):
            self.proof.refuse(f"reads `{name}` through a {type(declared).__qualname__}, which we cannot follow")
        if declared is ABSENT and not is_on_instance and not isinstance(owner, type):
            return self._read_missing(owner, name)
        return self._read_stored(owner, name, is_on_instance or isinstance(declared, MemberDescriptorType))

    def _read_declared(self, declared: Any, instance: Any, owner: Any, name: str) -> Any:
        """Reads an attribute that a class declares. `owner` is the instance, or its `super()`."""
        if isinstance(declared, property):
            return self.callee(declared.fget)(instance)
        return getattr(owner, name)

    def _read_stored(self, owner: Any, name: str, is_on_instance: bool) -> Any:
        """Reads a value that is stored on the object or on its class."""
        cls = type(owner)
        value = getattr(owner, name, ABSENT)
        if value is ABSENT:
            self.guards.check(f"not hasattr({self.guards.name_of(owner)}, {name!r})", name)
            raise AttributeError(f"{_name(owner)} has no attribute {name!r}")
        if self.guards.is_old(owner):
            if (id(owner), name) not in self.attribute_writes:
                self.guards.attribute(owner, name, value)
        elif not is_on_instance and not is_written_in_c(cls):
            self.guards.attribute(cls, name, getattr(cls, name))
        return value

    def _read_missing(self, owner: Any, name: str) -> Any:
        """Reads an attribute that neither the object nor its class has, through `__getattr__` if there is one."""
        cls = type(owner)
        self.guards.check(f"not hasattr({self.guards.constant(cls)}, {name!r})", name)
        if self.guards.is_old(owner) and hasattr(owner, "__dict__"):
            self.guards.check(f"{name!r} not in {self.guards.name_of(owner)}.__dict__", name)
        fallback = in_classes(cls.__mro__, "__getattr__")
        if fallback is ABSENT:
            if hasattr(owner, name):
                self.proof.refuse(f"reads `{name}`, which a {cls.__name__} makes on demand")
            return getattr(owner, name)
        self.guards.attribute(cls, "__getattr__", fallback)
        return self.callee(fallback)(owner, name)

    def _read_inherited(self, parent: Any, name: str) -> Any:
        """Reads an attribute of a `super()` object."""
        classes = parent.__self_class__.__mro__
        for cls in classes[classes.index(parent.__thisclass__) + 1 :]:
            self.guards.entry(vars(cls), name)
            if name in vars(cls):
                return self._read_declared(vars(cls)[name], parent.__self__, parent, name)
        return getattr(parent, name)

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        """Sets `owner.name`, and notes the write if the owner is old."""
        setter = in_classes(type(owner).__mro__, "__setattr__")
        if isinstance(setter, FunctionType):
            self.guards.attribute(type(owner), "__setattr__", setter)
            self.callee(setter)(owner, name, value)
        elif setter in (object.__setattr__, SimpleNamespace.__setattr__) and is_in_python(type(owner)):
            self._store(owner, name, value)
        else:
            self.proof.refuse(f"sets `{name}` of {_name(owner)}")
            setattr(owner, name, value)

    def _store(self, owner: Any, name: str, value: Any) -> None:
        """Does what `object.__setattr__` does, but follows a property's setter and notes the write."""
        declared = in_classes(type(owner).__mro__, name)
        if isinstance(declared, property) and declared.fset:
            self.guards.attribute(type(owner), name, declared)
            return self.callee(declared.fset)(owner, value)
        object.__setattr__(owner, name, value)
        if self.guards.is_old(owner):
            self.attribute_writes[id(owner), name] = owner, name, value

    # Calls

    def callee(self, function: Any) -> Callable[..., Any]:
        """Returns what to call in place of `function`. A function that cannot be followed ends the proof."""
        if not self.proof.is_watching or trusted.reads_only_types(function):
            return function
        traced_builtin = self._traced_builtin(function)
        if traced_builtin:
            return traced_builtin
        if trusted.is_off_the_tape(function):
            return partial(self.proof.unwatched, function)
        if self.proof.unwatched(trusted.is_pure, function):
            return partial(self._call_pure, function)
        if isinstance(function, MethodType):
            return partial(self.callee(function.__func__), function.__self__)
        if isinstance(function, FunctionType):
            if str(function.__module__).startswith("warp."):
                self.proof.refuse(f"calls Warp's {function.__name__}, whose work we do not record")
            elif not self._instrumenter.instrument_function(function):
                self.proof.refuse(f"calls {_name(function)}, whose source is not at hand")
        elif type(function) is partial:
            inner, args, kwargs = (self.get_attribute(function, name) for name in ("func", "args", "keywords"))
            return partial(self.callee(inner), *self.use(args), **self.use(kwargs))
        elif isinstance(function, type):
            self._instrumenter.instrument_constructor(function)
        elif is_in_python(type(function)) and isinstance(type(function).__call__, FunctionType):
            self._instrumenter.instrument_special_methods(type(function))
        else:
            self.proof.refuse(f"calls {_name(function)}, which may read or change what we cannot see")
        return function

    def _traced_builtin(self, function: Any) -> Callable[..., Any] | None:
        """Returns the traced form of a builtin that is a read or a write by another spelling, or else None."""
        if function is getattr:
            return self._getattr
        if function is hasattr:
            return lambda owner, name: self._getattr(owner, name, ABSENT) is not ABSENT
        if function is vars:
            return self._vars
        if function is setattr:
            return self.set_attribute
        if function is object.__setattr__:
            return self._store
        if is_method(function) and type(function.__self__) in trusted.DICTS and function.__name__ == "get":
            return partial(self._get, function.__self__)
        return None

    def _getattr(self, owner: Any, name: str, *default: Any) -> Any:
        try:
            return self.get_attribute(owner, name)
        except AttributeError:
            if not default:
                raise
            return default[0]

    def _vars(self, owner: Any = ABSENT) -> dict[str, Any]:
        if owner is ABSENT or self.guards.is_old(owner):
            self.proof.refuse("reads all variables or attributes at once")
        if owner is ABSENT:
            return sys._getframe(1).f_locals  # The traced code must call this method directly.
        return vars(owner)

    def _get(self, table: dict, key: Any, default: Any = None) -> Any:
        self.look_up(table, key)
        return table.get(key, default)

    def _call_pure(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a trusted function. Its arguments are guarded whole, and its callbacks get hooks."""
        self.use([getattr(function, "__self__", None), *args, *kwargs.values()])
        if (function is map or function is filter) and args[0] is not None:
            args = (_with_hooks(args[0]), *args[1:])
        elif kwargs.get("key"):
            kwargs["key"] = _with_hooks(kwargs["key"])
        elif function is iter and len(args) > 1:
            self.proof.refuse("calls iter with a sentinel")
        return function(*args, **kwargs)


def _with_hooks(callback: Any) -> Callable[..., Any]:
    return lambda *args: hooks.use(hooks.callee(callback)(*args))


def _is_an_element(owner: Any, key: Any) -> bool:
    return type(owner) in (list, tuple) and type(key) is int and -len(owner) <= key < len(owner)


def _keys_and_values(container: Any) -> list:
    if isinstance(container, dict):
        return [*container, *container.values()]
    return [*container]


def _identical(a: list, b: list) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def _instance_names(owner: Any) -> Any:
    """Returns the object's own `__dict__`, or () if it has none."""
    return vars(owner) if type(owner).__dictoffset__ else ()
