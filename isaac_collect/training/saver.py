"""When a run saves, and which checkpoints outlast a divergence."""

import logging
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from isaac_collect.errors import DIVERGED, DivergenceError
from isaac_collect.learn.alarms import signs_of_divergence, took_no_step
from isaac_collect.training.run_folder import RunFolder
from isaac_collect.training.trainer import Trainer

_MOST_IDLE_ITERATIONS = 10

log = logging.getLogger("isaac_collect")


class Saver:
    """Every rank must make the same calls. Only the one that is given `on_saved` writes."""

    def __init__(
        self, trainer: Trainer, folder: RunFolder, on_saved: Callable[[Path], None] | None, resumed: bool
    ) -> None:
        self._trainer, self._folder, self._on_saved = trainer, folder, on_saved
        self._saved_at = self._last_healthy = trainer.iteration if resumed else None
        self._score: float | None = None
        if resumed and (best := folder.best_return()) is not None:
            trainer.best_return = best
        self._is_healthy, self._idle_iterations = True, 0

    def after_iteration(self, metrics: dict[str, Any]) -> None:
        trainer, has_signs = self._trainer, signs_of_divergence(metrics) is not None
        # The return was earned before the update, so it says nothing for weights that the update has wrecked.
        self._score = None if has_signs else metrics["episode_return"]
        if has_signs:
            self._is_healthy = False
            self.keep_last_healthy()
        self._idle_iterations = self._idle_iterations + 1 if took_no_step(metrics) else 0
        if self._idle_iterations == _MOST_IDLE_ITERATIONS:
            raise DivergenceError(f"No gradient was finite for {_MOST_IDLE_ITERATIONS} iterations. {DIVERGED}")
        if trainer.iteration % trainer.config.save_interval == 0:
            self.save()

    def keep_last_healthy(self) -> None:
        if self._last_healthy is not None and self._on_saved:
            self._folder.pin(self._last_healthy)
            log.warning(
                "The checkpoint of iteration %d is from before that, and is kept. To go back to it: "
                "isaac-collect train %s checkpoint=%d",
                *(self._last_healthy, shlex.quote(f"resume={self._folder.path}"), self._last_healthy),
            )
        self._last_healthy = None

    def save(self) -> None:
        trainer = self._trainer
        if self._saved_at == trainer.iteration:
            return
        if not all(parameter.isfinite().all() for parameter in trainer.policy.parameters()):
            raise DivergenceError(f"The policy's weights are not finite, so they were not saved. {DIVERGED}")
        self._saved_at, score = trainer.iteration, self._score
        is_best = score is not None and (trainer.best_return is None or score > trainer.best_return)
        if is_best:
            trainer.best_return = score
        state = trainer.state_dict()
        if self._on_saved:
            self._on_saved(self._folder.save(state, trainer.config.keep_checkpoints, is_best))
        self._last_healthy, self._is_healthy = trainer.iteration if self._is_healthy else None, True

    def rescue(self) -> None:
        """After an error, which other ranks would not know of."""
        if self._trainer.ranks.world_size == 1 and self._trainer.iteration:
            try:
                self.save()
            except Exception as error:
                log.warning("The iterations since the last checkpoint could not be saved (%s).", error)
