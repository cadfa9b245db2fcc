"""Hydra: the command line in its grammar, and the user's config files and groups as it composes them.

A word is one `key=value` of the command line. `read_command_line` separates the words from the flags, `Loader.compose`
takes the words that choose from config groups, and `read_overrides` parses the rest.
"""

import argparse
import csv
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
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

from isaac_collect.learn.algorithm import Settings
from isaac_collect.run.config.merging import resolved
from isaac_collect.run.config.omega import CONFIGS, as_usage_errors, literal
from isaac_collect.run.config.overrides import Overrides, canonical_key
from isaac_collect.run.config.schema import SETTINGS, keys_where
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.settings import Kind, Setting

# Keys of a command itself, which are no settings of a run
_COMMAND_KEYS = dict.fromkeys(("resume", "run", "config", "out", "video", "states"), Setting(kind=Kind.PATH))
_COMMAND_KEYS |= {"export": Setting(kind=Kind.PATH), "runs": Setting(kind=Kind.PATHS), "by": Setting(kind=Kind.LIST)}
# The keys for which a bare `--key` means true.
_SWITCHES = ("headless", "enable_cameras", "video", "viewer", *keys_where(lambda spec: spec.default is False))
# Hydra's own defaults, to tell whether the user has changed one.
_DEFAULT_FOLDERS = {
    "run.dir": "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}",
    "sweep.dir": "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}",
    "sweep.subdir": "${hydra.job.num}",
}


@dataclass(frozen=True)
class CommandLine:
    """A command's arguments, as words and Hydra's flags."""

    args: list[str]  # the words
    config_dir: str | None
    config_name: str
    show: str | None  # what `--cfg` asks for
    multirun: bool

    def flags(self) -> list[str]:
        """Returns the flags that choose the same config files again."""
        flags = [f"--config-name={self.config_name}"]
        if self.config_dir:
            flags.append(f"--config-dir={self.config_dir}")
        return flags


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")


def read_command_line(arguments: list[str]) -> CommandLine:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp")
    parser.add_argument("--config-name", "-cn", default="train")
    parser.add_argument("--cfg", "-c", choices=("job", "hydra", "all"))
    parser.add_argument("--multirun", "-m", action="store_true")
    for ignored in ("--resolve", "--distributed"):  # We always resolve, and see torchrun by ourselves.
        parser.add_argument(ignored, action="store_true")
    flags, rest = parser.parse_known_args(arguments)
    args = []
    while rest:
        word = rest.pop(0)
        if word.startswith("--"):
            word = _flag_as_word(word, rest)
        args.append(_with_canonical_key(word))
    return CommandLine(args, flags.config_dir, flags.config_name, flags.cfg, flags.multirun)


def _flag_as_word(flag: str, rest: list[str]) -> str:
    """Returns `key=value` for Isaac Lab's and mjlab's `--key value`, and for a wandb sweep's `--key=value`.

    A value that stands apart is taken off the front of `rest`.
    """
    key, equals, text = flag[2:].partition("=")
    if not equals:
        has_no_value = not rest or rest[0].startswith("--") or "=" in rest[0]
        if key in _SWITCHES and has_no_value:
            text = "true"
        elif rest:
            text = rest.pop(0)
    return f"{key.replace('-', '_')}={text}"


def _with_canonical_key(word: str) -> str:
    """Returns the word with this library's name for its key, as `iterations` for Isaac Lab's `max_iterations`."""
    sign, key, text = split(word)
    key = sign + canonical_key(key, text)
    return key if text is None else f"{key}={text}"


def read_overrides(words: list[str], composed: Settings | None = None) -> Overrides:
    """Returns the settings that the words set, above those of their `config=` files and what Hydra has `composed`."""
    overrides = Overrides()
    paths: list[str] = []
    for sign, key, text in map(split, words):
        if sign == "~":
            overrides.deleted.append(key)
            continue
        value = _parse_value(key, text or "")
        if key != "config":
            overrides.set_typed(key, value)
        elif path := resolved({key: value})[key]:
            paths.append(path)
        else:  # config=null drops the files before it.
            paths.clear()
    overrides.load_files(paths, composed or {})
    return overrides


def split(word: str) -> tuple[str, str, str | None]:
    """Returns Hydra's `+`, `++` or `~`; the key; and the value's text, which a deletion need not have."""
    match = re.fullmatch(r"(\+*|~)([^-+~=][^=]*)(?:=(.*))?", word, re.DOTALL)
    if not match or (match[3] is None and match[1] != "~"):
        raise UsageError(f"Cannot read {word!r}. Settings are written key=value, such as num_envs=1024; see --help.")
    return match[1], match[2], match[3]


def _parse_override(text: str | None) -> Override | None:
    """Returns a value as Hydra's grammar reads it, or None if the grammar cannot."""
    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return None


def _setting_for(key: str) -> Setting:
    return _COMMAND_KEYS.get(key) or SETTINGS.get(key) or Setting()


def is_swept(word: str) -> bool:
    """Whether the word has several values, with a run for each."""
    _, key, text = split(word)
    spec = _setting_for(key)
    is_a_path = spec.kind in (Kind.PATH, Kind.PATHS) and os.path.exists(text or "")
    if is_a_path or not spec.can_be_swept:
        return False
    override = _parse_override(text)
    return override is not None and override.is_sweep_override()


def _parse_value(key: str, text: str) -> Any:
    """Returns the value of `key=text`. The setting's `Kind` says how the text is read."""
    kind = _setting_for(key).kind
    if kind is Kind.PATHS and re.fullmatch(r"\[.*\]", text) and not os.path.exists(text):
        quote = "'" if text[1] == "'" else '"'
        paths = next(csv.reader([text[1:-1]], skipinitialspace=True, quotechar=quote))
        return [_parse_value(key, path.strip()) for path in paths]
    if kind in (Kind.TEXT, Kind.PATH, Kind.PATHS):
        if not text:
            raise UsageError(f"{key}= has no value. Give it one, or leave it out.")
        if text in ("null", "None"):
            return None
        is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        return literal(text[1:-1] if is_quoted else text)
    if kind is Kind.LIST and not text.startswith(("[", "${")):
        if text.lower() in ("null", "none", ""):
            return []
        return text.strip("'\"").split(",")
    if not re.search("['\"]", text):  # Python's None, as Isaac Lab and wandb write it
        text = re.sub(r"(?<![^\[,:\s])None(?![^\],}\s])", "null", text)
    override = _parse_override(text)
    if (override is None or override.is_sweep_override()) and os.path.exists(os.path.expanduser(text)):
        return literal(text)  # a path in the task's own config, which Hydra's grammar cannot hold
    if override is None:
        raise UsageError(f"Cannot read the value of {key}={text}. Check its brackets, or quote it: {key}=\"'...'\".")
    if override.is_sweep_override():
        raise UsageError(
            f"{key}={text} has several values. Write a list as [{text}], or add --multirun for one run each."
        )
    return override.value()


def is_hydra_key(word: str) -> bool:
    return split(word)[1].startswith(("hydra.", "hydra/"))


class Loader(ConfigLoaderImpl):
    """Hydra's config loader, for words that need no `+`.

    `hydra.main` is not used, since it would also take over the process: its logging and its exit.
    """

    def __init__(self, config_dir: str | None) -> None:
        path = create_config_search_path(f"file://{CONFIGS}")
        if config_dir is not None:
            folder = Path(config_dir).expanduser().absolute()
            if not folder.is_dir():
                raise UsageError(f"--config-dir {config_dir} is not a folder. Name the one that holds your configs.")
            path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="main"))
        self._has_config_dir = config_dir is not None
        super().__init__(path)

    def group_choices(self, name: str | None, args: list[str]) -> dict[str, str]:
        """Maps each word that chooses from a config group, or sets a key of Hydra, to the form that Hydra needs."""
        chosen = {word: word for word in args if is_hydra_key(word)}
        search_path = [word for word in chosen if "searchpath" in word]
        groups = [word for word in args if word not in chosen and self._is_choice(name, word, search_path)]
        for word in sorted(groups, key=lambda word: not word.startswith("+")):  # An experiment may bring more groups.
            sign, key, text = split(word)
            known = self.compute_defaults_list(name, list(chosen.values()), RunMode.MULTIRUN).overrides.known_choices
            if sign == "~":
                chosen[word] = word
            elif key in known:
                chosen[word] = f"{key}={text}"
            else:
                chosen[word] = f"+{key}={text}"
        return chosen

    def _is_choice(self, name: str | None, word: str, search_path: list[str]) -> bool:
        """Whether the word picks an option of a config group. `name` is the primary config's."""
        sign, key, text = split(word)
        group = key.partition("@")[0]
        # Asking for the options reads the whole config again. Only the user's can widen the search path.
        if "." in key or not (self._has_config_dir or search_path or self.repository.group_exists(group)):
            return False
        options = self.get_group_options(group, config_name=name, overrides=search_path)
        if not options or sign == "~" or key not in SETTINGS:
            return bool(options)
        return set(str(text).split(",")) <= set(options)  # Otherwise it is a value, such as a task's name.

    def load_configuration(
        self, config_name: str | None, overrides: list[str], *args: Any, **kwargs: Any
    ) -> DictConfig:
        """Composes the config for sweepers and launchers.

        A value that Hydra cannot take is left out, since each job reads the words again.
        """
        chosen = self.group_choices(config_name, overrides)
        # `++` sets a key, whether or not the config has it.
        forced = [f"++{word.lstrip('+')}" for word in overrides if word not in chosen and self._can_take(word)]
        config = super().load_configuration(config_name, [*chosen.values(), *forced], *args, **kwargs)
        config.hydra.overrides.task = [word for word in overrides if not is_hydra_key(word)]
        config.hydra.job.override_dirname = config.hydra.job.get("override_dirname", "").replace("++", "")
        return config

    def _can_take(self, word: str) -> bool:
        """Whether Hydra can be given the word as a plain value, and agrees on whether it is swept."""
        sign, key, text = split(word)
        if sign == "~" or self.repository.group_exists(key) or (override := _parse_override(text)) is None:
            return False
        return override.is_sweep_override() == is_swept(word)

    def compose(self, line: CommandLine) -> tuple[DictConfig, list[str]]:
        """Returns the config that the user's files and groups make, and the words that remain."""
        chosen = self.group_choices(line.config_name, line.args)
        mode = RunMode.MULTIRUN if any(map(is_swept, chosen)) else RunMode.RUN
        config = super().load_configuration(line.config_name, list(chosen.values()), mode)
        if mode == RunMode.MULTIRUN and not line.multirun and config.hydra.mode != mode:
            raise UsageError(f"{next(filter(is_swept, chosen))} has several values. Add --multirun for one run each.")
        return config, [word for word in line.args if word not in chosen]


def reading_configs() -> AbstractContextManager[None]:
    """Turns the errors of Hydra, OmegaConf and YAML into a short UsageError."""
    return as_usage_errors(HydraException)


@contextmanager
def hydra_state() -> Iterator[None]:
    """Sets up Hydra's globals and restores them, since `ic.train` may be called within the user's Hydra app."""
    outer = HydraConfig.instance().cfg
    base = version.VersionBase.instance().version_base
    version.setbase("1.3")
    setup_globals()
    try:
        yield
    finally:
        HydraConfig.instance().cfg = outer
        version.VersionBase.instance().version_base = base


def is_folder_set(config: DictConfig, key: str) -> bool:
    """Whether the user has changed one of Hydra's folders."""
    group, name = key.split(".")
    values: Any = OmegaConf.to_container(config.hydra[group])
    return values[name] != _DEFAULT_FOLDERS[key]


def user_settings(config: DictConfig) -> Settings:
    """Returns the composed config without its `hydra` section."""
    settings: Any = OmegaConf.to_container(config)
    return {key: value for key, value in settings.items() if key != "hydra"}
