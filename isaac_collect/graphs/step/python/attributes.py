"""Reads and writes attributes as Python does, step by step, so that each step of the lookup gets its guard."""

import enum
import weakref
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
        self._written_to_classes: set[str] = set()
        self._replaced: list[Any] = []  # A library's finalizer would look like a part of the call.

    def get(self, owner: Any, name: str) -> Any:
        """Returns `owner.name`."""
        cls = type(owner)
        if cls is super:
            return self._read_inherited(owner, name)
        if cls in weakref.ProxyTypes:
            return self.get(self.referent(owner), name)
        getter = in_classes(cls.__mro__, "__getattribute__")
        try:
            if type(getter) is not FunctionType:
                return self.get_past_its_class(owner, name)
            self._guards.attribute(cls, "__getattribute__", getter)
            return self._callee(getter)(owner, name)
        except AttributeError:
            fallback = in_classes(cls.__mro__, "__getattr__")
            if fallback is ABSENT:
                raise
        self._guards.attribute(cls, "__getattr__", fallback)
        return self._callee(fallback)(owner, name)

    def referent(self, proxy: Any) -> Any:
        """Returns the object that a weak proxy stands for. A bound method is the only way to it."""
        referent = proxy.__repr__.__self__
        self._guards.read(f"{self._guards.name_of(proxy)}.__repr__.__self__", "a weak proxy", referent)
        return referent

    def get_past_its_class(self, owner: Any, name: str) -> Any:
        """Does what `object.__getattribute__` does."""
        cls = type(owner)
        declared = in_classes(cls.__mro__, name)  # what the class has under that name: a method, a property...
        is_member = issubclass(cls, enum.Enum)
        if is_member and name in ("name", "value") and type(declared) is enum.property:
            return self._read_stored(owner, f"_{name}_", is_on_instance=True)
        if (trusted.is_constant(owner) and not is_member) or (trusted.is_container(owner) and callable(declared)):
            return self._read_declared(declared, owner, owner, name)
        if name == "__dict__":
            self._proof.refuse(f"reads all attributes of a {cls.__qualname__} at once")
            return getattr(owner, name)
        if _is_property(declared) and type(declared.fget) is BuiltinFunctionType:
            # a field of a C struct, which a guard can read again
            return self._read_stored(owner, name, is_on_instance=False)
        if _is_property(declared):
            self._guards.attribute(cls, name, declared)
            return self._callee(declared.fget)(owner)
        is_on_instance = name in _instance_names(owner)
        if not is_on_instance and type(in_classes(type(declared).__mro__, "__get__")) is FunctionType:
            self._proof.refuse(f"reads `{name}` through a {type(declared).__qualname__}, which we cannot follow")
        if declared is ABSENT and not is_on_instance and not issubclass(cls, type):
            return self._read_missing(owner, name)
        return self._read_stored(owner, name, is_on_instance or type(declared) is MemberDescriptorType)

    def _read_declared(self, declared: Any, instance: Any, owner: Any, name: str) -> Any:
        """Reads an attribute that a class declares. `owner` is the instance, or its `super()`."""
        if _is_property(declared):
            return self._callee(declared.fget)(instance)
        return getattr(owner, name)

    def _read_stored(self, owner: Any, name: str, is_on_instance: bool) -> Any:
        """Reads a value that is stored on the object or on its class."""
        guards = self._guards
        cls = type(owner)
        source = guards.attribute_source(owner, name)
        if type(in_classes(cls.__mro__, "__getattribute__")) is FunctionType:  # The call has got past that.
            source = f"object.__getattribute__({guards.name_of(owner)}, {name!r})"
            value = self._proof.unwatched(_stored_past_its_class, owner, name)
        else:
            value = getattr(owner, name, ABSENT)
        has_fallback = value is not ABSENT and any(
            in_classes(cls.__mro__, key) is not ABSENT for key in (name, "__getattr__")
        )
        if has_fallback and _instance_names(owner).get(name, ABSENT) is value and not issubclass(cls, type):
            # Once the value is gone, a plain read would run code, such as a `cached_property`'s.
            source = f"object.__getattribute__({guards.name_of(owner)}, '__dict__')[{name!r}]"
        if value is ABSENT:
            guards.check(f"not hasattr({guards.name_of(owner)}, {name!r})", name)
            raise AttributeError(f"{name_of(owner)} has no attribute {name!r}")
        if (id(owner), name) in self.writes:
            return value
        if name in self._written_to_classes:  # A guard would see it as it was before the call.
            self._proof.refuse(f"sets `{name}` of a class, and reads it from a subclass or an instance")
        if guards.is_old(owner):
            return guards.read_or_count(source, name, value)
        if not is_on_instance and not is_written_in_c(cls):
            guards.attribute(cls, name, getattr(cls, name))
        return value

    def _read_missing(self, owner: Any, name: str) -> Any:
        """Guards that neither the object nor its class has the attribute, and raises."""
        guards = self._guards
        cls = type(owner)
        guards.check(f"not hasattr({guards.constant(cls)}, {name!r})", name)
        if guards.is_old(owner) and cls.__dictoffset__:
            guards.check(f"{name!r} not in {guards.name_of(owner)}.__dict__", name)
        if in_classes(cls.__mro__, "__getattr__") is not ABSENT:
            raise AttributeError(name)
        if self._proof.unwatched(hasattr, owner, name):
            self._proof.refuse(f"reads `{name}`, which a {cls.__name__} makes on demand")
        return self._proof.unwatched(getattr, owner, name)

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
        elif setter is type.__setattr__ and in_classes(type(owner).__mro__, name) is ABSENT:
            self.store(owner, name, value)
            self.writes[id(owner), name] = owner, name, value
            self._written_to_classes.add(name)
        else:
            self._proof.refuse(f"sets `{name}` of {name_of(owner)}")
            setattr(owner, name, value)

    def set_past_its_class(self, owner: Any, name: str, value: Any) -> None:
        """Does what `object.__setattr__` does, but follows a property's setter and notes the write."""
        declared = in_classes(type(owner).__mro__, name)
        if _is_property(declared) and declared.fset:
            self._guards.attribute(type(owner), name, declared)
            return self._callee(declared.fset)(owner, value)
        self.store(owner, name, value)
        if self._guards.is_old(owner):
            self.writes[id(owner), name] = owner, name, value

    def store(self, owner: Any, name: str, value: Any) -> None:
        setter: Any = type.__setattr__ if issubclass(type(owner), type) else object.__setattr__
        self._replaced.append(_handle_at(self._guards, owner, name))
        setter(owner, name, value)


def _is_property(declared: Any) -> bool:
    return issubclass(type(declared), property)  # `isinstance` could run the value's `__getattribute__`.


def _stored_past_its_class(owner: Any, name: str) -> Any:
    try:
        return object.__getattribute__(owner, name)
    except AttributeError:
        return ABSENT


def _handle_at(guards: Guards, owner: Any, name: str) -> Any:
    """Returns the library's object that an attribute holds, or else None."""
    value = _instance_names(owner).get(name)
    return value if guards.library.is_handle(value) else None


def _instance_names(owner: Any) -> Any:
    """Returns the object's own `__dict__`, or an empty one if it has none."""
    if issubclass(type(owner), type):
        return vars(owner)
    return object.__getattribute__(owner, "__dict__") if type(owner).__dictoffset__ else {}
