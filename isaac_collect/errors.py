"""The errors that users see, and the checks that raise them."""

import difflib
import errno
import importlib
import math
import numbers
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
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


DIVERGED = "Training may have diverged. Lower ppo.learning_rate, or scale the reward and the observations."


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


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise UsageError(f"{name}={value!r} is not valid. Set it to true or false.")


def check_state(owner: str, state: Any, key: str) -> None:
    if key not in state:
        raise UsageError(f"This is not the state of a {owner}. Pass what its state_dict() returned.")


LESS_MEMORY = (
    "The batch grows with num_envs and num_steps_per_env, so lower one of them. A higher ppo.num_mini_batches or "
    "precision=bf16 shrinks the update, final_obs=early keeps no final observations, resets.storage=host keeps a "
    "dataset off the GPU, and images take a quarter of the room as uint8."
)
# torch's allocators for the GPU and the CPU, cuBLAS and cuDNN, and Warp
_NO_MEMORY = ("out of memory", "DefaultCPUAllocator", "_ALLOC_FAILED", "Failed to allocate", "Cannot allocate memory")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError | OSError) and any(text in str(error) for text in _NO_MEMORY)
    )


@contextmanager
def explaining_memory(advice: str = LESS_MEMORY) -> Iterator[None]:
    """Adds what would help to an out-of-memory error, which keeps its type."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) and not hasattr(error, "__notes__"):
            error.add_note(advice)
        raise


def reading(path: object) -> AbstractContextManager[None]:
    return explaining_memory(f"{path} does not fit in memory. Give the job more, or use a smaller file.")


def is_the_machines_fault(error: BaseException) -> bool:
    """As opposed to the fault of a file that was being read. A seek beyond a cut file's start is EINVAL."""
    return is_out_of_memory(error) or (isinstance(error, OSError) and error.errno not in (None, errno.EINVAL))


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f'This needs {module} ({error}). Install it with `pip install ".[{extra}]"` in the isaac_collect checkout.'
        ) from error


def import_callable(key: str, name: object) -> Any:
    found = import_named(name) if isinstance(name, str) and ":" in name else None
    if not callable(found):
        raise UsageError(f"{key}={name} is no function or class. Name one as module:name.")
    return found


def import_named(name: str) -> Any:
    """Import `module` or `module:attribute`."""
    module_name, _, attribute = name.partition(":")
    if module_name.endswith(".py"):
        raise UsageError(f"{name} names a file. Name the module, without .py, and run from the folder that holds it.")
    try:
        found = importlib.import_module(module_name)
    except (ModuleNotFoundError, ValueError, TypeError) as error:
        raise UsageError(
            f"Cannot import {module_name!r} ({error}). Install it, or run from the folder that holds it."
        ) from error
    for part in filter(None, attribute.split(".")):
        if not hasattr(found, part):
            raise unknown(f"name in {module_name}:", part, (n for n in dir(found) if not n.startswith("_")))
        found = getattr(found, part)
    return found
