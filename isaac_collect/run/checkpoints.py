"""What a checkpoint holds, how its file is read, and how a policy is loaded from it.

A section is the key of one learner's settings and state, such as `ppo`. The score is the name of the metric that picks
best.pt. The yardstick holds the settings that this metric depends on: returns compare only under the same one.
"""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor

from isaac_collect.envs.spec import EnvSpec
from isaac_collect.learn.optimizer import FlatOptimizer
from isaac_collect.policy.actor_critic import (
    ActorCritic,
    from_stored,
    keys_named,
    networks_of,
    resolve_groups,
    trained_networks_of,
)
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.run.migrations import migrated_checkpoint, saved_score, saved_yardstick
from isaac_collect.utils.devices import is_system_error, reading
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import dotted, flatten

FORMAT = 2  # of a run folder, its config and its checkpoints
_MAP_ABOVE_BYTES = 64 * 2**20  # A larger checkpoint is memory-mapped.


class RankState(TypedDict):
    """The part of a checkpoint in which ranks differ."""

    collector: dict[str, Any]
    learners: dict[str, dict[str, Any]]  # by section, each learner's `per_rank_keys`
    rng: Any  # the global random streams


class Checkpoint(TypedDict):
    """The content of a checkpoint's file. Its dicts by section have the algorithm's first."""

    format: NotRequired[int]  # added when the file is written
    version: str  # of isaac_collect
    iteration: int
    progress: dict[str, Any]  # steps, seconds, the best return and its yardstick, and the recent episodes
    spec: dict[str, Any]  # from `EnvSpec.to_plain`
    policy_settings: dict[str, Any]
    policy: dict[str, Any]  # its state_dict
    learner_settings: dict[str, dict[str, Any]]  # by section
    learners: dict[str, dict[str, Any]]  # by section, each state_dict without its replay memory
    stock_keys: dict[str, list[str]]  # by section, the keys of that state which a stock class wrote
    teacher: dict[str, Any] | None  # the state_dict of the teacher's actor
    ranks: list[RankState]
    deployment: dict[str, Any]  # what an export needs from the env


def check_format(found: Any, path: Path) -> None:
    if not isinstance(found, int) or found > FORMAT:
        raise UsageError(f"{path} has format {found}, and this release reads up to {FORMAT}. Upgrade isaac_collect.")


def is_whole(path: Path) -> bool:
    """Return whether the file's checksums are right. torch.load does not check them."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception as error:  # Damage takes many forms.
        if is_system_error(error):
            raise
        return False


def read_checkpoint(path: Path) -> Checkpoint | None:
    """Return the checkpoint in the current format, or None if the file is damaged or another library's."""
    with reading(path):
        if not is_whole(path):
            return None
        # Mapped, a replay buffer costs nothing until it is used. Windows could not rotate such a file out.
        is_mapped = path.stat().st_size > _MAP_ABOVE_BYTES and os.name != "nt"
        try:
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=is_mapped)
        except Exception as error:
            if is_system_error(error):
                raise
            return None
    if not isinstance(checkpoint, dict) or "format" not in checkpoint:
        return None
    check_format(checkpoint["format"], path)
    return migrated_checkpoint(checkpoint)


def scored_settings(config: Mapping[str, Any]) -> str:
    """Return, as text, the settings of a run on which an episode's return depends."""
    validation = config.get("validation") or {}
    start_states = config["resets"]["path"], validation.get("path"), validation.get("fraction")
    return repr([sorted(flatten(config["env"]).items()), config.get("presets", []), *start_states])


def has_comparable_score(checkpoint: Checkpoint, score: str, yardstick: Mapping[str, str]) -> bool:
    """Return whether the checkpoint's returns can be compared with those under this score and yardstick."""
    saved = saved_yardstick(checkpoint)
    return saved_score(checkpoint) == score and all(yardstick[part] == saved[part] for part in saved)


def env_state(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the saved state of the first rank's env."""
    return checkpoint["ranks"][0]["collector"]["env"]


def add_rows_of_ranks(checkpoint: Checkpoint, dataset: ResetDataset, first: int = 0) -> None:
    """Add the start states that the saved ranks from `first` on had added to their datasets during training.

    The saved ranks are dealt out over the present ones.
    """
    rank, world_size = dataset.shard
    for saved in checkpoint["ranks"][first + rank :: world_size]:
        sampler = saved["collector"]["sampler"] or {}
        if "changes" in sampler:
            dataset.add_saved_rows(sampler["changes"])


def with_reward_groups_of(policy: ActorCritic, checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with the critics' outputs in the order of the policy's reward groups.

    A new group's output is untrained. The optimizer's moments are reordered in place.
    """
    before = EnvSpec.from_plain(checkpoint["spec"], torch.device("cpu")).reward_groups
    now = policy.spec.reward_groups
    if before == now or not (before and now) or policy.critic is None:
        return checkpoint

    def by_group(saved: Tensor, fresh: Tensor) -> Tensor:
        rows = dict(zip(now, fresh.cpu())) | dict(zip(before, saved))
        return torch.stack([rows[name] for name in now])

    critics: list[Any] = [network for role, network in trained_networks_of(policy).items() if role != "actor"]
    last_layers = [critic.mlp[-1] for critic in critics]
    output_parameters = {parameter for layer in last_layers for parameter in layer.parameters()}
    fresh = {
        name: x.detach()
        for name, x in policy.named_parameters()
        if x in output_parameters and name in checkpoint["policy"]
    }
    weights = checkpoint["policy"] | {name: by_group(checkpoint["policy"][name], x) for name, x in fresh.items()}
    optimizer = optimizer_state(checkpoint)
    for key in ("exp_avg", "exp_avg_sq"):
        moments = optimizer.get(key, {})
        for name in fresh.keys() & moments.keys():  # A new group takes the others' mean, so that its steps are usual.
            moments[name] = by_group(moments[name], moments[name].mean(0).expand_as(fresh[name]))
    return checkpoint | {"policy": weights}


def has_normalized_values(policy_state: dict[str, Any]) -> bool:
    return "critic.value_normalizer.mean" in policy_state


def optimizer_state(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the state of the algorithm's `FlatOptimizer`. It is empty if a user's algorithm has another optimizer."""
    state = next(iter(checkpoint["learners"].values())).get("optimizer")
    if isinstance(state, dict) and "kind" in state:  # A torch optimizer's state has no such key.
        return state
    return {}


def named_optimizer_state(checkpoint: Checkpoint, policy: ActorCritic) -> dict[str, Any]:
    """Return the optimizer's state with an entry for each of the policy's parameters, whatever the format."""
    state = optimizer_state(checkpoint)
    optimizer = FlatOptimizer(policy, state.get("kind", "adam"), float(state.get("learning_rate", 1e-3)), None)
    if state:
        optimizer.load_moments(state)
    return optimizer.state_dict()


def policy_from(checkpoint: Checkpoint, device: torch.device) -> ActorCritic:
    """Rebuild the checkpoint's policy in eval mode, without drawing from the global random stream."""
    with torch.random.fork_rng(devices=[]):
        policy = from_stored(EnvSpec.from_plain(checkpoint["spec"], device), checkpoint["policy_settings"])
    load_weights(policy, checkpoint)
    policy.deployment = checkpoint["deployment"] | {"iteration": checkpoint["iteration"]}
    return policy.eval()


def load_weights(policy: ActorCritic, checkpoint: Checkpoint, fix: str = "Drop the env.* change") -> None:
    """Load the checkpoint's weights into the policy. `fix` is the advice for when the env's shapes differ."""
    before = checkpoint["spec"]
    now = policy.spec.to_plain()
    try:
        policy.load_state_dict(checkpoint["policy"])
    except RuntimeError as error:
        for part in ("obs", "action"):
            if before[part] != now[part]:
                raise UsageError(
                    f"The run's policy does not fit this env: its {part} was {before[part]}, and is now "
                    f"{now[part]}. {fix}, or start a new run."
                ) from error
        raise UsageError(
            "The run's weights do not fit the policy's network as it is set or written now. "
            f"Restore the network's code and its policy.* settings, or start a new run.\n{error}"
        ) from error
    _check_order_of_inputs(policy, checkpoint)


def _check_order_of_inputs(policy: ActorCritic, checkpoint: Checkpoint) -> None:
    """Refuse the same terms in another order, which would fit the weights and mean something else."""
    spec = EnvSpec.from_plain(checkpoint["spec"], torch.device("cpu"))
    groups = resolve_groups(spec, checkpoint["policy_settings"].get("obs_groups") or {})
    for role in networks_of(policy):
        before = list(map(dotted, keys_named(spec, groups[role])))
        now = list(map(dotted, policy.keys_of(role)))
        if before != now and sorted(before) == sorted(now):
            raise UsageError(
                f"The run's {role} has learned from {before} in that order, and would now read {now}. Start from it "
                f"with init_from= and policy.obs_groups.{role}=[{','.join(before)}]."
            )
