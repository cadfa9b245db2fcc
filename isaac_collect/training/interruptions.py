"""What a cluster does to a process: signals, and output that nobody reads any more."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

_STOPPING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")


@contextmanager
def stop_signals() -> Iterator[threading.Event]:
    """Each of them ends the run after this iteration. A second Ctrl-C ends it at once."""
    stop = threading.Event()

    def handle(number: int, frame: object) -> None:
        if stop.is_set() and number == signal.SIGINT and sys.stdin.isatty():
            raise KeyboardInterrupt
        stop.set()

    previous = {}
    for name in _STOPPING if threading.current_thread() is threading.main_thread() else ():
        number = getattr(signal, name, None)  # Windows has only the first two.
        if number and not (name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):  # as under nohup
            previous[number] = signal.signal(number, handle)
    finished = threading.Event()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_stop_with_parent, args=(os.getppid(), stop, finished), daemon=True).start()
    try:
        yield stop
    finally:
        finished.set()
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _stop_with_parent(parent: int, stop: threading.Event, finished: threading.Event) -> None:
    """torchrun does not pass USR1 or USR2 on. It dies of them, and leaves its ranks running."""
    while not finished.wait(0.1):
        if os.getppid() != parent:
            stop.set()


class _Expendable:
    """A stream that falls silent once it cannot be written."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._or_silence():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._or_silence():
            self._stream.flush()

    @contextmanager
    def _or_silence(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def expendable_output() -> Iterator[None]:
    """Training goes on when its pipe or terminal closes. train.log still gets the messages."""
    out: Any = _Expendable(sys.stdout)
    err: Any = _Expendable(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()
