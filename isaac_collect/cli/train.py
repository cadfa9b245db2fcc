"""Train a policy, or resume a run."""

import inspect
import logging
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from isaac_collect.cli.evaluate import write_failure_rates
from isaac_collect.cli.settings import check_read_by, for_existing_run, for_new_run
from isaac_collect.envs.base import Env
from isaac_collect.policy.bounded import JOINT_LIMITS
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.run.assembly import check_learners, open_dataset, open_task
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.config.schema import TrainConfig, help_lines
from isaac_collect.run.folder import RunFolder, claim
from isaac_collect.run.reporter import Loggers, Reporter, check_installed, save_curves
from isaac_collect.run.tasks.registry import is_factory
from isaac_collect.run.trainer import AfterEachIteration, Callback, Metrics, Trainer
from isaac_collect.utils.devices import Ranks, join_ranks
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.objects import import_named
from isaac_collect.utils.process import expendable_output

KEYS = """\
  resume=<folder>  # continue that run. auto continues run_dir if it holds a run, and otherwise starts it
  checkpoint=latest  # of resume or init_from: best, or an iteration
  config=<file.yaml>  # your own settings; of several, the later ones win
  --config-dir, --config-name, +experiment=, ~key  # as in Hydra
  --cfg job  # print the settings, with the task's defaults, and stop
  --multirun  # one run for each of seed=0,1,2
The defaults, which a task's own replace:
""" + "\n".join(help_lines())

log = logging.getLogger("isaac_collect")


@dataclass(frozen=True)
class Resume:
    checkpoint: str | int
    typed: dict[str, Any]  # the settings on the command line


def training_config(given: Overrides, env: Env | None = None) -> tuple[TrainConfig, Resume | None]:
    path = given.take("resume")
    checkpoint = given.take("checkpoint")
    if path == "auto" and (given.get("run_dir") or not RunFolder(path).config_path.exists()):
        if not given.get("run_dir"):
            raise UsageError("resume=auto needs a folder that is the same at every start. Add run_dir=<folder>.")
        folder = RunFolder(given.get("run_dir"))
        if folder.config_path.exists():
            # The same command line as at the first start: only what differs from the run's config is a change.
            given.drop("init_from")
            given.drop("teacher")
            if given.merged().get("policy", {}).get("action_range") == JOINT_LIMITS:  # The run has their numbers.
                given.drop("policy.action_range")
            return for_existing_run(folder, given, env=env), Resume("latest", {})
        path = None
    if not path:
        return for_new_run(given, checkpoint, env), None
    config = for_existing_run(RunFolder(path), given, env=env)
    return config, Resume("latest" if checkpoint is None else checkpoint, given.merged())


def configure(given: Overrides) -> TrainConfig:
    return training_config(given)[0]


def config_to_try(command: str, given: Overrides) -> TrainConfig:
    """For a command that builds all that training does, and writes no run."""
    finds_its_run = given.get("resume") == "auto"
    config = configure(given)
    if finds_its_run:
        given.drop("run_dir")
    check_read_by(command, given)
    return config


def run(given: Overrides, env: Env | None = None, callbacks: Sequence[Any] = ()) -> Path:
    checkpoint = given.get("checkpoint")
    config, resume = training_config(given, env)
    is_from_a_factory = not (resume or env) and is_factory(str(config.task))
    for_a_simulator = partial(for_new_run, given, checkpoint, is_simulator=True) if is_from_a_factory else None
    return train(config, resume, env, callbacks, for_a_simulator)


def train(
    config: TrainConfig,
    resume: Resume | None = None,
    env: Env | None = None,
    callbacks: Sequence[Any] = (),
    for_a_simulator: Callable[[], TrainConfig] | None = None,
) -> Path:
    """`for_a_simulator` gives the config with a simulator's defaults, for a task that only its env shows to be one."""
    check_installed(config)
    check_learners(config)
    of_the_user = [_as_callback(callback) for callback in (*config.callbacks, *callbacks)]
    # The other ranks leave before the first one closes its loggers, since an upload can outlast their patience.
    with expendable_output(), ExitStack() as stack, join_ranks(config.env_device) as ranks:
        path = stack.enter_context(claim(config, bool(resume))).path if ranks.is_main else None
        folder = RunFolder(ranks.from_main(path))
        stack.enter_context(_log_file(folder))
        checkpoint = folder.load_to_resume(resume.checkpoint, config.imports) if resume else None
        if checkpoint and checkpoint["iteration"] >= config.iterations:
            log.info("The run has done %d iterations already. To go on, raise iterations=.", checkpoint["iteration"])
            if ranks.is_main and resume and resume.checkpoint == "latest":
                _finish_outputs(config, folder, ranks)
            return folder.path
        env, dataset = stack.enter_context(open_task(config, ranks, env, log_dir=str(folder.path)))
        if for_a_simulator and env.is_simulator:
            config = for_a_simulator()
        stack.enter_context(expendable_output())  # again, since Isaac Sim's Kit puts the plain streams back
        trainer = Trainer(config, ranks, env, dataset, fresh=checkpoint is None)
        if resume and checkpoint:
            trainer.load_state_dict(checkpoint, resume.typed)
        is_resumed = checkpoint is not None
        del checkpoint  # It may hold a replay buffer.
        ours = _our_callbacks(trainer, folder, stack, bool(resume), is_resumed)
        trainer.run(config.iterations - trainer.iteration, [*ours, *of_the_user])
        if ranks.is_main:
            _write_failure_rates(config, folder, dataset)
    return folder.path


def _our_callbacks(
    trainer: Trainer, folder: RunFolder, stack: ExitStack, resuming: bool, has_checkpoint: bool
) -> list[Callback]:
    if not trainer.ranks.is_main:
        return [Saver(trainer, folder, None, has_checkpoint)]
    reporter = stack.enter_context(Reporter(trainer, folder, resuming))
    loggers = stack.enter_context(Loggers(trainer.config, folder, trainer.iteration))
    callbacks = [reporter, loggers, Saver(trainer, folder, loggers.attach, has_checkpoint)]
    if trainer.config.profile:
        callbacks.append(Profiler(trainer, folder))
    return callbacks


def _write_failure_rates(config: TrainConfig, folder: RunFolder, dataset: ResetDataset | None) -> None:
    if dataset is not None and dataset.order == "failures":
        write_failure_rates(folder.path / "failure_rates.csv", config.resets, dataset, folder.find("latest")[1])


def _finish_outputs(config: TrainConfig, folder: RunFolder, ranks: Ranks) -> None:
    """Those that a kill or a full disk after the last checkpoint has left missing or old."""
    saved_at = folder.find("latest")[0].stat().st_mtime

    def is_old(name: str) -> bool:
        path = folder.path / name
        return not path.exists() or path.stat().st_mtime < saved_at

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


class Saver(Callback):
    """Writes checkpoints, and keeps one that outlasts a divergence. Only a rank that is given `on_saved` writes."""

    reads_metrics = False

    def __init__(
        self, trainer: Trainer, folder: RunFolder, on_saved: Callable[[Path], None] | None, resumed: bool
    ) -> None:
        self._folder = folder
        self._on_saved = on_saved
        self._saved_at = trainer.iteration if resumed else None
        self._last_healthy = self._saved_at
        self._is_healthy = True
        self._score: float | None = None
        best = folder.best_return(trainer.score, trainer.yardstick) if resumed and trainer.keeps_best else None
        if best is not None:
            trainer.best_return = best
        self._best_is_outdated_at = trainer.iteration if resumed and best is None else None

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
                *(self._last_healthy, shlex.quote(f"resume={self._folder.path}"), self._last_healthy),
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
        self._running: Any = None

    def before_iteration(self, trainer: Trainer) -> None:
        if trainer.iteration + 1 == self._iteration:
            self._running = torch.profiler.profile()
            self._running.start()

    def after_iteration(self, trainer: Trainer, metrics: Metrics) -> None:
        self.on_end(trainer, None)

    def on_end(self, trainer: Trainer, error: BaseException | None) -> None:
        if self._running is not None:
            self._running.stop()
            self._running.export_chrome_trace(str(self._path))
            self._running = None


def _as_callback(named: Any) -> Callback:
    """From a function, a `Callback` or its class, or the name of one of those."""
    found = import_named(named) if isinstance(named, str) and ":" in named else named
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
