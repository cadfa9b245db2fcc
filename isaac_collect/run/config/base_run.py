"""The settings that come with trained weights, for `init_from=` and `teacher=`. The base run is `init_from`'s.

Its objective is the settings with `Scope.OBJECTIVE` in `schema.py`, which say what is learned. An algorithm's family
is the built-in algorithm that it is, or derives from.
"""

from pathlib import Path

from isaac_collect.algorithms import ALGORITHMS, REWARD_MODELS
from isaac_collect.learn.algorithm import Settings, as_algorithm
from isaac_collect.policy.actor_critic import default_settings
from isaac_collect.run.checkpoints import read_checkpoint
from isaac_collect.run.config import trust
from isaac_collect.run.config.learners import family_of, learner_class
from isaac_collect.run.config.merging import add_layer, merge_layers, resolved
from isaac_collect.run.config.omega import literal
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.config.schema import TrainConfig, keys_of, section_of, user_learner_classes
from isaac_collect.run.init_from import ACTOR_ONLY, NativeCheckpoint, checkpoint_file, open_weights, run_of
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.settings import Scope


def inherited_layer(init_from: str, which: str | int | None, overrides: Overrides, has_env: bool) -> Settings:
    """Returns the base run's task options and all that defines its objective. On another task, it returns nothing.

    which: the value of `checkpoint=`.
    has_env: the user has built the env already.
    """
    run = run_of(init_from)
    if run is None:
        return {}
    base = TrainConfig().to_dict() | run.read_config()
    if overrides.get("task", base["task"]) != base["task"] or (base["task"] is None and not has_env):
        return {}
    user = overrides.merged()
    keys = _inherited_keys(base, overrides, has_env)
    inherited = overrides.without_replaced(literal({key: base[key] for key in keys}))
    trust.check_config(add_layer(inherited, user), run.path, user)  # before the learners' classes are imported
    if "algorithm" in keys:
        checkpoint = read_checkpoint(Path(checkpoint_file(init_from, which)))
        state = next(iter(checkpoint["learners"].values())) if checkpoint else {}
        inherited |= overrides.without_replaced(literal(_inherited_learner_settings(base, state, overrides)))
        trust.check_config(add_layer(inherited, user), run.path, user)
    return inherited


def _inherited_keys(base: Settings, overrides: Overrides, has_env: bool) -> list[str]:
    """Returns the keys of the task and of the objective that carry over from the base run."""
    user = overrides.merged()
    was_student = bool(base["teacher"]) and base["policy"].get("critic") is False and not overrides.get("teacher")
    keys = []
    if not has_env:
        keys += keys_of(Scope.TASK)
        if was_student:  # Its agent config would ask for a teacher.
            keys.remove("agent")
    if overrides.get("agent", base["agent"]) == base["agent"]:
        objective = keys_of(Scope.OBJECTIVE)
        if was_student and "algorithm" not in user:  # It goes on without a teacher, under the task's algorithm.
            objective = [key for key in objective if key not in ("algorithm", *REWARD_MODELS)]
        keys += objective
    if "path" in user.get("resets", {}) and "resets" in keys:  # Its settings describe the other file.
        keys.remove("resets")
    return keys


def _inherited_learner_settings(base: Settings, state: Settings, overrides: Overrides) -> Settings:
    """Returns the settings that only make sense under the base run's algorithm, or one of its family.

    `state` is that algorithm's, from the checkpoint.
    """
    algorithm = overrides.get("algorithm", base["algorithm"])
    family = family_of(algorithm)
    keys = list(user_learner_classes(base))
    if algorithm == base["algorithm"] or (family and _may_be_of_family(base, family)):
        user = overrides.merged()
        keys += keys_of(Scope.ROLLOUT)
        if family:
            base = base | {family: ALGORITHMS[family].settings_to_inherit(base[family], state, overrides.merged())}
            keys.append(family)
        if base["final_obs"] != "early":  # Older runs stored what `auto` had picked.
            keys.append("final_obs")
        if base["teacher"] and not overrides.get("teacher") and needs_teacher(algorithm, add_layer(base, user)):
            keys += ["teacher", "teacher_policy", "teacher_clip_actions"]
    return {key: base[key] for key in keys if key in base}


def _may_be_of_family(base: Settings, family: str) -> bool:
    """Whether the base run's algorithm may derive from `family`. Its class is not imported, since it may be gone.

    For a user's class, it is guessed from whether the run had a critic and a teacher.
    """
    if ":" not in base["algorithm"]:
        return family == base["algorithm"]
    needs = ALGORITHMS[family].needs
    has_critic = base["policy"].get("critic") is not False
    return needs.critic == has_critic and (has_critic or needs.teacher == bool(base["teacher"]))


def weights_layers(
    path: str, below: list[Settings], overrides: Overrides, algorithm: str, same_task: bool
) -> list[Settings]:
    """Returns the layers that make the policy fit the weights in `path`, and the algorithm's defaults for them.

    `below` are the weaker layers.
    """
    cls = as_algorithm(learner_class(algorithm))
    layers = _rsl_rl_run_layers(path, overrides, "init_from")
    chosen = overrides.on_top_of(*below, *layers, complete=False)
    policy = chosen.get("policy", {})
    weights = open_weights(path, [*(overrides.get("imports") or ()), *trust.modules_of(policy)], policy)
    settings = weights.policy_settings()
    if isinstance(weights, NativeCheckpoint):
        if not weights.has_critic and cls.needs.critic:  # The task describes the new critic.
            layers.append({"policy": {"actor": None}})
            settings = weights.actor_settings()
        has_action_range = settings["distribution"] in ("squashed", "stretched")
        if has_action_range and weights.has_bounded_space() and not same_task and overrides.get("task"):
            del settings["action_range"]  # It was that task's.
    layers.append({"policy": literal(settings)})
    family = family_of(algorithm)
    if family:
        layers.append({family: cls.defaults_for_weights(weights, chosen.get(family, {}))})
    return layers


def _rsl_rl_run_layers(path: str, overrides: Overrides, key: str) -> list[Settings]:
    """Returns what rsl_rl's weights do not reveal, such as the activation, from the params/agent.yaml beside them.

    `key` is the setting that named `path`: `init_from` or `teacher`.
    """
    if key == "init_from" and overrides.get("agent") is not None:
        return []
    file = Path(path).parent / "params" / "agent.yaml"
    if not file.is_file() or not Path(path).is_file() or read_checkpoint(Path(path)) is not None:
        return []
    from isaac_collect.interop.agent_file import read_agent_file
    from isaac_collect.interop.rsl_rl_config import network_settings_of_run

    config = read_agent_file(str(file))
    if "algorithm" not in config:  # It is another library's, whose checkpoint is about to be refused.
        return []
    networks = network_settings_of_run(config, is_teacher=key == "teacher")
    trust.check_agent_config(networks, file, overrides.get("imports") or ())
    return [{"policy": {"actor": None, "critic": None}}, literal(networks)]


def needs_teacher(name: str, settings: Settings) -> bool:
    """Whether the learner `name` needs a teacher in a run with these settings."""
    learner_settings = settings.get(family_of(name) or "", {}) | (settings.get(section_of(name)) or {})
    return as_algorithm(learner_class(name)).needs_teacher(learner_settings)


def teacher_settings(settings: Settings, task_settings: Settings, overrides: Overrides) -> Settings:
    """Returns what `teacher=` changes in a run's settings.

    The teacher keeps the networks, groups and clip that it was trained with. The student starts from that clip too.
    """
    if not settings["teacher"]:
        raise UsageError(f"{settings['algorithm']} needs a teacher. Add teacher=<a run, or rsl_rl's model_<n>.pt>.")
    path = checkpoint_file(settings["teacher"], None)
    user = {"policy": overrides.get("teacher_policy") or {}}
    run_layers = _rsl_rl_run_layers(path, overrides, "teacher")
    # `assumed` is a guess at what rsl_rl's weights cannot tell. `revealed`, which they do tell, goes on top.
    assumed = run_layers or [{"policy": task_settings.get("teacher_policy") or task_settings.get("policy", {})}]
    chosen = merge_layers([*assumed, user])["policy"]
    weights = open_weights(path, [*settings["imports"], *trust.modules_of(chosen)], chosen, "teacher")
    revealed = weights.policy_settings()
    changes: Settings = {}
    clip = None
    if isinstance(weights, NativeCheckpoint):
        assumed = []
        revealed["obs_groups"] = {"actor": weights.order_of_terms()}
        clip = weights.clip_actions
        changes = _teacher_input_settings(weights, settings, overrides)
    elif run_layers:
        clip = run_layers[-1].get("clip_actions")
    layers = [{"policy": default_settings()}, *assumed, {"policy": literal(revealed)}, user]
    policy = resolved(merge_layers(layers))["policy"]
    clip = overrides.get("teacher_clip_actions", clip)
    if clip is not None and "clip_actions" not in overrides.merged():
        changes["clip_actions"] = clip
    return changes | {"teacher": path, "teacher_policy": policy | ACTOR_ONLY, "teacher_clip_actions": clip}


def _teacher_input_settings(teacher: NativeCheckpoint, settings: Settings, overrides: Overrides) -> Settings:
    """Returns the `extras` and `obs_groups` that give the teacher the inputs that it had in its run.

    If its run already had the groups that the task offers to teachers, it goes on reading what it has learned from.
    An `obs_groups.teacher` stays as it is if the user has set it, or if the teacher is from another task.
    """
    run = run_of(teacher.path)
    extras = run.read_config().get("extras", []) if run else []
    needed = [name for name in extras if name in teacher.actor_groups() and name not in settings["extras"]]
    changes: Settings = {"extras": [*settings["extras"], *needed]}
    groups = settings["policy"]["obs_groups"] or {}
    user_groups = (overrides.get("policy") or {}).get("obs_groups") or {}
    is_same_task = run is not None and run.read_config()["task"] == settings["task"] and settings["task"]
    may_regroup = "teacher" not in user_groups and (is_same_task or "teacher" not in groups)
    if may_regroup and all(map(teacher.has_seen, groups.get("teacher", ["teacher"]))):
        changes["policy"] = settings["policy"] | {"obs_groups": groups | {"teacher": teacher.order_of_terms()}}
    return changes
