"""The callbacks of a run that the launcher starts: checkpoints and the profiler."""

import inspect
import logging
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from isaac_collect.run.folder import RunFolder
from isaac_collect.run.trainer import AfterEachIteration, Callback, Metrics, Trainer
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.imports import import_named

log = logging.getLogger("isaac_collect")


class Saver(Callback):
    """Writes checkpoints, and keeps one that outlasts a divergence.

    Every rank needs one, since all take part in a save. Only a rank that is given `on_saved` writes.
    `on_saved` is called with the path of each new checkpoint.
    """

    reads_metrics = False

    def __init__(
        self, trainer: Trainer, folder: RunFolder, on_saved: Callable[[Path], None] | None, resumed: bool
    ) -> None:
        self._folder = folder
        self._on_saved = on_saved
        self._saved_at = trainer.iteration if resumed else None
        self._last_healthy = self._saved_at  # the iteration of the last checkpoint without signs of divergence
        self._is_healthy = True  # since the last save
        self._score: float | None = None  # the latest return, which decides whether a save is also best.pt
        self._best_is_outdated_at: int | None = None  # If set, the next save moves the old best.pt to history/.
        if resumed:
            best = folder.best_return(trainer.score, trainer.yardstick) if trainer.keeps_best else None
            # None: there is no best.pt, or its return cannot be compared with those to come.
            if best is None:
                self._best_is_outdated_at = trainer.iteration
            else:
                trainer.best_return = best

    def on_log(self, trainer: Trainer, metrics: Metrics) -> None:
        self._score = trainer.latest_score

    def on_divergence(self, trainer: Trainer) -> None:
        self._score = None  # It was earned before the update, so it says nothing for weights that are wrecked.
        self._is_healthy = False
        if self._last_healthy is not None and self._on_saved:
            self._folder.pin(self._last_healthy)
            log.warning(
                "The checkpoint of iteration %d is from before that, and is kept. To go back to it: "
                "isaac-collect train %s checkpoint=%d",
                self._last_healthy,
                shlex.quote(f"resume={self._folder.path}"),
                self._last_healthy,
            )
        self._last_healthy = None

    def wants_save(self, trainer: Trainer) -> bool:
        return trainer.iteration % trainer.config.save_interval == 0

    def on_save(self, trainer: Trainer) -> None:
        if self._saved_at == trainer.iteration:
            return
        self._saved_at = trainer.iteration
        is_best = self._score is not None and (trainer.best_return is None or self._score > trainer.best_return)
        if is_best:
            trainer.best_return = self._score
        state = trainer.state_dict()
        if self._on_saved:
            if self._best_is_outdated_at is not None:
                self._folder.set_best_aside(self._best_is_outdated_at)
                self._best_is_outdated_at = None
            self._on_saved(self._folder.save(state, trainer.config.keep_checkpoints, is_best))
        self._last_healthy = trainer.iteration if self._is_healthy else None
        self._is_healthy = True


class Profiler(Callback):
    """Traces the second iteration, since the first one captures the graphs."""

    reads_metrics = False

    def __init__(self, trainer: Trainer, folder: RunFolder) -> None:
        self._iteration = min(trainer.iteration + 2, trainer.config.iterations)
        self._path = folder.path / "trace.json"
        self._profile: torch.profiler.profile | None = None

    def before_iteration(self, trainer: Trainer) -> None:
        if trainer.iteration + 1 == self._iteration:
            self._profile = torch.profiler.profile()
            self._profile.start()

    def after_iteration(self, trainer: Trainer, metrics: Metrics) -> None:
        self.on_end(trainer, None)

    def on_end(self, trainer: Trainer, error: BaseException | None) -> None:
        if self._profile is not None:
            self._profile.stop()
            self._profile.export_chrome_trace(str(self._path))
            self._profile = None


def as_callback(named: Any) -> Callback:
    """Return a `Callback` for a function, a `Callback` or its class, or the `module:name` of one of those."""
    found = named
    if isinstance(named, str) and ":" in named:
        found = import_named(named)
    if isinstance(found, type) and issubclass(found, Callback):
        return found()
    if isinstance(found, Callback):
        return found
    try:
        inspect.signature(found).bind("trainer", "metrics")
    except TypeError as error:
        raise UsageError(
            f"The callback {named!r} cannot be called with (trainer, metrics): {error}. Name such a function as "
            "module:function."
        ) from error
    return AfterEachIteration(found)
