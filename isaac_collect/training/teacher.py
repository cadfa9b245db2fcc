"""`teacher=`: the policy that a student learns from."""

import logging
from typing import Any

from isaac_collect.devices import seeded
from isaac_collect.envs.base import Env
from isaac_collect.errors import UsageError
from isaac_collect.policy.actor_critic import ActorCritic, from_stored
from isaac_collect.tensors import dotted
from isaac_collect.training import trust
from isaac_collect.training.config import TrainConfig
from isaac_collect.training.init_from import open_weights

ACTOR_ONLY = {
    "critic": False,
    "share_cnn": False,
    "share_trunk": False,
    "auxiliary_value": False,
    "rsl_rl_algorithm": None,
}

log = logging.getLogger("isaac_collect")


def build_teacher(config: TrainConfig, env: Env, student: ActorCritic, fresh: bool) -> ActorCritic:
    """Unless the run is `fresh`, its own checkpoint has the weights, and the teacher's file may be gone."""
    settings = config.teacher_policy
    trained_on = (settings.get("obs_groups") or {}).get("actor")
    groups: Any = student.obs_groups.get("teacher") or ["teacher"] * ("teacher" in env.spec.groups)
    if not groups or _terms(env, groups) == _terms(env, trained_on or []):  # The teacher knows their order.
        groups = trained_on
    with seeded(0):
        teacher = from_stored(env.spec, settings | {"obs_groups": {"actor": groups} if groups else None})
    teacher.deployment = {"clip_actions": config.teacher_clip_actions}
    if fresh:
        weights = open_weights(str(config.teacher), [*config.imports, *trust.modules_of(settings)], settings, "teacher")
        try:
            weights.load_into(teacher)
        except UsageError as error:
            reads = ", ".join(map(teacher.actor.reading.describe, teacher.actor.inputs))
            raise UsageError(
                f"The teacher {config.teacher} does not fit this task's actions and its groups {reads}. Name the "
                f"groups that it was trained on in policy.obs_groups.teacher, from {env.spec.groups}.\n{error}"
            ) from error
        weights.load_into_env(env)
    log.info("Teacher: %s", teacher.actor.describe())
    return teacher


def _terms(env: Env, groups: list[str]) -> set[str]:
    names = map(dotted, env.spec.obs)
    return {name for name in names if any(f"{name}.".startswith(f"{group}.") for group in groups)}
