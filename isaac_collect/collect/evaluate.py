"""Deterministic episodes, each run to its end and counted once."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.collect.health import Health
from isaac_collect.envs.base import Env, Request
from isaac_collect.envs.wrap import wrap
from isaac_collect.errors import UsageError, check_count
from isaac_collect.policy.actor_critic import ActorCritic, check_fits
from isaac_collect.resets.dataset import as_dataset
from isaac_collect.resets.sampler import for_env
from isaac_collect.tensors import Leaves, nest, snapshot


def evaluate(
    env: Any, policy: ActorCritic, dataset: Any, *, max_steps: int = 100_000, nonfinite: str = "skip"
) -> TensorDict:
    """Run each row of the dataset's shard once. Returns the episode records, with the final `obs`, in row order.

    An episode that is still running after `max_steps` is an error. A collector on `env` restarts its episodes after.
    NaN or infinity counts as zero, with a warning; with nonfinite="raise" it is an error.
    """
    env, dataset = wrap(env), as_dataset(dataset)
    table, shard = for_env(dataset, env), dataset._rows_of_shard()
    rows = torch.arange(shard.start, shard.stop, shard.step, device=env.device)
    records = run_episodes(env, policy, len(rows), lambda episodes: table.rows(rows[episodes]), max_steps, nonfinite)
    return records.set("reset_row", rows)


def run_episodes(
    env: Env,
    policy: ActorCritic,
    count: int,
    inputs_of: Callable[[Tensor], TensorDict] | None = None,
    max_steps: int = 100_000,
    nonfinite: str = "skip",
    after_step: Callable[[], None] | None = None,
) -> TensorDict:
    """The first `count` episodes to start. Taking the first to end would favour short ones."""
    check_count("max_steps", max_steps)
    check_fits(policy, env.spec)
    if env.no_final_obs:
        warnings.warn(f"{env.no_final_obs} So `obs` is the observation before the last step.", stacklevel=3)
    modes = {module: module.training for module in policy.modules()}
    policy.eval()
    try:
        with torch.no_grad():
            return _run(env, policy, count, inputs_of, max_steps, nonfinite, after_step)
    finally:
        for module, training in modes.items():
            module.training = training
        env.hand_back()


def _run(
    env: Env,
    policy: ActorCritic,
    count: int,
    inputs_of: Callable[[Tensor], TensorDict] | None,
    max_steps: int,
    nonfinite: str,
    after_step: Callable[[], None] | None,
) -> TensorDict:
    n, device, actor = env.num_envs, env.device, policy.actor
    episode, started = torch.arange(n, device=device), n  # Numbers from `count` on are spare, and not recorded.
    total, length = torch.zeros(n, dtype=torch.float64, device=device), torch.zeros_like(episode)
    is_init = real = torch.ones(n, dtype=torch.bool, device=device)
    finished: list[TensorDict] = []

    def numbered(done: Tensor) -> Tensor:
        return torch.where(done, started - 1 + done.cumsum(0), episode)

    def draw(reward: Tensor, terminated: Tensor, truncated: Tensor, final_obs: Leaves) -> TensorDict:
        assert inputs_of is not None
        return inputs_of(numbered(terminated | truncated).clamp(max=count - 1))

    request = Request(tuple(env.spec.obs), True, draw if inputs_of else None)
    obs = snapshot(env.reset(inputs_of(episode.clamp(max=count - 1)) if inputs_of else None))
    memory, remaining = actor.fresh_memory(n), count
    health, seen = Health(env, actor.inputs, nonfinite), snapshot({key: obs[key] for key in actor.inputs})
    while remaining:
        groups_sound = health.screen(obs, seen)
        params, memory = actor(seen, actor.clear(memory, is_init))
        step = env.step(actor.distribution.mode(params), request)
        env.log.clear()
        terminated, truncated = env.resolve_flags(step.terminated.bool(), step.truncated.bool())
        done = terminated | truncated
        reward, reward_sound = health.screen_reward(step.reward)
        total, length, wanted = total + reward, length + real, episode < count
        health.note(torch.stack([*groups_sound, reward_sound]) | ~wanted)
        if (ids := (done & wanted).nonzero()[:, 0]).numel():
            record = {
                "episode": episode,
                "episode_return": total.float(),
                "episode_length": length,
                "terminated": terminated,
            }
            finished.append(TensorDict(record | {"obs": nest(step.final_obs or obs)}, [n], device)[ids].set("env", ids))
            remaining -= len(ids)
        if (wanted & ~done & (length >= max_steps)).any():
            raise UsageError(f"An episode is still running after {max_steps} steps. Give the task a time limit.")
        episode, started = numbered(done), started + int(done.sum())
        total, length, obs = total.masked_fill(done, 0.0), length.masked_fill(done, 0), snapshot(step.obs)
        is_init, real = (~real, ~done) if env.resets_late(inputs_of is not None) else (done, real)
        if after_step:
            after_step()
    if found := health.explain(health.summary().tolist()):
        warnings.warn(f"NaN or infinity in the {found}. It was taken as zero.", stacklevel=4)
    records: TensorDict = torch.cat(finished)
    return records[records["episode"].argsort()].exclude("episode")
