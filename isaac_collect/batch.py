"""The batch layout: the one description from which the collector's buffers and the fake batch both come.

A batch is a TensorDict, but only on the public surface. TensorDicts are slow to use on every step, so the code inside
works on dicts keyed by tuples (`Leaves`) that share the batch's tensors.

The fake batch has a real batch's keys and shapes, but no collected data. Learners are built from it. In shapes, N is
the number of envs, and T the steps of a rollout. A network's "memory" is its recurrent hidden state.
"""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from isaac_collect.envs.base import Env
from isaac_collect.envs.spec import EnvSpec, Field
from isaac_collect.policy.actor_critic import Policy
from isaac_collect.policy.past_weights import Acted, memory_after_each_step
from isaac_collect.policy.tensordict_network import NEXT_MEMORY, ONE_HOT_ACTION
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Key, Leaves, below, flatten, nest, select

_NUMBER = Field((), torch.float32)
_FLAG = Field((), torch.bool)
_INDEX = Field((), torch.int64)
# The keys of the critic's values for each reward group
GROUP_VALUES = (("group_value",), ("next_group_value",))
_OBSERVATIONS = ("obs", "next_obs")
# The entries that have another name or shape in TorchRL
_CONVERTED: tuple[str, ...] = (
    *_OBSERVATIONS,
    *ONE_HOT_ACTION,
    "action",
    "reward",
    "terminated",
    "truncated",
    "is_init",
    "valid",
)
_CONVERTED += (NEXT_MEMORY,)


@dataclass(frozen=True)
class Layout:
    """The keys, shapes and dtypes of a batch."""

    num_envs: int
    num_steps: int
    device: torch.device
    per_step: dict[Key, Field]  # under "steps", [N, T, ...]
    per_env: dict[Key, Field]  # [N, ...]

    @classmethod
    def describe(
        cls,
        spec: EnvSpec,
        policy: Policy,
        num_envs: int,
        num_steps: int,
        *,
        next_obs: bool,
        traj_ids: bool,
        reset_rows: bool,
    ) -> "Layout":
        """Returns the layout of the batches that `policy` collects from an env with this `spec`.

        Each flag adds a per-step entry: `next_obs`, `traj_id`, and `reset_row`, which is a row of the reset dataset.
        """
        distribution = policy.actor.distribution
        per_step = _with_prefix("obs", spec.obs) | {("action",): spec.action, **policy.actor.stored_outputs()}
        if distribution.width:
            per_step["log_prob",] = _NUMBER
        per_step["reward",] = _NUMBER
        if policy.critic is not None:
            per_step["value",] = _NUMBER
            per_step["next_value",] = _NUMBER
        for name in ("terminated", "truncated", "is_init", "valid"):
            per_step[name,] = _FLAG
        if policy.critic is not None and spec.reward_groups:
            per_step |= dict.fromkeys(GROUP_VALUES, Field((len(spec.reward_groups),), torch.float32))
        if next_obs:
            per_step |= _with_prefix("next_obs", spec.obs)
        if traj_ids:
            per_step["traj_id",] = _INDEX
        if reset_rows:
            per_step["reset_row",] = _INDEX

        per_env = _with_prefix("last_obs", spec.obs) | {("policy_version",): _INDEX}
        for role in ("actor", "critic"):
            network = getattr(policy, role)
            if network is None:
                continue
            for key, value in network.fresh_memory(1).items():
                per_env["memory", role, *key] = Field(tuple(value.shape[1:]), value.dtype)
        std = distribution.shared_std()
        if std is not None:
            per_env["action_std",] = Field(tuple(std.shape), torch.float32)
        return cls(num_envs, num_steps, spec.device, per_step, per_env)

    def for_envs(self, num_envs: int, reset_rows: bool) -> "Layout":
        """Returns this layout for another env count. It keeps `reset_row` only with `reset_rows`."""
        per_step = {key: field for key, field in self.per_step.items() if reset_rows or key != ("reset_row",)}
        return dataclasses.replace(self, num_envs=num_envs, per_step=per_step)

    def part_of(self, larger: TensorDict) -> TensorDict:
        """Returns a batch of this layout, as views of the first `num_envs` envs of `larger`."""
        if len(larger) == self.num_envs:
            return larger
        batch = larger[: self.num_envs]
        if ("reset_row",) in self.per_step:
            return batch
        return batch.exclude(("steps", "reset_row"))

    def zeros(self, hollow: bool = False) -> TensorDict:
        """Returns a new zero-filled batch.

        With `hollow`, observations take almost no memory: each is one row, expanded to [N, T, ...].
        """
        n = self.num_envs
        t = self.num_steps
        device = self.device

        def step_zeros(key: Key, field: Field) -> torch.Tensor:
            if hollow and key[0] in _OBSERVATIONS:
                return field.zeros(1, 1, device=device).expand(n, t, *field.shape)
            return field.zeros(n, t, device=device)

        steps = nest({key: step_zeros(key, field) for key, field in self.per_step.items()})
        rest = nest({key: field.zeros(n, device=device) for key, field in self.per_env.items()})
        rest["memory"] = {"actor": {}, "critic": {}} | rest.get("memory", {})
        batch = TensorDict({"steps": TensorDict(steps, [n, t], device), **rest}, [n], device)
        batch["steps"].names = [None, "time"]  # Afterwards: older tensordict clears the names of what it takes in.
        return batch


def _with_prefix(name: str, fields: dict[Key, Field]) -> dict[Key, Field]:
    return {(name, *key): field for key, field in fields.items()}


@dataclass(frozen=True)
class Source:
    """What a learner must know beyond the shapes. A collector's fake batch carries it."""

    env: Env | None = None
    # The real batch's observation tensors, which CUDA graphs read in place
    observations: Leaves = dataclasses.field(default_factory=dict)
    # A learner calls this with the observations that it reads. The collector then treats NaN in them as it does in
    # the policy's inputs.
    guard: Callable[[Iterable[Key]], None] = lambda keys: None
    # True if later batches may have `next_obs`: final_obs="auto" leaves "early" once the rewards of time-outs matter.
    may_gain_next_obs: bool = False
    # The policy as it acted. Only the real batch of a TorchRL policy with compact memory has it.
    acted: Acted | None = None

    def __reduce__(self) -> tuple:
        """A copy of a fake batch does not bring a simulator along."""
        return Source, ()


def observations_in(batch: TensorDict) -> Leaves:
    """Returns the batch's per-step observations, under their full keys."""
    return {key: x for key, x in flatten(batch).items() if key[0] == "steps" and key[1] in _OBSERVATIONS}


def source_of(fake: TensorDict) -> Source:
    """Returns the `Source` that a batch carries, or an empty one."""
    return vars(fake).get("_source", Source())


def check_batch(batch: Any) -> None:
    if not isinstance(batch, TensorDictBase) or batch.batch_dims != 1 or "steps" not in batch.keys():  # noqa: SIM118
        raise UsageError("Expected a batch from collector.collect() or collector.fake_tensordict(): a TensorDict [N].")


def attach_batch_source(batch: TensorDict, source: Source) -> TensorDict:
    """Makes the batch carry `source`, and returns the batch."""
    vars(batch)["_source"] = source
    return batch


def to_torchrl(batch: TensorDict) -> TensorDict:
    """Returns the whole batch in TorchRL's [N, T] layout. It shares memory: clone the result to keep it.

    "next" has observations only with final_obs="all". The hidden states of a TorchRL policy are those that acted.
    Unless they are stored, they take a forward pass with the weights of that rollout.
    """
    check_batch(batch)
    steps = batch["steps"]

    def columns(*names: str) -> Leaves:
        return {(name,): steps[name].unsqueeze(-1) for name in names}

    next_entries = columns("reward", "terminated", "truncated")
    next_entries["done",] = next_entries["terminated",] | next_entries["truncated",]
    next_entries["is_init",] = torch.zeros_like(next_entries["done",])
    entries = columns("is_init", "valid")
    all_false = next_entries["is_init",]
    entries |= {(name,): all_false.clone() for name in ("done", "terminated", "truncated")}
    entries["collector", "mask"] = steps["valid"]
    entries["collector", "policy_version"] = _expand_over_time(batch["policy_version"], steps)
    entries["action",] = steps.get(ONE_HOT_ACTION, steps["action"])
    if "traj_id" in steps:
        entries["collector", "traj_ids"] = steps["traj_id"]
    if "log_prob" in steps:
        entries["action_log_prob",] = steps["log_prob"]
    if "next_value" in steps:
        entries["state_value",] = steps["value"].unsqueeze(-1)
        next_entries["state_value",] = steps["next_value"].unsqueeze(-1)
    entries |= {key: x for key, x in flatten(steps).items() if key[0] not in _CONVERTED}

    obs = flatten(steps["obs"])
    reserved = {key[0] for key in (*entries, *next_entries, ("next",))}
    clash = reserved & {key[0] for key in obs}
    if clash:
        raise UsageError(f"TorchRL reserves the name of the observation group {clash.pop()!r}. Rename the group.")
    before, after = _hidden_states(batch)
    next_entries |= flatten(steps.get("next_obs", {})) | after
    entries |= obs | before | {("next", *key): x for key, x in next_entries.items()}
    return TensorDict(nest(entries), steps.batch_size, steps.device, names=[None, "time"])


def _expand_over_time(x: Tensor, steps: TensorDict) -> Tensor:
    """Returns x [N, ...] as a view [N, T, ...]."""
    return x.unsqueeze(1).expand(*steps.shape, *x.shape[1:])


def _hidden_states(batch: TensorDict) -> tuple[Leaves, Leaves]:
    """Returns the hidden states [N, T, ...] before and after each step.

    For the built-in networks, every step has the rollout's first state, as an extra loss sees it.
    """
    steps = batch["steps"]
    memory = flatten(batch.get("memory", {}))
    if ("actor", "is_init") not in memory:  # A TorchRL policy's memory always has it.
        return {("memory", *key): _expand_over_time(x, steps) for key, x in memory.items()}, {}
    # What the policy carries outside "next" is among the steps already, as TorchRL has it.
    written = flatten(steps)
    first = {key: x for key, x in below(memory, "actor").items() if key not in written}
    after = below(written, NEXT_MEMORY)
    if first and not after:
        after = memory_after_each_step(batch, source_of(batch).acted)
    before = {}
    for key, x in first.items():
        shifted = torch.cat([x.unsqueeze(1), after[key][:, :-1]], 1)
        before[key] = select(steps["is_init"], torch.zeros_like(shifted), shifted)
    return before, after
