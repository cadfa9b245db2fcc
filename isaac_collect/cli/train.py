"""Train a policy, or resume a run."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from isaac_collect.cli.settings import check_read_by
from isaac_collect.envs.base import Env
from isaac_collect.policy.bounded import JOINT_LIMITS
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.run.assembly import check_learners, open_dataset, open_task
from isaac_collect.run.callbacks import Profiler, Saver, as_callback
from isaac_collect.run.config.help import help_lines
from isaac_collect.run.config.layers import for_existing_run, for_new_run
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.config.schema import TrainConfig
from isaac_collect.run.folder import RunFolder, claim
from isaac_collect.run.reporter import Loggers, Reporter, check_installed, save_curves
from isaac_collect.run.tasks.registry import is_factory
from isaac_collect.run.trainer import Callback, Trainer
from isaac_collect.run.video import Filmer
from isaac_collect.score.table import write_failure_rates
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.imports import require
from isaac_collect.utils.process import expendable_output
from isaac_collect.utils.ranks import Ranks, join_ranks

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
    """How an existing run is continued."""

    checkpoint: str | int
    typed: dict[str, Any]  # the settings on the command line


def training_config(overrides: Overrides, env: Env | None = None) -> tuple[TrainConfig, Resume | None]:
    """Returns the run's config, and how to resume it, which is None for a new run."""
    path = overrides.take("resume")
    checkpoint = overrides.take("checkpoint")
    if path == "auto" and (overrides.get("run_dir") or not RunFolder(path).config_path.exists()):
        if not overrides.get("run_dir"):
            raise UsageError("resume=auto needs a folder that is the same at every start. Add run_dir=<folder>.")
        folder = RunFolder(overrides.get("run_dir"))
        if folder.config_path.exists():
            # The same command line as at the first start: only what differs from the run's config is a change.
            overrides.drop("init_from")
            overrides.drop("teacher")
            if overrides.merged().get("policy", {}).get("action_range") == JOINT_LIMITS:  # saved as numbers
                overrides.drop("policy.action_range")
            return for_existing_run(folder, overrides, env=env), Resume("latest", {})
        path = None
    if not path:
        return for_new_run(overrides, checkpoint, env), None
    config = for_existing_run(RunFolder(path), overrides, env=env)
    return config, Resume("latest" if checkpoint is None else checkpoint, overrides.merged())


def configure(overrides: Overrides) -> TrainConfig:
    """Returns the config that `--cfg job` prints."""
    return training_config(overrides)[0]


def config_to_try(command: str, overrides: Overrides) -> TrainConfig:
    """Returns the config for a command that builds all that training does, and writes no run."""
    is_auto_resume = overrides.get("resume") == "auto"
    config = configure(overrides)
    if is_auto_resume:
        overrides.drop("run_dir")
    check_read_by(command, overrides)
    return config


def run(overrides: Overrides, env: Env | None = None, callbacks: Sequence[Any] = ()) -> Path:
    """Runs `isaac-collect train` or `ic.train`, and returns the run's folder."""
    checkpoint = overrides.get("checkpoint")
    config, resume = training_config(overrides, env)
    simulator_config = None
    if not (resume or env) and is_factory(str(config.task)):
        simulator_config = partial(for_new_run, overrides, checkpoint, is_simulator=True)
    return train(config, resume, env, callbacks, simulator_config)


def train(
    config: TrainConfig,
    resume: Resume | None = None,
    env: Env | None = None,
    callbacks: Sequence[Any] = (),
    simulator_config: Callable[[], TrainConfig] | None = None,
) -> Path:
    """Trains until `config.iterations`, and returns the run's folder.

    `simulator_config` builds the config again with the defaults for Isaac Lab and mjlab. It is for
    `task=module:function`, where only the env that the function returns shows whether they apply.
    """
    check_installed(config)
    check_learners(config)
    if config.video_interval:
        require("imageio_ffmpeg", "video")
    user_callbacks = [as_callback(callback) for callback in (*config.callbacks, *callbacks)]
    # The other ranks leave before the first one closes its loggers, since an upload can outlast their time-out.
    with expendable_output(), ExitStack() as stack, join_ranks(config.env_device) as ranks:
        path = None
        if ranks.is_main:
            path = stack.enter_context(claim(config, bool(resume))).path
        folder = RunFolder(ranks.from_main(path))
        stack.enter_context(_log_file(folder))
        checkpoint = folder.load_to_resume(resume.checkpoint, config.imports) if resume else None
        if checkpoint and checkpoint["iteration"] >= config.iterations:
            log.info("The run has done %d iterations already. To go on, raise iterations=.", checkpoint["iteration"])
            if ranks.is_main and resume and resume.checkpoint == "latest":
                _write_missing_outputs(config, folder, ranks)
            return folder.path
        films = bool(config.video_interval) and ranks.is_main
        env, dataset = stack.enter_context(open_task(config, ranks, env, log_dir=str(folder.path), video=films))
        if simulator_config and env.is_simulator:
            config = simulator_config()
        stack.enter_context(expendable_output())  # again, since Isaac Sim's Kit puts the plain streams back
        trainer = Trainer(config, ranks, env, dataset, fresh=checkpoint is None)
        if resume and checkpoint:
            trainer.load_state_dict(checkpoint, resume.typed)
        has_checkpoint = checkpoint is not None
        del checkpoint  # It may hold a replay buffer.
        builtin_callbacks = _builtin_callbacks(trainer, folder, stack, bool(resume), has_checkpoint)
        trainer.run(config.iterations - trainer.iteration, [*builtin_callbacks, *user_callbacks])
        if ranks.is_main:
            _write_failure_rates(config, folder, dataset)
    return folder.path


def _builtin_callbacks(
    trainer: Trainer, folder: RunFolder, stack: ExitStack, resuming: bool, has_checkpoint: bool
) -> list[Callback]:
    if not trainer.ranks.is_main:
        return [Saver(trainer, folder, None, has_checkpoint)]
    if trainer.config.video_interval:
        Filmer.check(trainer)
    reporter = stack.enter_context(Reporter(trainer, folder, resuming))
    loggers = stack.enter_context(Loggers(trainer.config, folder, trainer.iteration))
    callbacks = [reporter, loggers, Saver(trainer, folder, loggers.attach, has_checkpoint)]
    if trainer.config.video_interval:
        callbacks.append(Filmer(folder.path, loggers.show_video))
    if trainer.config.profile:
        callbacks.append(Profiler(trainer, folder))
    return callbacks


def _write_failure_rates(config: TrainConfig, folder: RunFolder, dataset: ResetDataset | None) -> None:
    if dataset is not None and dataset.order == "failures":
        write_failure_rates(folder.path / "failure_rates.csv", config.resets, dataset, folder.find("latest")[1])


def _write_missing_outputs(config: TrainConfig, folder: RunFolder, ranks: Ranks) -> None:
    """Writes the outputs that a kill or a full disk after the last checkpoint has left missing or old."""
    saved_at = folder.find("latest")[0].stat().st_mtime

    def is_old(name: str) -> bool:
        path = folder.path / name
        return not path.exists() or path.stat().st_mtime < saved_at

    if config.resets.order == "failures" and is_old("failure_rates.csv"):
        _write_failure_rates(config, folder, open_dataset(config, ranks))
    if is_old("curves.png"):
        save_curves(folder)


class _LogFile(logging.FileHandler):
    """A log file that ignores failed writes. A full disk is reported once, by the write that matters."""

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
