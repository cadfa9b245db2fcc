"""How one layer of settings goes on top of another. A layer is a nested dict that holds only the keys that it sets."""

import copy
from collections.abc import Iterable
from functools import reduce

from isaac_collect.learn.algorithm import Settings
from isaac_collect.policy.actor_critic import ROLES
from isaac_collect.run.config.omega import follow_reference, is_reference, resolve_references
from isaac_collect.run.config.schema import SETTINGS, keys_where
from isaac_collect.utils.tensors import Key, dotted

MISSING = "???"  # OmegaConf's mark for a value that another layer has to give


def merge_layers(layers: Iterable[Settings]) -> Settings:
    """Returns the layers as one. The weakest comes first."""
    return reduce(add_layer, layers, {})


def add_layer(base: Settings, layer: Settings) -> Settings:
    """Returns `base` with `layer` on top.

    Mappings merge. A setting for both networks also replaces what `base` has for the actor or the critic alone.
    """
    base = copy.deepcopy(base)
    for name, value in group_of(layer, "policy").items():
        for role in ROLES:
            network = group_of(group_of(base, "policy"), role)
            if isinstance(value, dict) and isinstance(network.get(name), dict):
                network[name] = {key: x for key, x in network[name].items() if key not in value}
            else:
                network.pop(name, None)
    for key in keys_where(lambda spec: not spec.merged):  # These mappings are replaced whole.
        group, name = locate(key, layer)
        if name in group:
            remove_key(key, base)
    _merge_into(base, layer, base, ())
    return base


def _merge_into(group: Settings, layer: Settings, root: Settings, path: Key) -> None:
    """Changes `group`, which lies at `path` in `root`."""
    for name, value in layer.items():
        if isinstance(value, dict) and is_reference(group.get(name)):  # The layer changes a part of what it refers to.
            group[name] = follow_reference(root, dotted((*path, name)))
        if isinstance(value, dict) and isinstance(group.get(name), dict):
            _merge_into(group[name], value, root, (*path, name))
        elif value != MISSING or name not in group:
            group[name] = copy.deepcopy(value)


def resolved(settings: Settings, *keys: str) -> Settings:
    """Returns the settings, or only `keys` if there are any, with `${...}` worked out and in their stored form."""
    plain = resolve_references(settings, keys or settings)
    for key, spec in SETTINGS.items():
        group, name = locate(key, plain)
        if name in group:
            group[name] = spec.in_stored_form(group[name])
    if plain.get("final_obs") is False:  # how YAML reads a bare `off`
        plain["final_obs"] = "off"
    return plain


def group_of(settings: Settings, name: str) -> Settings:
    """Returns the mapping under `name`, or an empty one if there is none."""
    value = settings.get(name)
    return value if isinstance(value, dict) else {}


def locate(key: str, settings: Settings) -> tuple[Settings, str]:
    """Returns the group that a dotted key lies in, and the key's name there."""
    *parents, name = key.split(".")
    return reduce(group_of, parents, settings), name


def remove_key(key: str, settings: Settings) -> None:
    """Removes a dotted key in place, if it is there."""
    group, name = locate(key, settings)
    group.pop(name, None)
