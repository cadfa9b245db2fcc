"""Agent configs of rsl_rl, rl_games and skrl: reading one from YAML, and what their converters share."""

import dataclasses
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from isaac_collect.utils.errors import UsageError, check_count
from isaac_collect.utils.imports import import_named, package_of, qualified

_MAX_BYTES = 2**20
# Each library's converter module, by the section that marks its configs
_CONVERTERS = {"algorithm": "rsl_rl_config", "params": "rl_games", "models": "skrl"}
_MISSING = type(dataclasses.MISSING)  # Isaac Lab's configs hold deep copies of MISSING, which `is` would not find.


class _Loader(yaml.SafeLoader):
    """A safe loader that also reads the Python tags in a saved agent config. A function or an object stays a name."""

    def construct_tuple(self, node: Any) -> list[Any]:
        return self.construct_sequence(node)


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.construct_tuple)
# PyYAML would read a number such as 1e-3 as a string.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[\d.]+[eE][-+]?\d+$"), None)
_Loader.add_multi_constructor("tag:yaml.org,2002:python/name:", lambda loader, name, node: name)
_Loader.add_multi_constructor("tag:yaml.org,2002:python/object", lambda loader, name, node: f"<object{name}>")


def read_yaml(path: Path, name: str) -> Any:
    """Returns a config that another library has saved, without running any code that it names."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise UsageError(f"{name} is larger than 1 MiB, which is the limit for a config.")
        return yaml.load(path.read_bytes(), _Loader)
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read {name}: {error}") from error


def read_agent_file(path: str) -> dict[str, Any]:
    config = read_yaml(Path(path), f"agent={path}")
    if not isinstance(config, dict) or not any(isinstance(config.get(name), dict) for name in _CONVERTERS):
        raise UsageError(
            f"agent={path} has no algorithm section. Name the params/agent.yaml of an rsl_rl run, or a config of "
            "rl_games (with `params`) or skrl (with `models`)."
        )
    return config


def convert_any(config: Any, user: dict[str, Any]) -> dict[str, Any]:
    """Converts any library's agent config to our settings.

    user: the user's settings, with the run's `num_envs` and `device`.
    """
    sections = config if isinstance(config, dict) else ()
    marker = next((name for name in _CONVERTERS if name in sections), "algorithm")
    return import_named(f"isaac_collect.interop.{_CONVERTERS[marker]}:convert")(config, user)


def plain(value: Any) -> Any:
    """Returns a config as nested dicts and lists, without the fields that are MISSING."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = vars(value)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items() if not isinstance(item, _MISSING)}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def renamed(source: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    """Returns the fields of `source` that `names` lists and that are set, under their new names."""
    return {new: source[old] for old, new in names.items() if source.get(old) not in (None, {})}


def unsupported(what: str) -> UsageError:
    return UsageError(
        f"The task's agent config needs {what}, which isaac_collect lacks. Run your own script under "
        "`isaac-collect run`, name a class that has it with algorithm=, pick another config with agent=<name>, or "
        "use agent=none and set policy.* and ppo.* yourself."
    )


def names_stock_class(config: dict[str, Any], *known: str) -> bool:
    """Whether a config's `class_name` is one of rsl_rl's `known` classes. The first is the default."""
    module, _, name = qualified(config.get("class_name", known[0])).rpartition(":")
    return name in known and package_of(module) in ("", "rsl_rl")


def check_stock(config: dict[str, Any], *known: str) -> None:
    name = config.get("class_name", known[0])
    if not names_stock_class(config, *known):
        raise unsupported(f"the custom class {name}")


def _switches_something_on(value: Any) -> bool:
    """Whether a field has an effect. One that is None, False or empty has none."""
    return value is not False and value not in (None, "", [], {})


def check_fields(part: str, config: dict[str, Any], known: Collection[str]) -> None:
    """Raises for a field outside `known` that switches something on. `part` is its prefix in the message."""
    for name, value in config.items():
        if name not in (*known, "class_name") and _switches_something_on(value):
            raise unsupported(f"the setting {part}{name}")


class Section:
    """A part of a YAML config. Reading or ignoring a field removes it, and `finish` refuses what is left."""

    def __init__(self, fields: Any, path: str = "") -> None:
        if not isinstance(fields, dict):
            raise UsageError(f"The agent config's {path.rstrip('.')} is {fields!r}. Make it a section with fields.")
        self._fields = dict(fields)
        self._path = path
        self._subsections = list[Section]()

    def __contains__(self, name: str) -> bool:
        return self._fields.get(name) is not None

    def take(self, name: str, default: Any = dataclasses.MISSING) -> Any:
        """Removes a field and returns its value. Without a default, the field is required."""
        if name not in self and default is dataclasses.MISSING:
            raise UsageError(f"The agent config lacks {self._path}{name}. Add it.")
        value = self._fields.pop(name, None)
        return default if value is None else value

    def number(self, name: str, default: Any = dataclasses.MISSING) -> float:
        value = self.take(name, default)
        try:
            return float(value)  # YAML takes 1e-4 for text.
        except (TypeError, ValueError) as error:
            raise UsageError(f"The agent config's {self._path}{name} is {value!r}. Make it a number.") from error

    def count(self, name: str, default: Any = dataclasses.MISSING, least: int = 1) -> int:
        value = self.take(name, default)
        check_count(f"The agent config's {self._path}{name}", value, least)
        return value

    def choice(self, name: str, *allowed: Any) -> Any:
        """Takes a field that must have one of the `allowed` values. The first is the default."""
        value = self.take(name, allowed[0])
        if value not in allowed:
            raise self.refusal(name, value)
        return value

    def part(self, name: str, fields: Any = None) -> "Section":
        """Takes a field as a subsection, which `finish` checks too. `fields` stands in for the field's value."""
        if fields is None:
            fields = self.take(name, {})
        section = Section(fields, f"{self._path}{name}.")
        self._subsections.append(section)
        return section

    def ignore(self, *names: str) -> None:
        for name in names:
            self._fields.pop(name, None)

    def refusal(self, name: str, value: Any) -> UsageError:
        return UsageError(
            f"The agent config needs the setting {self._path}{name}={value!r}, which isaac_collect lacks. Edit a copy "
            "and give it as agent=<file.yaml>, or use agent=none and set policy.* and ppo.* yourself."
        )

    def finish(self) -> None:
        """Raises for any field that is left and switches something on, here or in a subsection."""
        for name, value in self._fields.items():
            if _switches_something_on(value):
                raise self.refusal(name, value)
        for part in self._subsections:
            part.finish()
