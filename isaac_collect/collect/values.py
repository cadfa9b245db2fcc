"""The shifted value pass: the critic runs once per observation, after the window."""

import torch
from torch import Tensor

from isaac_collect.batch import below
from isaac_collect.collect.slots import FinalSlots
from isaac_collect.devices import rows_per_pass
from isaac_collect.policy.network import Network
from isaac_collect.policy.scan import BLOCK_STEPS
from isaac_collect.tensors import Leaves, select


def fill_values(critic: Network, batch: Leaves, memory: Leaves, slots: FinalSlots | None) -> None:
    """Write `value` and `next_value`, and advance the critic's `memory` to the window's end."""
    steps = below(batch, "steps")
    value, truncated = steps["value",], steps["truncated",]
    (num_envs, num_steps), rows = value.shape, rows_per_pass(value.device)
    obs = {key: steps["obs", *key] for key in critic.inputs}
    slot_of_step = truncated.cumsum(1) - 1
    # What follows a step and is not the next step's observation: each final observation, and the last one.
    successors = [{key: slots.obs[key][s] for key in obs} for s in range(slots.used)] if slots else []
    successors.append({key: batch["last_obs", *key] for key in obs})
    tails = value.new_empty(num_envs, len(successors))

    if critic.recurrent:
        steps_before = [(slot_of_step < s).sum(1) for s in range(len(successors) - 1)]
        for envs in _chunks(num_envs, rows // BLOCK_STEPS):
            memories = _unroll(
                critic, _rows(obs, envs), _rows(memory, envs), steps["is_init",][envs], value[envs], [t[envs] for t in steps_before]
            )
            for s, (successor, after) in enumerate(zip(successors, memories)):
                tails[envs, s] = critic(_rows(successor, envs), after)[0][:, 0]
            for key, last in memories[-1].items():
                memory[key][envs] = last
    else:
        flat = {key: x.flatten(0, 1) for key, x in obs.items()}
        for inputs, out in [(flat, value.view(-1)), *zip(successors, tails.unbind(1))]:
            for chunk in _chunks(len(out), rows):
                out[chunk] = critic(_rows(inputs, chunk), {})[0][:, 0]

    at_timeout = tails.gather(1, slot_of_step.clamp(0, len(successors) - 1)) if slots else value
    shifted = torch.cat([value[:, 1:], tails[:, -1:]], 1)
    steps["next_value",].copy_(torch.where(truncated, at_timeout, shifted).masked_fill(steps["terminated",], 0.0))


def _unroll(
    critic: Network, obs: Leaves, memory: Leaves, is_init: Tensor, value: Tensor, moments: list[Tensor]
) -> list[Leaves]:
    """Fill `value` [B, T]. Return the memory after step `moment` [B] of each env, for each moment; then the last."""
    kept = [memory] * len(moments)
    envs = torch.arange(len(value), device=value.device)
    for block in _chunks(value.shape[1], BLOCK_STEPS):
        time_major = {key: x[:, block].transpose(0, 1) for key, x in obs.items()}
        outputs, memories = critic.trace(time_major, memory, is_init[:, block].T)
        value[:, block] = outputs[..., 0].T
        memory = memories[-1]
        stacked = {key: torch.stack([m[key] for m in memories]) for key in memory} if moments else {}
        for s, moment in enumerate(moments):
            offset = (moment - block.start).clamp(0, len(memories) - 1)
            kept[s] = {key: select(moment >= block.start, x[offset, envs], kept[s][key]) for key, x in stacked.items()}
    return [*kept, memory]


def _chunks(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, length, size)]


def _rows(leaves: Leaves, rows: slice) -> Leaves:
    return {key: x[rows] for key, x in leaves.items()}
