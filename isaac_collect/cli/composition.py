"""Hydra composes the user's config files and groups. Our defaults go below that, once the task is known."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from isaac_collect.cli.words import CommandLine, is_swept, parsed, split
from isaac_collect.errors import UsageError
from isaac_collect.training.config import TrainConfig

_PACKAGE = Path(__file__).resolve().parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel, or checkout


_HYDRAS_FOLDERS = {
    "run.dir": "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}",
    "sweep.dir": "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}",
    "sweep.subdir": "${hydra.job.num}",
}


def is_hydras_own(word: str) -> bool:
    return split(word)[1].startswith(("hydra.", "hydra/"))


class Loader(ConfigLoaderImpl):
    """Takes our words, which need no `+`. `hydra.main` would also take over the process: its logging and its exit."""

    def __init__(self, config_dir: str | None) -> None:
        path = create_config_search_path(f"file://{CONFIGS}")
        if config_dir is not None:
            if not (folder := Path(config_dir).expanduser().absolute()).is_dir():
                raise UsageError(f"--config-dir {config_dir} is not a folder. Name the one that holds your configs.")
            path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="main"))
        super().__init__(path)

    def group_choices(self, name: str | None, words: list[str]) -> dict[str, str]:
        """The words that choose from a config group or set Hydra's own keys, each with the form that Hydra needs."""
        chosen = {word: word for word in words if is_hydras_own(word)}
        own = [word for word in chosen if "searchpath" in word]
        groups = [word for word in words if word not in chosen and self._is_choice(name, word, own)]
        for word in sorted(groups, key=lambda word: not word.startswith("+")):  # An experiment may bring more groups.
            sign, key, text = split(word)
            known = self.compute_defaults_list(name, list(chosen.values()), RunMode.MULTIRUN).overrides.known_choices
            chosen[word] = word if sign == "~" else f"{'+' * (key not in known)}{key}={text}"
        return chosen

    def _is_choice(self, name: str | None, word: str, search_path: list[str]) -> bool:
        sign, key, text = split(word)
        group = key.partition("@")[0]
        # Asking for the options reads the whole config again. Only the user's can widen the search path.
        if "." in key or not (name or search_path or self.repository.group_exists(group)):
            return False
        options = self.get_group_options(group, config_name=name, overrides=search_path)
        if not options or sign == "~" or key not in TrainConfig.__dataclass_fields__:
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
        chosen = self.group_choices(line.config_name, line.words)
        mode = RunMode.MULTIRUN if any(map(is_swept, chosen)) else RunMode.RUN
        config = super().load_configuration(line.config_name, list(chosen.values()), mode)
        if mode == RunMode.MULTIRUN and not line.multirun and config.hydra.mode != mode:
            raise UsageError(f"{next(filter(is_swept, chosen))} has several values. Add --multirun for one run each.")
        return config, [word for word in line.words if word not in chosen]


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
    outer, base = HydraConfig.instance().cfg, version.VersionBase.instance().version_base
    version.setbase("1.3")
    setup_globals()
    try:
        yield
    finally:
        HydraConfig.instance().cfg, version.VersionBase.instance().version_base = outer, base


def is_set(config: DictConfig, key: str) -> bool:
    """Whether the user has changed one of Hydra's folders."""
    group, name = key.split(".")
    values: Any = OmegaConf.to_container(config.hydra[group])
    return values[name] != _HYDRAS_FOLDERS[key]


def users_part(config: DictConfig) -> dict[str, Any]:
    settings: Any = OmegaConf.to_container(config)
    return {key: value for key, value in settings.items() if key != "hydra"}
