"""The one module of `run/` that uses OmegaConf: it reads YAML files, and resolves references such as `${seed}`.

Plain dicts go in and come out.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from isaac_collect.learn.algorithm import Settings
from isaac_collect.utils.errors import UsageError

_PACKAGE = Path(__file__).resolve().parents[2]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel, or checkout


def shipped_config(name: str) -> Settings:
    """Returns the settings in `configs/<name>.yaml`."""
    return _to_plain(OmegaConf.load(CONFIGS / f"{name}.yaml"))


def read_config_file(path: str) -> Any:
    """Returns what the file of `config=<path>` holds, with its references unresolved."""
    try:
        return _to_plain(OmegaConf.load(Path(path).expanduser()))
    except (OSError, UnicodeError, YAMLError, OmegaConfBaseException) as error:
        raise UsageError(f"Cannot read config={path}: {error}") from error


def literal(value: Any) -> Any:
    """Returns the value with every `${` escaped, so that resolving leaves its text as it is."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(literal, value))
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)  # Backslashes in front of it are escaped too.
    return value


def is_reference(value: Any) -> bool:
    return str(value).startswith("${")


def follow_reference(settings: Settings, key: str) -> Any:
    """Returns what the `${...}` at a dotted key stands for, or None if it leads nowhere."""
    return _to_plain(OmegaConf.select(OmegaConf.create(settings), key, throw_on_resolution_failure=False))


def resolve_references(settings: Settings, keys: Iterable[str]) -> Settings:
    """Returns those of `keys` that `settings` has, with every `${...}` in their values worked out."""
    with as_usage_errors():
        wanted = {key: settings[key] for key in keys if key in settings}
        has_references = "${" in repr(wanted)
        config = OmegaConf.create(settings if has_references else wanted)
        values = {key: config[key] for key in wanted}
        return {key: _to_plain(value, resolve=True) for key, value in values.items()}


@contextmanager
def as_usage_errors(*more_errors: type[Exception]) -> Iterator[None]:
    """Turns the errors of OmegaConf and YAML, and `more_errors`, into a short UsageError."""
    errors: tuple[type[Exception], ...] = (OmegaConfBaseException, YAMLError, UnicodeError, *more_errors)
    try:
        yield
    except errors as error:
        message = str(error) or str(error.__cause__)
        summary = message.split("Config search path")[0].strip()  # Hydra appends its whole search path.
        raise UsageError(f"The settings cannot be composed. {summary}") from error


def _to_plain(value: Any, resolve: bool = False) -> Any:
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=resolve)
    return value
