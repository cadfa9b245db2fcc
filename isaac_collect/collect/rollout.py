"""The per-step work of a window. Its methods take no arguments and change buffers in place, for graphs."""

from functools import reduce
from operator import and_
from typing import Any

import torch
from torch import Tensor

from isaac_collect.batch import below
from isaac_collect.collect.episodes import EpisodeCounter
from isaac_collect.collect.health import Health, largest_output
from isaac_collect.collect.inbox import Inbox
from isaac_collect.collect.slots import FinalSlots
from isaac_collect.envs.base import Env
from isaac_collect.graphs.compiler import compiled
from isaac_collect.policy.actor_critic import ROLES, ActorCritic
from isaac_collect.resets.sampler import Sampler
from isaac_collect.tensors import Leaves, copy_into, select

_OWN_FLAGS = 6  # the rows of `_flags` before those of the health checks


class Rollout:
    def __init__(
        self,
        env: Env,
        policy: ActorCritic,
        batch: Leaves,
        inbox: Inbox,
        slots: FinalSlots | None,
        sampler: Sampler | None,
        health: Health,
        generator: torch.Generator,
        resets_late: bool,
        ends_early: bool,
        compile: bool,
    ) -> None:
        self.env, self.policy, self.batch, self.inbox = env, policy, batch, inbox
        self.slots, self.sampler, self.health, self.generator = slots, sampler, health, generator
        self.steps = below(batch, "steps")
        self._stored_obs, self._next_obs = below(self.steps, "obs"), below(self.steps, "next_obs")
        self._resets_late, self._ends_early = resets_late, ends_early
        n, self.num_steps = self.steps["reward",].shape

        def zeros(*shape: int, dtype: torch.dtype = torch.bool) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=env.device)

        # What carries over from one step, and one window, to the next.
        self.obs = {key: field.zeros(n, device=env.device) for key, field in env.spec.obs.items()}
        self.memory = {
            role: {k: x.detach().clone() for k, x in getattr(policy, role).fresh_memory(n).items()} for role in ROLES
        }
        self.is_init, self.obs_sound = ~zeros(n), ~zeros(n)
        self.real = ~zeros(n)  # False on the step that a Gymnasium env spends on its reset
        self.trajectories = zeros(n, dtype=torch.int64)
        self.episodes = EpisodeCounter(n, self.num_steps, env.device)

        self.action = env.spec.action.zeros(n, device=env.device)
        self._t = zeros(1, dtype=torch.int64)
        self._noise = zeros(n, policy.actor.distribution.size, dtype=torch.float32)
        self._flags = zeros(self.num_steps, _OWN_FLAGS + len(health.keys) + 1, n)
        self.status = zeros(5 + health.summary_size, dtype=torch.int64)
        # The window's first and last step stay uncompiled: they would double the compile time to speed up one step.
        self._store_and_act = compiled(self._both, compile)

    def restart(self, obs: Leaves, staggered: bool) -> None:
        self.is_init.fill_(True)
        self.real.fill_(True)
        finite = torch.stack([*self.health.screen(obs, self.obs), self.real])  # There is no reward yet.
        self.health.note(finite)
        self.obs_sound.copy_(finite.all(0))
        self.episodes.restart(staggered)

    def clear_observations(self) -> None:
        for stored in (*self._stored_obs.values(), *self._next_obs.values()):
            stored.zero_()

    def begin(self) -> None:
        self._t.zero_()
        if self.slots:
            self.slots.count.zero_()
        for role, memory in self.memory.items():
            copy_into(below(self.batch, "memory", role), getattr(self.policy, role).clear(memory, self.is_init))
        self.batch["policy_version",].copy_(self.policy.version)
        if (std := self.policy.actor.distribution.shared_std()) is not None:
            self.batch["action_std",].copy_(std)

    def act(self) -> None:
        self._fill_noise()
        self._act()

    def store_and_act(self) -> None:
        self._fill_noise()
        self._store_and_act()

    def _fill_noise(self) -> None:
        self.policy.actor.distribution.fill_noise(self._noise, self.generator)  # Inductor takes no generator.

    def _both(self) -> None:
        self.store()
        self._act()

    def _put(self, buffer: Tensor, value: Tensor) -> None:
        buffer.index_copy_(1, self._t, value.unsqueeze(1))

    def _act(self) -> None:
        actor, memory = self.policy.actor, self.memory["actor"]
        params, new_memory = actor(self.obs, actor.clear(memory, self.is_init))
        copy_into(memory, new_memory)
        self.action.copy_(actor.distribution.sample(params, self._noise))
        for key, stored in self._stored_obs.items():
            self._put(stored, self.obs[key])
        self._put(self.steps["action",], self.action)
        self._put(self.steps["action_params",], params)
        if self.sampler:
            self._put(self.steps["reset_row",], self.sampler.row)

    def store(self) -> None:
        """Only what the next step needs is worked out here. The rest waits for `finish`, which does it once."""
        inbox = self.inbox
        terminated, truncated = self.env.resolve_flags(inbox.terminated, inbox.truncated)
        done = terminated | truncated
        reward, reward_sound = self.health.screen_reward(inbox.reward)
        groups_sound = self.health.screen(inbox.obs, self.obs)
        flags = [terminated, truncated, self.is_init, self.real, inbox.has_final_obs, self.obs_sound]
        self._flags.index_put_((self._t,), torch.stack([*flags, *groups_sound, reward_sound]))
        self._put(self.steps["reward",], reward)
        for key, stored in self._next_obs.items():
            self._put(stored, select(done, inbox.final_obs[key], self.obs[key]))
        if self.slots:
            self.slots.store(inbox.final_obs, truncated)
        self.episodes.count(self._t, reward, self.real, done)

        sound = reward_sound & self.obs_sound
        if groups_sound:
            sound &= self.obs_sound.copy_(reduce(and_, groups_sound))
        if self._resets_late:
            self.is_init.copy_(~(sound & self.real | done))
            self.real.copy_(~done)
        else:
            self.is_init.copy_(done | ~sound)
        self._t.add_(1).remainder_(self.num_steps)

    def finish(self) -> None:
        steps, finite = self.steps, self._flags[:, _OWN_FLAGS:]
        terminated, truncated, is_init, real, has_final_obs, obs_sound = self._flags[:, :_OWN_FLAGS].unbind(1)
        self.health.note(finite.all(0))
        # A step counts only if its observation, its reward and the successor that it bootstraps from are finite.
        valid = real & obs_sound & finite[:, -1] & (finite[:, :-1].all(1) | terminated | truncated)
        if self._next_obs:
            valid &= self.health.screen_next_obs(self._next_obs).T
        elif self.slots:
            valid &= self.health.screen_slots(self.slots.obs, truncated)
        dropped = (real & ~valid).sum()
        if self._ends_early:  # The step before then ends the episode, and bootstraps from this step's observation.
            valid &= ~truncated
        for name, flag in {
            "terminated": terminated,
            "truncated": truncated,
            "valid": valid,
            "is_init": is_init,
        }.items():
            steps[name,].copy_(flag.T)
        self.episodes.finish(terminated, truncated)
        steps["log_prob",].copy_(self.policy.actor.distribution.log_prob(steps["action_params",], steps["action",]))
        copy_into(below(self.batch, "last_obs"), self.obs)
        if ("traj_id",) in steps:
            started = self.trajectories[:, None] + steps["is_init",].cumsum(1)
            steps["traj_id",].copy_(
                (started - 1) * len(started) + torch.arange(len(started), device=started.device)[:, None]
            )
            self.trajectories.copy_(started[:, -1])
        most_timeouts = truncated.sum(0).max()
        drawn = self.sampler.cursor if self.sampler else torch.zeros_like(dropped)
        lacking = ((terminated | truncated if self._next_obs else truncated) & ~has_final_obs).sum()
        counts = torch.stack([most_timeouts, drawn, dropped, lacking, largest_output(steps["action_params",])])
        self.status.copy_(torch.cat([counts, self.health.summary()]))

    def carried(self) -> dict[str, Any]:
        """The tensors that a checkpoint must hold for the running episodes to go on."""
        flags = {"is_init": self.is_init, "obs_sound": self.obs_sound, "real": self.real}
        counts = {
            "running": self.episodes.running,
            "staggered": self.episodes.staggered,
            "trajectories": self.trajectories,
        }
        return {"obs": self.obs, "memory": self.memory, **flags, **counts}
