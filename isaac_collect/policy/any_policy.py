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
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor, nn

from isaac_collect.envs.base import Env
from isaac_collect.envs.spec import EnvSpec, Field
from isaac_collect.graphs.executor import uncompiled
from isaac_collect.graphs.journal import undone
from isaac_collect.graphs.rules import unfused
from isaac_collect.policy.actor_critic import DEFAULT_ACTOR_GROUPS, Policy, is_policy
from isaac_collect.policy.carried import keys_read, reproducible_outputs
from isaac_collect.policy.exploration import record_exploring_parts, without_exploration
from isaac_collect.policy.inputs import InputSpec
from isaac_collect.policy.network import Network
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.imports import import_named
from isaac_collect.utils.tensors import Key, Leaves, below, dotted, flatten, nest

ONE_HOT_ACTION = ("one_hot_action",)  # where the batch keeps a one-hot action; `action` holds its index
NEXT_MEMORY = "next_memory"  # where it keeps the memory after each step, if that must be stored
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
        n = _batch_size(obs)
        inputs = obs | {_IS_INIT: torch.ones(n, 1, dtype=torch.bool, device=spec.device)}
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

    Its memory is what it writes under "next", and each other output that it reads on its next call. That starts at
    zero, as in TorchRL. The memory under "next" is stored for each step only if no later pass could reproduce it.
    """

    def __init__(
        self, module: Any, spec: EnvSpec, example_obs: Leaves, deterministic: bool, held_out: Tensor | None
    ) -> None:
        in_keys = [_as_key(key) for key in module.in_keys]
        out_keys = [_as_key(key) for key in module.out_keys]
        if ("action",) not in out_keys:
            raise UsageError(f"The policy writes {list(map(dotted, out_keys))}. Give it the out key 'action'.")
        own_keys = [key for key in in_keys if ("next", *key) in out_keys or (key in out_keys and key not in spec.obs)]
        obs_keys = [key for key in in_keys if key not in (*own_keys, _IS_INIT, ("_",))]  # "_" is an unused key
        super().__init__(spec, [term for key in obs_keys for term in _terms_of(key, spec)], _ChosenActions())
        self.module = module
        self.device = spec.device
        self.replays_its_memory = False
        self._without_host_reads: Callable[[], AbstractContextManager] = nullcontext
        if "torchrl.modules" in sys.modules:
            torchrl = import_named("isaac_collect.interop.torchrl")
            self._without_host_reads = partial(torchrl.without_host_reads, torchrl.squashing_parts(self), spec.device)
        self._interaction = InteractionType.DETERMINISTIC if deterministic else InteractionType.RANDOM
        self._held_out = None if deterministic else held_out
        self._exploring_parts: list[nn.Module] = []
        self._output_keys = [key for key in out_keys if key[0] not in ("action", "next", "_") and key not in spec.obs]
        for key in self._output_keys:
            if key[0] in (*_BATCH_ENTRIES, "action_params", "next_value", NEXT_MEMORY):
                raise UsageError(f"The policy writes {dotted(key)!r}, which is an entry of the batch. Rename that key.")
        self._sources: dict[Key, Key] = {}  # for each entry of the memory, the output that it comes from
        self._memory_fields: dict[Key, Field] = {}
        self._stored_memory: list[Key] = []
        self._reproducible: set[Key] = set()
        self._reads_is_init = True
        self._find_memory(self._first_call(example_obs, own_keys), example_obs, in_keys)
        self._choose_what_to_store(example_obs)

    def _first_call(self, obs: Leaves, own_keys: list[Key]) -> Leaves:
        """Returns the module's outputs without any memory, and notes which of its parts explore."""
        try:
            with record_exploring_parts() as exploring:
                first = self._call(obs, self.fresh_memory(_batch_size(obs)))
        except (KeyError, TypeError) as error:
            if not own_keys:
                raise
            raise UsageError(
                f"The policy cannot start without {list(map(dotted, own_keys))} ({error}). Have it take a missing "
                "memory for zeros, as TorchRL's LSTMModule does, so that we can learn its shape."
            ) from error
        if self._held_out is not None:
            self._exploring_parts = exploring
        return {key: x for key, x in first.items() if isinstance(x, Tensor) and key not in (*obs, _IS_INIT)}

    def _find_memory(self, first: Leaves, obs: Leaves, in_keys: list[Key]) -> None:
        under_next = {key[1:]: key for key in first if key[0] == "next"}
        offered = {key: key for key in first if key[0] not in ("next", "_")} | under_next
        given = {key: first[source] for key, source in offered.items()}
        given[_IS_INIT] = torch.zeros(_batch_size(obs), 1, dtype=torch.bool, device=self.device)
        read = [*in_keys, *keys_read(partial(self._call, obs), given, list(first))]
        self._sources = {key: source for key, source in offered.items() if key in under_next or key in read}
        self._output_keys += [key for key in self._sources if key not in (*under_next, ("action",))]
        self._memory_fields = {key: _field_of(given[key]) for key in self._sources}
        self.recurrent = bool(self._sources)
        self._reads_is_init = self.recurrent or _IS_INIT in read

    def _choose_what_to_store(self, obs: Leaves) -> None:
        n = _batch_size(obs)
        under_next = [key for key, source in self._sources.items() if source != key]
        outputs = self.act(obs, self.fresh_memory(n))[2]
        if under_next:
            reproducible = reproducible_outputs(self, partial(self._call, obs), self.fresh_memory(n), self._carried)
            self._reproducible = reproducible & {*outputs, ("action",)}  # A later pass is checked against these.
            is_reproducible = all(("next", *key) in reproducible and key not in outputs for key in under_next)
            self.replays_its_memory = is_reproducible and bool(self._reproducible)
            self._stored_memory = [] if self.replays_its_memory else under_next
        self._stored_outputs = {key: _field_of(x) for key, x in self.act(obs, self.fresh_memory(n))[2].items()}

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
        return self._extract_action(result), self._carried(result), self._extract_outputs(result)

    def _carried(self, result: Leaves) -> Leaves:
        memory = {key: result[source] for key, source in self._sources.items()}
        if self._reads_is_init:
            memory[_IS_INIT] = torch.zeros(len(result["action",]), 1, dtype=torch.bool, device=self.device)
        return memory

    def as_written(self, outputs: Leaves, memory: Leaves) -> Leaves:
        """Returns a step's stored outputs and its new memory, under the keys that the module gave them."""
        written = {key: x for key, x in outputs.items() if self._is_an_output(key)}
        return written | {source: memory[key] for key, source in self._sources.items() if source != key}

    def _is_an_output(self, key: Key) -> bool:
        return any(key[: len(prefix)] == prefix for prefix in self._output_keys)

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
            if not self._is_an_output(key):
                continue
            if not isinstance(x, Tensor):
                raise UsageError(f"The policy's output {dotted(key)!r} is no tensor. Drop it with select_out_keys.")
            outputs[key] = x
        if self._is_one_hot(result["action",]):
            outputs[ONE_HOT_ACTION] = result["action",]
        outputs |= {(NEXT_MEMORY, *key): result["next", *key] for key in self._stored_memory}
        for key in _LOG_PROBS:
            if key in outputs:
                outputs.setdefault(("log_prob",), outputs[key])
        return outputs

    def replay(self, steps: Leaves, memory: Leaves) -> tuple[Leaves, float]:
        """Runs a rollout's steps [N, T] again. Returns the memory under "next", and how far the outputs are off."""
        home = steps["is_init",].device
        memory = {key: x.to(self.device) for key, x in memory.items()}
        obs = below(steps, "obs")
        results = []
        for t, is_init in enumerate(steps["is_init",].to(self.device).T):
            step_obs = {key: obs[key][:, t].to(self.device, copy=True) for key in self.inputs}  # It may write to them.
            result = self._call(step_obs, self.clear(memory, is_init))
            memory = self._carried(result)
            results.append(result | {("action",): self._extract_action(result)})

        def stacked(key: Key) -> Tensor:
            return torch.stack([result[key] for result in results], 1).to(home)

        pairs = [(stacked(key).float(), steps[key].float()) for key in self._reproducible if key in steps]
        errors = [(a - b).nan_to_num().abs().mean() / b.nan_to_num().abs().mean().clamp(min=1e-12) for a, b in pairs]
        after = {key: stacked(source) for key, source in self._sources.items() if source != key}
        return after, float(torch.stack(errors).max()) if errors else math.inf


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
