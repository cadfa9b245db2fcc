"""Train a policy, or resume a run."""

import logging
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from isaac_collect.cli.overrides import Overrides
from isaac_collect.cli.settings import for_existing_run, for_new_run
from isaac_collect.devices import Ranks, join_ranks
from isaac_collect.envs.base import Env
from isaac_collect.errors import DIVERGED, DivergenceError, UsageError
from isaac_collect.guards import signs_of_divergence, took_no_step
from isaac_collect.process import expendable_output, stop_signals
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.run.assembly import check_learners, open_dataset, open_task
from isaac_collect.run.config import TrainConfig, help_lines
from isaac_collect.run.folder import RunFolder, claim
from isaac_collect.run.reporter import Reporter, check_installed, save_curves
from isaac_collect.run.tables import write_failure_rates
from isaac_collect.run.trainer import Trainer

KEYS = """\
  resume=<folder>  # continue that run. auto continues run_dir if it holds a run, and otherwise starts it
  checkpoint=latest  # of resume or init_from: best, or an iteration
  config=<file.yaml>  # your own settings; of several, the later ones win
  --config-dir, --config-name, +experiment=, ~key  # as in Hydra
  --cfg job  # print the settings, with the task's defaults, and stop
  --multirun  # one run for each of seed=0,1,2
The defaults, which a task's own replace:
""" + "\n".join(help_lines())
_MOST_IDLE_ITERATIONS = 10

log = logging.getLogger("isaac_collect")


@dataclass(frozen=True)
class Resume:
    checkpoint: str | int
    typed: dict[str, Any]  # the settings on the command line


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


def training_config(given: Overrides, env: Env | None = None) -> tuple[TrainConfig, Resume | None]:
    path, checkpoint = given.take("resume"), given.take("checkpoint")
    if path == "auto" and (given.get("run_dir") or not RunFolder(path).config_path.exists()):
        if not given.get("run_dir"):
            raise UsageError("resume=auto needs a folder that is the same at every start. Add run_dir=<folder>.")
        if (folder := RunFolder(given.get("run_dir"))).config_path.exists():
            # The same command line as at the first start: only what differs from the run's config is a change.
            given.take("init_from")
            given.take("teacher")
            return for_existing_run(folder, given, env=env), Resume("latest", {})
        path = None
    if not path:
        return for_new_run(given, checkpoint, env), None
    config = for_existing_run(RunFolder(path), given, env=env)
    return config, Resume("latest" if checkpoint is None else checkpoint, given.merged())


def configure(given: Overrides) -> TrainConfig:
    return training_config(given)[0]


def run(given: Overrides, env: Env | None = None) -> Path:
    return train(*training_config(given, env), env)


def train(config: TrainConfig, resume: Resume | None = None, env: Env | None = None) -> Path:
    check_installed(config)
    check_learners(config)
    # The other ranks leave before the first one closes its loggers, since an upload can outlast their patience.
    with expendable_output(), ExitStack() as stack, join_ranks(config.device) as ranks:
        path = stack.enter_context(claim(config, bool(resume))).path if ranks.is_main else None
        folder = RunFolder(ranks.from_main(path))
        stack.enter_context(_log_file(folder))
        checkpoint = folder.load_to_resume(resume.checkpoint, config.imports) if resume else None
        if checkpoint and checkpoint["iteration"] >= config.iterations:
            log.info("The run has done %d iterations already. To go on, raise iterations=.", checkpoint["iteration"])
            if ranks.is_main and resume and resume.checkpoint == "latest":
                _finish_outputs(config, folder, ranks)
            return folder.path
        env, dataset = stack.enter_context(open_task(config, ranks, env))
        stack.enter_context(expendable_output())  # again, since Isaac Sim's Kit puts the plain streams back
        trainer = Trainer(config, ranks, env, dataset, fresh=checkpoint is None)
        if resume and checkpoint:
            trainer.load_state_dict(checkpoint, resume.typed)
        is_resumed = checkpoint is not None
        del checkpoint  # It may hold a replay buffer.
        reporter = stack.enter_context(Reporter(trainer, folder, bool(resume))) if ranks.is_main else None
        saver = Saver(trainer, folder, reporter.loggers.attach if reporter else None, is_resumed)
        _learn(trainer, folder, reporter, saver)
    return folder.path


def _learn(trainer: Trainer, folder: RunFolder, reporter: Reporter | None, saver: Saver) -> None:
    config, ranks = trainer.config, trainer.ranks
    profiled = min(trainer.iteration + 2, config.iterations) if config.profile and ranks.is_main else None
    with stop_signals() as stop:
        try:
            trainer.should_stop = stop.is_set
            while trainer.iteration < config.iterations:
                with _profile(folder) if trainer.iteration + 1 == profiled else nullcontext():
                    metrics = trainer.run_iteration()
                if metrics is None:
                    continue
                if reporter:
                    reporter.write(metrics)
                saver.after_iteration(metrics)
                if trainer.is_stopping:
                    break
            saver.save()
            if ranks.is_main:
                _write_failure_rates(config, folder, trainer.dataset)
        except DivergenceError:
            saver.keep_last_healthy()
            raise
        except Exception:
            saver.rescue()
            raise


def _write_failure_rates(config: TrainConfig, folder: RunFolder, dataset: ResetDataset | None) -> None:
    if dataset is not None and dataset.order == "failures":
        write_failure_rates(folder.path / "failure_rates.csv", config.resets, dataset, folder.find("latest")[1])


def _finish_outputs(config: TrainConfig, folder: RunFolder, ranks: Ranks) -> None:
    """Those that a kill or a full disk after the last checkpoint has left missing or old."""
    saved_at = folder.find("latest")[0].stat().st_mtime

    def is_old(name: str) -> bool:
        return not (path := folder.path / name).exists() or path.stat().st_mtime < saved_at

    if config.resets.order == "failures" and is_old("failure_rates.csv"):
        _write_failure_rates(config, folder, open_dataset(config, ranks))
    if is_old("curves.png"):
        save_curves(folder)


class _LogFile(logging.FileHandler):
    """A full disk is reported once, by the write that matters, and not for each message."""

    def handleError(self, record: logging.LogRecord) -> None:
        pass


@contextmanager
def _log_file(folder: RunFolder) -> Iterator[None]:
    handler = _LogFile(folder.path / "train.log", encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        with suppress(OSError):
            handler.close()


@contextmanager
def _profile(folder: RunFolder) -> Iterator[None]:
    with torch.profiler.profile() as profiler:
        yield
    profiler.export_chrome_trace(str(folder.path / "trace.json"))
