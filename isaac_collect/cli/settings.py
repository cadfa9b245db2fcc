"""Layers of settings, from the weakest: configs/train.yaml, the task's defaults, config files, the command line."""

import copy
from dataclasses import asdict
from functools import reduce
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from isaac_collect.compat.agent_config import DROPPABLE
from isaac_collect.compat.rsl_rl_checkpoint import RslRlCheckpoint
from isaac_collect.devices import rank_device
from isaac_collect.errors import UsageError, check_choice, check_count, unknown
from isaac_collect.learn.config import PPOConfig
from isaac_collect.learn.optimizer import LOWEST_RATE
from isaac_collect.policy.actor_critic import ROLES, default_settings
from isaac_collect.tasks.registry import find_task
from isaac_collect.training import trust
from isaac_collect.training.config import TrainConfig
from isaac_collect.training.run_folder import RunFolder

_PACKAGE = Path(__file__).resolve().parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel, or checkout
_FIXED_FOR_A_RUN = ("task", "policy", "agent", "init_from", "run_dir")

Settings = dict[str, Any]


def _shipped(name: str) -> Settings:
    with initialize_config_dir(str(CONFIGS), version_base="1.3"):
        settings: Any = OmegaConf.to_container(compose(name))
    return settings[name.split("/")[0]] if "/" in name else settings


def _merge(base: Settings, layer: Settings) -> Settings:
    merged = copy.deepcopy(base)
    for key, value in layer.items():
        nested = isinstance(value, dict) and isinstance(merged.get(key), dict) and key != "fields"
        merged[key] = _merge(merged[key], value) if nested else copy.deepcopy(value)
    return merged


def _add_layer(base: Settings, layer: Settings) -> Settings:
    """A setting for both networks also replaces what a weaker layer set for one of them."""
    base = copy.deepcopy(base)
    for name, value in layer.get("policy", {}).items():
        for role in ROLES:
            own = base.get("policy", {}).get(role) or {}
            if isinstance(value, dict) and isinstance(own.get(name), dict):
                own[name] = {key: x for key, x in own[name].items() if key not in value}
            else:
                own.pop(name, None)
    return _merge(base, layer)


def _check_keys(layer: Settings, known: Settings) -> None:
    paths = [*known, *(f"{group}.{name}" for group in ("resets", "wandb") for name in known[group])]
    paths += [f"ppo.{name}" for name in asdict(PPOConfig())] + [f"policy.{name}" for name in default_settings()]
    paths += [f"sim.{name}" for name in ("headless", "frontend", "physics", "renderer", "visualizer")]
    for key, value in layer.items():
        if key not in known:
            nested = [path for path in paths if path.endswith(f".{key}")]
            raise (
                UsageError(f"Unknown key {key!r}. Did you mean {nested[0]!r}?")
                if nested
                else unknown("key", key, paths)
            )
        if isinstance(known[key], dict) != isinstance(value, dict):
            form = f"{key}.<name>=<value>" if isinstance(known[key], dict) else f"{key}=<value>"
            raise UsageError(f"{key} is set in the wrong form. Write {form}.")
        for name in value if key in ("resets", "wandb") else ():
            check_choice("key", f"{key}.{name}", (f"{key}.{n}" for n in known[key]))


def _normalised(layer: Settings, known: Settings) -> Settings:
    """Check the keys, expand `policy=<preset>`, and pin paths so that they hold from any folder."""
    layer = copy.deepcopy(layer)
    if isinstance(layer.get("policy"), str):
        layer["policy"] = {"preset": layer["policy"]}
    _check_keys(layer, known)
    if "preset" in layer.get("policy", {}):
        preset = layer["policy"].pop("preset")
        check_choice("policy", preset, sorted(path.stem for path in (CONFIGS / "policy").glob("*.yaml")))
        layer["policy"] = _shipped(f"policy/{preset}") | layer["policy"]
    for key in ("imports", "presets", "logger"):
        if key in layer and not isinstance(layer[key], list):
            layer[key] = [layer[key]] if layer[key] else []
    if layer.get("logger") == ["both"]:
        layer["logger"] = ["wandb", "tensorboard"]
    if layer.get("final_obs") is False:  # how YAML reads a bare `off`
        layer["final_obs"] = "off"
    for owner, key in ((layer, "init_from"), (layer.get("resets", {}), "path")):
        if owner.get(key):
            owner[key] = str(Path(owner[key]).expanduser().absolute())
    return layer


def _read_file(path: str, typed: Settings) -> Settings:
    try:
        settings: Any = OmegaConf.to_container(OmegaConf.load(Path(path).expanduser()), resolve=True)
    except (OSError, UnicodeError, YAMLError, OmegaConfBaseException) as error:
        raise UsageError(f"Cannot read config={path}: {error}") from error
    if not isinstance(settings, dict):
        raise UsageError(f"config={path} must map keys to values, like configs/train.yaml.")
    if "format" in settings and (run := RunFolder(Path(path).expanduser().parent)).has_checkpoint():
        trust.check_config(_merge(settings, typed), run.path, typed)
    return {key: value for key, value in settings.items() if key != "format"}


def _user_layer(overrides: Settings, known: Settings) -> Settings:
    typed = _normalised({key: value for key, value in overrides.items() if key != "config"}, known)
    files = [_normalised(_read_file(path, typed), known) for path in overrides.get("config", ())]
    return reduce(_add_layer, [*files, typed], {})


def _imported_layer(path: str, layers: list[Settings]) -> Settings:
    """`layers` are those of the task and the user."""
    checkpoint = RslRlCheckpoint(path)
    chosen: Settings = reduce(_add_layer, layers, {"policy": {}, "ppo": {}})
    layer = {"policy": checkpoint.policy_settings("std_type" in chosen["policy"])}
    # A first rate that suits a new policy wrecks a trained one, and the adaptive schedule climbs within one update.
    rate = checkpoint.learning_rate or (LOWEST_RATE if chosen["ppo"].get("schedule") != "fixed" else None)
    return layer | ({"ppo": {"learning_rate": rate}} if rate else {})


def _complete_cnns(policy: Settings) -> None:
    """A network's own cnn settings add to those for both."""
    for own in (policy[role] for role in ROLES):
        if all(isinstance(x, dict) and isinstance(x.get("cnn"), dict) for x in (policy, own)):
            own["cnn"] = policy["cnn"] | own["cnn"]


def for_new_run(overrides: Settings) -> TrainConfig:
    settings = _shipped("train")
    user = _user_layer(overrides, settings)
    early = _merge(settings, user)
    check_count("num_envs", early["num_envs"])  # before a simulator takes its time to start
    device = rank_device(early["device"])
    starter = find_task(str(early["task"]), early["imports"], early["env"], early["presets"], early["sim"], device)
    settings |= {"policy": default_settings() | {"one_hot": True}, "ppo": asdict(PPOConfig())}
    layers = [
        _shipped(f"task/{name}") for name in starter.shipped_defaults() if (CONFIGS / f"task/{name}.yaml").is_file()
    ]
    layers.append(starter.agent_defaults(early["agent"], early["ppo"]))
    if early["init_from"]:
        layers.append(_imported_layer(early["init_from"], [*layers, user]))
    settings = reduce(_add_layer, [*layers, user], settings)
    _complete_cnns(settings["policy"])
    for name in DROPPABLE:  # null switches off that part of an agent config
        if settings["ppo"].pop(name, None) is not None:
            raise UsageError(f"isaac_collect lacks {name}. Set ppo.{name}=null, or leave it out.")
    return TrainConfig.from_dict(settings)


def for_existing_run(folder: RunFolder, overrides: Settings, defaults: Settings | None = None) -> TrainConfig:
    """The run's own config, then a command's `defaults`, then the overrides."""
    known = _shipped("train")
    stored = _merge(known | {"ppo": asdict(PPOConfig())}, _normalised(folder.read_config(), known))
    stored["run_dir"] = str(folder.path)
    user = _user_layer(overrides, known)
    for name in DROPPABLE:
        user.get("ppo", {}).pop(name, None)
    settings = _add_layer(_merge(stored, defaults or {}), user)
    if "cnn" in user.get("policy", {}):
        _complete_cnns(settings["policy"])
    for key in _FIXED_FOR_A_RUN:
        if settings[key] != stored[key] and (key != "task" or defaults is None):
            raise UsageError(f"{key} is fixed once a run has begun. Drop it, or start a new run.")
    trust.check_config(settings, folder.path, user)
    if not user.keys() & {"task", "imports"}:
        trust.keep_off_the_path(folder.path)
    return TrainConfig.from_dict(settings)
