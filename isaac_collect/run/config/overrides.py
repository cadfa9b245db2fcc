"""The user's settings, as layers: `config=` files, then what Hydra composed, then the command line."""

import copy
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from isaac_collect.learn.algorithm import Settings
from isaac_collect.run.config import trust
from isaac_collect.run.config.merging import MISSING, add_layer, group_of, locate, merge_layers, remove_key, resolved
from isaac_collect.run.config.omega import CONFIGS, literal, read_config_file, shipped_config
from isaac_collect.run.config.schema import PHYSICS, TrainConfig
from isaac_collect.run.folder import RunFolder
from isaac_collect.run.migrations import migrated_config
from isaac_collect.utils.errors import UsageError, check_choice
from isaac_collect.utils.tensors import dotted, flatten

# Options of Isaac Lab's train script, and our keys for them
_ISAAC_LAB_NAMES = {
    "max_iterations": "iterations",
    "run_name": "wandb.name",
    "experiment_name": "wandb.group",
    "log_project_name": "wandb.project",
    **{name: f"sim.{name}" for name in ("headless", "enable_cameras", "frontend", "physics", "renderer", "visualizer")},
}


@dataclass
class Overrides:
    """All that the user has set. `read_overrides` in `cli/hydra.py` builds it from a command line."""

    files: list[Settings] = field(default_factory=list)  # weakest first
    typed: Settings = field(default_factory=dict)  # on the command line, which beats every file
    deleted: list[str] = field(default_factory=list)  # `~key`: back to the default that holds without a task
    mappings: list[str] = field(default_factory=list)  # the keys that were typed with a whole `{...}`
    taken: list[str] = field(default_factory=list)  # the command's own keys, for the hint at a typo

    def set_typed(self, key: str, value: Any) -> None:
        """Adds one `key=value` of the command line."""
        if isinstance(value, dict):
            self.mappings.append(key)
        _put(self.typed, key, value)

    def load_files(self, paths: list[str], composed: Settings) -> None:
        """Reads the `config=` files, and adds what Hydra has composed. Call it once every typed key is set."""
        _expand_preset(self.typed)
        if "format" in composed:  # Only a config that a run has written has this key.
            raise UsageError("--config-name names a run's config.yaml. Give that as config=<file> instead.")
        contents = [_read_file(path, self.typed) for path in paths]
        self.files = [_as_layer(settings) for settings in (*contents, composed)]
        for path, value in flatten(self.merged()).items():
            if value == MISSING:
                key = dotted(path)
                raise UsageError(f"{key} is ??? in your config. Give it a value: {key}=<value>.")

    @property
    def layers(self) -> list[Settings]:
        return [*self.files, self.typed]

    def on_top_of(self, *layers: Settings, complete: bool = True) -> Settings:
        """Returns the weaker `layers` merged with the user's.

        Unless `layers` are `complete`, a deleted key may be in one that is yet to come.
        """
        settings = merge_layers([*layers, *self.files])
        for key in self.deleted:
            group, name = locate(key, settings)
            if name not in group and complete:
                raise UsageError(f"~{key} has nothing to delete: neither the task nor your configs set it.")
            group.pop(name, None)
        return add_layer(settings, self.typed)

    def without_replaced(self, run_settings: Settings) -> Settings:
        """Returns an earlier run's settings without the mappings that were typed whole. A dotted key removes none."""
        settings = copy.deepcopy(run_settings)
        for key in self.mappings:
            remove_key(key, settings)
        return settings

    def merged(self) -> Settings:
        """Returns the user's layers as one, unresolved."""
        return self.on_top_of(complete=False)

    def get(self, key: str, default: Any = None) -> Any:
        """Returns the resolved value of a top-level key, or `default` if the user has not set it."""
        if not any(key in layer for layer in self.layers):
            return default
        defaults = TrainConfig().to_dict()  # for references, such as to a seed that nobody has set
        referred_to = {name: defaults[name] for name in self.variables() if name in defaults and name != key}
        return resolved(add_layer(referred_to, self.merged()), key).get(key, default)

    def take(self, key: str, default: Any = None) -> Any:
        """Returns and removes a key of the command itself, which is no setting of the run."""
        value = self.get(key, default)
        self.drop(key)
        self.taken.append(key)
        return value

    def drop(self, key: str) -> None:
        for layer in self.layers:
            remove_key(key, layer)

    def variables(self) -> set[str]:
        """Returns the keys that the user's settings refer to, as in `${width}`."""
        return set(re.findall(r"\$\{(\w+)[.}\[]", repr(self.layers)))


def canonical_key(key: str, value: Any) -> str:
    """Returns our name for a key that may be Isaac Lab's. `physics` is both, and its value tells which."""
    if key == "physics" and (value is None or set(str(value).split(",")) <= set(PHYSICS)):
        return key
    if not key.startswith("agent."):
        return _ISAAC_LAB_NAMES.get(key, key)
    from isaac_collect.interop.rsl_rl_config import translate_agent_key

    return translate_agent_key(key)


def _put(settings: Settings, key: str, value: Any) -> None:
    """Sets a dotted key in place."""
    is_preset = key == "policy" and isinstance(value, str)  # `policy=lstm` can stand beside `policy.hidden_dims=`.
    *parents, leaf = ("policy.preset" if is_preset else key).split(".")
    for name in parents:
        settings = settings.setdefault(name, {})
        if not isinstance(settings, dict):
            raise UsageError(f"{key}= sets part of {name}, which is also set as a whole. Drop one of the two.")
    if isinstance(settings.get(leaf), dict) and isinstance(value, dict):
        value = settings[leaf] | value
    settings[leaf] = value


def _expand_preset(layer: Settings) -> None:
    """Replaces `policy.preset` with the settings in `configs/policy/<preset>.yaml`."""
    preset = group_of(layer, "policy").pop("preset", None)
    if preset:
        check_choice("policy", preset, sorted(path.stem for path in (CONFIGS / "policy").glob("*.yaml")))
        layer["policy"] = shipped_config(f"policy/{preset}") | layer["policy"]


def _as_layer(contents: Settings) -> Settings:
    """Returns a file's contents as a layer. Like typed keys, its top-level ones may have dots or Isaac Lab's names."""
    layer: Settings = {}
    for key, value in contents.items():
        entries = flatten({key: value}) if key == "agent" else {(str(key),): value}
        for path, entry in entries.items():
            _put(layer, canonical_key(dotted(path), entry), _with_nulls(entry))
    _expand_preset(layer)
    return layer


def _with_nulls(value: Any) -> Any:
    """Returns the value with each text `None` as null. YAML reads Python's spelling as a string."""
    if isinstance(value, dict):
        return {key: _with_nulls(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_nulls, value))
    return None if value == "None" else value


def _read_file(path: str, typed: Settings) -> Settings:
    """Returns the contents of a `config=` file. A run's config.yaml is migrated, and must pass the trust checks."""
    settings = read_config_file(path)
    if not isinstance(settings, dict):
        raise UsageError(f"config={path} must map keys to values, as `isaac-collect train --cfg job` prints them.")
    if "defaults" in settings or "hydra" in settings:
        raise UsageError(f"config={path} is written for Hydra. Give it as --config-dir <folder> --config-name <name>.")
    if settings.pop("format", None) is None:
        return settings
    settings = literal(migrated_config(settings))  # A run wrote it, so it holds values and no references.
    run = RunFolder(Path(path).expanduser().parent)
    if run.has_checkpoint():
        trust.check_config(add_layer(_as_layer(settings), typed), run.path, typed)
    return settings
