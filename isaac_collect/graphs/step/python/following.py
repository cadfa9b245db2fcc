"""Gives functions their rewritten code for the length of one call, and guards what they reach without a hook."""

import dataclasses
import dis
import os
import sys
from collections.abc import Callable
from functools import cache
from types import CellType, CodeType, FrameType, FunctionType, SimpleNamespace
from typing import Any

from isaac_collect.graphs.step.proof import Proof
from isaac_collect.graphs.step.python import hooks
from isaac_collect.graphs.step.python.guards import Guards
from isaac_collect.graphs.step.python.rewriting import codes_in, rewritten

_RECORDER = os.path.dirname(os.path.dirname(__file__))  # `graphs/step`, whose code gets no hooks
ABSENT: Any = object()  # stands for a missing attribute, since None is a value
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_TRANSPARENT_BASES = (SimpleNamespace, str)  # They are written in C, but hide no state that can change.
# Special methods that no use of an existing object calls
_NEVER_IMPLICIT = ("__init__", "__new__", "__post_init__", "__del__", "__init_subclass__", "__class_getitem__")


def in_classes(classes: tuple[type, ...], name: str) -> Any:
    """Returns the first declaration of `name` in these classes, or `ABSENT`. It runs no descriptor."""
    return next((vars(cls)[name] for cls in classes if name in vars(cls)), ABSENT)


def is_recorder_code(code: CodeType) -> bool:
    return code.co_filename.startswith(_RECORDER)


def is_written_in_c(cls: type) -> bool:
    return bool(cls.__flags__ & _IMMUTABLE_TYPE) or "pybind" in type(cls).__name__


def is_in_python(cls: type) -> bool:
    """True if no base of the class is written in C, so that all the state of its objects is in their attributes."""
    bases = [base for base in cls.__mro__[:-1] if base.__module__ != "typing" and base not in _TRANSPARENT_BASES]
    return not any(map(is_written_in_c, bases))


@cache
def _globals_named_by(code: CodeType) -> list[str]:
    instructions = (x for inner in codes_in(code) for x in dis.get_instructions(inner))
    return list(dict.fromkeys(x.argval for x in instructions if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")))


def _has_simple_fields(cls: type) -> bool:
    """True for a dataclass whose only default factories are `list` and `dict`."""
    if not dataclasses.is_dataclass(cls):
        return False
    factories = [x.default_factory for x in dataclasses.fields(cls)]
    return all(factory in (dataclasses.MISSING, list, dict) for factory in factories)


class FunctionInstrumenter:
    """Swaps the code of each function that a call reaches for code with hooks, until that call ends."""

    def __init__(self, proof: Proof, guards: Guards) -> None:
        self._proof = proof
        self._guards = guards
        self._plain_code: dict[FunctionType, CodeType] = {}  # each swapped function's original code
        self._instrumented_code: set[CodeType] = set()
        self._without_source: set[CodeType] = set()
        self._classes: set[type] = set()  # those whose special methods have been instrumented

    def run(self, call: Callable[[], Any]) -> Any:
        """Makes the call while watching every frame, and then gives each function its plain code back."""
        profiler = sys.getprofile()
        sys.setprofile(self._watch_frames)
        try:
            return call()
        finally:
            sys.setprofile(profiler)
            for function, code in self._plain_code.items():
                function.__code__ = code

    def _watch_frames(self, frame: FrameType, event: str, argument: Any) -> None:
        """Ends the proof when code runs without hooks, in whatever way it was reached."""
        code = frame.f_code
        if event != "call" or code in self._instrumented_code or not self._proof.is_watching:
            return
        if code in self._without_source or not self._proof.is_trusted(code.co_filename):
            self._proof.refuse(f"runs {code.co_qualname} in a way that we cannot follow")

    def instrument_function(self, function: FunctionType) -> bool:
        """Gives a function its rewritten code. Returns False if its source is not at hand."""
        code = function.__code__
        # A function that instrumented code defines, such as a lambda, has its hooks already.
        is_made_by_the_call = code in self._instrumented_code and not self._guards.has_reached(function)
        if function in self._plain_code or is_made_by_the_call:
            return True
        instrumented = None
        if not is_recorder_code(code):
            instrumented = self._proof.unwatched(rewritten, code, code.co_filename, hooks)
        if instrumented is None:
            self._without_source.add(code)
            return False
        self._proof.unwatched(self._guard_surroundings, function)
        self._instrumented_code.update(codes_in(instrumented))
        self._plain_code[function] = code
        function.__code__ = instrumented
        return True

    def _guard_surroundings(self, function: Any) -> None:
        """Guards what a function reaches without a hook: its code, globals, closure and defaults."""
        guards = self._guards
        code = function.__code__
        guards.check(f"{guards.constant(function)}.__code__ is {guards.constant(code)}", function.__qualname__)
        for name in _globals_named_by(code):
            guards.entry(function.__globals__, name)
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if cell == CellType():  # an empty cell
                return self._proof.refuse(f"names `{name}`, which has no value")
            guards.read(f"{guards.constant(cell)}.cell_contents", name, cell.cell_contents)
        for name in ("__defaults__", "__kwdefaults__"):
            defaults = getattr(function, name)
            if defaults:
                guards.attribute(function, name, defaults)
                if guards.is_old(defaults):
                    guards.contents(defaults, defaults)

    def instrument_special_methods(self, cls: type) -> None:
        """Instruments the special methods of a class, since Python calls them without a hook."""
        if cls not in self._classes:
            self._classes.add(cls)
            for name in dir(cls):
                if name.startswith("__") and name.endswith("__") and name not in _NEVER_IMPLICIT:
                    self._instrument_method(cls, name)

    def _instrument_method(self, cls: type, name: str) -> bool:
        """Instruments one method. Returns False only for a Python function whose source is not at hand."""
        declared = in_classes(cls.__mro__, name)
        function = getattr(declared, "__func__", declared)
        if isinstance(function, FunctionType):
            self._guards.attribute(cls, name, getattr(cls, name))
            return self.instrument_function(function)
        is_inherited_from_object = getattr(function, "__objclass__", None) in (object, *_TRANSPARENT_BASES)
        if callable(function) and not is_inherited_from_object and not isinstance(function, type):
            self._proof.refuse(f"uses a {cls.__qualname__}, whose {name} we cannot follow")
        return True

    def instrument_constructor(self, cls: Any) -> None:
        """Instruments all that `cls(...)` runs, or ends the proof if that cannot be followed."""
        if issubclass(cls, tuple) and hasattr(cls, "_fields") and cls.__base__ is tuple:  # a named tuple
            return self._allow_generated(cls.__new__)
        is_plain = type(cls).__call__ is type.__call__ and cls.__new__ is object.__new__ and not hasattr(cls, "__del__")
        if not is_plain or not is_in_python(cls):
            return self._proof.refuse(f"makes a {cls.__qualname__}, which may read or change what we cannot see")
        self.instrument_special_methods(cls)
        self._instrument_method(cls, "__post_init__")
        if not self._instrument_method(cls, "__init__") and _has_simple_fields(cls):
            self._allow_generated(cls.__init__)

    def _allow_generated(self, constructor: Any) -> None:
        """Allows the constructor of a dataclass or a named tuple. It has no source, and only stores arguments."""
        self._instrumented_code.add(constructor.__code__)
        self._proof.unwatched(self._guard_surroundings, constructor)
