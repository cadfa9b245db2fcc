"""The batch layout: the one description from which the collector's buffers and the fake batch both come."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from isaac_collect.envs.base import Env
from isaac_collect.envs.spec import EnvSpec, Field
from isaac_collect.errors import UsageError
from isaac_collect.tensors import Key, Leaves, flatten, nest

_NUMBER = Field((), torch.float32)
_FLAG = Field((), torch.bool)
_INDEX = Field((), torch.int64)
_OBSERVATIONS = ("obs", "next_obs")


@dataclass(frozen=True)
class Layout:
    num_envs: int
    num_steps: int
    device: torch.device
    per_step: dict[Key, Field]  # under "steps", [N, T, ...]
    per_env: dict[Key, Field]  # [N, ...]

    @classmethod
    def describe(
        cls,
        spec: EnvSpec,
        policy: Any,
        num_envs: int,
        num_steps: int,
        *,
        next_obs: bool,
        traj_ids: bool,
        reset_rows: bool,
    ) -> "Layout":
        distribution = policy.actor.distribution
        values = () if policy.critic is None else ("value", "next_value")
        per_step = _under("obs", spec.obs) | {
            ("action",): spec.action,
            ("action_params",): Field((distribution.width,), torch.float32),
            **{(name,): _NUMBER for name in ("log_prob", "reward", *values)},
            **{(name,): _FLAG for name in ("terminated", "truncated", "is_init", "valid")},
        }
        if next_obs:
            per_step |= _under("next_obs", spec.obs)
        if traj_ids:
            per_step["traj_id",] = _INDEX
        if reset_rows:
            per_step["reset_row",] = _INDEX
        per_env = _under("last_obs", spec.obs) | {("policy_version",): _INDEX}
        for role in ("actor", "critic"):
            network = getattr(policy, role)
            for key, value in ({} if network is None else network.fresh_memory(1)).items():
                per_env["memory", role, *key] = Field(tuple(value.shape[1:]), value.dtype)
        std = distribution.shared_std()
        if std is not None:
            per_env["action_std",] = Field(tuple(std.shape), torch.float32)
        return cls(num_envs, num_steps, spec.device, per_step, per_env)

    def zeros(self, hollow: bool = False) -> TensorDict:
        """With `hollow`, all steps of an observation are views of one."""
        n = self.num_envs
        t = self.num_steps
        device = self.device

        def per_step(key: Key, field: Field) -> torch.Tensor:
            if hollow and key[0] in _OBSERVATIONS:
                return field.zeros(1, 1, device=device).expand(n, t, *field.shape)
            return field.zeros(n, t, device=device)

        steps = nest({key: per_step(key, field) for key, field in self.per_step.items()})
        rest = nest({key: field.zeros(n, device=device) for key, field in self.per_env.items()})
        rest["memory"] = {"actor": {}, "critic": {}} | rest.get("memory", {})
        batch = TensorDict({"steps": TensorDict(steps, [n, t], device), **rest}, [n], device)
        batch["steps"].names = [None, "time"]  # Afterwards: older tensordict clears the names of what it takes in.
        return batch


def _under(name: str, fields: dict[Key, Field]) -> dict[Key, Field]:
    return {(name, *key): field for key, field in fields.items()}


@dataclass(frozen=True)
class Source:
    """What a learner must know beyond the shapes. A collector's fake batch carries it."""

    env: Env | None = None
    observations: Leaves = dataclasses.field(default_factory=dict)  # the real batch's, for graphs to read in place
    guard: Callable[[Iterable[Key]], None] = lambda keys: None  # has NaN in these groups treated as in the policy's

    def __reduce__(self) -> tuple:
        """A copy of a fake batch does not bring a simulator along."""
        return Source, ()


def standing_for(fake: TensorDict, real: TensorDict, env: Env, guard: Callable[[Iterable[Key]], None]) -> TensorDict:
    observations = {key: x for key, x in flatten(real).items() if key[0] == "steps" and key[1] in _OBSERVATIONS}
    vars(fake)["_source"] = Source(env, observations, guard)
    return fake


def source_of(fake: TensorDict) -> Source:
    return vars(fake).get("_source", Source())


def check_batch(batch: Any) -> None:
    if not isinstance(batch, TensorDictBase) or batch.batch_dims != 1 or "steps" not in batch.keys():  # noqa: SIM118
        raise UsageError("Expected a batch from collector.collect() or collector.fake_tensordict(): a TensorDict [N].")


def to_torchrl(batch: TensorDict) -> TensorDict:
    """The batch in TorchRL's [N, T] layout. It shares memory with `batch`: clone it to keep it."""
    check_batch(batch)
    steps = batch["steps"]
    if "next_obs" not in steps:
        raise UsageError('TorchRL needs every step\'s next observation. Build the collector with final_obs="all".')

    def columns(names: Iterable[str]) -> dict[str, torch.Tensor]:
        return {name: steps[name].unsqueeze(-1) for name in names}

    following = columns(("reward", "terminated", "truncated"))
    following["done"] = following["terminated"] | following["truncated"]
    following["is_init"] = torch.zeros_like(following["done"])
    top: dict[str, Any] = columns(("is_init", "valid")) | {
        name: following["is_init"].clone() for name in ("done", "terminated", "truncated")
    }
    top |= {"action": steps["action"], "action_log_prob": steps["log_prob"]}
    if "value" in steps:
        top["state_value"] = steps["value"].unsqueeze(-1)
        following["state_value"] = steps["next_value"].unsqueeze(-1)
    top["next"] = following | dict(steps["next_obs"].items())
    top["collector"] = {"mask": steps["valid"]} | ({"traj_ids": steps["traj_id"]} if "traj_id" in steps else {})
    clash = (top.keys() | following.keys()) & set(steps["obs"].keys())
    if clash:
        raise UsageError(f"TorchRL reserves the name of the observation group {clash.pop()!r}. Rename the group.")
    return TensorDict(top | dict(steps["obs"].items()), steps.batch_size, steps.device, names=[None, "time"])
