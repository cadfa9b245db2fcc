"""Hydra: the command line in its grammar, and the user's config files and groups as it composes them."""

import argparse
import csv
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from isaac_collect.run.config.schema import PHYSICS, SETTINGS, keys_where
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.settings import Kind, Setting

# Keys of a command itself, which are no settings of a run
_OF_COMMANDS = dict.fromkeys(("resume", "run", "config", "out", "video", "states"), Setting(kind=Kind.PATH))
_ISAAC_LAB_NAMES = {
    "max_iterations": "iterations",
    "run_name": "wandb.name",
    "experiment_name": "wandb.group",
    "log_project_name": "wandb.project",
    **{name: f"sim.{name}" for name in ("headless", "enable_cameras", "frontend", "physics", "renderer", "visualizer")},
}
_SWITCHES = ("headless", "enable_cameras", "video", "viewer", *keys_where(lambda about: about.default is False))
_PACKAGE = Path(__file__).resolve().parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel, or checkout
_HYDRAS_FOLDERS = {
    "run.dir": "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}",
    "sweep.dir": "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}",
    "sweep.subdir": "${hydra.job.num}",
}


@dataclass(frozen=True)
class CommandLine:
    args: list[str]
    config_dir: str | None
    config_name: str
    show: str | None
    multirun: bool

    def flags(self) -> list[str]:
        flags = [f"--config-name={self.config_name}"]
        return [*flags, f"--config-dir={self.config_dir}"] if self.config_dir else flags


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")


def read_command_line(arguments: list[str]) -> CommandLine:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp")
    parser.add_argument("--config-name", "-cn", default="train")
    parser.add_argument("--cfg", "-c", choices=("job", "hydra", "all"))
    parser.add_argument("--multirun", "-m", action="store_true")
    for moot in ("--resolve", "--distributed"):  # We always resolve, and see torchrun by ourselves.
        parser.add_argument(moot, action="store_true")
    flags, rest = parser.parse_known_args(arguments)
    args = []
    while rest:
        word = rest.pop(0)
        if word.startswith("--"):  # Isaac Lab's and mjlab's `--key value`, and a wandb sweep's `--key=value`
            key, equals, text = word[2:].partition("=")
            has_no_value = not rest or rest[0].startswith("--") or "=" in rest[0]
            if not equals:
                text = "true" if key in _SWITCHES and has_no_value else rest.pop(0) if rest else ""
            word = f"{key.replace('-', '_')}={text}"
        args.append(_in_our_spelling(word))
    return CommandLine(args, flags.config_dir, flags.config_name, flags.cfg, flags.multirun)


def _in_our_spelling(word: str) -> str:
    sign, key, text = split(word)
    return sign + usual_name(key, text) + ("" if text is None else f"={text}")


def usual_name(key: str, value: Any) -> str:
    """Our name for a key that may be Isaac Lab's. `physics` is both, and its value tells which."""
    if key == "physics" and (value is None or set(str(value).split(",")) <= set(PHYSICS)):
        return key
    if not key.startswith("agent."):
        return _ISAAC_LAB_NAMES.get(key, key)
    from isaac_collect.interop.rsl_rl_config import our_key

    return our_key(key)


def split(word: str) -> tuple[str, str, str | None]:
    """Hydra's `+`, `++` or `~`; the key; and the value's text, which a deletion need not have."""
    match = re.fullmatch(r"(\+*|~)([^-+~=][^=]*)(?:=(.*))?", word, re.DOTALL)
    if not match or (match[3] is None and match[1] != "~"):
        raise UsageError(f"Cannot read {word!r}. Settings are written key=value, such as num_envs=1024; see --help.")
    return match[1], match[2], match[3]


def parsed(text: str | None) -> Override | None:
    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return None


def _about(key: str) -> Setting:
    return _OF_COMMANDS.get(key) or SETTINGS.get(key) or Setting()


def is_swept(word: str) -> bool:
    _, key, text = split(word)
    about = _about(key)
    is_a_path = about.kind in (Kind.PATH, Kind.PATHS) and os.path.exists(text or "")
    if is_a_path or not about.can_be_swept:
        return False
    override = parsed(text)
    return override is not None and override.is_sweep_override()


def literal(value: Any) -> Any:
    """With every `${` escaped, so that OmegaConf leaves text as it is."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(literal, value))
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value


def value_of(key: str, text: str) -> Any:
    kind = _about(key).kind
    if kind is Kind.PATHS and re.fullmatch(r"\[.*\]", text) and not os.path.exists(text):
        paths = next(csv.reader([text[1:-1]], skipinitialspace=True, quotechar="'" if text[1] == "'" else '"'))
        return [value_of(key, path.strip()) for path in paths]
    if kind in (Kind.TEXT, Kind.PATH, Kind.PATHS):
        if not text:
            raise UsageError(f"{key}= has no value. Give it one, or leave it out.")
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        return literal(text[1:-1] if quoted else None if text in ("null", "None") else text)
    if kind is Kind.LIST and not text.startswith(("[", "${")):
        return [] if text.lower() in ("null", "none", "") else text.strip("'\"").split(",")
    if not re.search("['\"]", text):  # Python's None, as Isaac Lab and wandb write it
        text = re.sub(r"(?<![^\[,:\s])None(?![^\],}\s])", "null", text)
    override = parsed(text)
    if (override is None or override.is_sweep_override()) and os.path.exists(os.path.expanduser(text)):
        return literal(text)  # a path in the task's own config, which Hydra's grammar cannot hold
    if override is None:
        raise UsageError(f"Cannot read the value of {key}={text}. Check its brackets, or quote it: {key}=\"'...'\".")
    if override.is_sweep_override():
        raise UsageError(
            f"{key}={text} has several values. Write a list as [{text}], or add --multirun for one run each."
        )
    return override.value()


def is_hydras_own(word: str) -> bool:
    return split(word)[1].startswith(("hydra.", "hydra/"))


class Loader(ConfigLoaderImpl):
    """Takes our words, which need no `+`. `hydra.main` would also take over the process: its logging and its exit."""

    def __init__(self, config_dir: str | None) -> None:
        path = create_config_search_path(f"file://{CONFIGS}")
        if config_dir is not None:
            folder = Path(config_dir).expanduser().absolute()
            if not folder.is_dir():
                raise UsageError(f"--config-dir {config_dir} is not a folder. Name the one that holds your configs.")
            path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="main"))
        self._has_users_configs = config_dir is not None
        super().__init__(path)

    def group_choices(self, name: str | None, args: list[str]) -> dict[str, str]:
        """The words that choose from a config group or set Hydra's own keys, each with the form that Hydra needs."""
        chosen = {word: word for word in args if is_hydras_own(word)}
        own = [word for word in chosen if "searchpath" in word]
        groups = [word for word in args if word not in chosen and self._is_choice(name, word, own)]
        for word in sorted(groups, key=lambda word: not word.startswith("+")):  # An experiment may bring more groups.
            sign, key, text = split(word)
            known = self.compute_defaults_list(name, list(chosen.values()), RunMode.MULTIRUN).overrides.known_choices
            chosen[word] = word if sign == "~" else f"{'+' * (key not in known)}{key}={text}"
        return chosen

    def _is_choice(self, name: str | None, word: str, search_path: list[str]) -> bool:
        sign, key, text = split(word)
        group = key.partition("@")[0]
        # Asking for the options reads the whole config again. Only the user's can widen the search path.
        if "." in key or not (self._has_users_configs or search_path or self.repository.group_exists(group)):
            return False
        options = self.get_group_options(group, config_name=name, overrides=search_path)
        if not options or sign == "~" or key not in SETTINGS:
            return bool(options)
        return set(str(text).split(",")) <= set(options)  # Otherwise it is a value, such as a task's name.

    def load_configuration(
        self, config_name: str | None, overrides: list[str], *args: Any, **kwargs: Any
    ) -> DictConfig:
        """For sweepers and launchers. A value that Hydra cannot take is left out: each job reads the words again."""
        chosen = self.group_choices(config_name, overrides)
        forced = [f"++{word.lstrip('+')}" for word in overrides if word not in chosen and self._can_take(word)]
        config = super().load_configuration(config_name, [*chosen.values(), *forced], *args, **kwargs)
        config.hydra.overrides.task = [word for word in overrides if not is_hydras_own(word)]
        config.hydra.job.override_dirname = config.hydra.job.get("override_dirname", "").replace("++", "")
        return config

    def _can_take(self, word: str) -> bool:
        sign, key, text = split(word)
        if sign == "~" or self.repository.group_exists(key) or (override := parsed(text)) is None:
            return False
        return override.is_sweep_override() == is_swept(word)

    def compose(self, line: CommandLine) -> tuple[DictConfig, list[str]]:
        """The user's files and groups, and the words that remain."""
        chosen = self.group_choices(line.config_name, line.args)
        mode = RunMode.MULTIRUN if any(map(is_swept, chosen)) else RunMode.RUN
        config = super().load_configuration(line.config_name, list(chosen.values()), mode)
        if mode == RunMode.MULTIRUN and not line.multirun and config.hydra.mode != mode:
            raise UsageError(f"{next(filter(is_swept, chosen))} has several values. Add --multirun for one run each.")
        return config, [word for word in line.args if word not in chosen]


@contextmanager
def reading_configs() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError, UnicodeError) as error:
        cause = error.__cause__ if not str(error) else error
        raise UsageError(
            f"The settings cannot be composed. {str(cause).split('Config search path')[0].strip()}"
        ) from error


@contextmanager
def hydra_state() -> Iterator[None]:
    """Hydra keeps its state in globals, and `ic.train` may be called from within the user's own Hydra app."""
    outer = HydraConfig.instance().cfg
    base = version.VersionBase.instance().version_base
    version.setbase("1.3")
    setup_globals()
    try:
        yield
    finally:
        HydraConfig.instance().cfg = outer
        version.VersionBase.instance().version_base = base


def is_set(config: DictConfig, key: str) -> bool:
    """Whether the user has changed one of Hydra's folders."""
    group, name = key.split(".")
    values: Any = OmegaConf.to_container(config.hydra[group])
    return values[name] != _HYDRAS_FOLDERS[key]


def users_part(config: DictConfig) -> dict[str, Any]:
    settings: Any = OmegaConf.to_container(config)
    return {key: value for key, value in settings.items() if key != "hydra"}
