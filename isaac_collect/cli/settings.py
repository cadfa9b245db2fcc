"""From what the user has given to a config. From the weakest: our defaults, the task's, `init_from`'s, the user's."""

from pathlib import Path
from typing import Any

from isaac_collect.cli.composition import CONFIGS
from isaac_collect.cli.layers import Given, Settings, add_layer, resolved, shipped
from isaac_collect.cli.words import literal
from isaac_collect.compat.agent_config import DROPPABLE, convert
from isaac_collect.compat.agent_file import is_agent_file, read_agent_file
from isaac_collect.devices import rank_device
from isaac_collect.envs.base import Env
from isaac_collect.errors import UsageError, check_choice, check_count, unknown
from isaac_collect.learn.gradient_step import LOWEST_RATE
from isaac_collect.policy.actor_critic import complete_settings
from isaac_collect.policy.protocol import ROLES
from isaac_collect.tasks.registry import find_task
from isaac_collect.training import trust
from isaac_collect.training.config import TrainConfig, learner_sections, section_of
from isaac_collect.training.init_from import checkpoint_file, open_weights, run_of
from isaac_collect.training.learners import is_ppo
from isaac_collect.training.run_folder import RunFolder

_FIXED_FOR_A_RUN = ("task", "policy", "agent", "algorithm", "init_from", "run_dir")
_OF_THE_TASK = ("task", "imports", "agent", "presets", "env", "sim")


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
    if init_from:
        init_from = checkpoint_file(init_from, checkpoint)
        layers.append(_layer_of_weights(init_from, given.on_top_of(*layers, complete=False), given))
    settings = _finished(add_layer(defaults, given.on_top_of(*layers)), given, env) | {"init_from": init_from}
    _complete_cnns(settings["policy"])
    return _config(settings, given)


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
    agent, own = early["agent"], given.merged()
    if not is_agent_file(agent):
        return [*layers, literal(starter.agent_defaults(agent, own))]
    config = read_agent_file(agent)
    trust.check_agent_config(config, Path(agent), given.get("imports") or ())
    return [*layers, literal(starter.agent_defaults("none", own)), literal(convert(config, own))]


def _task_of_the_base_run(init_from: str, given: Given) -> Settings:
    """Fine-tuning stays on the base run's task, with its options, unless the user names another."""
    if (run := run_of(init_from)) is None:
        return {}
    base = run.read_config()
    if base["task"] is None or given.get("task", base["task"]) != base["task"]:
        return {}
    inherited = literal({key: base[key] for key in (*_OF_THE_TASK, "extras", "clip_actions") if key in base})
    user = {key: value for key, value in given.merged().items() if key in _OF_THE_TASK}
    trust.check_config(add_layer(inherited, user), run.path, user)
    return inherited


def _layer_of_weights(path: str, chosen: Settings, given: Given) -> Settings:
    """`chosen` is what the task and the user have set."""
    weights = open_weights(
        path, [*(given.get("imports") or ()), *trust.modules_of(chosen.get("policy"))], chosen.get("policy", {})
    )
    layer = {"policy": literal(weights.policy_settings())}
    # A first rate that suits a new policy wrecks a trained one, and the adaptive schedule climbs within one update.
    rate = weights.learning_rate or (LOWEST_RATE if chosen.get("ppo", {}).get("schedule") != "fixed" else None)
    return layer | ({"ppo": {"learning_rate": rate}} if rate else {})


def check_keys(given: Given, known: Settings) -> None:
    learners = resolved(
        add_layer(known, {key: given.get(key, known[key]) for key in ("algorithm", "reward_models")}),
        "algorithm",
        "reward_models",
    )
    sections = learner_sections(learners)
    known = known | {name: {} for name in sections}
    paths = [*known, *(f"{group}.{name}" for group in ("resets", "wandb", "ppo", "policy") for name in known[group])]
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
    for name in DROPPABLE:  # null switches off that part of an agent config
        if settings["ppo"].pop(name, None) is not None:
            raise UsageError(f"isaac_collect lacks {name}. Set ppo.{name}=null, or leave it out.")
    config, of_ppo = TrainConfig.from_dict(settings), given.typed.get("ppo")
    if of_ppo and not is_ppo(config.algorithm):
        name, section = next(iter(of_ppo)), section_of(config.algorithm)
        raise UsageError(
            f"{config.algorithm} does not derive from ic.PPO, so ppo.{name} has no effect. Use {section}.{name}=."
        )
    return config


def _complete_cnns(policy: dict[str, Any]) -> None:
    """A network's own cnn settings add to those for both."""
    for own in (policy[role] for role in ROLES):
        if all(isinstance(x, dict) and isinstance(x.get("cnn"), dict) for x in (policy, own)):
            own["cnn"] = policy["cnn"] | own["cnn"]
