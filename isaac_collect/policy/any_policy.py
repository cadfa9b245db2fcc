"""Adapts other kinds of policy to the collector: a function or module, a TensorDictModule, or random actions."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from tensordict import TensorDict
from tensordict.nn import InteractionType, TensorDictModuleBase, set_interaction_type
from torch import Tensor, nn

from isaac_collect.envs.base import Env
from isaac_collect.envs.spec import EnvSpec, Field
from isaac_collect.graphs.journal import undone
from isaac_collect.graphs.rules import unfused
from isaac_collect.policy.actor_critic import DEFAULT_ACTOR_GROUPS, Policy, is_policy
from isaac_collect.policy.exploration import record_exploring_parts, without_exploration
from isaac_collect.policy.inputs import InputSpec
from isaac_collect.policy.network import Network
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.imports import import_named
from isaac_collect.utils.rng import forked_rng
from isaac_collect.utils.tensors import Key, Leaves, dotted, flatten, nest

ONE_HOT_ACTION = ("one_hot_action",)  # where the batch keeps a one-hot action; `action` holds its index
_IS_INIT = ("is_init",)
_LOG_PROBS = (("action_log_prob",), ("sample_log_prob",))  # TorchRL's names for our `log_prob`
_BATCH_ENTRIES = ("obs", "next_obs", "reward", "terminated", "truncated", "is_init", "valid", "traj_id", "reset_row")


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
    with torch.no_grad(), unfused(), undone(spec.device):
        if isinstance(policy, TensorDictModuleBase):
            return _ActorOnly(spec, TensorDictNetwork(policy, spec, example_obs, deterministic, held_out))
        return _ActorOnly(spec, _FunctionNetwork(policy, spec, example_obs))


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


class _ChosenActions:
    """A stand-in for the distribution of a policy that outputs its actions directly."""

    width = 0  # So the batch has no action_params.
    size = 0  # of the noise, as in `Distribution`

    def sample(self, actions: Tensor, noise: Tensor) -> Tensor:
        return actions

    def mode(self, actions: Tensor) -> Tensor:
        return actions

    def fill_noise(self, noise: Tensor, generator: torch.Generator) -> None:
        pass

    def shared_std(self) -> None:
        return None


class _RandomActions(_ChosenActions):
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


class _ActionNetwork(Network):
    """The base of networks whose output is the action, and not a distribution's parameters."""

    def __init__(self, spec: EnvSpec, keys: list[Key], distribution: Any) -> None:
        super().__init__(InputSpec({key: spec.obs[key] for key in keys}), False, distribution)
        self._spec = spec

    def fresh_memory(self, n: int) -> Leaves:
        return {}

    def forward(self, obs: Leaves, memory: Leaves | None = None) -> tuple[Any, Leaves]:
        actions, memory, _ = self.act(obs, memory or {})
        return actions, memory

    def _as_action(self, output: Any, n: int) -> Tensor:
        """Checks a policy's output, and returns it in the shape and dtype of the env's actions."""
        field = self._spec.action
        if not isinstance(output, Tensor):
            raise UsageError(f"The policy returned a {type(output).__name__}. Return the actions as one tensor.")
        has_one_number = math.prod(field.shape) == 1 and output.shape in ((n,), (n, 1))
        if output.shape != (n, *field.shape) and not has_one_number:
            raise UsageError(
                f"The policy returned actions of shape {list(output.shape)}, and the env's {self._spec.action_space} "
                f"takes {[n, *field.shape]}. Change the policy's last layer."
            )
        if output.is_floating_point() and not field.dtype.is_floating_point:
            raise UsageError(
                f"The policy returned {output.dtype}, and the env's {self._spec.action_space} takes whole numbers. "
                "Return the choice, such as logits.argmax(-1)."
            )
        if output.device != self._spec.device:
            raise UsageError(f"The policy's actions are on {output.device}. Move it to {self._spec.device}.")
        return output.reshape(n, *field.shape).to(field.dtype)


class _RandomNetwork(_ActionNetwork):
    """A network that reads nothing, and leaves the choice to `_RandomActions`."""

    has_user_code = False

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__(spec, [], _RandomActions(spec))

    def act(self, obs: Leaves, memory: Leaves) -> tuple[Any, Leaves, Leaves]:
        return None, memory, {}


class _FunctionNetwork(_ActionNetwork):
    """Runs a function or module from the actor's observation group to actions."""

    def __init__(self, function: Callable[[Any], Tensor], spec: EnvSpec, example_obs: Leaves) -> None:
        group = next((name for name in DEFAULT_ACTOR_GROUPS if name in spec.groups), None)
        if group is None:
            raise UsageError(
                f"A plain policy gets the observation group 'policy', and the env has only {spec.groups}. Name what "
                "it reads with TensorDictModule(policy, in_keys=[...], out_keys=['action'])."
            )
        super().__init__(spec, [key for key in spec.obs if key[0] == group], _ChosenActions())
        self.function = function
        self._group = group
        self.act(example_obs, {})

    def act(self, obs: Leaves, memory: Leaves) -> tuple[Any, Leaves, Leaves]:
        group = nest({key: obs[key] for key in self.inputs})[self._group]  # a dict, if it has several terms
        with _without_argument_checks():
            action = self._as_action(self.function(group), _batch_size(obs))
        return action, memory, {}


class TensorDictNetwork(_ActionNetwork):
    """Runs a `TensorDictModule`.

    The keys that it reads, and also writes under "next", are its memory. That starts at zero, as in TorchRL.
    """

    def __init__(
        self,
        module: TensorDictModuleBase,
        spec: EnvSpec,
        example_obs: Leaves,
        deterministic: bool,
        held_out: Tensor | None,
    ) -> None:
        in_keys = [_as_key(key) for key in module.in_keys]
        out_keys = [_as_key(key) for key in module.out_keys]
        if ("action",) not in out_keys:
            raise UsageError(f"The policy writes {list(map(dotted, out_keys))}. Give it the out key 'action'.")
        memory_keys = [key for key in in_keys if ("next", *key) in out_keys]
        obs_keys = [key for key in in_keys if key not in (*memory_keys, _IS_INIT, ("_",))]  # "_" is an unused key
        super().__init__(spec, [term for key in obs_keys for term in _terms_of(key, spec)], _ChosenActions())
        self.module = module
        self._without_host_reads: Callable[[], AbstractContextManager] = nullcontext
        if "torchrl.modules" in sys.modules:
            torchrl = import_named("isaac_collect.interop.torchrl")
            self._without_host_reads = partial(torchrl.without_host_reads, torchrl.squashing_parts(module), spec.device)
        self.recurrent = bool(memory_keys)
        self._reads_is_init = _IS_INIT in in_keys
        self._interaction = InteractionType.DETERMINISTIC if deterministic else InteractionType.RANDOM
        self._held_out = None if deterministic else held_out
        self._exploring_parts: list[nn.Module] = []
        self._memory_fields: dict[Key, Field] = {}
        self._output_keys = [key for key in out_keys if key[0] not in ("action", "next", "_") and key not in spec.obs]
        self._probe(memory_keys, example_obs)

    def _probe(self, memory_keys: list[Key], obs: Leaves) -> None:
        """Tries the module, to learn the shapes of its memory and outputs, and which of its parts explore."""
        for key in self._output_keys:
            if key[0] in (*_BATCH_ENTRIES, "action_params", "next_value"):
                raise UsageError(f"The policy writes {dotted(key)!r}, which is an entry of the batch. Rename that key.")
        n = _batch_size(obs)
        try:
            with record_exploring_parts() as exploring:
                first = self._call(obs, self.fresh_memory(n))
        except (KeyError, TypeError) as error:
            if not memory_keys:
                raise
            raise UsageError(
                f"The policy cannot start without {list(map(dotted, memory_keys))} ({error}). Have it take a missing "
                "memory for zeros, as TorchRL's LSTMModule does, so that we can learn its shape."
            ) from error
        if self._held_out is not None:
            self._exploring_parts = exploring
        self._memory_fields = {key: _field_of(first["next", *key]) for key in memory_keys}
        _, _, outputs = self.act(obs, self.fresh_memory(n))
        self._stored_outputs = {key: _field_of(x) for key, x in outputs.items()}

    def stored_outputs(self) -> dict[Key, Field]:
        return self._stored_outputs

    def fresh_memory(self, n: int) -> Leaves:
        memory = {key: field.zeros(n, device=self._spec.device) for key, field in self._memory_fields.items()}
        if self._reads_is_init:  # Kept as memory: true when fresh, and `act` sets it to false.
            memory[_IS_INIT] = torch.ones(n, 1, dtype=torch.bool, device=self._spec.device)
        return memory

    def act(self, obs: Leaves, memory: Leaves) -> tuple[Any, Leaves, Leaves]:
        with without_exploration(self._exploring_parts, self._held_out):
            result = self._call(obs, memory)
        new_memory = {key: result["next", *key] for key in self._memory_fields}
        if self._reads_is_init:
            new_memory[_IS_INIT] = torch.zeros_like(memory[_IS_INIT])
        return self._extract_action(result), new_memory, self._extract_outputs(result)

    def _call(self, obs: Leaves, memory: Leaves) -> Leaves:
        inputs = TensorDict(nest({key: obs[key] for key in self.inputs} | memory), [_batch_size(obs)])
        with set_interaction_type(self._interaction), _without_argument_checks(), self._without_host_reads():
            return flatten(self.module(inputs))

    def _is_one_hot(self, action: Tensor) -> bool:
        space = self._spec.action_space
        return isinstance(space, Discrete) and action.shape[1:] == (space.n,) and not action.is_floating_point()

    def _extract_action(self, result: Leaves) -> Tensor:
        action = result["action",]
        if self._is_one_hot(action):
            action = action.int().argmax(-1)
        return self._as_action(action, len(action))

    def _extract_outputs(self, result: Leaves) -> Leaves:
        """Returns the module's outputs that the batch stores beside the action."""
        outputs = {}
        for key, x in result.items():
            if not any(key[: len(prefix)] == prefix for prefix in self._output_keys):
                continue
            if not isinstance(x, Tensor):
                raise UsageError(f"The policy's output {dotted(key)!r} is no tensor. Drop it with select_out_keys.")
            outputs[key] = x
        if self._is_one_hot(result["action",]):
            outputs[ONE_HOT_ACTION] = result["action",]
        for key in _LOG_PROBS:
            if key in outputs:
                outputs.setdefault(("log_prob",), outputs[key])
        return outputs

    def memory_by_step(self, obs: Leaves, memory: Leaves, is_init: Tensor) -> tuple[Leaves, Leaves]:
        with forked_rng(is_init.device):  # The module samples its actions again.
            before, after = super().memory_by_step(obs, memory, is_init)
        return {key: before[key] for key in self._memory_fields}, {key: after[key] for key in self._memory_fields}


def _batch_size(obs: Leaves) -> int:
    return len(next(iter(obs.values())))


def _as_key(key: str | tuple[str, ...]) -> Key:
    return key if isinstance(key, tuple) else (key,)


def _field_of(x: Tensor) -> Field:
    return Field(tuple(x.shape[1:]), x.dtype)


def _terms_of(key: Key, spec: EnvSpec) -> list[Key]:
    """Returns the env's observations that an in key names: one term, or all terms of a group."""
    terms = [term for term in spec.obs if term[: len(key)] == key]
    if not terms:
        raise UsageError(
            f"The policy reads {dotted(key)!r}, and the env's observations are {list(map(dotted, spec.obs))}. Give "
            "the module one of those as its in key."
        )
    return terms


@contextmanager
def _without_argument_checks() -> Iterator[None]:
    """Turns off the argument checks of torch's distributions, since they read from the device."""
    distribution: Any = torch.distributions.Distribution
    before = distribution._validate_args  # noqa: SLF001
    distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        distribution.set_default_validate_args(before)
