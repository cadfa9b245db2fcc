"""`--multirun`: Hydra's sweeper picks the jobs, and its launcher starts them. Each is a process of its own.

A "word" is one argument of the command line, such as `seed=0,1`. `split(word)[1]` is its key.
"""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, open_dict

from isaac_collect.cli.hydra import (
    CommandLine,
    Loader,
    is_folder_set,
    is_hydra_key,
    is_swept,
    read_overrides,
    reading_configs,
    split,
)
from isaac_collect.run.config.omega import literal
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.folder import RunFolder, new_folder
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.process import stop_signals

JOB = "ISAAC_COLLECT_JOB"  # the environment variable that tells a job its number, its name and its sweep
_LONGEST_NAME = 100  # characters of a job's name


class JobFailed(Exception):
    """A job's process has ended with an error."""


class _Stopped(BaseException):
    """Ends the sweep on a signal. Hydra would go on to the next job after an Exception."""


def _job_name(words: list[str]) -> str:
    """Returns a job's name, made from the words that set it apart."""
    return re.sub(r"[^\w.,=-]+", "_", ",".join(word.lstrip("+") for word in words))[:_LONGEST_NAME]


def _count_named_in_run_dir(overrides: Overrides, args: list[str]) -> int:
    """Returns how many of the keys in `args` are referred to by `run_dir`, as in `run_dir=runs/${seed}`."""
    text = str(overrides.merged().get("run_dir"))
    return sum(bool(re.search(rf"(?<!\\)\$\{{{re.escape(split(word)[1])}\}}", text)) for word in args)


class _SweepLoader(Loader):
    """The loader that composes each job's config, and says where the job goes.

    It adds the words that every job shares, so that references to them resolve.

    folder: the sweep's folder, or None to keep `hydra.sweep.dir`.
    name_subdirs: add each job's name to the number that names its folder.
    """

    def __init__(self, line: CommandLine, folder: Path | None, name_subdirs: bool) -> None:
        super().__init__(line.config_dir)
        swept = [split(word)[1] for word in line.args if is_swept(word)]
        if len(set(swept)) < len(swept):
            raise UsageError("One key is swept twice. Join its values in one list.")
        self._fixed = [word for word in line.args if not is_hydra_key(word) and split(word)[1] not in swept]
        self._folder = folder
        self._name_subdirs = name_subdirs

    def load_configuration(
        self, config_name: str | None, overrides: list[str], *args: Any, **kwargs: Any
    ) -> DictConfig:
        config = super().load_configuration(config_name, [*self._fixed, *overrides], *args, **kwargs)
        varied = [word for word in overrides if not is_hydra_key(word)]
        config.hydra.overrides.task = literal(varied)
        config.hydra.output_subdir = None  # A run writes its own config.
        if self._name_subdirs and varied and not is_folder_set(config, "sweep.subdir"):
            config.hydra.sweep.subdir = "${hydra.job.num}_" + _job_name(varied)
        if self._folder:
            config.hydra.sweep.dir = literal(str(self._folder))
        with open_dict(config):
            config.hydra.job_logging = {"root": None}  # which leaves logging as it is
        return config


@dataclass
class _Job:
    """The function that Hydra's launcher calls for each job. It runs the command in a new process."""

    command: str
    line: CommandLine
    makes_new_runs: bool  # each job trains in a new run folder
    naming: Overrides | None  # the shared settings, if their run_dir refers to a key that is swept

    def _folder_named_by(self, naming: Overrides, varied: list[str], number: int) -> Path:
        """Returns `run_dir` with this job's values, and below it the job's number if jobs could share it."""
        overrides = Overrides([*naming.files, naming.typed], read_overrides(varied).typed)
        is_unique = _count_named_in_run_dir(naming, varied) == len(varied)
        folder = Path(overrides.get("run_dir")).expanduser()
        return folder if is_unique else folder / str(number)

    def __call__(self, config: DictConfig) -> float:
        """Runs the job, and returns its last episode return, for sweepers that optimize."""
        hydra = HydraConfig.get()
        runtime: Any = OmegaConf.to_container(hydra.runtime)  # not resolved again, since a path may hold a `${`
        folder = Path(runtime["output_dir"])
        varied = list(hydra.overrides.task)
        if self.naming:
            folder = self._folder_named_by(self.naming, varied, hydra.job.num)
        choices = {split(word)[1]: word for word in varied}
        args = [choices.pop(split(word)[1]) if is_swept(word) else word for word in self.line.args]
        set_twice = choices.keys() & {split(word)[1] for word in args}
        if set_twice:
            raise UsageError(
                f"{min(set_twice)} is set on the command line, and also by the sweeper's params. Drop one of the two."
            )
        args += choices.values()
        if self.makes_new_runs:
            args.append(f"run_dir={folder}")
        job = {"num": hydra.job.num, "name": _job_name(varied) or None, "group": Path(hydra.sweep.dir).absolute().name}
        command = [sys.executable, "-m", "isaac_collect", self.command, *self.line.flags(), *args]
        # A simulator may start only once in a process.
        with stop_signals() as stop, subprocess.Popen(command, env=os.environ | {JOB: json.dumps(job)}) as process:
            while process.poll() is None and not stop.wait(0.1):
                pass
            process.terminate()  # If it still runs, it saves and exits.
        if stop.is_set():
            raise _Stopped
        if process.returncode:
            raise JobFailed(f"The job {' '.join(varied)} failed. Its message, and that of any other, is above.")
        returns = [line["episode_return"] for line in RunFolder(folder).metrics() if line["episode_return"] is not None]
        return returns[-1] if returns else math.nan


def sweep(command: str, line: CommandLine, config: DictConfig, overrides: Overrides) -> None:
    """Runs the command once for each job. `config` and `overrides` hold what the jobs share."""
    swept = [word for word in line.args if is_swept(word)]
    # resume=auto does not count: each job still needs a `run_dir`, which it continues if a run is there.
    is_resumed = overrides.get("resume") not in (None, "auto") or any(split(word)[1] == "resume" for word in swept)
    makes_new_runs = command == "train" and not is_resumed
    swept += [f"{key.lstrip('+')}=" for key in config.hydra.sweeper.get("params") or ()]
    if makes_new_runs and _count_named_in_run_dir(overrides, swept):
        naming, run_dir = overrides, None
    else:
        naming, run_dir = None, overrides.get("run_dir")
    if makes_new_runs and "WORLD_SIZE" in os.environ:
        raise UsageError("--multirun does not work under torchrun. Start torchrun once for each run.")
    if config.hydra.job.chdir:
        raise UsageError("hydra.job.chdir would change what relative paths mean. Set it to false.")
    if overrides.get("resume") == "auto" and not run_dir and not naming and not is_folder_set(config, "sweep.dir"):
        raise UsageError("resume=auto needs a folder that is the same at every start. Add run_dir=<folder>.")
    with tempfile.TemporaryDirectory() as scratch:
        holds_the_runs = makes_new_runs and not naming
        if holds_the_runs and run_dir:
            folder = Path(run_dir).expanduser()
        elif is_folder_set(config, "sweep.dir"):
            folder = None
        elif holds_the_runs:
            folder = new_folder("multirun")
        else:
            folder = Path(scratch)
        hydra = Hydra("isaac-collect", _SweepLoader(line, folder, name_subdirs=not run_dir))
        args = [word for word in line.args if is_swept(word) or is_hydra_key(word)]
        try:
            with reading_configs():
                hydra.multirun(line.config_name, _Job(command, line, makes_new_runs, naming), args, False)
        except _Stopped:
            pass
        finally:
            if folder:  # Hydra's multirun.yaml lacks the task's defaults, and each run has a config of its own.
                (folder / "multirun.yaml").unlink(missing_ok=True)
