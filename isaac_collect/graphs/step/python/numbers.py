"""Computes with symbols. Arithmetic gives a new symbol and a comparison a branch. Any other use "pins" the value.

A counter follows from Python's state alone, so the guards compute with it. The tape computes with all other symbols.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from isaac_collect.graphs.step.proof import Proof
from isaac_collect.graphs.step.python.guards import Guards
from isaac_collect.graphs.step.symbols import is_symbol, plain

# The functions of numbers that can take symbols, beside the operators
FUNCTIONS = {abs, bool, float, int, max, min, pow, round, *(x for x in vars(math).values() if callable(x))}
FUNCTIONS -= {math.frexp, math.modf}  # They give pairs.


def is_number(value: Any) -> bool:
    return type(value) in (bool, int, float) or is_symbol(value)


class Numbers:
    """The arithmetic of one recording."""

    def __init__(self, proof: Proof, guards: Guards, tape: Any) -> None:
        self._proof = proof
        self._guards = guards
        self._tape = tape

    def apply(self, function: Callable[..., Any], *numbers: Any) -> Any:
        """Returns `function(*numbers)`: a symbol, or a bool that a replay must find again."""
        return self._proof.unwatched(self._apply, function, numbers)

    def _apply(self, function: Callable[..., Any], numbers: tuple) -> Any:
        slots = [slot for slot in map(self._tape.slot_of, numbers) if slot]
        if not slots:
            return function(*map(plain, numbers))
        if all(slot.is_counter for slot in slots):
            # A ring buffer's position, and the time between two timestamps, take few values.
            is_bounded = function is operator.mod or (function is operator.sub and len(slots) == 2)
            return self._guards.computed(function, numbers, is_bounded or all(slot.repeats for slot in slots))
        result = self._tape.add(function, *numbers)
        if is_symbol(result) and function in (min, max, pow, operator.pow, operator.ipow):
            self._tape.check(type, result)  # It may be an int at one time, and a float at another.
        elif not is_number(result):
            self._proof.refuse(f"computes a {type(result).__name__} from a number that changes")
        return result

    def pin(self, value: Any) -> Any:
        """Makes a replay depend on a symbol's exact value, and returns the plain value."""
        if is_symbol(value):
            self._proof.unwatched(self._pin, value)
        return plain(value)

    def _pin(self, symbol: Any) -> None:
        slot = self._tape.slot_of(symbol)
        if slot is None:  # An earlier recording has left it behind, and its read has been guarded.
            return
        if slot.is_counter:
            self._guards.pin(slot, plain(symbol))
        elif slot.repeats or isinstance(symbol, int):
            self._tape.check(plain, symbol)
        else:
            self._proof.refuse("reads a tensor on the host, and uses the number in a way that we cannot follow")
