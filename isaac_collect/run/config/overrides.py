"""What the user has given, as layers of settings: `config=` files, then what Hydra composed, then the command line."""

import copy
import re
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from isaac_collect.cli.hydra import CONFIGS, literal, reading_configs, split, usual_name, value_of
from isaac_collect.learn.algorithm import Settings
from isaac_collect.policy.actor_critic import ROLES
from isaac_collect.run.config import trust
from isaac_collect.run.config.schema import SETTINGS, TrainConfig, keys_where
from isaac_collect.run.folder import RunFolder
from isaac_collect.run.migrations import migrated_config
from isaac_collect.utils.errors import UsageError, check_choice
from isaac_collect.utils.tensors import Key, dotted, flatten


def shipped(name: str) -> Settings:
    settings: Any = OmegaConf.to_container(OmegaConf.load(CONFIGS / f"{name}.yaml"))
    return settings


def add_layer(base: Settings, layer: Settings) -> Settings:
    """Mappings merge. A setting for both networks also replaces what a weaker layer set for one of them."""
    base = copy.deepcopy(base)
    for name, value in _group(layer, "policy").items():
        for own in (_group(_group(base, "policy"), role) for role in ROLES):
            if isinstance(value, dict) and isinstance(own.get(name), dict):
                own[name] = {key: x for key, x in own[name].items() if key not in value}
            else:
                own.pop(name, None)
    for key in keys_where(lambda about: not about.merged):
        owner, name = _place_of(key, layer)
        if name in owner:
            _place_of(key, base)[0].pop(name, None)
    _merge_into(base, layer, base, ())
    return base


def _merge_into(group: Settings, layer: Settings, whole: Settings, path: Key) -> None:
    for name, value in layer.items():
        if isinstance(value, dict) and str(group.get(name)).startswith("${"):
            group[name] = _referred_to(whole, (*path, name))
        if isinstance(value, dict) and isinstance(group.get(name), dict):
            _merge_into(group[name], value, whole, (*path, name))
        elif value != "???" or name not in group:
            group[name] = copy.deepcopy(value)


def _referred_to(settings: Settings, key: Key) -> Any:
    """The group that a `${...}` stands for, so that a stronger layer can change a part of it."""
    found = OmegaConf.select(OmegaConf.create(settings), dotted(key), throw_on_resolution_failure=False)
    return OmegaConf.to_container(found) if OmegaConf.is_config(found) else found


def _group(settings: Settings, name: str) -> Settings:
    return value if isinstance(value := settings.get(name), dict) else {}


def _place_of(key: str, settings: Settings) -> tuple[Settings, str]:
    """The group that a dotted key lies in, and its name there."""
    *parents, name = key.split(".")
    return reduce(_group, parents, settings), name


def resolved(settings: Settings, *keys: str) -> Settings:
    """With `${...}` worked out, and with each value in the one form that it can have. Only `keys`, if any are given."""
    with reading_configs():
        wanted = {key: settings[key] for key in keys or settings if key in settings}
        config = OmegaConf.create(settings if "${" in repr(wanted) else wanted)
        values = {key: config[key] for key in wanted}
        plain: Any = {
            k: OmegaConf.to_container(x, resolve=True) if OmegaConf.is_config(x) else x for k, x in values.items()
        }
    for key, about in SETTINGS.items():
        owner, name = _place_of(key, plain)
        if name in owner:
            owner[name] = about.in_stored_form(owner[name])
    if plain.get("final_obs") is False:  # how YAML reads a bare `off`
        plain["final_obs"] = "off"
    return plain


@dataclass
class Overrides:
    files: list[Settings] = field(default_factory=list)
    typed: Settings = field(default_factory=dict)
    deleted: list[str] = field(default_factory=list)  # `~key`: back to the default that holds without a task
    mappings: list[str] = field(default_factory=list)  # the keys that were typed with a whole `{...}`

    @classmethod
    def read(cls, args: list[str], composed: Settings | None = None) -> "Overrides":
        given = cls()
        paths = list[str]()
        for sign, key, text in map(split, args):
            if sign == "~":
                given.deleted.append(key)
            elif key == "config":
                paths = [*paths, path] if (path := resolved({key: value_of(key, text or "")})[key]) else []
            else:
                value = value_of(key, text or "")
                if isinstance(value, dict):
                    given.mappings.append(key)
                _put(given.typed, key, value)
        _expand_preset(given.typed)
        if "format" in (composed or {}):
            raise UsageError("--config-name names a run's config.yaml. Give that as config=<file> instead.")
        given.files = [
            _from_yaml(layer) for layer in (*(_read_file(path, given.typed) for path in paths), composed or {})
        ]
        for key in map(dotted, (key for key, value in flatten(given.merged()).items() if value == "???")):
            raise UsageError(f"{key} is ??? in your config. Give it a value: {key}=<value>.")
        return given

    def on_top_of(self, *layers: Settings, complete: bool = True) -> Settings:
        """Unless `layers` are `complete`, a deleted key may be in one that is yet to come."""
        settings: Settings = reduce(add_layer, [*layers, *self.files], {})
        for key in self.deleted:
            owner, name = _place_of(key, settings)
            if name not in owner and complete:
                raise UsageError(f"~{key} has nothing to delete: neither the task nor your configs set it.")
            owner.pop(name, None)
        return add_layer(settings, self.typed)

    def without_replaced(self, of_a_run: Settings) -> Settings:
        """A typed mapping replaces the one of an earlier run, whereas a dotted key changes one entry."""
        settings = copy.deepcopy(of_a_run)
        for key in self.mappings:
            owner, name = _place_of(key, settings)
            owner.pop(name, None)
        return settings

    def merged(self) -> Settings:
        return self.on_top_of(complete=False)

    def get(self, key: str, default: Any = None) -> Any:
        if not self._has(key):
            return default
        known = TrainConfig().to_dict()  # for references, such as to a seed that nobody has set
        referred_to = {name: known[name] for name in self.variables() if name in known and name != key}
        return resolved(add_layer(referred_to, self.merged()), key).get(key, default)

    def take(self, key: str, default: Any = None) -> Any:
        """For a key of the command itself, which is no setting of the run."""
        value = self.get(key, default)
        self.drop(key)
        return value

    def drop(self, key: str) -> None:
        for layer in (*self.files, self.typed):
            owner, name = _place_of(key, layer)
            owner.pop(name, None)

    def _has(self, key: str) -> bool:
        return any(key in layer for layer in (*self.files, self.typed))

    def variables(self) -> set[str]:
        """Keys that the user's configs refer to, as in `${width}`."""
        return set(re.findall(r"\$\{(\w+)[.}\[]", repr([self.files, self.typed])))


def _put(settings: Settings, key: str, value: Any) -> None:
    """`policy=lstm` becomes `policy.preset`, so that it can stand beside `policy.hidden_dims=`."""
    *parents, leaf = ("policy.preset" if key == "policy" and isinstance(value, str) else key).split(".")
    for name in parents:
        settings = settings.setdefault(name, {})
        if not isinstance(settings, dict):
            raise UsageError(f"{key}= sets part of {name}, which is also set as a whole. Drop one of the two.")
    both_dicts = isinstance(settings.get(leaf), dict) and isinstance(value, dict)
    settings[leaf] = settings[leaf] | value if both_dicts else value


def _expand_preset(layer: Settings) -> None:
    preset = _group(layer, "policy").pop("preset", None)
    if preset:
        check_choice("policy", preset, sorted(path.stem for path in (CONFIGS / "policy").glob("*.yaml")))
        layer["policy"] = shipped(f"policy/{preset}") | layer["policy"]


def _from_yaml(settings: Settings) -> Settings:
    """At the top, a file may spell keys as the command line does: with dots, or by Isaac Lab's names."""
    layer: Settings = {}
    for key, value in settings.items():
        entries = flatten({key: value}) if key == "agent" else {(str(key),): value}
        for path, entry in entries.items():
            _put(layer, usual_name(dotted(path), entry), _with_nulls(entry))
    _expand_preset(layer)
    return layer


def _with_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_nulls(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_nulls, value))
    return None if value == "None" else value


def _read_file(path: str, typed: Settings) -> Settings:
    try:
        settings: Any = OmegaConf.to_container(OmegaConf.load(Path(path).expanduser()))
    except (OSError, UnicodeError, YAMLError, OmegaConfBaseException) as error:
        raise UsageError(f"Cannot read config={path}: {error}") from error
    if not isinstance(settings, dict):
        raise UsageError(f"config={path} must map keys to values, as `isaac-collect train --cfg job` prints them.")
    if "defaults" in settings or "hydra" in settings:
        raise UsageError(f"config={path} is written for Hydra. Give it as --config-dir <folder> --config-name <name>.")
    if settings.pop("format", None) is None:
        return settings
    settings = literal(migrated_config(settings))  # A run wrote it, so it holds values and no references.
    run = RunFolder(Path(path).expanduser().parent)
    if run.has_checkpoint():
        trust.check_config(add_layer(_from_yaml(settings), typed), run.path, typed)
    return settings
