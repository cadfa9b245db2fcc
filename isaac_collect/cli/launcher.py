"""From words to a command that runs, for the command line and for `ic.train`."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from isaac_collect.cli.commands import collect, evaluate, export, play, profile, tasks, warmup
from isaac_collect.cli.commands import train as train_command
from isaac_collect.cli.composition import Loader, hydra_state, is_set, reading_configs, users_part
from isaac_collect.cli.layers import Given
from isaac_collect.cli.messages import showing_messages
from isaac_collect.cli.sweep import JOB, sweep
from isaac_collect.cli.words import is_swept, literal, read_command_line
from isaac_collect.envs.wrap import wrap
from isaac_collect.errors import UsageError

COMMANDS: dict[str, Any] = {
    "train": train_command,
    "warmup": warmup,
    "profile": profile,
    "play": play,
    "evaluate": evaluate,
    "collect": collect,
    "export": export,
    "tasks": tasks,
}


def train(*overrides: str, env: Any = None) -> Path:
    """Do what `isaac-collect train` does with these words, and return the run's folder.

    env: one that you have built, in place of starting a task. It stays open. `task=` then only gives the defaults.
    """
    if not all(isinstance(word, str) for word in overrides):
        raise UsageError('ic.train takes words such as "num_envs=64", and an env of your own as env=.')
    return launch("train", list(overrides), in_python=True, env=None if env is None else wrap(env))


def launch(command: str, arguments: list[str], in_python: bool = False, **options: Any) -> Any:
    line, job = read_command_line(arguments), json.loads(os.environ.pop(JOB, "null"))
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for task=module:factory
    with hydra_state(), showing_messages():
        with reading_configs():
            config, words = Loader(line.config_dir).compose(replace(line, multirun=line.multirun or bool(job)))
        is_sweep = not job and (line.multirun or config.hydra.mode == RunMode.MULTIRUN)
        if in_python and (is_sweep or line.show):
            raise UsageError("ic.train does one run. For --multirun and --cfg, use the command line.")
        with open_dict(config):
            config.hydra.job.num = config.hydra.job.id = job["num"] if job else 0
        HydraConfig.instance().set_config(config)
        given = Given.read([word for word in words if not (is_sweep and is_swept(word))], users_part(config))
        if job and command == "train":
            given.files.insert(0, literal({"wandb": {"name": job["name"], "group": job["group"]}}))
        elif not job and not is_sweep:
            _apply_hydras_own(config, given)
        if line.show:
            return _show(command, line.show, config, given)
        return sweep(command, line, config, given) if is_sweep else COMMANDS[command].run(given, **options)


def _apply_hydras_own(config: DictConfig, given: Given) -> None:
    """One run has no launcher, so of Hydra's own settings only the folder applies."""
    for key in ("job.chdir", "job.env_set", "callbacks"):
        if OmegaConf.select(config.hydra, key):
            raise UsageError(f"hydra.{key} has no effect on a single run. Drop it.")
    if is_set(config, "run.dir"):
        folder: Any = OmegaConf.to_container(config.hydra.run)
        given.files.insert(0, {"run_dir": folder["dir"].replace("${hydra.", "${hydra:")})


def _show(command: str, part: str, config: DictConfig, given: Given) -> None:
    settings: dict[str, Any] = {} if part == "job" else {"hydra": OmegaConf.to_container(config.hydra)}
    if part != "hydra":
        configure = getattr(COMMANDS[command], "configure", None)
        settings |= configure(given).to_dict() if configure else given.merged()
    print(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), end="")
