"""The shifted value pass: the critic runs once per observation, after the rollout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isaac_collect.collect.final_obs import FinalObsBuffer
from isaac_collect.devices import rows_per_pass
from isaac_collect.graphs.executor import compiled
from isaac_collect.policy.actor_critic import Policy
from isaac_collect.tensors import Leaves, below, select

BLOCK_STEPS = 8  # Only a block is compiled, so compile time does not grow with the rollout.


class ValuePass:
    def __init__(self, policy: Policy, compile: bool) -> None:
        self._policy = policy
        compile = compile and not policy.critic.has_user_code
        self._step: Callable[..., Any] = compiled(self._one_step, compile)
        self._block: Callable[..., Any] = compiled(self._one_block, compile)

    def __call__(self, batch: Leaves, memory: Leaves, final_obs_buffer: FinalObsBuffer | None) -> None:
        """Write `value` and `next_value`, and advance the critic's `memory` to the rollout's end."""
        critic = self._policy.critic
        steps = below(batch, "steps")
        value = steps["value",]
        truncated = steps["truncated",]
        num_envs = len(value)
        rows = rows_per_pass(value.device, critic.input_size, value.numel() * critic.image_bytes)
        obs = {key: steps["obs", *key] for key in critic.inputs}
        slot_of_step = truncated.cumsum(1) - 1
        # What follows a step and is not the next step's observation: each final observation, and the last one.
        successors = []
        if final_obs_buffer:
            successors = [{key: final_obs_buffer.obs[key][s] for key in obs} for s in range(final_obs_buffer.used)]
        successors.append({key: batch["last_obs", *key] for key in obs})
        successor_values = value.new_empty(num_envs, len(successors))

        if critic.recurrent:
            moments = [(slot_of_step < s).sum(1) for s in range(len(successors) - 1)]
            for envs in _chunks(num_envs, max(1, rows // BLOCK_STEPS)):
                inputs = _rows(obs, envs), _rows(memory, envs), steps["is_init",][envs]
                memories = self._unroll(*inputs, value[envs], [moment[envs] for moment in moments])
                for s, (successor, after) in enumerate(zip(successors, memories)):
                    successor_values[envs, s] = self._one_step(_rows(successor, envs), after)
                for key, last in memories[-1].items():
                    memory[key][envs] = last
        else:
            flat = {key: x.flatten(0, 1) for key, x in obs.items()}
            for groups, out in [(flat, value.view(-1)), *zip(successors, successor_values.unbind(1))]:
                for chunk in _chunks(len(out), rows):
                    out[chunk] = self._step(_rows(groups, chunk), {})

        if final_obs_buffer:  # A slot that no time-out claimed, or that an invalid step did, may hold anything.
            at_timeout = successor_values.gather(1, slot_of_step.clamp(0, len(successors) - 1)).nan_to_num(0, 0, 0)
        else:  # Without a final observation, a time-out bootstraps from its own step's value, as in rsl_rl.
            at_timeout = value
        shifted = torch.cat([value[:, 1:], successor_values[:, -1:]], 1)
        next_value = torch.where(truncated, at_timeout, shifted)
        steps["next_value",].copy_(next_value.masked_fill(steps["terminated",], 0.0))

    def _unroll(
        self, obs: Leaves, memory: Leaves, is_init: Tensor, value: Tensor, moments: list[Tensor]
    ) -> list[Leaves]:
        """Fill `value` [B, T]. Return each env's memory after each of the steps `moments` [B], then the last."""
        kept = [memory] * len(moments)
        envs = torch.arange(len(value), device=value.device)
        for block in _chunks(value.shape[1], BLOCK_STEPS):
            value[:, block], memories = self._block(
                {key: x[:, block] for key, x in obs.items()}, memory, is_init[:, block]
            )
            memory = {key: x[-1] for key, x in memories.items()}
            for s, moment in enumerate(moments):
                offset = moment - block.start
                reached = moment >= block.start
                kept[s] = {
                    key: select(reached, x[offset.clamp(0, len(x) - 1), envs], kept[s][key])
                    for key, x in memories.items()
                }
        return [*kept, memory]

    def _one_step(self, obs: Leaves, memory: Leaves) -> Tensor:
        return self._policy.critic(obs, memory)[0][:, 0]

    def _one_block(self, obs: Leaves, memory: Leaves, is_init: Tensor) -> tuple[Tensor, Leaves]:
        """[B, K, ...] -> the values [B, K], and the memory after each step [K, B, ...]."""
        outputs, memories = self._policy.critic.trace(
            {key: x.transpose(0, 1) for key, x in obs.items()}, memory, is_init.T
        )
        return outputs[..., 0].T, {key: torch.stack([m[key] for m in memories]) for key in memory}


def _chunks(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, length, size)]


def _rows(leaves: Leaves, rows: slice) -> Leaves:
    return {key: x[rows] for key, x in leaves.items()}
