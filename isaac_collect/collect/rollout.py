"""The per-step work of a rollout. Its methods take no arguments and change buffers in place, for graphs."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isaac_collect.collect.buffers import StepBuffers
from isaac_collect.collect.episode_stats import EpisodeCounter
from isaac_collect.collect.final_obs import EndRewardWatch, FinalObsBuffer
from isaac_collect.envs.base import Env
from isaac_collect.envs.held_out import HeldOutEnvs
from isaac_collect.graphs.executor import compiled
from isaac_collect.guards import NonFiniteGuard, largest_output
from isaac_collect.policy.actor_critic import Policy, networks_of
from isaac_collect.resets.sampler import Sampler
from isaac_collect.utils.tensors import Leaves, below, copy_into, select, snapshot


class _Flags(NamedTuple):
    """What each step notes about each env. The guard's results follow these in the same buffer."""

    terminated: Tensor
    truncated: Tensor
    timed_out: Tensor  # also under a finite horizon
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


class FinalObsPlan(NamedTuple):
    """What a rollout does about time-outs."""

    step_buffers: StepBuffers
    buffer: FinalObsBuffer | None
    ends_early: bool


class Rollout:
    """Its buffers have a row for each env. Those of held-out envs come last, and the others are in the env's order."""

    def __init__(
        self,
        env: Env,
        policy: Policy,
        batch: Leaves,
        plan: FinalObsPlan,
        samplers: Sequence[Sampler],
        held_out: HeldOutEnvs | None,
        deterministic: bool,
        guard: NonFiniteGuard,
        generator: torch.Generator,
        resets_late: bool,
        end_reward_watch: EndRewardWatch | None,
        compile: bool,
    ) -> None:
        self.env = env
        self.policy = policy
        # Then time-outs whose reward is special count without a final observation. Otherwise they wait for one.
        self.has_no_exact_way = torch.zeros((), dtype=torch.bool, device=env.device)
        self.use(batch, plan)
        self._held_out = held_out
        self.samplers = samplers
        self._deterministic = deterministic
        self.guard = guard
        self.generator = generator
        self._resets_late = resets_late
        self.end_reward_watch = end_reward_watch
        self.version_watch = VersionWatch(policy)
        n, self.num_steps = self.steps["reward",].shape

        def zeros(*shape: int, dtype: torch.dtype = torch.bool) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=env.device)

        self._learned = slice(n - (held_out.count if held_out else 0))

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

    def use(self, batch: Leaves, plan: FinalObsPlan) -> None:
        """At the start, or between two rollouts."""
        self.batch = batch
        self.steps = below(batch, "steps")
        self._stored_obs = below(self.steps, "obs")
        self._next_obs = below(self.steps, "next_obs")
        self.step_buffers, self.final_obs_buffer, self._ends_early = plan

    def restart(self, obs: Leaves, staggered: bool) -> None:
        if self._held_out:
            obs = _each(self._held_out.by_row, obs)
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
        act = self._act_with_held_out if self._held_out else self._choose_action
        action, new_memory, outputs = act(self.obs, actor.clear(memory, self.is_init))
        self._put(self.steps["action",], action)
        for key, output in outputs.items():
            self._put(self.steps[key], output)
        copy_into(memory, new_memory)
        for sampler in self.samplers:
            row = self._held_out.by_row(sampler.row) if self._held_out else sampler.row
            self._put(self.steps["reset_row",][sampler.envs], row[sampler.envs])

    def _choose_action(self, obs: Leaves, memory: Leaves) -> tuple[Tensor, Leaves, Leaves]:
        """Writes `action`. Returns it, with the new memory and the policy's other outputs."""
        distribution = self.policy.actor.distribution
        params, new_memory, outputs = self.policy.actor.act(obs, memory)
        action = distribution.mode(params) if self._deterministic else distribution.sample(params, self._noise)
        if self._held_out and not self._deterministic:
            action = select(self._held_out.mask, distribution.mode(params), action)
        return self.action.copy_(action), new_memory, outputs

    def _act_with_held_out(self, obs: Leaves, memory: Leaves) -> tuple[Tensor, Leaves, Leaves]:
        """The policy gets the envs in their own order, since a user's may also read the env."""
        envs = self._held_out
        assert envs is not None
        read = {key: obs[key] for key in self.policy.actor.inputs}
        action, new_memory, outputs = self._choose_action(_each(envs.by_env, read), _each(envs.by_env, memory))
        return envs.by_row(action), _each(envs.by_row, new_memory), _each(envs.by_row, outputs)

    def _store(self) -> None:
        """Only what the next step needs is worked out here. The rest waits for `_finish`, which does it once."""
        step = self.step_buffers.by_row(self._held_out) if self._held_out else self.step_buffers
        terminated, truncated = self.env.resolve_flags(step.terminated, step.truncated)
        timed_out = self.env.timed_out(step.terminated, step.truncated) if self.env.finite_horizon else truncated
        done = terminated | truncated
        reward, reward_finite = self.guard.screen_reward(step.reward)
        final_obs = step.final_obs
        if self.final_obs_buffer and self.env.final_obs_is_optional:
            # Without one, the step bootstraps as in rsl_rl, if at all.
            final_obs = {key: select(step.has_final_obs, x, self.obs[key]) for key, x in final_obs.items()}
        groups_finite = self.guard.screen_into(step.obs, self.obs)
        flags = _Flags(
            terminated, truncated, timed_out, self.is_init, self.is_transition, step.has_final_obs, self.obs_is_finite
        )
        self._flags.index_put_((self._t,), torch.stack([*flags, *groups_finite, reward_finite]))
        self._put(self.steps["reward",], reward)
        for key, stored in self._next_obs.items():
            self._put(stored, select(done, step.final_obs[key], self.obs[key]))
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
        self.episodes.finish(terminated, truncated, flags.timed_out)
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
            held_out_dropped_steps=dropped[:, self._learned.stop :].sum() if self._held_out else zero,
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
        return left_out & ~(self.end_reward_watch.is_seen & self.has_no_exact_way)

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


def _each(function: Callable[[Tensor], Tensor], leaves: Leaves) -> Leaves:
    return {key: function(x) for key, x in leaves.items()}
