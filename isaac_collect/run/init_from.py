"""What a new run takes from trained weights, ours or rsl_rl's: `init_from=` and `teacher=`."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from gymnasium.spaces import Box

from isaac_collect.envs.base import Env
from isaac_collect.envs.spec import EnvSpec
from isaac_collect.learn.algorithm import stock_keys
from isaac_collect.learn.learner import Learner
from isaac_collect.policy.actor_critic import ActorCritic, complete_settings, from_stored, resolve_groups
from isaac_collect.policy.network import NetworkConfig
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.run.assembly import learner_settings
from isaac_collect.run.checkpoints import (
    Checkpoint,
    add_rows_of_ranks,
    env_state,
    has_normalized_values,
    load_weights,
    optimizer_state,
    read_checkpoint,
    teacher_weights,
    with_reward_groups_of,
)
from isaac_collect.run.config import trust
from isaac_collect.run.config.schema import TrainConfig, keys_of, section_of
from isaac_collect.run.folder import RunFolder
from isaac_collect.run.migrations import with_learners_renamed
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.rng import seeded
from isaac_collect.utils.settings import Scope
from isaac_collect.utils.tensors import dotted, flatten, load_if_it_fits

if TYPE_CHECKING:
    from isaac_collect.interop.rsl_rl_checkpoint import RslRlCheckpoint


_CRITICS = ("critic.", "auxiliary_critic.")
_RANGE = ("distribution.range_scale", "distribution.range_offset")
ACTOR_ONLY = {
    "critic": False,
    "share_cnn": False,
    "share_trunk": False,
    "auxiliary_value": False,
    "rsl_rl_algorithm": None,
}

log = logging.getLogger("isaac_collect")


class OurCheckpoint:
    """With the members of `RslRlCheckpoint`. A policy that had no critic gets a new one."""

    def __init__(self, path: str, checkpoint: Checkpoint) -> None:
        self.path = path
        self._checkpoint = checkpoint
        self.clip_actions = checkpoint["deployment"].get("clip_actions")
        self.has_critic = checkpoint["policy_settings"].get("critic") is not False
        optimizer = self.optimizer_state()
        self.normalizes_value = has_normalized_values(checkpoint["policy"])
        has_decayed = next(iter(checkpoint["learner_settings"].values())).get("schedule") == "linear"
        self.learning_rate = float(optimizer["learning_rate"]) if optimizer and not has_decayed else None

    def policy_settings(self) -> dict[str, Any]:
        settings = complete_settings(self._checkpoint["policy_settings"])
        return settings if self.has_critic else settings | {"critic": None}

    def actors_settings(self) -> dict[str, Any]:
        """Without any that would reach a critic."""
        settings = complete_settings(self._checkpoint["policy_settings"])
        for_both = {name: settings.pop(name) for name in NetworkConfig.__dataclass_fields__}
        del settings["critic"]
        return settings | {"actor": for_both | (settings["actor"] or {}), "obs_groups": {"actor": self.actors_groups()}}

    def _spec(self) -> EnvSpec:
        return EnvSpec.from_plain(self._checkpoint["spec"], torch.device("cpu"))

    def has_bounded_space(self) -> bool:
        space = self._spec().action_space
        return isinstance(space, Box) and space.is_bounded()

    def actors_groups(self) -> list[str]:
        """In the order in which it reads them."""
        return resolve_groups(self._spec(), self._checkpoint["policy_settings"].get("obs_groups") or {})["actor"]

    def order_of_terms(self) -> list[str]:
        """`actors_groups`, with a group of several terms spelt out, since another env may list them otherwise."""
        names = [dotted(key) for key, _, _ in self._checkpoint["spec"]["obs"]]
        return [name for group in self.actors_groups() for name in names if f"{name}.".startswith(f"{group}.")]

    def has_seen(self, group: str) -> bool:
        return any(key[0] == group for key, _, _ in self._checkpoint["spec"]["obs"])

    def load_into(self, policy: ActorCritic) -> None:
        self._checkpoint = with_reward_groups_of(policy, self._checkpoint)
        weights = self._checkpoint["policy"] | {"version": torch.zeros((), dtype=torch.int64)}
        if not self.has_critic or policy.critic is None:
            weights = {name: x for name, x in weights.items() if not name.startswith(_CRITICS)}
            # A new critic that shares the actor's layers must not overwrite them with its untrained ones.
            shared = {x.data_ptr(): name for name, x in policy.actor.state_dict(prefix="actor.").items()}
            own = {name: x for name, x in policy.state_dict().items() if name.startswith(_CRITICS)}
            weights |= {name: weights.get(shared.get(x.data_ptr()), x) for name, x in own.items()}
        # The settings say what the action range is, and they may be new.
        weights |= {name: x for name, x in policy.state_dict().items() if name.endswith(_RANGE) and name in weights}
        load_weights(policy, self._checkpoint | {"policy": weights}, "Use a task with the same shapes")

    def load_into_env(self, env: Env) -> None:
        env.load_wrappers(env_state(self._checkpoint))

    def learner_states(self) -> dict[str, Any]:
        """By section, with the algorithm's first."""
        return self._checkpoint["learners"]

    def optimizer_state(self) -> dict[str, Any]:
        return optimizer_state(self._checkpoint) if self.has_critic else {}

    def users_state(self, name: str, learner: Any, rank: int) -> dict[str, Any]:
        """The entries that the user's class has saved, beside those of ours that it derives from."""
        ranks = self._checkpoint["ranks"]
        saved = self.learner_states()[name] | ranks[rank % len(ranks)]["learners"][name]
        ours = set(stock_keys(learner))
        if "stock_keys" in self._checkpoint:
            ours |= set(self._checkpoint["stock_keys"][name])
        elif ours:  # Older releases did not note them, so only what this learner has too is known to be the user's.
            ours |= saved.keys() - learner.state_dict().keys()
        return {key: value for key, value in saved.items() if key not in ours}

    def _setting(self, *key: str) -> Any:
        run = run_of(self.path)
        return flatten(run.read_config()).get(key) if run else None

    def teacher_weights(self, path: str | None) -> Mapping[str, Any]:
        """Its copy, if that was its teacher."""
        return teacher_weights(self._checkpoint) if self._setting("teacher") == path else {}

    def add_rows_to(self, dataset: ResetDataset, path: Any) -> None:
        """Those that it has added to the dataset of that path."""
        if self._setting("resets", "path") == path:
            add_rows_of_ranks(self._checkpoint, dataset)


def run_of(path: str) -> RunFolder | None:
    """The run that `path` is, or is a checkpoint of."""
    given = Path(path)
    folder = RunFolder(given if given.is_dir() else given.parent.parent)
    if given.is_dir() or (given.parent == folder.checkpoint_dir and folder.config_path.exists()):
        return folder
    return None


def checkpoint_file(path: str, which: str | int | None) -> str:
    if Path(path).is_dir():
        return str(RunFolder(path).find("latest" if which is None else which)[0])
    if which is not None:
        raise UsageError(f"init_from={path} is one checkpoint already. Drop checkpoint=, or name the run's folder.")
    return path


def open_weights(
    path: str, trusted: Sequence[str], chosen: Mapping[str, Any], key: str = "init_from"
) -> "OurCheckpoint | RslRlCheckpoint":
    """`trusted` are the modules that the user has named, and `chosen` the policy's settings so far."""
    if not Path(path).is_file():
        raise UsageError(f"{key}={path} does not exist. Name a run, its checkpoint, or rsl_rl's model_<n>.pt.")
    checkpoint = read_checkpoint(Path(path))
    if checkpoint is None:
        from isaac_collect.interop.rsl_rl_checkpoint import RslRlCheckpoint

        return RslRlCheckpoint(path, chosen, key)
    run = run_of(path)
    config = run.read_config() if run else {"policy": checkpoint["policy_settings"]}
    trust.check_networks(checkpoint, config, run.path if run else Path(path).parent, list(trusted))
    return OurCheckpoint(path, with_learners_renamed(checkpoint, config))


def load_base_run(
    config: TrainConfig, policy: ActorCritic, teacher: ActorCritic | None, env: Env, dataset: ResetDataset | None
) -> "OurCheckpoint | RslRlCheckpoint":
    base = open_weights(str(config.init_from), [*config.imports, *trust.modules_of(config.policy)], config.policy)
    if teacher and config.teacher:
        copy = base.teacher_weights(config.teacher) if isinstance(base, OurCheckpoint) else {}
        load_teacher(teacher, copy, config, env)
    base.load_into(policy)
    base.load_into_env(env)
    if dataset is not None and isinstance(base, OurCheckpoint):
        base.add_rows_to(dataset, config.resets.path)
    return base


def take_over(learners: dict[str, Any], config: TrainConfig, base: Any, rank: int) -> None:
    algorithm = learners[section_of(config.algorithm)]
    if isinstance(algorithm, Learner) and (moments := base.optimizer_state()):
        algorithm.load_moments(moments)
    states = base.learner_states() if isinstance(base, OurCheckpoint) else {}
    for name, learner in learners.items():
        if hasattr(learner, "take_over"):
            section = next(iter(states), name) if learner is algorithm else name  # Its class may be another.
            learner.take_over(states.get(section, {}))
        if name in states:
            _load_the_users_part(name, learner, base.users_state(name, learner, rank))
    trained = ", ".join(name for name in learners if name in states)
    log.info("The weights are from %s%s.", config.init_from, f", with the state of {trained}" if trained else "")
    kept = _settings_in_common(config)
    if kept:
        log.info("As in that run: %s", " ".join(kept))


def _load_the_users_part(name: str, learner: Any, theirs: dict[str, Any]) -> None:
    if theirs:
        try:
            learner.load_state_dict(dict(learner.state_dict()) | theirs)
        except (RuntimeError, KeyError) as error:
            raise UsageError(
                f"The base run's {name} does not fit this one. Keep the settings that shape it, or give its class "
                f"another name to start it anew.\n{error}"
            ) from error


def _settings_in_common(config: TrainConfig) -> list[str]:
    """Of those that define the objective, and are not our defaults."""
    run = run_of(str(config.init_from))
    before = flatten(run.read_config()) if run else {}
    defaults = flatten(TrainConfig().to_dict())
    sections = (*keys_of(Scope.OBJECTIVE), *learner_settings(config))
    now = {key: value for key, value in flatten(config.to_dict()).items() if key[0] in sections}
    return [f"{dotted(key)}={x}" for key, x in now.items() if x != defaults.get(key) and x == before.get(key)]


def build_teacher(config: TrainConfig, env: Env, student: ActorCritic) -> ActorCritic:
    """Without its weights."""
    settings = config.teacher_policy
    trained_on = (settings.get("obs_groups") or {}).get("actor")
    groups: Any = student.obs_groups.get("teacher")
    if not groups and "teacher" in env.spec.groups:
        groups = ["teacher"]
    if not groups or _terms(env, groups) == _terms(env, trained_on or []):  # The teacher knows their order.
        groups = trained_on
    with seeded(0):
        teacher = from_stored(env.spec, settings | {"obs_groups": {"actor": groups} if groups else None})
    teacher.deployment = {"clip_actions": config.teacher_clip_actions}
    log.info("Teacher: %s", teacher.actor.describe())
    return teacher


def load_teacher(teacher: ActorCritic, copy: Mapping[str, Any], config: TrainConfig, env: Env) -> None:
    """From a run's `copy` if there is one, since the teacher's file may be gone."""
    if isinstance(copy, Mapping) and all(map(torch.is_tensor, copy.values())) and load_if_it_fits(teacher.actor, copy):
        return
    settings = config.teacher_policy
    weights = open_weights(str(config.teacher), [*config.imports, *trust.modules_of(settings)], settings, "teacher")
    try:
        weights.load_into(teacher)
    except UsageError as error:
        reads = ", ".join(map(teacher.actor.input_spec.describe, teacher.actor.inputs))
        raise UsageError(
            f"The teacher {config.teacher} does not fit this task's actions and its groups {reads}. Name the "
            f"groups that it was trained on in policy.obs_groups.teacher, from {env.spec.groups}.\n{error}"
        ) from error
    weights.load_into_env(env)


def _terms(env: Env, groups: list[str]) -> set[str]:
    names = map(dotted, env.spec.obs)
    return {name for name in names if any(f"{name}.".startswith(f"{group}.") for group in groups)}
