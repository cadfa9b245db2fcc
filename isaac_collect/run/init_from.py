"""What a new run takes from trained weights, this library's or rsl_rl's: `init_from=` and `teacher=`."""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from gymnasium.spaces import Box

from isaac_collect.envs.base import Env
from isaac_collect.envs.spec import EnvSpec
from isaac_collect.learn.algorithm import Algorithm, stock_keys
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
    with_reward_groups_of,
)
from isaac_collect.run.config import trust
from isaac_collect.run.config.schema import TrainConfig, keys_of, section_of
from isaac_collect.run.folder import RunFolder
from isaac_collect.run.migrations import saved_stock_keys, saved_teacher_weights, with_learners_renamed
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.rng import seeded
from isaac_collect.utils.settings import Scope
from isaac_collect.utils.tensors import Key, dotted, flatten, load_if_shapes_match

if TYPE_CHECKING:
    from isaac_collect.interop.rsl_rl_checkpoint import RslRlCheckpoint


_CRITICS = ("critic.", "auxiliary_critic.")  # prefixes in a policy's state_dict
_RANGE = ("distribution.range_scale", "distribution.range_offset")  # buffers that hold the action range
# The policy settings that drop the critic, and all that depends on one
ACTOR_ONLY = {
    "critic": False,
    "share_cnn": False,
    "share_trunk": False,
    "auxiliary_value": False,
    "rsl_rl_algorithm": None,
}

log = logging.getLogger("isaac_collect")


class NativeCheckpoint:
    """A checkpoint of this library as a source of trained weights, with the same members as `RslRlCheckpoint`.

    A policy that had no critic gets a new one.
    """

    def __init__(self, path: str, checkpoint: Checkpoint) -> None:
        self.path = path
        self._checkpoint = checkpoint
        self.clip_actions = checkpoint["deployment"].get("clip_actions")
        self.has_critic = checkpoint["policy_settings"].get("critic") is not False
        optimizer = self.optimizer_state()
        self.normalizes_value = has_normalized_values(checkpoint["policy"])
        has_decayed = next(iter(checkpoint["learner_settings"].values())).get("schedule") == "linear"
        self.learning_rate: float | None = None
        if optimizer and not has_decayed:  # A rate that has decayed towards zero is no place to start from.
            self.learning_rate = float(optimizer["learning_rate"])

    def policy_settings(self) -> dict[str, Any]:
        settings = complete_settings(self._checkpoint["policy_settings"])
        if not self.has_critic:
            return settings | {"critic": None}
        return settings

    def actor_settings(self) -> dict[str, Any]:
        """Return the policy's settings, without any that would reach a critic."""
        settings = complete_settings(self._checkpoint["policy_settings"])
        for_both = {name: settings.pop(name) for name in NetworkConfig.__dataclass_fields__}
        del settings["critic"]
        return settings | {"actor": for_both | (settings["actor"] or {}), "obs_groups": {"actor": self.actor_groups()}}

    def _spec(self) -> EnvSpec:
        return EnvSpec.from_plain(self._checkpoint["spec"], torch.device("cpu"))

    def has_bounded_space(self) -> bool:
        space = self._spec().action_space
        return isinstance(space, Box) and space.is_bounded()

    def actor_groups(self) -> list[str]:
        """Return the actor's observation groups, in the order in which it reads them."""
        return resolve_groups(self._spec(), self._checkpoint["policy_settings"].get("obs_groups") or {})["actor"]

    def order_of_terms(self) -> list[str]:
        """Return `actor_groups` with each group spelt out as terms, since another env may list them otherwise."""
        names = [dotted(key) for key, _, _ in self._checkpoint["spec"]["obs"]]
        return [name for group in self.actor_groups() for name in names if f"{name}.".startswith(f"{group}.")]

    def has_seen(self, group: str) -> bool:
        """Return whether the run's env had that observation group, even if the actor did not read it."""
        return any(key[0] == group for key, _, _ in self._checkpoint["spec"]["obs"])

    def load_into(self, policy: ActorCritic) -> None:
        self._checkpoint = with_reward_groups_of(policy, self._checkpoint)
        # `version` counts the changes of the weights, and starts again in a new run.
        weights = self._checkpoint["policy"] | {"version": torch.zeros((), dtype=torch.int64)}
        if not self.has_critic or policy.critic is None:
            weights = {name: x for name, x in weights.items() if not name.startswith(_CRITICS)}
            # A new critic that shares the actor's layers must not overwrite them with its untrained ones.
            shared = {x.data_ptr(): name for name, x in policy.actor.state_dict(prefix="actor.").items()}
            new_critics = {name: x for name, x in policy.state_dict().items() if name.startswith(_CRITICS)}
            for name, x in new_critics.items():
                actor_name = shared.get(x.data_ptr())
                weights[name] = weights.get(actor_name, x) if actor_name else x
        # The settings say what the action range is, and they may be new.
        weights |= {name: x for name, x in policy.state_dict().items() if name.endswith(_RANGE) and name in weights}
        load_weights(policy, self._checkpoint | {"policy": weights}, "Use a task with the same shapes")

    def check_env(self, env: Env, groups: Collection[str], typed: Collection[Key]) -> None:
        """Check nothing. A fine-tune on the same task takes the env's settings from the run."""

    def load_into_env(self, env: Env) -> None:
        env.load_wrappers(env_state(self._checkpoint))

    def learner_states(self) -> dict[str, Any]:
        """Return the learners' states by section, with the algorithm's first."""
        return self._checkpoint["learners"]

    def optimizer_state(self) -> dict[str, Any]:
        return optimizer_state(self._checkpoint) if self.has_critic else {}

    def user_entries(self, section: str, learner: Algorithm, rank: int) -> dict[str, Any]:
        """Return the entries that a user's class has saved, without those of the stock class that it derives from."""
        ranks = self._checkpoint["ranks"]
        saved = self.learner_states()[section] | ranks[rank % len(ranks)]["learners"][section]
        stock = set(stock_keys(learner))
        stock |= saved_stock_keys(self._checkpoint, section, saved, learner)
        return {key: value for key, value in saved.items() if key not in stock}

    def _setting(self, *key: str) -> Any:
        run = run_of(self.path)
        return flatten(run.read_config()).get(key) if run else None

    def teacher_weights(self, path: str | None) -> Mapping[str, Any]:
        """Return the run's copy of its teacher's weights, if `path` was its teacher."""
        if self._setting("teacher") != path:
            return {}
        return saved_teacher_weights(self._checkpoint)

    def add_rows_to(self, dataset: ResetDataset, path: Any) -> None:
        """Add the rows that the run had added to its start states, if those came from `path` too."""
        if self._setting("resets", "path") == path:
            add_rows_of_ranks(self._checkpoint, dataset)


def run_of(path: str) -> RunFolder | None:
    """Return the run that `path` is, or is a checkpoint of."""
    location = Path(path)
    if location.is_dir():
        return RunFolder(location)
    folder = RunFolder(location.parent.parent)
    if location.parent == folder.checkpoint_dir and folder.config_path.exists():
        return folder
    return None


def checkpoint_file(path: str, which: str | int | None) -> str:
    """Return the file that `init_from=path checkpoint=which` names."""
    if Path(path).is_dir():
        return str(RunFolder(path).find("latest" if which is None else which)[0])
    if which is not None:
        raise UsageError(f"init_from={path} is one checkpoint already. Drop checkpoint=, or name the run's folder.")
    return path


def open_weights(
    path: str, trusted: Sequence[str], chosen: Mapping[str, Any], key: str = "init_from"
) -> "NativeCheckpoint | RslRlCheckpoint":
    """Open a checkpoint of either library.

    `trusted` are the modules that the user has named, and `chosen` the policy's settings so far.
    """
    if not Path(path).is_file():
        raise UsageError(f"{key}={path} does not exist. Name a run, its checkpoint, or rsl_rl's model_<n>.pt.")
    checkpoint = read_checkpoint(Path(path))
    if checkpoint is None:
        from isaac_collect.interop.rsl_rl_checkpoint import RslRlCheckpoint

        return RslRlCheckpoint(path, chosen, key)
    run = run_of(path)
    if run:
        config = run.read_config()
        folder = run.path
    else:
        config = {"policy": checkpoint["policy_settings"]}
        folder = Path(path).parent
    trust.check_networks(checkpoint, config, folder, list(trusted))
    return NativeCheckpoint(path, with_learners_renamed(checkpoint, config))


def load_base_run(
    config: TrainConfig, policy: ActorCritic, teacher: ActorCritic | None, env: Env, dataset: ResetDataset | None
) -> "NativeCheckpoint | RslRlCheckpoint":
    """Load the weights that `init_from=` names, with their teacher, wrappers' state and added start states."""
    base = open_weights(str(config.init_from), [*config.imports, *trust.modules_of(config.policy)], config.policy)
    if teacher and config.teacher:
        copy = base.teacher_weights(config.teacher) if isinstance(base, NativeCheckpoint) else {}
        load_teacher(teacher, copy, config, env)
    base.check_env(env, {key[0] for key in policy.actor.inputs}, flatten(config.env))
    base.load_into(policy)
    base.load_into_env(env)
    if dataset is not None and isinstance(base, NativeCheckpoint):
        base.add_rows_to(dataset, config.resets.path)
    return base


def take_over(learners: dict[str, Algorithm], config: TrainConfig, base: Any, rank: int) -> None:
    """Give each learner what its counterpart in the base run has trained."""
    algorithm = learners[section_of(config.algorithm)]
    moments = base.optimizer_state()
    if moments:
        algorithm.load_moments(moments)
    states = base.learner_states() if isinstance(base, NativeCheckpoint) else {}
    for name, learner in learners.items():
        section = name
        if learner is algorithm:  # The base run's algorithm may be of another class, and so in another section.
            section = next(iter(states), name)
        learner.take_over(states.get(section, {}))
        if name in states:
            _load_user_entries(name, learner, base.user_entries(name, learner, rank))
    trained = ", ".join(name for name in learners if name in states)
    log.info("The weights are from %s%s.", config.init_from, f", with the state of {trained}" if trained else "")
    kept = _settings_in_common(config)
    if kept:
        log.info("As in that run: %s", " ".join(kept))


def _load_user_entries(name: str, learner: Algorithm, entries: dict[str, Any]) -> None:
    if not entries:
        return
    try:
        learner.load_state_dict(dict(learner.state_dict()) | entries)
    except (RuntimeError, KeyError) as error:
        raise UsageError(
            f"The base run's {name} does not fit this one. Keep the settings that shape it, or give its class "
            f"another name to start it anew.\n{error}"
        ) from error


def _settings_in_common(config: TrainConfig) -> list[str]:
    """Return the settings that define the objective, differ from the defaults, and are as in the base run."""
    run = run_of(str(config.init_from))
    before = flatten(run.read_config()) if run else {}
    defaults = flatten(TrainConfig().to_dict())
    sections = ("env", *keys_of(Scope.OBJECTIVE), *learner_settings(config))
    now = {key: value for key, value in flatten(config.to_dict()).items() if key[0] in sections}
    return [f"{dotted(key)}={x}" for key, x in now.items() if x != defaults.get(key) and x == before.get(key)]


def build_teacher(config: TrainConfig, env: Env, student: ActorCritic) -> ActorCritic:
    """Build the teacher's network. `load_teacher` brings its weights."""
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
    """Load the teacher's weights, from a run's `copy` if that fits, since the teacher's file may be gone."""
    if (
        isinstance(copy, Mapping)
        and all(map(torch.is_tensor, copy.values()))
        and load_if_shapes_match(teacher.actor, copy)
    ):
        return
    settings = config.teacher_policy
    weights = open_weights(str(config.teacher), [*config.imports, *trust.modules_of(settings)], settings, "teacher")
    weights.check_env(env, (), flatten(config.env))  # Its groups may have other names here.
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
    """Return the names of the env's observation terms in those groups."""
    names = map(dotted, env.spec.obs)
    return {name for name in names if any(f"{name}.".startswith(f"{group}.") for group in groups)}
