"""A setting is a dataclass field that also says what it is.

The field's `setting(...)` drives parsing, sweeps, absolute paths, checks, `--help` and the config reference. It also
marks the settings that name code, for `run/config/trust.py`.
"""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any, Self, get_args, get_type_hints

from isaac_collect.utils.errors import UsageError, check_choice, check_count, check_flag, check_number

Check = Callable[[str, Any], None]  # It gets the setting's name and its value, and raises a UsageError.


class _Required:
    def __repr__(self) -> str:
        return "<required>"


REQUIRED = _Required()  # in place of a default


class Kind(Enum):
    """How the command line's text is read."""

    VALUE = auto()  # in Hydra's grammar
    TEXT = auto()  # as typed
    PATH = auto()  # as typed, and then made absolute
    PATHS = auto()  # one path, or [a,b]
    LIST = auto()  # a,b means [a,b]


class Scope(Enum):
    """What a setting belongs to. That decides whether `init_from=` brings it along."""

    TASK = auto()  # which task it is, and how it is built
    OBJECTIVE = auto()  # what is learned. It comes along unless the agent config changes.
    ROLLOUT = auto()  # how batches are collected. It comes along under the same algorithm or one of its family.


# Commands that read a setting
TRAIN = ("train",)
LEARNING = (*TRAIN, "warmup", "profile")  # They build the learners.
COLLECTING = (*LEARNING, "collect")  # They build a collector.
STEPPING = (*COLLECTING, "play", "evaluate", "compare", "sim2sim")  # They build an env.


@dataclass(frozen=True, kw_only=True)
class Setting:
    """The description of one setting, which `setting()` stores in the metadata of its field."""

    meaning: str = ""
    kind: Kind = Kind.VALUE
    check: Check | None = None
    section: type | None = None  # the dataclass of the settings that this one holds
    scope: Scope | None = None
    is_path: Callable[[Any], bool] = bool  # for a setting whose value may also be a keyword
    code: bool = False  # it names module:attribute, which a run from a stranger may not choose freely
    fixed: bool = False  # a resume cannot change it
    training_only: bool = False  # play, evaluate and collect use the default, and not the run's value
    read_by: tuple[str, ...] | None = None  # the commands. By default those of its section, or else LEARNING.
    prefix: bool = False  # it can be given to the prefix, `isaac-collect run`
    swept: bool | None = None  # whether a,b means two runs. By default it does, but for a list.
    merged: bool = True  # a mapping adds to that of a weaker source, such as the defaults, and does not replace it
    default: Any = REQUIRED

    @property
    def can_be_swept(self) -> bool:
        if self.swept is None:
            return self.kind is not Kind.LIST
        return self.swept

    def in_stored_form(self, value: Any) -> Any:
        """Returns the value as a run stores it: a list setting as a list, and paths as absolute paths."""
        if self.kind is Kind.LIST and not isinstance(value, list):
            if not value:
                return copy.copy(self.default)
            return [value]
        if self.kind not in (Kind.PATH, Kind.PATHS) or not value or not self.is_path(value):
            return value
        if isinstance(value, list):
            return [_absolute(path) for path in value]
        return _absolute(value)


def _absolute(path: Any) -> str:
    return str(Path(str(path)).expanduser().absolute())


def setting(default: Any = REQUIRED, meaning: str = "", **about: Any) -> Any:
    """A field of a `Config` dataclass, with the sentence that `--help` shows for it.

    default: the value, or a function that makes it.
    check: `check(name, value)` raises an error for a value that is not valid.
    """
    metadata = {Setting: Setting(meaning=meaning, **about)}
    if default is REQUIRED:
        return field(metadata=metadata)
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


def count(least: int = 1) -> Check:
    """Returns a check for a whole number of at least `least`."""
    return partial(check_count, least=least)


def number(low: float = 0.0, high: float = math.inf, *, above: bool = False) -> Check:
    """Returns a check for a real number in [low, high], or in (low, high] with `above`."""
    return partial(check_number, low=low, high=high, above=above)


def one_of(choices: Iterable[object]) -> Check:
    return partial(check_choice, choices=list(choices))


POSITIVE = number(above=True)
FRACTION = number(0.0, 1.0)


def settings_in(config_class: Any, prefix: str = "") -> dict[str, Setting]:
    """Returns the settings of a config class and of its sections, by dotted key.

    A plain dataclass field counts as a setting without a description.
    """
    found = {}
    for config_field in fields(config_class):
        spec = replace(config_field.metadata.get(Setting, Setting()), default=_default_of(config_field))
        found[prefix + config_field.name] = spec
        if spec.section:
            found |= settings_in(spec.section, f"{prefix}{config_field.name}.")
    return found


def _default_of(config_field: Field) -> Any:
    """Returns a field's default in a form that YAML can hold, or `REQUIRED`."""
    value = config_field.default
    if config_field.default_factory is not MISSING:
        value = config_field.default_factory()
    if value is MISSING:
        return REQUIRED
    return list(value) if isinstance(value, tuple) else value


def defaults_of(config_class: Any) -> dict[str, Any]:
    """Returns the default of each field that has one, by name."""
    defaults = {config_field.name: _default_of(config_field) for config_field in fields(config_class)}
    return {name: value for name, value in defaults.items() if value is not REQUIRED}


def plain_names(config_class: Any) -> list[str]:
    """Returns the names of the settings that are neither code nor a section."""
    described = settings_in(config_class)
    names = [config_field.name for config_field in fields(config_class)]
    return [name for name in names if not described[name].code and not described[name].section]


def build(config_class: Any, settings: Any) -> Any:
    """Returns the config with these settings, once they have passed their checks."""
    what = f"{config_class.__name__.removesuffix('Config')} setting".lstrip()
    if not isinstance(settings, Mapping):
        raise UsageError(f"{settings!r} is not a group of {what}s. Give each one by its name.")
    for name in settings:
        check_choice(what, name, (config_field.name for config_field in fields(config_class)))
    for config_field in fields(config_class):
        if _default_of(config_field) is REQUIRED and settings.get(config_field.name) is None:
            raise UsageError(f"The {what} {config_field.name} has no default. Give it a value.")
    config = config_class(**settings)
    if not isinstance(config, Config):
        _check_each(config)
    return config


def _check_each(config: Any) -> None:
    """Runs the check of each field. An optional field that is None passes."""
    types = get_type_hints(type(config))
    for config_field in fields(config):
        value = getattr(config, config_field.name)
        spec = config_field.metadata.get(Setting, Setting())
        if value is None and type(None) in get_args(types[config_field.name]):
            continue
        if types[config_field.name] in (bool, bool | None):
            check_flag(config_field.name, value)
        if spec.check:
            spec.check(config_field.name, value)
        if spec.section and not isinstance(value, spec.section):
            build(spec.section, value)


@dataclass(frozen=True, kw_only=True)
class Config:
    """A frozen dataclass that checks each setting as it is built. Subclasses add checks across settings."""

    def __post_init__(self) -> None:
        _check_each(self)

    @classmethod
    def from_settings(cls, settings: Any) -> Self:
        return build(cls, settings)
