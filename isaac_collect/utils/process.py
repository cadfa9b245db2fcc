"""The process that a run lives in: its messages, the signals that stop it, and its end."""

import atexit
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

# Job schedulers can send the last three as a warning before a time limit.
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_closers: list[Callable[[int], object]] = []  # what `close_last` has registered
_status = 0  # the exit status that they are given

log = logging.getLogger("isaac_collect")


class _TqdmHandler(logging.Handler):
    """Prints log records above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            tqdm.write("warning: " + record.getMessage(), file=sys.stderr)
        else:
            tqdm.write(record.getMessage(), file=sys.stdout)


@contextmanager
def showing_messages() -> Iterator[None]:
    """Prints this package's log messages and warnings as plain lines, for the length of the block."""
    handler = _TqdmHandler()
    level = log.level
    propagates = log.propagate
    previous_show = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], filename: str, *rest: object) -> None:
        if Path(filename).is_relative_to(Path(__file__).parents[1]):
            log.warning("%s", message)
        else:
            previous_show(message, category, filename, *rest)  # type: ignore[arg-type]

    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False  # Simulators add handlers to the root logger.
    warnings.showwarning = show  # type: ignore[assignment]
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagates
        warnings.showwarning = previous_show


@contextmanager
def stop_signals(pass_on: bool = False) -> Iterator[threading.Event]:
    """Yields an event that each stop signal sets, so that a run can end after its iteration.

    A second Ctrl-C ends the run at once. With `pass_on`, only the signals that would have killed the process are held
    back, and they kill it after the block.
    """
    stop = threading.Event()
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        if stop.is_set() and number == signal.SIGINT and sys.stdin.isatty():
            raise KeyboardInterrupt
        received.append(number)
        stop.set()

    previous = {number: signal.signal(number, handle) for number in _signals_to_handle(only_fatal=pass_on)}
    finished = threading.Event()
    if "TORCHELASTIC_RUN_ID" in os.environ:  # under torchrun
        threading.Thread(target=_stop_with_parent, args=(os.getppid(), stop, finished), daemon=True).start()
    try:
        yield stop
    finally:
        finished.set()
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if pass_on and received:
        flush_output()
        signal.raise_signal(received[0])


def _signals_to_handle(only_fatal: bool) -> list[int]:
    if threading.current_thread() is not threading.main_thread():
        return []
    # Windows has only two of them.
    numbers = {name: getattr(signal, name) for name in _STOP_SIGNALS if hasattr(signal, name)}
    if only_fatal:
        return [number for number in numbers.values() if signal.getsignal(number) == signal.SIG_DFL]
    if "SIGHUP" in numbers and signal.getsignal(numbers["SIGHUP"]) == signal.SIG_IGN:  # as under nohup
        del numbers["SIGHUP"]
    return list(numbers.values())


def _stop_with_parent(parent: int, stop: threading.Event, finished: threading.Event) -> None:
    """Sets `stop` when the parent process has died.

    torchrun does not pass USR1 or USR2 on. It dies of them, and leaves its ranks running.
    """
    while not finished.wait(0.1):
        if os.getppid() != parent:
            stop.set()


class _ExpendableStream:
    """A stream that falls silent once it cannot be written."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._silence_on_error():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._silence_on_error():
            self._stream.flush()

    @contextmanager
    def _silence_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def expendable_output() -> Iterator[None]:
    """Lets training go on when its pipe or terminal closes. train.log still gets the messages."""
    out: Any = _ExpendableStream(sys.stdout)
    err: Any = _ExpendableStream(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()


def close_last(close: Callable[[int], object]) -> None:
    """Registers `close(exit status)` to be called when the command, or the program, has ended.

    Closing Kit, the runtime of Isaac Sim, ends the process at once, with the status that it is given. Whatever has not
    been printed or written by then is lost, errors included, so Isaac Lab's launcher stays open to the end. Kit must
    have started before this call, so that this exit hook runs before Kit's.
    """
    _closers.append(close)
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)


@contextmanager
def track_exit_status() -> Iterator[None]:
    """Takes the exit status from the exception that leaves the block, since Python does not tell an exit hook."""
    global _status
    try:
        _status = 0
        yield
    except SystemExit as exit:
        _status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
        raise
    except KeyboardInterrupt:
        _status = 130  # 128 + SIGINT, as shells report it
        raise
    except BaseException:
        _status = 1
        raise


def close_simulators(status: int) -> None:
    """Calls all that `close_last` has registered, the latest first. Under Kit this does not return."""
    global _status
    _status = status
    while _closers:
        flush_output()
        _closers.pop()(status)


def exit_status() -> int:
    """Returns the status that `track_exit_status` has noted, or else 1 after an uncaught exception."""
    return _status or int(getattr(sys, "last_value", None) is not None)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):  # a closed pipe or file
            stream.flush()


def _at_exit() -> None:
    close_simulators(exit_status())
