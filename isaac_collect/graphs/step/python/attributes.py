"""Reads and writes attributes as Python does, step by step, so that each step of the lookup gets its guard."""

import enum
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

from isaac_collect.graphs.step.proof import Proof
from isaac_collect.graphs.step.python import trusted
from isaac_collect.graphs.step.python.following import ABSENT, in_classes, is_in_python, is_written_in_c
from isaac_collect.graphs.step.python.guards import Guards


def name_of(value: Any) -> str:
    """Returns what a function or an object is called in a message."""
    if issubclass(type(value), FunctionType | BuiltinFunctionType | type):
        return value.__qualname__
    return f"a {type(value).__qualname__}"


class Attributes:
    """The attribute reads and writes of one call. `callee` is the tracer's, and gives a function its hooks."""

    def __init__(self, proof: Proof, guards: Guards, callee: Callable[[Any], Callable[..., Any]]) -> None:
        # The last write to each attribute of an old object: (id(owner), name) -> (owner, name, value)
        self.writes: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._proof = proof
        self._guards = guards
        self._callee = callee

    def get(self, owner: Any, name: str) -> Any:
        """Returns `owner.name`."""
        cls = type(owner)
        if cls is super:
            return self._read_inherited(owner, name)
        declared = in_classes(cls.__mro__, name)  # what the class has under that name: a method, a property...
        is_member = issubclass(cls, enum.Enum)
        if is_member and name in ("name", "value") and type(declared) is enum.property:
            return self._read_stored(owner, f"_{name}_", is_on_instance=True)
        if (trusted.is_constant(owner) and not is_member) or (trusted.is_container(owner) and callable(declared)):
            return self._read_declared(declared, owner, owner, name)
        if name == "__dict__" or isinstance(in_classes(cls.__mro__, "__getattribute__"), FunctionType):
            self._proof.refuse(f"reads the attributes of a {cls.__qualname__} in a way that we cannot follow")
            return getattr(owner, name)
        if isinstance(declared, property) and isinstance(declared.fget, BuiltinFunctionType):
            # a field of a C struct, which a guard can read again
            return self._read_stored(owner, name, is_on_instance=False)
        if isinstance(declared, property):
            self._guards.attribute(cls, name, declared)
            return self._callee(declared.fget)(owner)
        is_on_instance = name in self._proof.unwatched(_instance_names, owner)
        if not is_on_instance and isinstance(in_classes(type(declared).__mro__, "__get__"), FunctionType):
            self._proof.refuse(f"reads `{name}` through a {type(declared).__qualname__}, which we cannot follow")
        if declared is ABSENT and not is_on_instance and not issubclass(cls, type):
            return self._read_missing(owner, name)
        return self._read_stored(owner, name, is_on_instance or isinstance(declared, MemberDescriptorType))

    def _read_declared(self, declared: Any, instance: Any, owner: Any, name: str) -> Any:
        """Reads an attribute that a class declares. `owner` is the instance, or its `super()`."""
        if isinstance(declared, property):
            return self._callee(declared.fget)(instance)
        return getattr(owner, name)

    def _read_stored(self, owner: Any, name: str, is_on_instance: bool) -> Any:
        """Reads a value that is stored on the object or on its class."""
        guards = self._guards
        cls = type(owner)
        value = getattr(owner, name, ABSENT)
        if value is ABSENT:
            guards.check(f"not hasattr({guards.name_of(owner)}, {name!r})", name)
            raise AttributeError(f"{name_of(owner)} has no attribute {name!r}")
        if (id(owner), name) in self.writes:
            return value
        if guards.is_old(owner):
            return guards.read_or_count(guards.attribute_source(owner, name), name, value)
        if not is_on_instance and not is_written_in_c(cls):
            guards.attribute(cls, name, getattr(cls, name))
        return value

    def _read_missing(self, owner: Any, name: str) -> Any:
        """Reads an attribute that neither the object nor its class has, through `__getattr__` if there is one."""
        guards = self._guards
        cls = type(owner)
        guards.check(f"not hasattr({guards.constant(cls)}, {name!r})", name)
        if guards.is_old(owner) and cls.__dictoffset__:
            guards.check(f"{name!r} not in {guards.name_of(owner)}.__dict__", name)
        fallback = in_classes(cls.__mro__, "__getattr__")
        if fallback is ABSENT:
            if hasattr(owner, name):
                self._proof.refuse(f"reads `{name}`, which a {cls.__name__} makes on demand")
            return getattr(owner, name)
        guards.attribute(cls, "__getattr__", fallback)
        return self._callee(fallback)(owner, name)

    def _read_inherited(self, parent: Any, name: str) -> Any:
        """Reads an attribute of a `super()` object."""
        classes = parent.__self_class__.__mro__
        for cls in classes[classes.index(parent.__thisclass__) + 1 :]:
            self._guards.entry(vars(cls), name)
            if name in vars(cls):
                return self._read_declared(vars(cls)[name], parent.__self__, parent, name)
        return getattr(parent, name)

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Sets `owner.name`."""
        setter = in_classes(type(owner).__mro__, "__setattr__")
        if isinstance(setter, FunctionType):
            self._guards.attribute(type(owner), "__setattr__", setter)
            self._callee(setter)(owner, name, value)
        elif setter in (object.__setattr__, SimpleNamespace.__setattr__) and is_in_python(type(owner)):
            self.set_past_its_class(owner, name, value)
        else:
            self._proof.refuse(f"sets `{name}` of {name_of(owner)}")
            setattr(owner, name, value)

    def set_past_its_class(self, owner: Any, name: str, value: Any) -> None:
        """Does what `object.__setattr__` does, but follows a property's setter and notes the write."""
        declared = in_classes(type(owner).__mro__, name)
        if isinstance(declared, property) and declared.fset:
            self._guards.attribute(type(owner), name, declared)
            return self._callee(declared.fset)(owner, value)
        self.store(owner, name, value)
        if self._guards.is_old(owner):
            self.writes[id(owner), name] = owner, name, value

    def store(self, owner: Any, name: str, value: Any) -> None:
        object.__setattr__(owner, name, value)


def _instance_names(owner: Any) -> Any:
    """Returns the object's own `__dict__`, or () if it has none."""
    return vars(owner) if type(owner).__dictoffset__ else ()
