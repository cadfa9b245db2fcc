"""Closes Isaac Lab's launchers last.

Closing Isaac Sim's Kit ends the process at once, with the status that it is given. Whatever has not been printed or
written by then is lost, errors included. So a launcher stays open until the command, or the program, has ended.
"""

import atexit
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_closers: list[Callable[[int], object]] = []
_status = 0


def close_last(close: Callable[[int], object]) -> None:
    """Have `close(exit status)` called at the end. Kit must have started, so that our exit hook runs before its own."""
    _closers.append(close)
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)


@contextmanager
def noting_failure() -> Iterator[None]:
    """Python does not tell an exit hook the exit status, so it is taken from what leaves this block."""
    global _status
    try:
        _status = 0
        yield
    except SystemExit as exit:
        _status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
        raise
    except BaseException as error:
        _status = 130 if isinstance(error, KeyboardInterrupt) else 1
        raise


def close_simulators(status: int) -> None:
    """Under Kit this does not return."""
    global _status
    _status = status
    while _closers:
        flush_output()
        _closers.pop()(status)


def exit_status() -> int:
    return _status or int(getattr(sys, "last_value", None) is not None)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):  # a closed pipe or file
            stream.flush()


def _at_exit() -> None:
    close_simulators(exit_status())
