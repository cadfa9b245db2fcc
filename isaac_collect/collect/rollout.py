"""The per-step work of a window. Its methods take no arguments and change buffers in place, for graphs."""

from typing import Any

import torch
from torch import Tensor

from isaac_collect.batch import below
from isaac_collect.collect.episodes import EpisodeCounter
from isaac_collect.collect.health import Health
from isaac_collect.collect.inbox import Inbox
from isaac_collect.collect.slots import FinalSlots
from isaac_collect.envs.base import Env
from isaac_collect.graphs.compiler import compiled
from isaac_collect.policy.actor_critic import ROLES, ActorCritic
from isaac_collect.resets.sampler import Sampler
from isaac_collect.tensors import Leaves, copy_into, select

_FLAGS = ("terminated", "truncated", "valid", "is_init")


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
        compile: bool,
    ) -> None:
        self.env, self.policy, self.batch, self.inbox = env, policy, batch, inbox
        self.slots, self.sampler, self.health, self.generator = slots, sampler, health, generator
        self.steps = below(batch, "steps")
        self._stored_obs, self._next_obs = below(self.steps, "obs"), below(self.steps, "next_obs")
        self._resets_late = resets_late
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
        self._flags = zeros(self.num_steps, len(_FLAGS) + 2, n)  # then `real`, and whether final observations came
        self.status = zeros(4 + health.summary_size, dtype=torch.int64)
        # The window's first and last step stay uncompiled: they would double the compile time to speed up one step.
        self._store_and_act = compiled(self._both, compile)

    def restart(self, obs: Leaves, staggered: bool) -> None:
        obs, sound = self.health.screen(obs)
        copy_into(self.obs, obs)
        self.obs_sound.fill_(True) if sound is None else self.obs_sound.copy_(sound)
        self.is_init.fill_(True)
        self.real.fill_(True)
        self.episodes.restart(staggered)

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
        inbox = self.inbox
        terminated, truncated = self.env.resolve_flags(inbox.terminated, inbox.truncated)
        done = terminated | truncated
        reward, valid = self.health.screen_reward(inbox.reward)
        obs, obs_sound = self.health.screen(inbox.obs)
        # A step counts only if its observation, its reward and the successor that it bootstraps from are finite.
        if obs_sound is not None:
            valid = valid & self.obs_sound & (obs_sound | done)
            self.obs_sound.copy_(obs_sound)
        if self._resets_late:
            valid = valid & self.real

        self._put(self.steps["reward",], reward)
        flags = [terminated, truncated, valid, self.is_init, self.real, inbox.has_final_obs.expand_as(done)]
        self._flags.index_copy_(0, self._t, torch.stack(flags).unsqueeze(0))
        for key, stored in self._next_obs.items():
            self._put(stored, select(done, inbox.final_obs[key], obs[key]))
        if self.slots:
            self.slots.store(inbox.final_obs, truncated)
        self.episodes.count(self._t, reward, self.real, done)

        copy_into(self.obs, obs)
        if self._resets_late:
            self.is_init.copy_(~valid & ~done)
            self.real.copy_(~done)
        else:
            self.is_init.copy_(done | ~valid)
        self._t.copy_((self._t + 1) % self.num_steps)

    def finish(self) -> None:
        steps = self.steps
        *flags, real, has_final_obs = self._flags.unbind(1)
        terminated, truncated, valid, _ = flags
        if self.slots:
            valid &= self.health.screen_slots(self.slots.obs, truncated)
        for name, flag in zip(_FLAGS, flags):
            steps[name,].copy_(flag.T)
        for key in self.health.keys if self._next_obs else ():
            self._next_obs[key].nan_to_num_(0.0, 0.0, 0.0)
        self.episodes.finish(terminated, truncated)
        steps["log_prob",].copy_(self.policy.actor.distribution.log_prob(steps["action_params",], steps["action",]))
        copy_into(below(self.batch, "last_obs"), self.obs)
        if ("traj_id",) in steps:
            started = self.trajectories[:, None] + steps["is_init",].cumsum(1)
            steps["traj_id",].copy_(
                (started - 1) * len(started) + torch.arange(len(started), device=started.device)[:, None]
            )
            self.trajectories.copy_(started[:, -1])
        most_timeouts, dropped = truncated.sum(0).max(), (real & ~valid).sum()
        drawn = self.sampler.cursor if self.sampler else torch.zeros_like(dropped)
        lacking = ((terminated | truncated if self._next_obs else truncated) & ~has_final_obs).sum()
        self.status.copy_(torch.cat([torch.stack([most_timeouts, drawn, dropped, lacking]), self.health.summary()]))

    def carried(self) -> dict[str, Any]:
        """The tensors that a checkpoint must hold for the running episodes to go on."""
        flags = {"is_init": self.is_init, "obs_sound": self.obs_sound, "real": self.real}
        counts = {
            "running": self.episodes.running,
            "staggered": self.episodes.staggered,
            "trajectories": self.trajectories,
        }
        return {"obs": self.obs, "memory": self.memory, **flags, **counts}
