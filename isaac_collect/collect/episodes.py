"""Whole episodes: `evaluate` plays one from each row of a dataset, and scores it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.collect.last_states import LastStates
from isaac_collect.envs.base import Env, Request
from isaac_collect.envs.wrap import wrap
from isaac_collect.guards import NonFiniteGuard
from isaac_collect.policy.actor_critic import Policy, check_fits, required_finite_keys
from isaac_collect.policy.any_policy import as_policy
from isaac_collect.policy.network import in_eval_mode
from isaac_collect.resets.dataset import as_dataset
from isaac_collect.resets.inputs import read_for_env
from isaac_collect.utils.errors import UsageError, check_count
from isaac_collect.utils.tensors import Leaves, nest, snapshot


def evaluate(
    env: Any, policy: Any, dataset: Any, *, max_steps: int = 100_000, nonfinite: str = "skip", repeats: int = 1
) -> TensorDict:
    """Runs each row of the dataset's shard `repeats` times. Returns the episodes, with the final `obs`, in row order.

    On a simulator, `reward` and `metric` have each episode's own terms.
    An episode that is still running after `max_steps` is an error. A collector on `env` restarts its episodes after.
    An episode with NaN or infinity is marked `nonfinite` and `terminated`, and its return is NaN. With
    nonfinite="raise" it is an error. The env's curriculum and counters are left as they were.
    """
    check_count("repeats", repeats)
    env = wrap(env)
    dataset = as_dataset(dataset)
    policy = as_policy(policy, env, deterministic=True)
    numbers = dataset.shard_row_numbers()
    table = read_for_env(dataset, numbers, env)
    rows = numbers.to(env.device).repeat_interleave(repeats)
    episodes = Episodes(env, policy, len(rows), lambda number: table.rows(number // repeats), max_steps, nonfinite)
    records = episodes.run()
    return records.update({"reset_row": rows, "repeat": torch.arange(len(rows), device=env.device) % repeats})


def joined(parts: list[TensorDict]) -> TensorDict:
    """Returns several records as one. A metric that some of them lack is NaN there."""
    keys = {key: None for part in parts for key in part.keys(True, True)}
    for part in parts:
        for key in keys.keys() - set(part.keys(True, True)):
            part[key] = torch.full((len(part),), torch.nan, device=part.device)
    return torch.cat(parts)


@dataclass
class Episodes:
    """Plays `count` episodes with the policy's deterministic actions, and keeps a record of each.

    They are the first `count` to start. Taking the first to end would favour short ones.
    """

    env: Env
    policy: Policy
    count: int
    inputs_of: Callable[[Tensor], TensorDict] | None = None  # from episodes' numbers to their reset inputs
    max_steps: int = 100_000
    nonfinite: str = "skip"
    keeps_obs: bool = True  # the final observation
    resets_apart: bool = False  # see `Env.resets_apart`
    steps_before: range = range(0)  # Keep the states from so many steps before each end.
    finished: list[TensorDict] = field(default_factory=list)

    def run(self) -> TensorDict:
        """Plays all episodes, and returns their records."""
        for _ in self.steps():
            pass
        return self.records()

    def records(self) -> TensorDict:
        """Returns the records of the finished episodes, in the order in which they started."""
        records = joined(self.finished)
        return records[records["episode"].argsort()].exclude("episode")

    def steps(self) -> Iterator[None]:
        """Resets the env and plays the episodes. It yields after each step."""
        check_count("max_steps", self.max_steps)
        check_fits(self.policy, self.env.spec, only_the_actor=True)
        if self.env.no_final_obs and self.keeps_obs:
            warnings.warn(f"{self.env.no_final_obs} So `obs` is the observation before the last step.", stacklevel=4)
        self.finished.clear()
        try:
            with in_eval_mode(self.policy.actor), self.env.holding_curriculum():
                yield from self._steps()
        finally:
            self.env.make_writable()

    @torch.no_grad()
    def _steps(self) -> Iterator[None]:
        env = self.env
        actor = self.policy.actor
        count = self.count
        inputs_of = self.inputs_of
        n = env.num_envs
        device = env.device
        episode = torch.arange(n, device=device)  # Numbers from `count` on are spare, and not recorded.
        started = n
        episode_return = torch.zeros(n, dtype=torch.float64, device=device)
        term_names = env.reward_term_names()
        term_returns = episode_return.new_zeros(n, len(term_names))
        length = torch.zeros_like(episode)
        # `is_init`: clear the memory before this step. `is_transition`: False on a step that is spent on a reset.
        is_init = is_transition = torch.ones(n, dtype=torch.bool, device=device)

        def next_episode_numbers(done: Tensor) -> Tensor:
            """Returns each env's episode number [N], once the envs that are `done` have started the next ones."""
            return torch.where(done, started - 1 + done.cumsum(0), episode)

        def draw(reward: Tensor, terminated: Tensor, truncated: Tensor, final_obs: Leaves) -> TensorDict:
            assert inputs_of is not None
            return inputs_of(next_episode_numbers(terminated | truncated).clamp(max=count - 1))

        request = Request(final_keys=tuple(env.spec.obs), on_termination=True, draw=draw if inputs_of else None)
        first_inputs = inputs_of(episode.clamp(max=count - 1)) if inputs_of else None
        obs = snapshot(env.reset(first_inputs))
        memory = actor.fresh_memory(n)
        remaining = count
        guard = NonFiniteGuard(env, required_finite_keys([actor]), self.nonfinite)
        actor_obs = snapshot({key: obs[key] for key in actor.inputs})
        is_broken = torch.zeros_like(is_init)  # The episode has had NaN or infinity.
        last_states = LastStates(env, self.steps_before)

        while remaining:
            last_states.note()
            groups_finite = guard.screen_into(obs, actor_obs)
            params, memory = actor(actor_obs, actor.clear(memory, is_init))
            is_recorded = episode < count
            with env.resets_apart() if self.resets_apart else nullcontext(), env.logging_each(is_recorded) as metrics:
                step = env.step(actor.distribution.mode(params), request)
            env.log.clear()
            terminated, truncated = env.resolve_flags(step.terminated.bool(), step.truncated.bool())
            done = terminated | truncated
            reward, reward_finite = guard.screen_reward(step.reward)
            episode_return = episode_return + reward
            if term_names:
                term_returns = term_returns + env.reward_terms()
            length = length + is_transition

            if step.final_obs:
                final_finite = guard.screen_into(step.final_obs, {})
                groups_finite = [before & (after | ~done) for before, after in zip(groups_finite, final_finite)]
            finite = torch.stack([*groups_finite, reward_finite])
            guard.note(finite | ~is_recorded)
            is_broken = is_broken | (is_transition & ~finite.all(0))

            ids = (done & is_recorded).nonzero()[:, 0]
            if ids.numel():
                record: dict[str, Any] = {
                    "episode": episode,
                    "episode_return": episode_return.float().masked_fill(is_broken, torch.nan),
                    "episode_length": length,
                    "terminated": terminated | is_broken,
                    "nonfinite": is_broken,
                }
                parts = {
                    "obs": nest(step.final_obs or obs) if self.keeps_obs else {},
                    "termination": env.terminations(),
                    "reward": dict(zip(term_names, term_returns.float().T)),
                    "metric": metrics,
                    "last_states": last_states.record(length),
                }
                record |= {name: part for name, part in parts.items() if part}
                self.finished.append(TensorDict(record, [n], device)[ids].set("env", ids))
                remaining -= len(ids)
            if (is_recorded & ~done & (length >= self.max_steps)).any():
                raise UsageError(
                    f"An episode is still running after {self.max_steps} steps. Give the task a time limit."
                )

            episode = next_episode_numbers(done)
            started = started + int(done.sum())
            episode_return = episode_return.masked_fill(done, 0.0)
            term_returns = term_returns.masked_fill(done.unsqueeze(1), 0.0)
            length = length.masked_fill(done, 0)
            obs = snapshot(step.obs)
            is_broken = is_broken & ~done
            if env.resets_late(inputs_of is not None):
                is_init = ~is_transition
                is_transition = ~done
            else:
                is_init = done
            yield
        found = guard.explain(guard.summary().tolist())
        if found:
            warnings.warn(f"NaN or infinity in the {found}. The return of such an episode is NaN.", stacklevel=6)
