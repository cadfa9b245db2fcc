"""Runs a `TensorDictModule` as the collector's actor."""

import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from gymnasium.spaces import Discrete
from tensordict import TensorDict
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor, nn

from isaac_collect.envs.spec import EnvSpec, Field
from isaac_collect.policy.action_network import ActionNetwork, ChosenActions, num_rows, without_argument_checks
from isaac_collect.policy.carried import keys_read, reproducible_outputs
from isaac_collect.policy.exploration import record_exploring_parts, without_exploration
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.imports import import_named
from isaac_collect.utils.tensors import Key, Leaves, below, dotted, flatten, nest

ONE_HOT_ACTION = ("one_hot_action",)  # where the batch keeps a one-hot action; `action` holds its index
NEXT_MEMORY = "next_memory"  # where it keeps the memory after each step, if that must be stored
IS_INIT = ("is_init",)
_LOG_PROBS = (("action_log_prob",), ("sample_log_prob",))  # TorchRL's names for our `log_prob`
_BATCH_ENTRIES = ("obs", "next_obs", "reward", "terminated", "truncated", "is_init", "valid", "traj_id", "reset_row")


class TensorDictNetwork(ActionNetwork):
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
        obs_keys = [key for key in in_keys if key not in (*own_keys, IS_INIT, ("_",))]  # "_" is an unused key
        super().__init__(spec, [term for key in obs_keys for term in _terms_of(key, spec)], ChosenActions())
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
                first = self._call(obs, self.fresh_memory(num_rows(obs)))
        except (KeyError, TypeError) as error:
            if not own_keys:
                raise
            raise UsageError(
                f"The policy cannot start without {list(map(dotted, own_keys))} ({error}). Have it take a missing "
                "memory for zeros, as TorchRL's LSTMModule does, so that we can learn its shape."
            ) from error
        if self._held_out is not None:
            self._exploring_parts = exploring
        return {key: x for key, x in first.items() if isinstance(x, Tensor) and key not in (*obs, IS_INIT)}

    def _find_memory(self, first: Leaves, obs: Leaves, in_keys: list[Key]) -> None:
        under_next = {key[1:]: key for key in first if key[0] == "next"}
        offered = {key: key for key in first if key[0] not in ("next", "_")} | under_next
        given = {key: first[source] for key, source in offered.items()}
        given[IS_INIT] = torch.zeros(num_rows(obs), 1, dtype=torch.bool, device=self.device)
        read = [*in_keys, *keys_read(partial(self._call, obs), given, list(first))]
        self._sources = {key: source for key, source in offered.items() if key in under_next or key in read}
        self._output_keys += [key for key in self._sources if key not in (*under_next, ("action",))]
        self._memory_fields = {key: _field_of(given[key]) for key in self._sources}
        self.recurrent = bool(self._sources)
        self._reads_is_init = self.recurrent or IS_INIT in read

    def _choose_what_to_store(self, obs: Leaves) -> None:
        n = num_rows(obs)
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
            memory[IS_INIT] = torch.ones(n, 1, dtype=torch.bool, device=self._spec.device)
        return memory

    def act(self, obs: Leaves, memory: Leaves) -> tuple[Any, Leaves, Leaves]:
        with without_exploration(self._exploring_parts, self._held_out):
            result = self._call(obs, memory)
        return self._extract_action(result), self._carried(result), self._extract_outputs(result)

    def _carried(self, result: Leaves) -> Leaves:
        memory = {key: result[source] for key, source in self._sources.items()}
        if self._reads_is_init:
            memory[IS_INIT] = torch.zeros(len(result["action",]), 1, dtype=torch.bool, device=self.device)
        return memory

    def as_written(self, outputs: Leaves, memory: Leaves) -> Leaves:
        """Returns a step's stored outputs and its new memory, under the keys that the module gave them."""
        written = {key: x for key, x in outputs.items() if self._is_an_output(key)}
        return written | {source: memory[key] for key, source in self._sources.items() if source != key}

    def _is_an_output(self, key: Key) -> bool:
        return any(key[: len(prefix)] == prefix for prefix in self._output_keys)

    def _call(self, obs: Leaves, memory: Leaves) -> Leaves:
        inputs = TensorDict(nest({key: obs[key] for key in self.inputs} | memory), [num_rows(obs)])
        with set_interaction_type(self._interaction), without_argument_checks(), self._without_host_reads():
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
