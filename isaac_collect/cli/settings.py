"""From what the user has given to a config. From the weakest: our defaults, the task's, `init_from`'s, the user's."""

import math
import warnings
from functools import reduce
from pathlib import Path
from typing import Any

from isaac_collect.algorithms.sac_config import POLICY as SAC_POLICY
from isaac_collect.cli.composition import CONFIGS
from isaac_collect.cli.layers import Given, Settings, add_layer, resolved, shipped
from isaac_collect.cli.words import literal
from isaac_collect.compat.agent_file import convert_any, is_agent_file, read_agent_file
from isaac_collect.devices import rank_device
from isaac_collect.envs.base import Env
from isaac_collect.errors import UsageError, check_choice, check_count, unknown
from isaac_collect.learn.schedules import LOWEST_RATE
from isaac_collect.policy.actor_critic import complete_settings, default_settings
from isaac_collect.policy.protocol import ROLES
from isaac_collect.tasks.registry import find_task
from isaac_collect.training import trust
from isaac_collect.training.config import ALGORITHMS, TrainConfig, learner_sections, section_of
from isaac_collect.training.init_from import OurCheckpoint, checkpoint_file, open_weights, run_of
from isaac_collect.training.learners import family_of
from isaac_collect.training.run_folder import RunFolder
from isaac_collect.training.teacher import ACTOR_ONLY

_FIXED_FOR_A_RUN = ("task", "policy", "agent", "algorithm", "init_from", "teacher", "teacher_policy", "run_dir")
_OF_THE_TASK = ("task", "imports", "agent", "presets", "env", "sim")
_SAC_ENVS, _SAC_STEPS, _STEPS_PER_LINE = 1024, 8, 24


def for_new_run(given: Given, checkpoint: str | int | None = None, env: Env | None = None) -> TrainConfig:
    defaults = TrainConfig().to_dict() | ({"task": None} if env else {})
    check_keys(given, defaults)
    init_from = given.get("init_from")
    if checkpoint is not None and not init_from:
        raise UsageError("checkpoint= picks one of a run's checkpoints. Add resume=<folder>, or init_from=<folder>.")
    inherited = _task_of_the_base_run(init_from, given) if init_from and not env else {}
    early = resolved(
        add_layer(defaults, given.on_top_of(inherited, complete=False)), *_OF_THE_TASK, "device", "num_envs"
    )
    check_count("num_envs", early["num_envs"])  # before a simulator takes its time to start
    layers = [*_task_layers(early, given), inherited] if early["task"] or not env else []
    of_the_task: Settings = reduce(add_layer, layers, {})
    family = family_of(given.get("algorithm", of_the_task.get("algorithm", "ppo")))
    if family == "sac":
        layers.append(_layer_of_sac(of_the_task, given))
    if init_from:
        init_from = checkpoint_file(init_from, checkpoint)
        layers.append(_layer_of_weights(init_from, given.on_top_of(*layers, complete=False), given, family))
    if family in ("distillation", "sac"):
        layers.append({"policy": ACTOR_ONLY} | ({"final_obs": "off"} if family == "distillation" else {}))
    if family == "distillation" and any(layer.get("amp") for layer in layers):  # A student needs no reward.
        layers.append({"amp": {"motions": None}})
    settings = _finished(add_layer(defaults, given.on_top_of(*layers)), given, env) | {"init_from": init_from}
    _complete_cnns(settings["policy"])
    if family == "sac" and settings["policy"]["critic"] is not False:
        raise UsageError("SAC has its own critics. Size them with sac.critic_hidden_dims, and drop policy.critic.")
    if family == "distillation":
        settings |= _about_the_teacher(settings, of_the_task, given)
    elif settings["teacher"] or given.get("teacher_policy"):
        raise UsageError("Only distillation has a teacher. Add algorithm=distillation, or drop teacher=.")
    if init_from and family == "ppo" and (run := run_of(init_from)):
        _warn_of_dropped_parts(run.read_config().get("ppo", {}), settings["ppo"], given.get("ppo") or {})
    return _config(settings, given)


def _warn_of_dropped_parts(before: Settings, now: Settings, typed: Settings) -> None:
    parts = "symmetry_cfg", "rnd_cfg", "critic_cfg", "extra_loss"
    for name in (name for name in parts if before.get(name) and not now.get(name) and name not in typed):
        warnings.warn(f"The base run had ppo.{name}, and this one has not. To keep it, give it again.", stacklevel=1)


def for_existing_run(
    folder: RunFolder, given: Given, defaults: Settings | None = None, env: Env | None = None
) -> TrainConfig:
    """The run's own config, then a command's `defaults`, then what the user has given."""
    ours, stored = TrainConfig().to_dict(), literal(folder.read_config() | {"run_dir": str(folder.path)})
    stored["policy"] = complete_settings(stored["policy"])
    if defaults is not None:  # A command that does not train
        stored = {key: value for key, value in stored.items() if key in ours}
    before = resolved(add_layer(ours, stored))
    check_keys(given, before)
    settings = _finished(add_layer(ours, given.on_top_of(stored, defaults or {})), given, env)
    if "cnn" in given.merged().get("policy", {}):
        _complete_cnns(settings["policy"])
    if RunFolder(settings["run_dir"] or "").path == folder.path:
        settings["run_dir"] = before["run_dir"]
    for key in _FIXED_FOR_A_RUN:
        if settings[key] != before[key] and (defaults is None or key not in ("task", "algorithm")):
            raise UsageError(f"{key} is fixed once a run has begun. Drop it, or start a new run with init_from=.")
    user = given.merged()
    trust.check_config(settings, folder.path, user)
    if not user.keys() & {"task", "imports"}:
        trust.keep_off_the_path(folder.path)
    return _config(settings, given)


def _task_layers(early: Settings, given: Given) -> list[Settings]:
    device = rank_device(early["device"])
    starter = find_task(str(early["task"]), early["imports"], early["env"], early["presets"], early["sim"], device)
    names = [f"task_defaults/{name}" for name in starter.shipped_defaults()]
    layers = [shipped(name) for name in names if (CONFIGS / f"{name}.yaml").is_file()]
    agent, own = early["agent"], given.merged() | {"device": str(device)}
    own |= {key: given.get(key) for key in ("num_envs", "num_steps_per_env") if key in own}
    if not is_agent_file(agent):
        return [*layers, literal(starter.agent_defaults(agent, own))]
    config = read_agent_file(agent)
    trust.check_agent_config(config, Path(agent), given.get("imports") or ())
    layers.append(literal(starter.agent_defaults("none", own)))
    num_envs = reduce(add_layer, layers).get("num_envs", TrainConfig.num_envs)
    return [*layers, literal(convert_any(config, {"num_envs": num_envs} | own))]


def _task_of_the_base_run(init_from: str, given: Given) -> Settings:
    """Fine-tuning stays on the base run's task, with its options, unless the user names another."""
    if (run := run_of(init_from)) is None:
        return {}
    base = run.read_config()
    if base["task"] is None or given.get("task", base["task"]) != base["task"]:
        return {}
    inherited = literal(
        {key: base[key] for key in (*_OF_THE_TASK, "extras", "clip_actions", "finite_horizon", "amp") if key in base}
    )
    if base.get("teacher") and not given.get("teacher"):  # Its agent config would ask for a teacher again.
        inherited.pop("agent", None)
    user = {key: value for key, value in given.merged().items() if key in _OF_THE_TASK}
    trust.check_config(add_layer(inherited, user), run.path, user)
    return inherited


def _layer_of_weights(path: str, chosen: Settings, given: Given, family: str | None) -> Settings:
    """`chosen` is what the task and the user have set."""
    weights = open_weights(
        path, [*(given.get("imports") or ()), *trust.modules_of(chosen.get("policy"))], chosen.get("policy", {})
    )
    layer = {"policy": literal(weights.policy_settings())}
    if family != "ppo":
        return layer
    # A first rate that suits a new policy wrecks a trained one, and the adaptive schedule climbs within one update.
    schedule = chosen.get("ppo", {}).get("schedule")
    rate = None if schedule == "linear" else weights.learning_rate or (None if schedule == "fixed" else LOWEST_RATE)
    ppo = {"normalize_value": True} if getattr(weights, "normalizes_value", False) else {}
    return layer | {"ppo": ppo | ({"learning_rate": rate} if rate else {})}


def _layer_of_sac(of_the_task: Settings, given: Given) -> Settings:
    """The recipe, in place of the networks and the rollouts that the task has for PPO."""
    policy = TrainConfig().policy | SAC_POLICY
    steps = given.get("num_steps_per_env", _SAC_STEPS)
    check_count("num_steps_per_env", steps)
    return {
        "policy": {name: x for name, x in policy.items() if name not in ("obs_groups", "obs_shapes", "image_channels")},
        "num_envs": min(of_the_task.get("num_envs", _SAC_ENVS), _SAC_ENVS),
        "num_steps_per_env": _SAC_STEPS,
        "log_interval": math.ceil(_STEPS_PER_LINE / steps),
        "save_interval": math.ceil(_STEPS_PER_LINE / steps)
        * of_the_task.get("save_interval", TrainConfig.save_interval),
    }


def _about_the_teacher(settings: Settings, of_the_task: Settings, given: Given) -> Settings:
    """What an rsl_rl checkpoint does not reveal, such as the activation, comes from the task's agent config."""
    if not settings["teacher"]:
        raise UsageError("Distillation needs a teacher. Add teacher=<a run, or rsl_rl's model_<n>.pt>.")
    if settings["policy"]["critic"] is not False:
        raise UsageError("A student has no critic. Drop the policy.critic settings.")
    path, user = checkpoint_file(settings["teacher"], None), {"policy": given.get("teacher_policy") or {}}
    assumed = {"policy": of_the_task.get("teacher_policy") or of_the_task.get("policy", {})}
    chosen = add_layer(assumed, user)["policy"]
    weights = open_weights(path, [*settings["imports"], *trust.modules_of(chosen)], chosen, "teacher")
    layers = [
        {} if isinstance(weights, OurCheckpoint) else assumed,
        {"policy": literal(weights.policy_settings())},
        user,
    ]
    policy = resolved(reduce(add_layer, layers, {"policy": default_settings()}))["policy"]
    return {"teacher": path, "teacher_policy": policy | ACTOR_ONLY}


def check_keys(given: Given, known: Settings) -> None:
    learners = resolved(
        add_layer(known, {key: given.get(key, known[key]) for key in ("algorithm", "reward_models")}),
        "algorithm",
        "reward_models",
    )
    sections = learner_sections(learners)
    known = known | {name: {} for name in sections}
    paths = [
        *known,
        *(f"{group}.{name}" for group in ("resets", "wandb", *ALGORITHMS, "policy") for name in known[group]),
    ]
    for layer in (*given.files, given.typed):
        for key in [key for key in layer if key not in known and section_of(key) in sections]:  # MyClass.name=
            layer[section_of(key)] = layer.pop(key)
        for key, value in layer.items():
            if key not in known:
                if key in given.variables():
                    continue
                if nested := [path for path in paths if path.endswith(f".{key}")]:
                    raise UsageError(f"Unknown key {key!r}. Did you mean {nested[0]!r}?")
                raise unknown("key", key, paths)
            if isinstance(known[key], dict) != isinstance(value, dict) and not str(value).startswith("${"):
                form = f"{key}.<name>=<value>" if isinstance(known[key], dict) else f"{key}=<value>"
                raise UsageError(f"{key} is set in the wrong form. Write {form}.")
            for name in value if key in ("resets", "wandb") and isinstance(value, dict) else ():
                check_choice("key", f"{key}.{name}", (f"{key}.{n}" for n in known[key]))


def _finished(merged: Settings, given: Given, env: Env | None) -> Settings:
    """Resolved, without the user's variables, and with the facts of an env that is built already."""
    if env is not None:
        for key, fact in {"num_envs": env.num_envs, "device": str(env.device)}.items():
            if (value := given.get(key, fact)) != fact and (key != "device" or rank_device(value) != env.device):
                raise UsageError(f"The env has {key}={fact}. Drop {key}={value}, or build the env with it.")
            merged[key] = fact
        for key in given.merged().keys() & {"env", "sim", "presets"}:
            raise UsageError(f"{key} cannot change an env that is built already. Drop it, or drop env=.")
    settings = resolved(merged)
    keys = {*TrainConfig.__dataclass_fields__, *learner_sections(settings)}
    return {key: value for key, value in settings.items() if key in keys}


def _config(settings: Settings, given: Given) -> TrainConfig:
    config = TrainConfig.from_dict(settings)
    for other in (name for name in ALGORITHMS if given.typed.get(name) and name != family_of(config.algorithm)):
        name, section = next(iter(given.typed[other])), section_of(config.algorithm)
        fix = f"Use {section}.{name}=."
        if section in ALGORITHMS and name not in getattr(config, section):
            fix = f"Drop it, since {section} has no such setting."
        raise UsageError(
            f"{config.algorithm} does not derive from ic.{ALGORITHMS[other].__name__}, so {other}.{name} has no "
            f"effect. {fix}"
        )
    return config


def _complete_cnns(policy: dict[str, Any]) -> None:
    """A network's own cnn settings add to those for both."""
    for own in (policy[role] for role in ROLES):
        if all(isinstance(x, dict) and isinstance(x.get("cnn"), dict) for x in (policy, own)):
            own["cnn"] = policy["cnn"] | own["cnn"]
