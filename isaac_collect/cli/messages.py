"""Our messages and warnings on the console, above the progress bar."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

log = logging.getLogger("isaac_collect")


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr if prefix else sys.stdout)


@contextmanager
def showing_messages() -> Iterator[None]:
    handler, level, propagates, others = _AboveTheBar(), log.level, log.propagate, warnings.showwarning

    def show(message: Warning | str, category: type[Warning], filename: str, *rest: object) -> None:
        if Path(filename).is_relative_to(Path(__file__).parents[1]):
            log.warning("%s", message)
        else:
            others(message, category, filename, *rest)  # type: ignore[arg-type]

    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False  # Simulators add handlers to the root logger.
    warnings.showwarning = show  # type: ignore[assignment]
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate, warnings.showwarning = propagates, others
