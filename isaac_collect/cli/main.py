"""The entry point: `isaac-collect <command> key=value ...`, and `ic.train`."""

import errno
import importlib
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml
from gymnasium.error import DependencyNotInstalled
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from isaac_collect import __version__
from isaac_collect.cli.hydra import (
    Loader,
    hydra_state,
    is_folder_set,
    is_swept,
    read_command_line,
    read_overrides,
    reading_configs,
    user_settings,
)
from isaac_collect.cli.sweep import JOB, JobFailed, sweep
from isaac_collect.envs.wrap import wrap
from isaac_collect.run.config.omega import literal
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.utils.devices import LESS_MEMORY, is_out_of_memory
from isaac_collect.utils.errors import CaptureError, NonFiniteError, UsageError, check_choice
from isaac_collect.utils.imports import add_cwd_to_path
from isaac_collect.utils.process import close_simulators, showing_messages

COMMANDS = ("train", "run", "warmup", "profile", "play", "evaluate", "compare", "collect", "export", "sim2sim", "tasks")


def _module_of(command: str) -> ModuleType:
    """Imports a command's module. That is done late, since some commands bring the simulators' adapters along."""
    name = "rsl_rl.__main__" if command == "run" else f"cli.{command}"
    return importlib.import_module(f"isaac_collect.{name}")


def main(arguments: list[str] | None = None) -> int:
    """Runs a command line, and returns the exit status."""
    status = _run_and_report(list(sys.argv[1:] if arguments is None else arguments))
    close_simulators(status)
    return status


def _run_and_report(args: list[str]) -> int:
    """Runs a command line. An error that the user can mend is printed without a traceback."""
    try:
        return _run(args)
    except (UsageError, CaptureError, NonFiniteError, DependencyNotInstalled, JobFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, NonFiniteError | JobFailed) else 2
    except (OSError, RuntimeError, MemoryError) as error:
        message = _system_error_message(error)
        if message is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:  # 130 is the shell's status for SIGINT.
        print("Interrupted.", file=sys.stderr)
        return 130


def _system_error_message(error: Exception) -> str | None:
    """Returns a short message for a lack of memory, a full disk or a bad path, and None for any other error."""
    if is_out_of_memory(error):
        advice = getattr(error, "__notes__", [LESS_MEMORY])[0]
        first_line = str(error).partition("\n")[0]
        return f"Out of memory. {advice}\n{first_line}"
    if not isinstance(error, OSError):
        return None
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{error.filename or 'A write failed'}: {error.strerror}. Free some room; what was saved is whole."
    if not error.filename:
        return None
    return f"{error.filename}: {error.strerror}. Check the path, its permissions and the disk."


def _run(args: list[str]) -> int:
    if args[:1] == ["run"]:  # The rest of its words are another program's.
        return _module_of("run").main(args[1:])
    if "--version" in args:
        print(f"isaac-collect {__version__}")
        return 0
    if not args or args[0] in ("-h", "--help"):
        lines = "".join(f"  {name:<10}{_module_of(name).__doc__}\n" for name in COMMANDS)
        print(f"usage: isaac-collect <command> key=value ...\n\n{lines}")
        print("`isaac-collect <command> --help` lists its keys.")
        return 0 if args else 2
    command, *args = args
    check_choice("command", command, COMMANDS)
    if "-h" in args or "--help" in args:
        module = _module_of(command)
        print(f"usage: isaac-collect {command} key=value ...\n\n{module.__doc__}\n\n{module.KEYS}")
    else:
        run_command(command, args)
    return 0


def train(*overrides: str, env: Any = None, callbacks: Sequence[Any] = ()) -> Path:
    """Do what `isaac-collect train` does with these words, and return the run's folder.

    env: one that you have built, in place of starting a task. It stays open. `task=` then only gives the defaults.
    callbacks: each `f(trainer, metrics)` runs after every iteration, and can end the run by returning True.
    """
    if not all(isinstance(word, str) for word in overrides):
        raise UsageError('ic.train takes words such as "num_envs=64", and an env of your own as env=.')
    if not isinstance(callbacks, list | tuple):
        raise UsageError("callbacks is a list. Write callbacks=[your_function].")
    wrapped = None if env is None else wrap(env)
    return run_command("train", list(overrides), in_python=True, env=wrapped, callbacks=callbacks)


def run_command(command: str, arguments: list[str], in_python: bool = False, **options: Any) -> Any:
    """Composes the user's settings, and then prints them, starts a sweep, or runs the command with `options`."""
    line = read_command_line(arguments)
    job = json.loads(os.environ.pop(JOB, "null"))  # set if this process is one job of a sweep
    add_cwd_to_path()
    with hydra_state(), showing_messages():
        with reading_configs():
            config, args = Loader(line.config_dir).compose(replace(line, multirun=line.multirun or bool(job)))
        is_sweep = not job and (line.multirun or config.hydra.mode == RunMode.MULTIRUN)
        if in_python and (is_sweep or line.show):
            raise UsageError("ic.train does one run. For --multirun and --cfg, use the command line.")
        with open_dict(config):
            number = job["num"] if job else 0
            config.hydra.job.num = config.hydra.job.id = number
        HydraConfig.instance().set_config(config)
        if is_sweep:
            args = [word for word in args if not is_swept(word)]  # Each job gets its own value of those.
        overrides = read_overrides(args, user_settings(config))
        if job and command == "train":
            # As the weakest layer, so that the user's names win.
            overrides.files.insert(0, literal({"wandb": {"name": job["name"], "group": job["group"]}}))
        elif not job and not is_sweep:
            _apply_hydra_settings(config, overrides)
        if line.show:
            return _show(command, line.show, config, overrides)
        if is_sweep:
            return sweep(command, line, config, overrides)
        return _module_of(command).run(overrides, **options)


def _apply_hydra_settings(config: DictConfig, overrides: Overrides) -> None:
    """Applies `hydra.run.dir`. A single run has no launcher, so no other setting of Hydra has an effect."""
    for key in ("job.chdir", "job.env_set", "callbacks"):
        if OmegaConf.select(config.hydra, key):
            raise UsageError(f"hydra.{key} has no effect on a single run. Drop it.")
    if is_folder_set(config, "run.dir"):
        folder: Any = OmegaConf.to_container(config.hydra.run)
        # Our settings have no `hydra` section, so a reference into it must go through Hydra's resolver.
        overrides.files.insert(0, {"run_dir": folder["dir"].replace("${hydra.", "${hydra:")})


def _show(command: str, part: str, config: DictConfig, overrides: Overrides) -> None:
    """Prints the settings, for `--cfg job`, `--cfg hydra` or `--cfg all`."""
    settings: dict[str, Any] = {}
    if part != "job":
        settings["hydra"] = OmegaConf.to_container(config.hydra)
    if part != "hydra":
        configure = getattr(_module_of(command), "configure", None)
        settings |= configure(overrides).to_dict() if configure else overrides.merged()
    print(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), end="")
