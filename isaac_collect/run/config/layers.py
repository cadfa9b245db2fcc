"""Builds a run's config from layers of settings. Start at `for_new_run`, which lists them from the weakest."""

from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from isaac_collect.algorithms import ALGORITHMS, REWARD_MODELS
from isaac_collect.envs.base import Env
from isaac_collect.learn.algorithm import Settings, as_algorithm, declared_defaults, needs_of
from isaac_collect.policy.actor_critic import ROLES, complete_settings
from isaac_collect.run.config import trust
from isaac_collect.run.config.base_run import inherited_layer, needs_teacher, teacher_settings, weights_layers
from isaac_collect.run.config.learners import added_settings, family_of, learner_class
from isaac_collect.run.config.merging import add_layer, merge_layers, resolved
from isaac_collect.run.config.omega import CONFIGS, is_reference, literal, shipped_config
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.config.schema import (
    SETTINGS,
    TrainConfig,
    device_for,
    is_agent_file,
    keys_of,
    keys_where,
    section_of,
    user_learner_classes,
)
from isaac_collect.run.folder import RunFolder
from isaac_collect.run.init_from import ACTOR_ONLY, checkpoint_file
from isaac_collect.run.tasks.registry import find_task
from isaac_collect.utils.errors import UsageError, check_choice, check_count, unknown
from isaac_collect.utils.ranks import rank_device
from isaac_collect.utils.settings import Scope, settings_in

_SECTIONS = [key for key, spec in settings_in(TrainConfig).items() if spec.section]  # such as `resets` and `wandb`
_LEARNER_KEYS = ("algorithm", "reward_models", "extra_learners")


def for_new_run(
    overrides: Overrides, checkpoint: str | int | None = None, env: Env | None = None, is_simulator: bool = False
) -> TrainConfig:
    """Returns the config of a new run.

    checkpoint: which of `init_from`'s checkpoints to start from.
    env: one that the user has built already.
    is_simulator: the task's factory builds an env of Isaac Lab or mjlab.
    """
    defaults = TrainConfig().to_dict()
    if env:
        defaults["task"] = None
    init_from = overrides.get("init_from")
    if checkpoint is not None and not init_from:
        raise UsageError("checkpoint= picks one of a run's checkpoints. Add resume=<folder>, or init_from=<folder>.")

    # The base run may choose the task, and either of them may choose the learners.
    base_run = inherited_layer(init_from, checkpoint, overrides, env is not None) if init_from else {}
    task = _task_layers(_task_choice(defaults, base_run, overrides), overrides, env, is_simulator)
    task_settings = merge_layers(task)
    algorithm, other_learners = _chosen_learners(defaults | task_settings | base_run, overrides)
    learners = [*other_learners, algorithm]

    # The layers, weakest first. `defaults` lie below them all, and the user's overrides above.
    layers = [
        *task,  # what we ship for the simulator and the task, then the task's agent config
        _config_class_layer(algorithm),  # the defaults that a subclass's `Config` changes
        *(_learner_layer(name, defaults | task_settings, overrides) for name in learners),  # each learner's defaults
        base_run,  # the options and the objective of `init_from`'s run, if it had this task
    ]
    if init_from:
        init_from = checkpoint_file(init_from, checkpoint)
        layers += weights_layers(init_from, layers, overrides, algorithm, same_task=bool(base_run))  # its networks
    layers.append(_needs_layer(algorithm, layers))  # switches off what the algorithm does not use

    settings = _finalize(add_layer(defaults, overrides.on_top_of(*layers)), overrides, env)
    settings["init_from"] = init_from
    _complete_cnns(settings["policy"])
    _check_critic_is_used(algorithm, settings)
    if not any(needs_teacher(name, settings) for name in (algorithm, *other_learners)):
        _check_has_no_teacher(algorithm, settings, overrides)
    elif "teacher_policy" not in base_run:  # Otherwise the base run has a copy of its teacher.
        settings |= teacher_settings(settings, task_settings, overrides)
    return _checked_config(settings, overrides)


def for_existing_run(
    folder: RunFolder, overrides: Overrides, defaults: Settings | None = None, env: Env | None = None
) -> TrainConfig:
    """Returns the config for a run that exists: its stored one, then a command's `defaults`, then the overrides.

    `defaults` is None for a command that trains.
    """
    builtin = TrainConfig().to_dict()
    stored = literal(folder.read_config() | {"run_dir": str(folder.path)})
    stored["policy"] = complete_settings(stored["policy"])
    if defaults is not None:
        stored = {key: value for key, value in stored.items() if key in builtin}
        plays_held_out_rows = add_layer(defaults, overrides.merged()).get("validation", {}).get("path")
        if not (stored["resets"]["path"] or overrides.get("resets") or plays_held_out_rows):
            stored["resets"] = builtin["resets"]  # Its settings were only for the held-out rows.
    before = resolved(add_layer(builtin, stored))
    check_keys(overrides, before)

    settings = _finalize(add_layer(builtin, overrides.on_top_of(stored, defaults or {})), overrides, env)
    user = overrides.merged()
    if "cnn" in user.get("policy", {}):
        _complete_cnns(settings["policy"])
    if RunFolder(settings["run_dir"] or "").path == folder.path:
        settings["run_dir"] = before["run_dir"]
    _check_fixed_keys(before, settings, is_training=defaults is None)
    trust.check_config(settings, folder.path, user)
    if not user.keys() & {"task", "imports"}:
        trust.remove_from_sys_path(folder.path)
    return _checked_config(settings, overrides)


# The layers of a new run


def _task_choice(defaults: Settings, base_run: Settings, overrides: Overrides) -> Settings:
    """Returns the settings that it takes to find the task. Typos are refused here, before a simulator starts."""
    so_far = add_layer(defaults, overrides.on_top_of(base_run, complete=False))
    choice = resolved(so_far, *keys_of(Scope.TASK), "device", "num_envs")
    check_keys(overrides, add_layer(defaults, base_run))
    check_count("num_envs", choice["num_envs"])
    return choice


def _task_layers(choice: Settings, overrides: Overrides, env: Env | None, is_simulator: bool) -> list[Settings]:
    if env and not choice["task"]:
        layers = _unnamed_task_layers(choice["agent"], env, overrides)
    else:
        layers = _named_task_layers(choice, overrides)
    if is_simulator or (env and env.is_simulator):
        layers.insert(0, shipped_config("task_defaults/simulator"))
    return layers


def _named_task_layers(choice: Settings, overrides: Overrides) -> list[Settings]:
    """Returns the defaults that we ship for the task, then its agent config, then the file that `agent=` names."""
    device = rank_device(device_for(choice["device"], choice["physics"]))
    loader = find_task(str(choice["task"]), choice["imports"], choice["env"], choice["presets"], choice["sim"], device)
    names = [f"task_defaults/{name}" for name in loader.shipped_defaults()]
    layers = [shipped_config(name) for name in names if (CONFIGS / f"{name}.yaml").is_file()]
    agent = choice["agent"]
    context = _converter_context(overrides) | {"device": str(device)}
    context |= {key: overrides.get(key) for key in ("num_envs", "num_steps_per_env") if key in context}
    if not is_agent_file(agent):
        return [*layers, literal(loader.agent_defaults(agent, context))]
    layers.append(literal(loader.agent_defaults("none", context)))
    num_envs = merge_layers(layers).get("num_envs", TrainConfig.num_envs)
    return [*layers, _agent_file_layer(agent, {"num_envs": num_envs} | context, overrides)]


def _unnamed_task_layers(agent: str | None, env: Env, overrides: Overrides) -> list[Settings]:
    """Returns the layers for an env that the user has built, and whose task has no name."""
    if agent is None or agent == "none":
        return []
    if not is_agent_file(agent):
        raise UsageError(f"agent={agent} names a config of a task. Add task=, or give the path of a file.")
    context = _converter_context(overrides) | {"device": str(env.device), "num_envs": env.num_envs}
    return [_agent_file_layer(agent, context, overrides)]


def _converter_context(overrides: Overrides) -> Settings:
    """Returns the user's settings, for the converters of agent configs.

    If the algorithm is the user's class, `port` has its section and the settings that it adds. The class may be a
    port of an rsl_rl fork, so a converter moves those settings from the agent config into that section.
    """
    algorithm = str(overrides.get("algorithm"))
    if ":" not in algorithm:
        return overrides.merged()
    return overrides.merged() | {"port": (section_of(algorithm), added_settings(algorithm))}


def _agent_file_layer(path: str, context: Settings, overrides: Overrides) -> Settings:
    from isaac_collect.interop.agent_file import convert_any, read_agent_file

    config = read_agent_file(path)
    trust.check_agent_config(config, Path(path), overrides.get("imports") or ())
    return literal(convert_any(config, context))


def _chosen_learners(below: Settings, overrides: Overrides) -> tuple[str, list[str]]:
    """Returns the names of the algorithm, and of the learners beside it."""
    algorithm, reward_models, extra_learners = (overrides.get(key, below[key]) for key in _LEARNER_KEYS)
    return algorithm, [*reward_models, *extra_learners]


def _config_class_layer(algorithm: str) -> Settings:
    """Returns the built-in algorithm's defaults that a subclass's `Config` changes."""
    _, changed = declared_defaults(as_algorithm(learner_class(algorithm)))
    family = family_of(algorithm)
    return {family: changed} if family else {}


def _learner_layer(name: str, below: Settings, overrides: Overrides) -> Settings:
    """Returns the defaults that a learner's class has for a run."""
    cls = as_algorithm(learner_class(name))
    layer = literal(cls.defaults_for_task(below, overrides.get))
    for key in layer:
        check_choice(f"key in the defaults of {name}:", key, [*below, section_of(name)])
    return layer


def _needs_layer(algorithm: str, below: list[Settings]) -> Settings:
    """Returns the layer that drops the critic and the reward models, if the algorithm does not use them."""
    needs = needs_of(learner_class(algorithm))
    layer: Settings = {}
    if not needs.critic:
        layer["policy"] = ACTOR_ONLY
    if not needs.rewards:
        layer["final_obs"] = "off"
        for name, model in REWARD_MODELS.items():
            if any(weaker.get(name) for weaker in below):
                layer[name] = model.switched_off
    return layer


# From merged layers to a config


def _finalize(merged: Settings, overrides: Overrides, env: Env | None) -> Settings:
    """Returns the settings resolved, without the user's variables, and with the facts of an env that is built.

    A variable is a top-level key that is no setting, and only there for `${...}` to refer to.
    """
    if env is not None:
        for key, fact in {"num_envs": env.num_envs, "device": str(env.device)}.items():
            value = overrides.get(key, fact)
            if value != fact and (key != "device" or rank_device(value) != env.device):
                raise UsageError(f"The env has {key}={fact}. Drop {key}={value}, or build the env with it.")
            merged[key] = fact
        too_late = overrides.merged().keys() & {"env", "sim", "presets"}
        if too_late:
            raise UsageError(f"{min(too_late)} cannot change an env that is built already. Drop it, or drop env=.")
    settings = resolved(merged)
    keys = {*SETTINGS, *user_learner_classes(settings)}
    return {key: value for key, value in settings.items() if key in keys}


def _complete_cnns(policy: dict[str, Any]) -> None:
    """Adds the cnn settings for both networks below those that the actor or the critic has for itself."""
    for role in ROLES:
        network = policy[role]
        if all(isinstance(x, dict) and isinstance(x.get("cnn"), dict) for x in (policy, network)):
            network["cnn"] = policy["cnn"] | network["cnn"]


def _checked_config(settings: Settings, overrides: Overrides) -> TrainConfig:
    """Builds the config, and refuses typed settings that would have no effect on it."""
    config = TrainConfig.from_dict(settings)
    _check_dataset_keys(overrides.typed, config)
    _check_algorithm_keys(overrides.typed, config)
    return config


# Checks


def check_keys(overrides: Overrides, known: Settings) -> None:
    """Refuses keys that are not `known`, or that have the wrong form. It also renames `MyClass.x` to `my_class.x`."""
    chosen = {key: overrides.get(key, known[key]) for key in _LEARNER_KEYS}
    sections = user_learner_classes(resolved(add_layer(known, chosen), *_LEARNER_KEYS))
    known = known | {name: {} for name in sections}
    paths = [
        *known,
        *(f"{group}.{name}" for group in (*_SECTIONS, *ALGORITHMS, "policy") for name in known[group]),
    ]
    for layer in overrides.layers:
        class_names = [key for key in layer if key not in known and section_of(key) in sections]
        for key in class_names:
            layer[section_of(key)] = layer.pop(key)
        for key, value in layer.items():
            if key in known:
                _check_form(key, value, known[key])
            elif key not in overrides.variables():
                nested = [path for path in paths if path.endswith(f".{key}")]
                if nested and f"{key}s" not in known:  # A missing plural s is the likelier slip.
                    raise UsageError(f"Unknown key {key!r}. Did you mean {nested[0]!r}?")
                raise unknown("key", key, [*paths, *overrides.taken])


def _check_form(key: str, value: Any, default: Any) -> None:
    """Refuses a single value for a group of settings, the reverse, and unknown keys within a section."""
    is_group = isinstance(default, dict)
    if is_group != isinstance(value, dict) and not is_reference(value):
        form = f"{key}.<name>=<value>" if is_group else f"{key}=<value>"
        raise UsageError(f"{key} is set in the wrong form. Write {form}.")
    if key in _SECTIONS and isinstance(value, dict):
        for name in value:
            check_choice("key", f"{key}.{name}", (f"{key}.{known}" for known in default))


def _check_fixed_keys(before: Settings, after: Settings, is_training: bool) -> None:
    for key in keys_where(lambda spec: spec.fixed):
        may_change = not is_training and (key == "task" or SETTINGS[key].training_only)
        path = key.split(".")
        if reduce(getitem, path, after) != reduce(getitem, path, before) and not may_change:
            raise UsageError(f"{key} is fixed once a run has begun. Drop it, or start a new run with init_from=.")


def _check_critic_is_used(algorithm: str, settings: Settings) -> None:
    cls = learner_class(algorithm)
    if not needs_of(cls).critic and settings["policy"]["critic"] is not False:
        problem = f"{algorithm} does not use the policy's critic. Drop the policy.critic settings."
        raise UsageError(f"{problem} {as_algorithm(cls).critic_advice}".rstrip())


def _check_has_no_teacher(algorithm: str, settings: Settings, overrides: Overrides) -> None:
    if settings["teacher"] or overrides.get("teacher_policy") or overrides.get("teacher_clip_actions"):
        students = " or ".join(name for name, cls in ALGORITHMS.items() if cls.needs.teacher)
        weights = [key for key in SETTINGS if key.endswith(".imitation_coef")]
        raise UsageError(f"{algorithm} has no teacher. Add algorithm={students} or {weights[0]}=1, or drop teacher=.")


def _check_algorithm_keys(typed: Settings, config: TrainConfig) -> None:
    """Refuses the settings of a built-in algorithm that the run's does not derive from."""
    for other, cls in ALGORITHMS.items():
        if not typed.get(other) or other == family_of(config.algorithm):
            continue
        name = next(iter(typed[other]))
        section = section_of(config.algorithm)
        fix = f"Use {section}.{name}=."
        if section in ALGORITHMS and name not in config.learners[section]:
            fix = f"Drop it, since {section} has no such setting."
        raise UsageError(
            f"{config.algorithm} does not derive from ic.{cls.__name__}, so {other}.{name} has no effect. {fix}"
        )


def _check_dataset_keys(typed: Settings, config: TrainConfig) -> None:
    changed = {name for name, value in typed.get("resets", {}).items() if value != SETTINGS[f"resets.{name}"].default}
    if changed and config.resets.path is None and config.validation.path is None:
        raise UsageError(f"resets.{min(changed)} needs a dataset. Add resets.path=<file>, or drop it.")
    if "floor" in changed and config.resets.order != "failures":
        raise UsageError("resets.floor is only used by resets.order=failures. Set that order, or drop it.")
    if "by" in typed.get("validation", {}) and config.validation.fraction is None:
        raise UsageError("validation.by says how validation.fraction is split off. Add that, or drop it.")
