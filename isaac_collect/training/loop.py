"""The training loop."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from isaac_collect.envs.base import Env
from isaac_collect.errors import DivergenceError
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.training.assembly import open_dataset, open_task
from isaac_collect.training.claim import claim
from isaac_collect.training.config import TrainConfig
from isaac_collect.training.curves import save_curves
from isaac_collect.training.interruptions import expendable_output, stop_signals
from isaac_collect.training.learners import check_learners
from isaac_collect.training.loggers import check_installed
from isaac_collect.training.ranks import Ranks, join_ranks
from isaac_collect.training.reporter import Reporter
from isaac_collect.training.run_folder import RunFolder
from isaac_collect.training.saver import Saver
from isaac_collect.training.tables import write_failure_rates
from isaac_collect.training.trainer import Trainer

log = logging.getLogger("isaac_collect")


@dataclass(frozen=True)
class Resume:
    checkpoint: str | int
    typed: dict[str, Any]  # the settings on the command line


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
