"""The errors that users see, and the checks that raise them."""

import difflib
import math
import numbers
from collections.abc import Iterable
from typing import Any


class UsageError(ValueError):
    """Bad input. The message names the cause and the fix."""


class IdleSettingError(UsageError):
    """A policy's setting that would have no effect. Stored runs may have one, and are built `without` it."""

    def __init__(self, message: str, without: str) -> None:
        super().__init__(message)
        self.without = without


class CaptureError(RuntimeError):
    """Code that a CUDA graph cannot replay."""


class NonFiniteError(RuntimeError):
    """The simulator returned NaN or infinity, and training should not go on."""


class DivergenceError(NonFiniteError):
    """The policy is at fault, and not the simulator."""


DIVERGED = "Training may have diverged. Lower the learning rate, or scale the reward and the observations."


def unknown(what: str, name: object, known: Iterable[object]) -> UsageError:
    names = [str(k) for k in known]
    close = difflib.get_close_matches(str(name), names, n=3)
    hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
    listing = f" Choose from: {', '.join(names)}." if 0 < len(names) <= 40 else ""
    return UsageError(f"Unknown {what} {name!r}.{hint}{listing}")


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
    """Refuse all but a real number in [low, high], or in (low, high] with `above`."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not low <= value <= high or (above and value == low):
        bounds = f"{'above' if above else 'of at least'} {low:g}" + (
            f" and at most {high:g}" if high < math.inf else ""
        )
        raise UsageError(f"{name}={value!r} is not valid. Set it to a number {bounds}.")


def check_range(name: str, limits: Any, strict: bool = False) -> None:
    is_pair = isinstance(limits, list | tuple) and [isinstance(x, numbers.Real) for x in limits] == [True, True]
    if not is_pair or limits[0] > limits[1] or (strict and limits[0] == limits[1]):
        raise UsageError(f"{name}={limits!r} is not valid. Set it to [lowest, highest].")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise UsageError(f"{name}={value!r} is not valid. Set it to true or false.")


def check_state(owner: str, state: Any, key: str) -> None:
    if key not in state:
        raise UsageError(f"This is not the state of a {owner}. Pass what its state_dict() returned.")
