"""`--multirun`: Hydra's sweeper picks the jobs, and its launcher starts them. Each is a process of its own."""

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
    is_hydras_own,
    is_set,
    is_swept,
    literal,
    reading_configs,
    split,
)
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.folder import RunFolder, new_folder
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.process import stop_signals

JOB = "ISAAC_COLLECT_JOB"  # the variable that tells a job its number, its name and its sweep
_LONGEST_NAME = 100


class JobFailed(Exception):
    pass


class _Stopped(BaseException):
    """Hydra would go on to the next job after an Exception."""


def _name(overrides: list[str]) -> str:
    return re.sub(r"[^\w.,=-]+", "_", ",".join(word.lstrip("+") for word in overrides))[:_LONGEST_NAME]


def _count_named_in_run_dir(given: Overrides, args: list[str]) -> int:
    """How many of their keys the folder's name refers to."""
    text = str(given.merged().get("run_dir"))
    return sum(bool(re.search(rf"(?<!\\)\$\{{{re.escape(split(word)[1])}\}}", text)) for word in args)


class _SweepLoader(Loader):
    """Adds the words that every job shares, for the sake of references to them, and says where the jobs go."""

    def __init__(self, line: CommandLine, folder: Path | None, named: bool) -> None:
        super().__init__(line.config_dir)
        swept = [split(word)[1] for word in line.args if is_swept(word)]
        if len(set(swept)) < len(swept):
            raise UsageError("One key is swept twice. Join its values in one list.")
        self._fixed = [word for word in line.args if not is_hydras_own(word) and split(word)[1] not in swept]
        self._folder = folder
        self._named = named

    def load_configuration(
        self, config_name: str | None, overrides: list[str], *args: Any, **kwargs: Any
    ) -> DictConfig:
        config = super().load_configuration(config_name, [*self._fixed, *overrides], *args, **kwargs)
        varied = [word for word in overrides if not is_hydras_own(word)]
        config.hydra.overrides.task = literal(varied)
        config.hydra.output_subdir = None  # A run writes its own config.
        if self._named and varied and not is_set(config, "sweep.subdir"):
            config.hydra.sweep.subdir = "${hydra.job.num}_" + _name(varied)
        if self._folder:
            config.hydra.sweep.dir = literal(str(self._folder))
        with open_dict(config):
            config.hydra.job_logging = {"root": None}  # which leaves logging as it is
        return config


@dataclass
class _Job:
    command: str
    line: CommandLine
    has_own_folder: bool
    naming: Overrides | None  # the shared settings, if their run_dir refers to a key that is swept

    def _folder_named_by(self, naming: Overrides, varied: list[str], number: int) -> Path:
        given = Overrides([*naming.files, naming.typed], Overrides.read(varied).typed)
        is_unique = _count_named_in_run_dir(naming, varied) == len(varied)
        folder = Path(given.get("run_dir")).expanduser()
        return folder if is_unique else folder / str(number)

    def __call__(self, config: DictConfig) -> float:
        """Returns the run's final return."""
        hydra = HydraConfig.get()
        runtime: Any = OmegaConf.to_container(hydra.runtime)  # not resolved again, since a path may hold a `${`
        folder = Path(runtime["output_dir"])
        varied = list(hydra.overrides.task)
        if self.naming:
            folder = self._folder_named_by(self.naming, varied, hydra.job.num)
        choices = {split(word)[1]: word for word in varied}
        args = [choices.pop(split(word)[1]) if is_swept(word) else word for word in self.line.args]
        for key in choices.keys() & {split(word)[1] for word in args}:
            raise UsageError(
                f"{key} is set on the command line, and also by the sweeper's params. Drop one of the two."
            )
        args += choices.values()
        if self.has_own_folder:
            args.append(f"run_dir={folder}")
        about = {"num": hydra.job.num, "name": _name(varied) or None, "group": Path(hydra.sweep.dir).absolute().name}
        command = [sys.executable, "-m", "isaac_collect", self.command, *self.line.flags(), *args]
        # A simulator may start only once in a process.
        with stop_signals() as stop, subprocess.Popen(command, env=os.environ | {JOB: json.dumps(about)}) as process:
            while process.poll() is None and not stop.wait(0.1):
                pass
            process.terminate()  # If it still runs, it saves and exits.
        if stop.is_set():
            raise _Stopped
        if process.returncode:
            raise JobFailed(f"The job {' '.join(varied)} failed. Its message, and that of any other, is above.")
        returns = [line["episode_return"] for line in RunFolder(folder).metrics() if line["episode_return"] is not None]
        return returns[-1] if returns else math.nan


def sweep(command: str, line: CommandLine, config: DictConfig, given: Overrides) -> None:
    """`config` and `given` hold what the jobs share."""
    is_resumed = given.get("resume") not in (None, "auto") or any(
        split(w)[1] == "resume" for w in line.args if is_swept(w)
    )
    has_own_folder = command == "train" and not is_resumed
    swept = [word for word in line.args if is_swept(word)]
    swept += [f"{key.lstrip('+')}=" for key in config.hydra.sweeper.get("params") or ()]
    naming = given if has_own_folder and _count_named_in_run_dir(given, swept) else None
    run_dir = None if naming else given.get("run_dir")
    if has_own_folder and "WORLD_SIZE" in os.environ:
        raise UsageError("--multirun does not work under torchrun. Start torchrun once for each run.")
    if config.hydra.job.chdir:
        raise UsageError("hydra.job.chdir would change what relative paths mean. Set it to false.")
    if given.get("resume") == "auto" and not run_dir and not naming and not is_set(config, "sweep.dir"):
        raise UsageError("resume=auto needs a folder that is the same at every start. Add run_dir=<folder>.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = None
        if not has_own_folder or naming:
            folder = None if is_set(config, "sweep.dir") else Path(scratch)
        elif run_dir or not is_set(config, "sweep.dir"):
            folder = Path(run_dir).expanduser() if run_dir else new_folder("multirun")
        hydra = Hydra("isaac-collect", _SweepLoader(line, folder, named=not run_dir))
        args = [word for word in line.args if is_swept(word) or is_hydras_own(word)]
        try:
            with reading_configs():
                hydra.multirun(line.config_name, _Job(command, line, has_own_folder, naming), args, False)
        except _Stopped:
            pass
        finally:
            if folder:  # It lacks the task's defaults, and each run has a config of its own.
                (folder / "multirun.yaml").unlink(missing_ok=True)
