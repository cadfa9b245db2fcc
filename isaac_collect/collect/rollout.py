"""The per-step work of a rollout. Its methods take no arguments and change buffers in place, for graphs."""

from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.collect.final_obs import EndRewardWatch, FinalObsBuffer
from isaac_collect.envs.base import Env, Step, check_obs, check_per_env
from isaac_collect.errors import UsageError
from isaac_collect.graphs.executor import compiled
from isaac_collect.guards import NonFiniteGuard, largest_output
from isaac_collect.policy.actor_critic import Policy, networks_of
from isaac_collect.resets.sampler import Sampler
from isaac_collect.tensors import Key, Leaves, below, copy_into, copy_together, select, snapshot


class _Flags(NamedTuple):
    """What each step notes about each env. The guard's results follow these in the same buffer."""

    terminated: Tensor
    truncated: Tensor
    is_init: Tensor
    is_transition: Tensor
    has_final_obs: Tensor
    obs_is_finite: Tensor


class Counts(NamedTuple):
    """What the host needs to know about a rollout."""

    most_timeouts: int  # of any one env
    rows_drawn: int
    held_out_rows_drawn: int
    dropped_steps: int
    held_out_dropped_steps: int
    missing_final_obs: int
    largest_output: int
    has_end_reward: int


_OWN_FLAGS = len(_Flags._fields)
_COUNTS = len(Counts._fields)


class StepBuffers:
    """The fixed buffers through which an env's results reach the graphs."""

    def __init__(self, env: Env, final_keys: tuple[Key, ...]) -> None:
        self._num_envs = env.num_envs
        self._fields = env.spec.obs
        self._final_fields = {key: env.spec.obs[key] for key in final_keys}
        self.obs = {key: field.zeros(env.num_envs, device=env.device) for key, field in self._fields.items()}
        self.final_obs = {key: torch.zeros_like(self.obs[key]) for key in final_keys}
        self.reward = torch.zeros(env.num_envs, device=env.device)
        self.terminated = torch.zeros(env.num_envs, dtype=torch.bool, device=env.device)
        self.truncated = torch.zeros_like(self.terminated)
        self.has_final_obs = torch.zeros_like(self.terminated)
        self._no = self.has_final_obs.clone()
        self._yes = ~self.has_final_obs

    def check(self, step: Step) -> None:
        check_obs(step.obs, self._fields, self._num_envs)
        if len(step.obs) != len(self._fields):
            added = [".".join(key) for key in step.obs if key not in self._fields]
            raise UsageError(
                f"The env's observation has gained the groups {added}. Return the same groups on every step."
            )
        check_per_env(self._num_envs, reward=step.reward, terminated=step.terminated, truncated=step.truncated)
        if step.final_obs is not None:
            check_obs(step.final_obs, self._final_fields, self._num_envs, "final observation")

    def load(self, step: Step) -> None:
        pairs = [(self.reward, step.reward), (self.terminated, step.terminated), (self.truncated, step.truncated)]
        pairs += [(buffer, step.obs[key]) for key, buffer in self.obs.items()]
        pairs.append((self.has_final_obs, self._no if step.final_obs is None else self._yes))
        if step.final_obs is not None:
            pairs += [(buffer, step.final_obs[key]) for key, buffer in self.final_obs.items()]
        copy_together(pairs)

    def scramble(self, generator: torch.Generator) -> None:
        """Fill with made-up data, so that comparing a replay with an eager run has something to tell them apart."""
        for buffer in (self.reward, *self.obs.values(), *self.final_obs.values()):
            if buffer.is_floating_point():
                buffer.normal_(generator=generator)
        self.terminated.bernoulli_(0.25, generator=generator)
        self.truncated.bernoulli_(0.25, generator=generator)


class VersionWatch:
    """Advances `policy.version` if the actor's weights have changed, and no learner of ours has counted that."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._version = policy.version.clone()
        self.checksum = self.checksum_now()

    def checksum_now(self) -> Tensor:
        weights = [parameter.detach() for parameter in self._policy.actor.parameters()]
        if not weights:
            return torch.zeros_like(self._version)
        return torch.stack(torch._foreach_norm(weights, 1, dtype=torch.float64)).sum()  # noqa: SLF001

    def look(self) -> None:
        version = self._policy.version
        checksum = self.checksum_now()
        version += (checksum != self.checksum) & (version == self._version)
        self.checksum.copy_(checksum)
        self._version.copy_(version)

    def state_dict(self) -> dict[str, Tensor]:
        return {"version": self._policy.version.clone(), "checksum": self.checksum.clone()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._policy.version.copy_(state["version"])
        self._version.copy_(state["version"])
        self.checksum.copy_(state["checksum"])


class Rollout:
    def __init__(
        self,
        env: Env,
        policy: Policy,
        batch: Leaves,
        step_buffers: StepBuffers,
        final_obs_buffer: FinalObsBuffer | None,
        samplers: Sequence[Sampler],
        num_held_out: int,
        deterministic: bool,
        guard: NonFiniteGuard,
        generator: torch.Generator,
        resets_late: bool,
        ends_early: bool,
        end_reward_watch: EndRewardWatch | None,
        compile: bool,
    ) -> None:
        self.env = env
        self.policy = policy
        self.batch = batch
        self.step_buffers = step_buffers
        self.final_obs_buffer = final_obs_buffer
        self.samplers = samplers
        self._deterministic = deterministic
        self.guard = guard
        self.generator = generator
        self.steps = below(batch, "steps")
        self._stored_obs = below(self.steps, "obs")
        self._next_obs = below(self.steps, "next_obs")
        self._resets_late = resets_late
        self._ends_early = ends_early
        self.end_reward_watch = end_reward_watch
        self.version_watch = VersionWatch(policy)
        n, self.num_steps = self.steps["reward",].shape

        def zeros(*shape: int, dtype: torch.dtype = torch.bool) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=env.device)

        self._learned = slice(n - num_held_out)  # The last envs play held-out rows.
        self._is_held_out = torch.arange(n, device=env.device) >= n - num_held_out if num_held_out else None

        # What carries over from one step, and one rollout, to the next.
        self.obs = {key: field.zeros(n, device=env.device) for key, field in env.spec.obs.items()}
        self.memory = {role: snapshot(network.fresh_memory(n)) for role, network in networks_of(policy).items()}
        self.is_init = ~zeros(n)  # The memory is cleared before this step.
        self.obs_is_finite = ~zeros(n)
        self.is_transition = ~zeros(n)  # False on the step that a Gymnasium env spends on its reset
        self.trajectories = zeros(n, dtype=torch.int64)
        self.episodes = EpisodeCounter(n, self.num_steps, env.device)

        self.action = env.spec.action.zeros(n, device=env.device)
        self._t = zeros(1, dtype=torch.int64)
        self._noise = zeros(n, policy.actor.distribution.size, dtype=torch.float32)
        self._flags = zeros(self.num_steps, _OWN_FLAGS + len(guard.keys) + 1, n)
        self._status = zeros(_COUNTS + guard.summary_size, dtype=torch.int64)
        # The rollout's first and last step stay uncompiled: they would double the compile time to speed up one step.
        self._compiled_step = compiled(self._store_then_act, compile)

    def restart(self, obs: Leaves, staggered: bool) -> None:
        self.is_init.fill_(True)
        self.is_transition.fill_(True)
        finite = torch.stack([*self.guard.screen_into(obs, self.obs), self.is_transition])  # There is no reward yet.
        self.guard.note(finite)
        self.obs_is_finite.copy_(finite.all(0))
        self.episodes.restart(staggered)

    def clear_observations(self) -> None:
        for stored in (*self._stored_obs.values(), *self._next_obs.values()):
            stored.zero_()

    def read_status(self) -> tuple[Counts, list[int]]:
        """The rollout's one host read: its counts, and the summary of the guard's checks."""
        values = self._status.tolist()
        return Counts(*values[:_COUNTS]), values[_COUNTS:]

    def begin_act(self) -> None:
        """Start the rollout, and choose its first action."""
        self._t.zero_()
        if self.final_obs_buffer:
            self.final_obs_buffer.count.zero_()
        for role, memory in self.memory.items():
            copy_into(below(self.batch, "memory", role), getattr(self.policy, role).clear(memory, self.is_init))
        self.version_watch.look()
        self.batch["policy_version",].copy_(self.policy.version)
        std = self.policy.actor.distribution.shared_std()
        if std is not None:
            self.batch["action_std",].copy_(std)
        self._fill_noise()
        self._act()

    def store_act(self) -> None:
        """Store what the env returned, and choose the next action."""
        self._fill_noise()
        self._compiled_step()

    def store_finish(self) -> None:
        """Store the last step, and complete the batch."""
        self._store()
        self._finish()

    def _fill_noise(self) -> None:
        self.policy.actor.distribution.fill_noise(self._noise, self.generator)  # Inductor takes no generator.

    def _store_then_act(self) -> None:
        self._store()
        self._act()

    def _put(self, buffer: Tensor, value: Tensor) -> None:
        buffer.index_copy_(1, self._t, value.unsqueeze(1))

    def _act(self) -> None:
        actor = self.policy.actor
        memory = self.memory["actor"]
        for key, stored in self._stored_obs.items():
            self._put(stored, self.obs[key])
        params, new_memory, outputs = actor.act(self.obs, actor.clear(memory, self.is_init))
        self.action.copy_(self._choose_action(params))
        self._put(self.steps["action",], self.action)
        for key, output in outputs.items():
            self._put(self.steps[key], output)
        copy_into(memory, new_memory)
        for sampler in self.samplers:
            self._put(self.steps["reset_row",][sampler.envs], sampler.row[sampler.envs])

    def _choose_action(self, params: Tensor) -> Tensor:
        distribution = self.policy.actor.distribution
        if self._deterministic:
            return distribution.mode(params)
        action = distribution.sample(params, self._noise)
        return action if self._is_held_out is None else select(self._is_held_out, distribution.mode(params), action)

    def _store(self) -> None:
        """Only what the next step needs is worked out here. The rest waits for `_finish`, which does it once."""
        step_buffers = self.step_buffers
        terminated, truncated = self.env.resolve_flags(step_buffers.terminated, step_buffers.truncated)
        done = terminated | truncated
        reward, reward_finite = self.guard.screen_reward(step_buffers.reward)
        final_obs = step_buffers.final_obs
        if self.final_obs_buffer and self.env.final_obs_is_optional:
            # Without one, the step bootstraps as in rsl_rl, if at all.
            final_obs = {key: select(step_buffers.has_final_obs, x, self.obs[key]) for key, x in final_obs.items()}
        groups_finite = self.guard.screen_into(step_buffers.obs, self.obs)
        flags = _Flags(
            terminated, truncated, self.is_init, self.is_transition, step_buffers.has_final_obs, self.obs_is_finite
        )
        self._flags.index_put_((self._t,), torch.stack([*flags, *groups_finite, reward_finite]))
        self._put(self.steps["reward",], reward)
        for key, stored in self._next_obs.items():
            self._put(stored, select(done, step_buffers.final_obs[key], self.obs[key]))
        if self.final_obs_buffer:
            self.final_obs_buffer.store(final_obs, truncated)
        self.episodes.count(self._t, reward, self.is_transition, done)

        is_finite = reward_finite & self.obs_is_finite
        if groups_finite:
            self.obs_is_finite.copy_(reduce(and_, groups_finite))
            is_finite &= self.obs_is_finite
        if self._resets_late:
            self.is_init.copy_(~((is_finite & self.is_transition) | done))
            self.is_transition.copy_(~done)
        else:
            self.is_init.copy_(done | ~is_finite)
        self._t.add_(1).remainder_(self.num_steps)

    def _finish(self) -> None:
        """Complete the batch. The flags are [T, N] here, and the batch's steps are [N, T]."""
        steps = self.steps
        own, finite = self._flags.tensor_split([_OWN_FLAGS], 1)
        flags = _Flags(*own.unbind(1))
        next_obs_finite, reward_finite = finite.tensor_split([-1], 1)
        terminated = flags.terminated
        truncated = flags.truncated
        done = flags.terminated | flags.truncated
        self.guard.note(finite.all(0))
        # A step counts only if its observation, its reward and the successor that it bootstraps from are finite.
        valid = flags.is_transition & flags.obs_is_finite & reward_finite.squeeze(1) & (next_obs_finite.all(1) | done)
        if self._next_obs:
            valid &= self.guard.screen_next_obs(self._next_obs).T
        elif self.final_obs_buffer:
            valid &= self.guard.screen_slots(self.final_obs_buffer.obs, truncated)
        valid = self.guard.screen_learners_groups(self._stored_obs, valid)
        dropped = flags.is_transition & ~valid
        valid &= ~self._left_out(flags)

        steps["terminated",].copy_(terminated.T)
        steps["truncated",].copy_(truncated.T)
        steps["valid",].copy_(valid.T)
        steps["is_init",].copy_(flags.is_init.T)
        self.episodes.finish(terminated, truncated)
        params = steps.get(("action_params",))  # A policy that is not ours has none.
        if params is not None:
            steps["log_prob",].copy_(self.policy.actor.distribution.log_prob(params, steps["action",]))
        copy_into(below(self.batch, "last_obs"), self.obs)
        if ("traj_id",) in steps:
            self._number_trajectories()

        zero = self._t.new_zeros(())
        cursors = {sampler.is_held_out: sampler.cursor for sampler in self.samplers}
        output = steps["action",].float() if params is None else params
        needs_final_obs = done if self._next_obs else truncated
        counts = dict(
            most_timeouts=truncated.sum(0).max(),
            rows_drawn=cursors.get(False, zero),
            held_out_rows_drawn=cursors.get(True, zero),
            dropped_steps=dropped[:, self._learned].sum(),
            held_out_dropped_steps=zero if self._is_held_out is None else (dropped & self._is_held_out).sum(),
            missing_final_obs=(needs_final_obs & ~flags.has_final_obs).sum(),
            largest_output=largest_output(output[self._learned]),
            has_end_reward=self.end_reward_watch.is_seen if self.end_reward_watch else zero,
        )
        self._status.copy_(torch.cat([torch.stack([counts[name] for name in Counts._fields]), self.guard.summary()]))

    def _number_trajectories(self) -> None:
        started = self.trajectories[:, None] + self.steps["is_init",].cumsum(1)
        envs = torch.arange(len(started), device=started.device)[:, None]
        self.steps["traj_id",].copy_((started - 1) * len(started) + envs)
        self.trajectories.copy_(started[:, -1])

    def _left_out(self, flags: _Flags) -> Tensor:
        """Time-outs without a final observation, unless their reward has proved special.

        GAE passes nothing back through an invalid step, so the step before ends the sum, with an exact bootstrap.
        """
        left_out = flags.truncated if self._ends_early else flags.truncated & ~flags.has_final_obs
        if self.end_reward_watch is None:
            return left_out if self._ends_early else torch.zeros_like(left_out)
        done = flags.terminated | flags.truncated | ~flags.is_transition
        self.end_reward_watch.look(*(x[self._learned] for x in (self.steps["reward",], done.T, left_out.T)))
        return left_out & ~self.end_reward_watch.is_seen

    def carried(self) -> dict[str, Any]:
        """The tensors that a checkpoint must hold for the running episodes to go on."""
        # The keys are those of the stored format.
        flags = {"is_init": self.is_init, "obs_sound": self.obs_is_finite, "real": self.is_transition}
        counts = {
            "running": self.episodes.running,
            "staggered": self.episodes.staggered,
            "trajectories": self.trajectories,
        }
        noise = {"noise": self._noise} if getattr(self.policy.actor.distribution, "holds_noise", False) else {}
        return {"obs": self.obs, "memory": self.memory, **flags, **counts, **noise}


class EpisodeCounter:
    """Returns and lengths of episodes, counted on the device."""

    def __init__(self, num_envs: int, num_steps: int, device: torch.device) -> None:
        # Return and length. float64 keeps long sums exact, and lets one buffer hold both.
        self.running = torch.zeros(num_envs, 2, dtype=torch.float64, device=device)
        self.staggered = torch.zeros(num_envs, dtype=torch.bool, device=device)  # still in a shortened first episode
        self._history = torch.zeros(num_steps, num_envs, 2, dtype=torch.float64, device=device)
        self._ended = torch.zeros(num_steps, num_envs, dtype=torch.bool, device=device)
        self._terminated = torch.zeros_like(self._ended)
        self._cut_short = torch.zeros_like(self._ended)

    def restart(self, staggered: bool) -> None:
        self.running.zero_()
        self.staggered.fill_(staggered)

    def including(self, reward: Tensor) -> tuple[Tensor, Tensor]:
        """Return and length with one more step, which has not been counted yet."""
        return (self.running[:, 0] + reward.nan_to_num(0.0, 0.0, 0.0)).float(), self.running[:, 1].long() + 1

    def count(self, t: Tensor, reward: Tensor, is_transition: Tensor, done: Tensor) -> None:
        self.running += torch.stack([reward, is_transition], 1)
        self._history.index_put_((t,), self.running)
        self.running.masked_fill_(done.unsqueeze(1), 0.0)

    def finish(self, terminated: Tensor, truncated: Tensor) -> None:
        """Take the rollout's flags, [T, N]."""
        done = terminated | truncated
        self._ended.copy_(done)
        self._terminated.copy_(terminated)
        self._cut_short.copy_(truncated & self.staggered & (done.cumsum(0) == 1))
        self.staggered &= ~done.any(0)

    def totals(self, envs: slice) -> Tensor:
        whole = (self._ended > self._cut_short)[:, envs].unsqueeze(-1)
        return torch.cat([whole.sum((0, 1)), torch.where(whole, self._history[:, envs], 0.0).sum((0, 1))])

    def records(self, steps: Leaves, envs: slice) -> TensorDict:
        """The rollout's finished episodes, by time and then by env. `nonzero` is the one host read."""
        t, env = self._ended[:, envs].nonzero().unbind(1)
        env = env + envs.start
        totals = self._history[t, env]
        records = {
            "env": env,
            "episode_return": totals[:, 0].float(),
            "episode_length": totals[:, 1].long(),
            "terminated": self._terminated[t, env],
            "cut_short": self._cut_short[t, env],
        }
        if ("reset_row",) in steps:
            records["reset_row"] = steps["reset_row",][env, t]
        return TensorDict(records, [len(env)], env.device)
