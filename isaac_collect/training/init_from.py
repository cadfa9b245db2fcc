"""`init_from=`: the weights that a new run starts from, ours or rsl_rl's."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from isaac_collect.compat.rsl_rl_checkpoint import RslRlCheckpoint
from isaac_collect.envs.base import Env
from isaac_collect.envs.spec import EnvSpec
from isaac_collect.errors import UsageError
from isaac_collect.policy.actor_critic import ActorCritic, complete_settings, resolve_groups
from isaac_collect.policy.network import NetworkConfig
from isaac_collect.tensors import dotted
from isaac_collect.training import trust
from isaac_collect.training.checkpoints import (
    Checkpoint,
    env_state,
    has_normalized_values,
    load_weights,
    optimizer_state,
    read_checkpoint,
)
from isaac_collect.training.run_folder import RunFolder

_CRITICS = ("critic.", "auxiliary_critic.")
_RANGE = ("distribution.range_scale", "distribution.range_offset")


class OurCheckpoint:
    """With the members of `RslRlCheckpoint`. A policy that had no critic gets a new one."""

    def __init__(self, path: str, checkpoint: Checkpoint) -> None:
        self.path, self._checkpoint = path, checkpoint
        self.clip_actions = checkpoint["deployment"].get("clip_actions")
        self.has_critic = checkpoint["policy_settings"].get("critic") is not False
        self._optimizer = optimizer_state(checkpoint) if self.has_critic else {}
        self.normalizes_value = has_normalized_values(checkpoint["policy"])
        has_decayed = next(iter(checkpoint["learner_settings"].values())).get("schedule") == "linear"
        self.learning_rate = float(self._optimizer["learning_rate"]) if self._optimizer and not has_decayed else None

    def policy_settings(self) -> dict[str, Any]:
        settings = complete_settings(self._checkpoint["policy_settings"])
        return settings if self.has_critic else settings | {"critic": None}

    def actors_settings(self) -> dict[str, Any]:
        """Without any that would reach a critic."""
        settings = complete_settings(self._checkpoint["policy_settings"])
        for_both = {name: settings.pop(name) for name in NetworkConfig.__dataclass_fields__}
        del settings["critic"]
        return settings | {"actor": for_both | (settings["actor"] or {}), "obs_groups": {"actor": self.actors_groups()}}

    def actors_groups(self) -> list[str]:
        """In the order in which it reads them."""
        spec = EnvSpec.from_plain(self._checkpoint["spec"], torch.device("cpu"))
        return resolve_groups(spec, self._checkpoint["policy_settings"].get("obs_groups") or {})["actor"]

    def order_of_terms(self) -> list[str]:
        """`actors_groups`, with a group of several terms spelt out, since another env may list them otherwise."""
        names = [dotted(key) for key, _, _ in self._checkpoint["spec"]["obs"]]
        return [name for group in self.actors_groups() for name in names if f"{name}.".startswith(f"{group}.")]

    def has_seen(self, group: str) -> bool:
        return any(key[0] == group for key, _, _ in self._checkpoint["spec"]["obs"])

    def load_into(self, policy: ActorCritic) -> None:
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
        return self._optimizer


def run_of(path: str) -> RunFolder | None:
    """The run that `path` is, or is a checkpoint of."""
    given = Path(path)
    folder = RunFolder(given if given.is_dir() else given.parent.parent)
    return folder if given.is_dir() or (given.parent == folder.checkpoint_dir and folder.config_path.exists()) else None


def checkpoint_file(path: str, which: str | int | None) -> str:
    if Path(path).is_dir():
        return str(RunFolder(path).find("latest" if which is None else which)[0])
    if which is not None:
        raise UsageError(f"init_from={path} is one checkpoint already. Drop checkpoint=, or name the run's folder.")
    return path


def open_weights(
    path: str, trusted: Sequence[str], chosen: Mapping[str, Any], key: str = "init_from"
) -> OurCheckpoint | RslRlCheckpoint:
    """`trusted` are the modules that the user has named, and `chosen` the policy's settings so far."""
    if not Path(path).is_file():
        raise UsageError(f"{key}={path} does not exist. Name a run, its checkpoint, or rsl_rl's model_<n>.pt.")
    if (checkpoint := read_checkpoint(Path(path))) is None:
        return RslRlCheckpoint(path, chosen, key)
    run = run_of(path)
    config = run.read_config() if run else {"policy": checkpoint["policy_settings"]}
    trust.check_networks(checkpoint, config, run.path if run else Path(path).parent, list(trusted))
    return OurCheckpoint(path, checkpoint)
