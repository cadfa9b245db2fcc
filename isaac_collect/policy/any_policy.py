"""Adapts other kinds of policy to the collector: a function or module, a TensorDictModule, or random actions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.envs.base import Env
from isaac_collect.envs.spec import EnvSpec
from isaac_collect.graphs.executor import uncompiled
from isaac_collect.graphs.journal import undone
from isaac_collect.graphs.rules import unfused
from isaac_collect.policy.action_network import ActionNetwork, ChosenActions, num_rows, without_argument_checks
from isaac_collect.policy.actor_critic import DEFAULT_ACTOR_GROUPS, Policy, is_policy
from isaac_collect.policy.network import Network
from isaac_collect.policy.tensordict_network import IS_INIT, TensorDictNetwork
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Key, Leaves, flatten, nest


def as_policy(policy: Any, env: Env, deterministic: bool = False, held_out: Tensor | None = None) -> Policy:
    """Returns any accepted form of policy as a `Policy`. A trial call checks it, and is then undone.

    The envs in the mask `held_out` act deterministically.
    """
    if is_policy(policy):
        return policy
    spec = env.spec
    example_obs = {key: field.zeros(env.num_envs, device=env.device) for key, field in spec.obs.items()}
    if policy is None:
        if deterministic or held_out is not None:
            raise UsageError("Random actions have no deterministic form. Pass a policy in place of None.")
        return _ActorOnly(spec, _RandomNetwork(spec))
    if isinstance(policy, type | Network) or not callable(policy):
        raise UsageError(
            f"The policy cannot be a {type(policy).__name__}. Pass the env, and then an ic.ActorCritic, a "
            "TensorDictModule, a module or function from observations to actions, or None for random actions."
        )
    with torch.no_grad(), unfused(), uncompiled(), undone(spec.device):
        if not (hasattr(policy, "in_keys") and hasattr(policy, "out_keys")):
            try:
                return _ActorOnly(spec, _FunctionNetwork(policy, spec, example_obs))
            except Exception:
                policy = _OnATensorDict.if_it_takes_one(policy, spec, example_obs)
                if policy is None:
                    raise
        return _ActorOnly(spec, TensorDictNetwork(policy, spec, example_obs, deterministic, held_out))


class _OnATensorDict(nn.Module):
    """Gives a callable that takes a TensorDict the keys of a `TensorDictModule`."""

    def __init__(self, function: Callable[[TensorDict], Any], in_keys: list[Key]) -> None:
        super().__init__()
        self.function = function
        self.in_keys = in_keys
        self.out_keys: list[Key] = []

    @classmethod
    def if_it_takes_one(cls, function: Any, spec: EnvSpec, obs: Leaves) -> "_OnATensorDict | None":
        n = num_rows(obs)
        inputs = obs | {IS_INIT: torch.ones(n, 1, dtype=torch.bool, device=spec.device)}
        module = cls(function, list(inputs))
        try:
            module.out_keys = [key for key in flatten(module(TensorDict(nest(inputs), [n]))) if key not in inputs]
        except Exception:
            return None
        return module if ("action",) in module.out_keys else None

    def forward(self, data: TensorDict) -> TensorDict:
        result = self.function(data)
        return data if result is None else data.update(result)


class _ActorOnly(nn.Module):
    """A `Policy` without a critic or a normaliser."""

    version: Tensor  # how many updates it has had

    def __init__(self, spec: EnvSpec, actor: Network) -> None:
        super().__init__()
        self.spec = spec
        self.actor = actor
        self.critic: Any = None
        self.register_buffer("version", torch.zeros((), dtype=torch.int64, device=spec.device))

    def update_normalizer(self, batch: TensorDict, distributed: bool = False) -> None:
        pass


class _RandomActions(ChosenActions):
    """Random actions: uniform over a bounded space, and normal where it has no bounds."""

    def __init__(self, spec: EnvSpec) -> None:
        space: Any = spec.action_space
        if isinstance(space, Box):
            low = space.low.astype(np.float64)
            width = space.high - low
        else:
            low = space.start
            width = space.n if isinstance(space, Discrete) else space.nvec
        self._low = torch.tensor(low, dtype=torch.float32, device=spec.device)
        self._width = torch.tensor(width, dtype=torch.float32, device=spec.device)
        self._is_discrete = not isinstance(space, Box)
        self.size = self._low.numel()

    def fill_noise(self, noise: Tensor, generator: torch.Generator) -> None:
        noise.uniform_(1e-7, 1 - 1e-6, generator=generator)  # away from 0 and 1, where erfinv is infinite

    def sample(self, actions: Any, noise: Tensor) -> Tensor:
        share = noise.view(len(noise), *self._low.shape)
        if self._is_discrete:
            return self._low + (self._width * share).floor()
        normal = 2**0.5 * (2 * share - 1).erfinv()  # the inverse of the normal CDF
        return torch.where(self._width.isfinite(), self._low + self._width * share, normal)


class _RandomNetwork(ActionNetwork):
    """A network that reads nothing, and leaves the choice to `_RandomActions`."""

    has_user_code = False

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__(spec, [], _RandomActions(spec))

    def act(self, obs: Leaves, memory: Leaves) -> tuple[Any, Leaves, Leaves]:
        return None, memory, {}


class _FunctionNetwork(ActionNetwork):
    """Runs a function or module from the actor's observation group to actions."""

    def __init__(self, function: Callable[[Any], Tensor], spec: EnvSpec, example_obs: Leaves) -> None:
        group = next((name for name in DEFAULT_ACTOR_GROUPS if name in spec.groups), None)
        if group is None:
            raise UsageError(
                f"A plain policy gets the observation group 'policy', and the env has only {spec.groups}. Name what "
                "it reads with TensorDictModule(policy, in_keys=[...], out_keys=['action'])."
            )
        super().__init__(spec, [key for key in spec.obs if key[0] == group], ChosenActions())
        self.function = function
        self._group = group
        self.act(example_obs, {})

    def act(self, obs: Leaves, memory: Leaves) -> tuple[Any, Leaves, Leaves]:
        group = nest({key: obs[key] for key in self.inputs})[self._group]  # a dict, if it has several terms
        with without_argument_checks():
            action = self._as_action(self.function(group), num_rows(obs))
        return action, memory, {}
