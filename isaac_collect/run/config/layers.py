"""Builds a run's config from layers of settings."""

from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from isaac_collect.algorithms import ALGORITHMS, REWARD_MODELS
from isaac_collect.cli.hydra import CONFIGS, literal
from isaac_collect.envs.base import Env
from isaac_collect.learn.algorithm import Needs, Settings, as_algorithm, declared_defaults, needs_of
from isaac_collect.policy.actor_critic import ROLES, complete_settings
from isaac_collect.run.config import trust
from isaac_collect.run.config.base_run import about_the_teacher, inherited_from, layers_of_weights
from isaac_collect.run.config.overrides import Overrides, add_layer, resolved, shipped
from isaac_collect.run.config.schema import (
    SETTINGS,
    TrainConfig,
    added_settings,
    device_for,
    family_of,
    is_agent_file,
    keys_of,
    keys_where,
    learner_class,
    needs_teacher,
    section_of,
    users_learners,
)
from isaac_collect.run.folder import RunFolder
from isaac_collect.run.init_from import ACTOR_ONLY, checkpoint_file
from isaac_collect.run.tasks.registry import find_task
from isaac_collect.utils.errors import UsageError, check_choice, check_count, unknown
from isaac_collect.utils.ranks import rank_device
from isaac_collect.utils.settings import Scope, settings_in

_GROUPS = [key for key, about in settings_in(TrainConfig).items() if about.section]
_LEARNERS = ("algorithm", "reward_models", "extra_learners")


def for_new_run(
    given: Overrides, checkpoint: str | int | None = None, env: Env | None = None, is_simulator: bool = False
) -> TrainConfig:
    """`is_simulator` says that the task's factory builds an env of Isaac Lab or mjlab."""
    defaults = TrainConfig().to_dict()
    if env:
        defaults["task"] = None
    init_from = given.get("init_from")
    if checkpoint is not None and not init_from:
        raise UsageError("checkpoint= picks one of a run's checkpoints. Add resume=<folder>, or init_from=<folder>.")
    inherited = inherited_from(init_from, checkpoint, given, env is not None) if init_from else {}
    so_far = add_layer(defaults, given.on_top_of(inherited, complete=False))
    early = resolved(so_far, *keys_of(Scope.TASK), "device", "num_envs")
    check_keys(given, add_layer(defaults, inherited))
    check_count("num_envs", early["num_envs"])  # before a simulator takes its time to start

    layers = _layers_for(env, early, given) if env and not early["task"] else _task_layers(early, given)
    if is_simulator or (env and env.is_simulator):
        layers.insert(0, shipped("task_defaults/simulator"))
    of_the_task: Settings = reduce(add_layer, layers, {})
    below = defaults | of_the_task | inherited
    chosen = {key: given.get(key, below[key]) for key in _LEARNERS}
    algorithm = chosen["algorithm"]
    others = [*chosen["reward_models"], *chosen["extra_learners"]]
    layers.append(_layer_of_config(algorithm))
    layers += [_layer_of_learner(name, defaults | of_the_task, given) for name in (*others, algorithm)]
    layers.append(inherited)
    if init_from:
        init_from = checkpoint_file(init_from, checkpoint)
        layers += layers_of_weights(init_from, layers, given, algorithm, same_task=bool(inherited))
    needs = needs_of(learner_class(algorithm))
    layers.append(_layer_of_needs(needs, layers))

    settings = _finished(add_layer(defaults, given.on_top_of(*layers)), given, env) | {"init_from": init_from}
    _complete_cnns(settings["policy"])
    if not needs.critic and settings["policy"]["critic"] is not False:
        problem = f"{algorithm} does not use the policy's critic. Drop the policy.critic settings."
        raise UsageError(f"{problem} {as_algorithm(learner_class(algorithm)).about_critics}".rstrip())
    if any(needs_teacher(name, settings) for name in (algorithm, *others)):
        if "teacher_policy" not in inherited:  # Otherwise the base run has a copy of its teacher.
            settings |= about_the_teacher(settings, of_the_task, given)
    elif settings["teacher"] or given.get("teacher_policy") or given.get("teacher_clip_actions"):
        with_one = " or ".join(name for name, kind in ALGORITHMS.items() if kind.needs.teacher)
        weights = [key for key in SETTINGS if key.endswith(".imitation_coef")]
        raise UsageError(f"{algorithm} has no teacher. Add algorithm={with_one} or {weights[0]}=1, or drop teacher=.")
    return _config(settings, given)


def for_existing_run(
    folder: RunFolder, given: Overrides, defaults: Settings | None = None, env: Env | None = None
) -> TrainConfig:
    """The run's own config, then a command's `defaults`, then what the user has given."""
    ours = TrainConfig().to_dict()
    stored = literal(folder.read_config() | {"run_dir": str(folder.path)})
    stored["policy"] = complete_settings(stored["policy"])
    if defaults is not None:  # A command that does not train
        stored = {key: value for key, value in stored.items() if key in ours}
        plays_held_out_rows = add_layer(defaults, given.merged()).get("validation", {}).get("path")
        if not (stored["resets"]["path"] or given.get("resets") or plays_held_out_rows):
            stored["resets"] = ours["resets"]  # Its settings were only for the held-out rows.
    before = resolved(add_layer(ours, stored))
    check_keys(given, before)
    settings = _finished(add_layer(ours, given.on_top_of(stored, defaults or {})), given, env)
    if "cnn" in given.merged().get("policy", {}):
        _complete_cnns(settings["policy"])
    if RunFolder(settings["run_dir"] or "").path == folder.path:
        settings["run_dir"] = before["run_dir"]
    for key in keys_where(lambda about: about.fixed):
        is_free = defaults is not None and (key == "task" or SETTINGS[key].training_only)
        now, then = (reduce(getitem, key.split("."), own) for own in (settings, before))
        if now != then and not is_free:
            raise UsageError(f"{key} is fixed once a run has begun. Drop it, or start a new run with init_from=.")
    user = given.merged()
    trust.check_config(settings, folder.path, user)
    if not user.keys() & {"task", "imports"}:
        trust.keep_off_the_path(folder.path)
    return _config(settings, given)


def _task_layers(early: Settings, given: Overrides) -> list[Settings]:
    device = rank_device(device_for(early["device"], early["physics"]))
    loader = find_task(str(early["task"]), early["imports"], early["env"], early["presets"], early["sim"], device)
    names = [f"task_defaults/{name}" for name in loader.shipped_defaults()]
    layers = [shipped(name) for name in names if (CONFIGS / f"{name}.yaml").is_file()]
    agent = early["agent"]
    own = _for_converters(given) | {"device": str(device)}
    own |= {key: given.get(key) for key in ("num_envs", "num_steps_per_env") if key in own}
    if not is_agent_file(agent):
        return [*layers, literal(loader.agent_defaults(agent, own))]
    layers.append(literal(loader.agent_defaults("none", own)))
    num_envs = reduce(add_layer, layers).get("num_envs", TrainConfig.num_envs)
    return [*layers, _layer_of_file(agent, {"num_envs": num_envs} | own, given)]


def _layers_for(env: Env, early: Settings, given: Overrides) -> list[Settings]:
    """For an env that the user has built, and whose task has no name."""
    if early["agent"] in (None, "none"):
        return []
    if not is_agent_file(early["agent"]):
        raise UsageError(f"agent={early['agent']} names a config of a task. Add task=, or give the path of a file.")
    own = _for_converters(given) | {"device": str(env.device), "num_envs": env.num_envs}
    return [_layer_of_file(early["agent"], own, given)]


def _for_converters(given: Overrides) -> Settings:
    """The user's settings. For an algorithm of their own, `port` has its section and the settings that it adds."""
    algorithm = str(given.get("algorithm"))
    if ":" not in algorithm:
        return given.merged()
    return given.merged() | {"port": (section_of(algorithm), added_settings(algorithm))}


def _layer_of_file(path: str, own: Settings, given: Overrides) -> Settings:
    from isaac_collect.interop.agent_file import convert_any, read_agent_file

    config = read_agent_file(path)
    trust.check_agent_config(config, Path(path), given.get("imports") or ())
    return literal(convert_any(config, own))


def _layer_of_learner(name: str, below: Settings, given: Overrides) -> Settings:
    """The defaults that its class has for a run."""
    kind = as_algorithm(learner_class(name))
    layer = literal(kind.defaults_for_task(below, given.get))
    for key in layer:
        check_choice(f"key in the defaults of {name}:", key, [*below, section_of(name)])
    return layer


def _layer_of_config(algorithm: str) -> Settings:
    """Those of our defaults that a subclass's `Config` changes."""
    _, changed = declared_defaults(as_algorithm(learner_class(algorithm)))
    family = family_of(algorithm)
    return {family: changed} if family else {}


def _layer_of_needs(needs: Needs, below: list[Settings]) -> Settings:
    layer: Settings = {}
    if not needs.critic:
        layer["policy"] = ACTOR_ONLY
    if not needs.rewards:
        layer["final_obs"] = "off"
        for name, model in REWARD_MODELS.items():
            if any(weaker.get(name) for weaker in below):
                layer[name] = model.switched_off
    return layer


def check_keys(given: Overrides, known: Settings) -> None:
    chosen = {key: given.get(key, known[key]) for key in _LEARNERS}
    sections = users_learners(resolved(add_layer(known, chosen), *_LEARNERS))
    known = known | {name: {} for name in sections}
    paths = [
        *known,
        *(f"{group}.{name}" for group in (*_GROUPS, *ALGORITHMS, "policy") for name in known[group]),
    ]
    for layer in (*given.files, given.typed):
        for key in [key for key in layer if key not in known and section_of(key) in sections]:  # MyClass.name=
            layer[section_of(key)] = layer.pop(key)
        for key, value in layer.items():
            if key not in known:
                if key in given.variables():
                    continue
                nested = [path for path in paths if path.endswith(f".{key}")]
                if nested and f"{key}s" not in known:
                    raise UsageError(f"Unknown key {key!r}. Did you mean {nested[0]!r}?")
                raise unknown("key", key, paths)
            if isinstance(known[key], dict) != isinstance(value, dict) and not str(value).startswith("${"):
                form = f"{key}.<name>=<value>" if isinstance(known[key], dict) else f"{key}=<value>"
                raise UsageError(f"{key} is set in the wrong form. Write {form}.")
            if key in _GROUPS and isinstance(value, dict):
                for name in value:
                    check_choice("key", f"{key}.{name}", (f"{key}.{n}" for n in known[key]))


def _finished(merged: Settings, given: Overrides, env: Env | None) -> Settings:
    """Resolved, without the user's variables, and with the facts of an env that is built already."""
    if env is not None:
        for key, fact in {"num_envs": env.num_envs, "device": str(env.device)}.items():
            value = given.get(key, fact)
            if value != fact and (key != "device" or rank_device(value) != env.device):
                raise UsageError(f"The env has {key}={fact}. Drop {key}={value}, or build the env with it.")
            merged[key] = fact
        for key in given.merged().keys() & {"env", "sim", "presets"}:
            raise UsageError(f"{key} cannot change an env that is built already. Drop it, or drop env=.")
    settings = resolved(merged)
    keys = {*SETTINGS, *users_learners(settings)}
    return {key: value for key, value in settings.items() if key in keys}


def _config(settings: Settings, given: Overrides) -> TrainConfig:
    config = TrainConfig.from_dict(settings)
    _check_datasets_use(given.typed, config)
    for other in (name for name in ALGORITHMS if given.typed.get(name) and name != family_of(config.algorithm)):
        name = next(iter(given.typed[other]))
        section = section_of(config.algorithm)
        fix = f"Use {section}.{name}=."
        if section in ALGORITHMS and name not in config.learners[section]:
            fix = f"Drop it, since {section} has no such setting."
        raise UsageError(
            f"{config.algorithm} does not derive from ic.{ALGORITHMS[other].__name__}, so {other}.{name} has no "
            f"effect. {fix}"
        )
    return config


def _check_datasets_use(typed: Settings, config: TrainConfig) -> None:
    resets = {name for name, value in typed.get("resets", {}).items() if value != SETTINGS[f"resets.{name}"].default}
    if resets and config.resets.path is None and config.validation.path is None:
        raise UsageError(f"resets.{min(resets)} needs a dataset. Add resets.path=<file>, or drop it.")
    if "floor" in resets and config.resets.order != "failures":
        raise UsageError("resets.floor is only used by resets.order=failures. Set that order, or drop it.")
    if "by" in typed.get("validation", {}) and config.validation.fraction is None:
        raise UsageError("validation.by says how validation.fraction is split off. Add that, or drop it.")


def _complete_cnns(policy: dict[str, Any]) -> None:
    """A network's own cnn settings add to those for both."""
    for own in (policy[role] for role in ROLES):
        if all(isinstance(x, dict) and isinstance(x.get("cnn"), dict) for x in (policy, own)):
            own["cnn"] = policy["cnn"] | own["cnn"]
