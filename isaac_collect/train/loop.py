"""The training loop."""

import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from isaac_collect.errors import NonFiniteError
from isaac_collect.train.assembly import open_task
from isaac_collect.train.claim import claim
from isaac_collect.train.config import TrainConfig
from isaac_collect.train.loggers import check_installed
from isaac_collect.train.ranks import join_ranks
from isaac_collect.train.reporter import Reporter
from isaac_collect.train.run_folder import RunFolder
from isaac_collect.train.trainer import Trainer

log = logging.getLogger("isaac_collect")


def train(config: TrainConfig, resuming: bool = False) -> Path:
    check_installed(config)
    with join_ranks(config.device) as ranks, ExitStack() as stack:
        path = stack.enter_context(claim(config, resuming)).path if ranks.is_main else None
        folder = RunFolder(ranks.from_main(path))
        stack.enter_context(_log_file(folder))
        checkpoint = folder.load() if resuming and folder.has_checkpoint() else None
        if checkpoint and checkpoint["iteration"] >= config.iterations:
            log.info("The run has done %d iterations already. To go on, raise iterations=.", checkpoint["iteration"])
            return folder.path
        env, dataset = stack.enter_context(open_task(config, ranks))
        trainer = Trainer(config, ranks, env, dataset, fresh=checkpoint is None)
        if checkpoint:
            trainer.load_state_dict(checkpoint)
        reporter = stack.enter_context(closing(Reporter(trainer, folder, resuming))) if ranks.is_main else None
        _learn(trainer, folder, reporter, saved_at=trainer.iteration if checkpoint else None)
    return folder.path


def _learn(trainer: Trainer, folder: RunFolder, reporter: Reporter | None, saved_at: int | None) -> None:
    config, ranks = trainer.config, trainer.ranks
    profiled = min(trainer.iteration + 2, config.iterations) if config.profile and ranks.is_main else None
    metrics: dict[str, Any] = {}

    def save() -> None:
        nonlocal saved_at
        if saved_at == trainer.iteration:
            return
        saved_at, score = trainer.iteration, metrics.get("episode_return")
        is_best = score is not None and (trainer.best_return is None or score > trainer.best_return)
        if is_best:
            trainer.best_return = score
        state = trainer.state_dict()
        if reporter:
            reporter.loggers.attach(folder.save(state, config.keep_checkpoints, is_best))

    with stop_signals() as stop:
        while trainer.iteration < config.iterations:
            try:
                with _profile(folder) if trainer.iteration + 1 == profiled else nullcontext():
                    metrics = trainer.run_iteration()
            except NonFiniteError:
                if ranks.world_size == 1 and trainer.iteration:  # The weights are sound. Other ranks would not join in.
                    save()
                raise
            if reporter:
                reporter.write(metrics)
            if trainer.iteration % config.save_interval == 0:
                save()
            if ranks.any(stop.is_set()):
                break
        save()


@contextmanager
def stop_signals() -> Iterator[threading.Event]:
    """SIGINT and SIGTERM end the run after this iteration. A second Ctrl-C ends it at once."""
    stop = threading.Event()

    def handle(number: int, frame: object) -> None:
        if stop.is_set() and number == signal.SIGINT and sys.stdin.isatty():
            raise KeyboardInterrupt
        stop.set()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def _log_file(folder: RunFolder) -> Iterator[None]:
    with closing(logging.FileHandler(folder.path / "train.log", encoding="utf-8", delay=True)) as handler:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        log.addHandler(handler)
        try:
            yield
        finally:
            log.removeHandler(handler)


@contextmanager
def _profile(folder: RunFolder) -> Iterator[None]:
    with torch.profiler.profile() as profiler:
        yield
    profiler.export_chrome_trace(str(folder.path / "trace.json"))
