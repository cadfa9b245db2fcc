"""The settings that come with trained weights, for `init_from=` and `teacher=`."""

from functools import reduce
from pathlib import Path

from isaac_collect.algorithms import ALGORITHMS, REWARD_MODELS
from isaac_collect.cli.hydra import literal
from isaac_collect.learn.algorithm import Settings, as_algorithm
from isaac_collect.policy.actor_critic import default_settings
from isaac_collect.run.checkpoints import read_checkpoint
from isaac_collect.run.config import trust
from isaac_collect.run.config.overrides import Overrides, add_layer, resolved
from isaac_collect.run.config.schema import (
    TrainConfig,
    family_of,
    keys_of,
    learner_class,
    needs_teacher,
    users_learners,
)
from isaac_collect.run.init_from import ACTOR_ONLY, OurCheckpoint, checkpoint_file, open_weights, run_of
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.settings import Scope


def inherited_from(init_from: str, which: str | int | None, given: Overrides, has_env: bool) -> Settings:
    """On the base run's task: its options, and all that defines its objective. On another task, nothing."""
    run = run_of(init_from)
    if run is None:
        return {}
    base = TrainConfig().to_dict() | run.read_config()
    if given.get("task", base["task"]) != base["task"] or (base["task"] is None and not has_env):
        return {}
    user = given.merged()
    keys = [] if has_env else keys_of(Scope.TASK)
    was_student = bool(base["teacher"]) and base["policy"].get("critic") is False and not given.get("teacher")
    is_graduating = was_student and "algorithm" not in user
    if was_student and not has_env:  # Its agent config would ask for a teacher.
        keys.remove("agent")
    if given.get("agent", base["agent"]) == base["agent"]:
        of_the_student = ("algorithm", *REWARD_MODELS) if is_graduating else ()
        keys += [key for key in keys_of(Scope.OBJECTIVE) if key not in of_the_student]
    if "path" in user.get("resets", {}) and "resets" in keys:  # Its settings describe the other file.
        keys.remove("resets")
    inherited = given.without_replaced(literal({key: base[key] for key in keys}))
    trust.check_config(add_layer(inherited, user), run.path, user)
    if "algorithm" in keys:
        checkpoint = read_checkpoint(Path(checkpoint_file(init_from, which)))
        state = next(iter(checkpoint["learners"].values())) if checkpoint else {}
        inherited |= given.without_replaced(literal(_of_the_learners(base, state, given)))
        trust.check_config(add_layer(inherited, user), run.path, user)
    return inherited


def _of_the_learners(base: Settings, state: Settings, given: Overrides) -> Settings:
    """What only makes sense under the base run's algorithm, or one of its family. `state` is that algorithm's."""
    algorithm = given.get("algorithm", base["algorithm"])
    family = family_of(algorithm)
    keys = list(users_learners(base))
    if algorithm == base["algorithm"] or (family and _may_be_of(family, base)):
        keys += keys_of(Scope.ROLLOUT)
        if family:
            base = base | {family: ALGORITHMS[family].settings_to_inherit(base[family], state, given.merged())}
            keys.append(family)
        if base["final_obs"] != "early":  # Older runs stored what `auto` had picked.
            keys.append("final_obs")
        if base["teacher"] and not given.get("teacher") and needs_teacher(algorithm, add_layer(base, given.merged())):
            keys += ["teacher", "teacher_policy", "teacher_clip_actions"]
    return {key: base[key] for key in keys if key in base}


def _may_be_of(family: str, base: Settings) -> bool:
    """Without importing the base run's own class, which may be gone."""
    if ":" not in base["algorithm"]:
        return family == base["algorithm"]
    needs = ALGORITHMS[family].needs
    has_critic = base["policy"].get("critic") is not False
    return needs.critic == has_critic and (has_critic or needs.teacher == bool(base["teacher"]))


def layers_of_weights(
    path: str, below: list[Settings], given: Overrides, algorithm: str, same_task: bool
) -> list[Settings]:
    """`below` are the weaker layers."""
    kind = as_algorithm(learner_class(algorithm))
    layers = _beside(path, given, "init_from")
    chosen = given.on_top_of(*below, *layers, complete=False)
    policy = chosen.get("policy", {})
    weights = open_weights(path, [*(given.get("imports") or ()), *trust.modules_of(policy)], policy)
    settings = weights.policy_settings()
    if isinstance(weights, OurCheckpoint):
        if not weights.has_critic and kind.needs.critic:  # The task describes the new critic.
            layers.append({"policy": {"actor": None}})
            settings = weights.actors_settings()
        is_on_a_range = settings["distribution"] in ("squashed", "stretched")
        if is_on_a_range and weights.has_bounded_space() and not same_task and given.get("task"):
            del settings["action_range"]  # It was that task's.
    layers.append({"policy": literal(settings)})
    family = family_of(algorithm)
    if family:
        layers.append({family: kind.defaults_for_weights(weights, chosen.get(family, {}))})
    return layers


def _beside(path: str, given: Overrides, key: str) -> list[Settings]:
    """What rsl_rl's weights do not reveal, such as the activation, is in its run's params/agent.yaml."""
    file = Path(path).parent / "params" / "agent.yaml"
    has_named_one = key == "init_from" and given.get("agent") is not None
    if has_named_one or not file.is_file() or not Path(path).is_file() or read_checkpoint(Path(path)) is not None:
        return []
    from isaac_collect.interop.agent_file import read_agent_file
    from isaac_collect.interop.rsl_rl_config import networks_of_a_run

    config = read_agent_file(str(file))
    if "algorithm" not in config:  # Another library's, whose checkpoint is about to be refused.
        return []
    own = networks_of_a_run(config, is_teacher=key == "teacher")
    trust.check_agent_config(own, file, given.get("imports") or ())
    return [{"policy": {"actor": None, "critic": None}}, literal(own)]


def about_the_teacher(settings: Settings, of_the_task: Settings, given: Overrides) -> Settings:
    """The teacher keeps its own networks, groups and clip. The student starts from that clip too."""
    if not settings["teacher"]:
        raise UsageError(f"{settings['algorithm']} needs a teacher. Add teacher=<a run, or rsl_rl's model_<n>.pt>.")
    path = checkpoint_file(settings["teacher"], None)
    user = {"policy": given.get("teacher_policy") or {}}
    of_its_run = _beside(path, given, "teacher")
    assumed = of_its_run or [{"policy": of_the_task.get("teacher_policy") or of_the_task.get("policy", {})}]
    chosen = reduce(add_layer, [*assumed, user])["policy"]
    weights = open_weights(path, [*settings["imports"], *trust.modules_of(chosen)], chosen, "teacher")
    own = weights.policy_settings()
    changes: Settings = {}
    if isinstance(weights, OurCheckpoint):
        assumed = []
        own["obs_groups"] = {"actor": weights.order_of_terms()}
        clip = weights.clip_actions
        changes = _as_its_run_had_them(weights, settings, given)
    else:
        clip = of_its_run[-1].get("clip_actions") if of_its_run else None
    layers = [*assumed, {"policy": literal(own)}, user]
    policy = resolved(reduce(add_layer, layers, {"policy": default_settings()}))["policy"]
    clip = given.get("teacher_clip_actions", clip)
    if clip is not None and "clip_actions" not in given.merged():
        changes["clip_actions"] = clip
    return changes | {"teacher": path, "teacher_policy": policy | ACTOR_ONLY, "teacher_clip_actions": clip}


def _as_its_run_had_them(teacher: OurCheckpoint, settings: Settings, given: Overrides) -> Settings:
    """A group that the task offers to teachers is not for one that had it too, and learned from others."""
    run = run_of(teacher.path)
    extras = run.read_config().get("extras", []) if run else []
    needed = [name for name in extras if name in teacher.actors_groups() and name not in settings["extras"]]
    changes: Settings = {"extras": [*settings["extras"], *needed]}
    groups = settings["policy"]["obs_groups"] or {}
    is_typed = "teacher" in ((given.get("policy") or {}).get("obs_groups") or {})
    is_same_task = run is not None and run.read_config()["task"] == settings["task"] and settings["task"]
    if (
        not is_typed
        and (is_same_task or "teacher" not in groups)
        and all(map(teacher.has_seen, groups.get("teacher", ["teacher"])))
    ):
        changes["policy"] = settings["policy"] | {"obs_groups": groups | {"teacher": teacher.order_of_terms()}}
    return changes
