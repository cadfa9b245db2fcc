"""What the collector and the learners ask of a policy. `ActorCritic` is one."""

from collections.abc import Iterable
from typing import Any, Protocol

from gymnasium.spaces import Box
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.envs.spec import EnvSpec, Field
from isaac_collect.errors import UsageError
from isaac_collect.policy.network import Network
from isaac_collect.tensors import Key, dotted

ROLES = ("actor", "critic")


class Policy(Protocol):
    spec: EnvSpec
    actor: Network
    critic: Any  # a Network, or None: the batch then has no values
    version: Tensor  # how many updates it has had

    def update_normalizer(self, batch: TensorDict, distributed: bool = False) -> None: ...


def networks_of(policy: Policy) -> dict[str, Network]:
    return {role: getattr(policy, role) for role in ROLES if getattr(policy, role) is not None}


def with_auxiliary(policy: Policy) -> dict[str, Network]:
    """The networks that learn. An auxiliary critic takes no part in collection."""
    auxiliary = getattr(policy, "auxiliary_critic", None)
    return networks_of(policy) | ({} if auxiliary is None else {"auxiliary_critic": auxiliary})


def inputs_of(policy: Policy) -> dict[Key, Field]:
    return {key: field for network in networks_of(policy).values() for key, field in network.inputs.items()}


def must_be_finite(networks: Iterable[Network]) -> list[Key]:
    """What these networks read, but for the groups in which each of their readers gives NaN a meaning."""
    return list({key: None for network in networks for key in network.inputs if key not in network.takes_nan})


def is_policy(candidate: object) -> bool:
    has_members = all(hasattr(candidate, name) for name in Policy.__annotations__)
    return has_members and isinstance(getattr(candidate, "actor", None), Network)


def check_inputs(inputs: dict[Key, Field], spec: EnvSpec, reader: str) -> None:
    for key, field in inputs.items():
        if key not in spec.obs or spec.obs[key].shape != field.shape:
            has = {dotted(k): list(f.shape) for k, f in spec.obs.items()}
            raise UsageError(
                f"The {reader} reads the group {dotted(key)!r} with shape {list(field.shape)}, and the env has "
                f"{has}. Use the env, with the options, that the {reader} was built for."
            )


def check_fits(policy: Policy, spec: EnvSpec) -> None:
    check_inputs(inputs_of(policy), spec, "policy")
    ours, theirs = policy.spec.action_space, spec.action_space
    if policy.spec.action != spec.action or (not isinstance(ours, Box) and ours != theirs):
        raise UsageError(f"The policy acts in {ours}, and the env in {theirs}. Build the policy for this env.")
    if policy.version.device != spec.device:
        raise UsageError(f"The policy is on {policy.version.device}. Move it to the env: policy.to('{spec.device}').")
