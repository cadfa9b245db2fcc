"""The errors that users see, and the checks that raise them."""

import difflib
import math
import numbers
from collections.abc import Iterable
from typing import Any


class UsageError(ValueError):
    """Bad input. The message names the cause and the fix."""


class IdleSettingError(UsageError):
    """A policy setting that would have no effect. A stored run that has one is built without it.

    `without` names the setting to drop.
    """

    def __init__(self, message: str, without: str) -> None:
        super().__init__(message)
        self.without = without


class CaptureError(RuntimeError):
    """Code that a CUDA graph cannot replay."""


class NonFiniteError(RuntimeError):
    """The simulator returned NaN or infinity, and training should not go on."""


class DivergenceError(NonFiniteError):
    """Non-finite numbers that come from the policy, and not from the simulator."""


DIVERGED = "Training may have diverged. Lower the learning rate, or scale the reward and the observations."


def unknown(what: str, name: object, known: Iterable[object]) -> UsageError:
    """Returns the error for a name that is not among `known`, with close matches as a hint."""
    names = [str(k) for k in known]
    close = difflib.get_close_matches(str(name), names, n=3)
    message = f"Unknown {what} {name!r}."
    if close:
        message += f" Did you mean {' or '.join(map(repr, close))}?"
    if 0 < len(names) <= 40:
        message += f" Choose from: {', '.join(names)}."
    return UsageError(message)


def check_choice(what: str, value: object, choices: Iterable[object]) -> None:
    choices = list(choices)
    if value not in choices:
        raise unknown(what, value, choices)


def check_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise UsageError(f"{name}={value!r} is not valid. Set it to a whole number of at least {least}.")


def check_widths(name: str, widths: Any) -> None:
    if not isinstance(widths, list | tuple):
        raise UsageError(f"{name}={widths!r} is not valid. Set it to a list, such as [64,64].")
    for width in widths:
        check_count(name, width)


def check_number(name: str, value: Any, low: float = 0.0, high: float = math.inf, *, above: bool = False) -> None:
    """Refuses all but a real number in [low, high], or in (low, high] with `above`."""
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_real or not low <= value <= high or (above and value == low):
        bounds = f"above {low:g}" if above else f"of at least {low:g}"
        if high < math.inf:
            bounds += f" and at most {high:g}"
        raise UsageError(f"{name}={value!r} is not valid. Set it to a number {bounds}.")


def check_range(name: str, limits: Any, strict: bool = False) -> None:
    """Refuses all but a pair [lowest, highest]. With `strict`, the two must differ."""
    is_pair = isinstance(limits, list | tuple) and len(limits) == 2
    is_numeric_pair = is_pair and all(isinstance(x, numbers.Real) for x in limits)
    if not is_numeric_pair or limits[0] > limits[1] or (strict and limits[0] == limits[1]):
        raise UsageError(f"{name}={limits!r} is not valid. Set it to [lowest, highest].")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise UsageError(f"{name}={value!r} is not valid. Set it to true or false.")


def check_state(owner: str, state: Any, key: str) -> None:
    """Refuses a state dict that lacks `key`, since it was not saved by an `owner`."""
    if key not in state:
        raise UsageError(f"This is not the state of a {owner}. Pass what its state_dict() returned.")
