"""The shifted value pass: the critic runs once per observation, after the rollout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isaac_collect.batch import GROUP_VALUES
from isaac_collect.collect.final_obs import FinalObsBuffer
from isaac_collect.envs.spec import EnvSpec
from isaac_collect.graphs.executor import compiled
from isaac_collect.policy.actor_critic import Policy
from isaac_collect.utils.devices import rows_per_pass
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Leaves, below, select

BLOCK_STEPS = 8  # A recurrent critic is compiled for this many steps, so compile time does not grow with T.


class ValuePass:
    """Computes `value` and `next_value` for a whole rollout.

    A step's `next_value` is the next step's `value`, so the critic sees each observation once. Only the last
    observation and the final observations of time-outs need passes of their own.
    """

    def __init__(self, policy: Policy, compile: bool) -> None:
        self._policy = policy
        compile = compile and not policy.critic.has_user_code
        self._step: Callable[..., Any] = compiled(self._one_step, compile)
        self._block: Callable[..., Any] = compiled(self._one_block, compile)

    def __call__(self, batch: Leaves, memory: Leaves, final_obs_buffer: FinalObsBuffer | None) -> None:
        """Writes `value` and `next_value`, and advances the critic's `memory` to the rollout's end."""
        value = batch["steps", "value"].unsqueeze(-1)
        next_value = batch["steps", "next_value"].unsqueeze(-1)
        self._fill(batch, memory, final_obs_buffer, value, next_value)

    def _fill(
        self, batch: Leaves, memory: Leaves, final_obs_buffer: FinalObsBuffer | None, value: Tensor, next_value: Tensor
    ) -> None:
        """Writes `value` and `next_value`, both [N, T, the critic's outputs]."""
        critic = self._policy.critic
        steps = below(batch, "steps")
        truncated = steps["truncated",]
        num_envs = len(value)
        rows = rows_per_pass(value.device, critic.input_size, truncated.numel() * critic.image_bytes)
        obs = {key: steps["obs", *key] for key in critic.inputs}
        slot_of_step = truncated.cumsum(1) - 1  # [N, T]: the `FinalObsBuffer` slot of the latest time-out, or -1

        # What follows a step and is not the next step's observation: each final observation, and the last one.
        successors = []
        if final_obs_buffer:
            successors = [{key: final_obs_buffer.obs[key][s] for key in obs} for s in range(final_obs_buffer.used)]
        successors.append({key: batch["last_obs", *key] for key in obs})
        successor_values = value.new_empty(num_envs, len(successors), critic.output_dim)

        if critic.recurrent:
            # For each slot, the step [N] of that time-out, or T for an env that has had fewer.
            timeout_steps = [(slot_of_step < s).sum(1) for s in range(len(successors) - 1)]
            for envs in _chunks(num_envs, max(1, rows // BLOCK_STEPS)):
                inputs = _rows(obs, envs), _rows(memory, envs), steps["is_init",][envs]
                memories = self._unroll(*inputs, value[envs], [timeout_step[envs] for timeout_step in timeout_steps])
                for s, (successor, memory_before) in enumerate(zip(successors, memories)):
                    successor_values[envs, s] = self._one_step(_rows(successor, envs), memory_before)
                for key, last in memories[-1].items():
                    memory[key][envs] = last
        else:
            flat = {key: x.flatten(0, 1) for key, x in obs.items()}
            inputs_and_outputs = [(flat, value.view(-1, critic.output_dim))]
            inputs_and_outputs += zip(successors, successor_values.unbind(1))
            for groups, out in inputs_and_outputs:
                for chunk in _chunks(len(out), rows):
                    out[chunk] = self._step(_rows(groups, chunk), {})

        if final_obs_buffer:  # A slot that no time-out claimed, or that an invalid step did, may hold anything.
            slots = slot_of_step.clamp(0, len(successors) - 1).unsqueeze(-1).expand_as(value)
            at_timeout = successor_values.gather(1, slots).nan_to_num(0, 0, 0)
        else:  # Without a final observation, a time-out bootstraps from its own step's value, as in rsl_rl.
            at_timeout = value
        shifted = torch.cat([value[:, 1:], successor_values[:, -1:]], 1)
        next_value.copy_(select(truncated, at_timeout, shifted).masked_fill(steps["terminated",].unsqueeze(-1), 0.0))

    def _unroll(
        self, obs: Leaves, memory: Leaves, is_init: Tensor, value: Tensor, timeout_steps: list[Tensor]
    ) -> list[Leaves]:
        """Runs a recurrent critic over B envs, and writes `value` [B, T, outputs].

        Returns each env's memory after each of the `timeout_steps` [B], and then after the last step.
        """
        at_timeouts = [memory] * len(timeout_steps)
        envs = torch.arange(len(value), device=value.device)
        for block in _chunks(value.shape[1], BLOCK_STEPS):
            value[:, block], memories = self._block(
                {key: x[:, block] for key, x in obs.items()}, memory, is_init[:, block]
            )
            memory = {key: x[-1] for key, x in memories.items()}
            for s, timeout_step in enumerate(timeout_steps):
                offset = timeout_step - block.start
                reached = timeout_step >= block.start
                at_timeouts[s] = {
                    key: select(reached, x[offset.clamp(0, len(x) - 1), envs], at_timeouts[s][key])
                    for key, x in memories.items()
                }
        return [*at_timeouts, memory]

    def _one_step(self, obs: Leaves, memory: Leaves) -> Tensor:
        return self._policy.critic(obs, memory)[0]

    def _one_block(self, obs: Leaves, memory: Leaves, is_init: Tensor) -> tuple[Tensor, Leaves]:
        """Returns the values [B, K, outputs] of K steps [B, K, ...], and the memory after each step [K, B, ...]."""
        outputs, memories = self._policy.critic.trace(
            {key: x.transpose(0, 1) for key, x in obs.items()}, memory, is_init.T
        )
        return outputs.transpose(0, 1), {key: torch.stack([m[key] for m in memories]) for key in memory}


class GroupedValuePass(ValuePass):
    """The value pass with reward groups. It stores a value for each group, and `value` is their sum."""

    def __call__(self, batch: Leaves, memory: Leaves, final_obs_buffer: FinalObsBuffer | None) -> None:
        by_group = [batch["steps", *key] for key in GROUP_VALUES]
        self._fill(batch, memory, final_obs_buffer, *by_group)
        for name, values in zip(("value", "next_value"), by_group):
            batch["steps", name].copy_(values.sum(-1))


def value_pass_for(policy: Policy, spec: EnvSpec, compile: bool) -> ValuePass | None:
    """Returns the value pass that suits the policy and the env, or None for a policy without a critic."""
    if policy.critic is None:
        return None
    if policy.spec.reward_groups != spec.reward_groups:
        raise UsageError(
            f"The policy has values for the reward groups {policy.spec.reward_groups}, and the env has "
            f"{spec.reward_groups}. Give the env its groups before you build the policy."
        )
    if spec.reward_groups:
        return GroupedValuePass(policy, compile)
    return ValuePass(policy, compile)


def _chunks(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, length, size)]


def _rows(leaves: Leaves, rows: slice) -> Leaves:
    return {key: x[rows] for key, x in leaves.items()}
