"""The tensor work of a rollout: act, store each step, and complete the batch.

A rollout of T steps is `begin_act`, then `store_act` T - 1 times, then `store_finish`, with an env step between each
two. These three take no arguments and change buffers in place, so that each can be captured as a graph.

The buffers are dicts keyed by tuples (`Leaves`), since TensorDicts are too slow to use on every step. `x["reward",]`
looks up such a key, of length one. The guard is the `NonFiniteGuard`, which finds NaN and infinity.
"""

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
    """The flags that each step records for each env. The guard's results follow these in the same buffer."""

    terminated: Tensor
    truncated: Tensor
    timed_out: Tensor  # also under a finite horizon, where `truncated` is never set
    is_init: Tensor  # The memory was cleared before the step.
    is_transition: Tensor  # False on a step that the env spent on its reset
    has_final_obs: Tensor
    obs_is_finite: Tensor  # of the observation that the policy acted on


class Counts(NamedTuple):
    """The numbers that the host reads after each rollout."""

    most_timeouts: int  # of any one env
    rows_drawn: int  # from the dataset of start states
    held_out_rows_drawn: int
    dropped_steps: int  # because of NaN or infinity
    held_out_dropped_steps: int
    missing_final_obs: int  # ends of episodes that needed a final observation, and came without
    largest_output: int  # of the actor, in absolute value. A huge one hints at divergence.
    has_end_reward: int  # 1 once `EndRewardWatch` has found the reward of time-outs special


_NUM_FLAGS = len(_Flags._fields)
_NUM_COUNTS = len(Counts._fields)


class VersionWatch:
    """Advances `policy.version` when the actor's weights have changed and no learner has counted the change."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._version = policy.version.clone()
        self.checksum = self.checksum_now()

    def checksum_now(self) -> Tensor:
        """Returns the L1 norm of the actor's weights."""
        weights = [parameter.detach() for parameter in self._policy.actor.parameters()]
        if not weights:
            return torch.zeros_like(self._version)
        return torch.stack(torch._foreach_norm(weights, 1, dtype=torch.float64)).sum()  # noqa: SLF001

    def update(self) -> None:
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
    """The buffers and the rule with which a rollout handles time-outs."""

    step_buffers: StepBuffers
    buffer: FinalObsBuffer | None
    ends_early: bool  # final_obs="early": the step of each time-out is left out of learning


class Rollout:
    """The buffers of a rollout, and the steps that fill them.

    Each buffer has a row for each of the N envs. The training envs come first, in the env's order, and the held-out
    envs last. `steps` holds the batch's [N, T, ...] entries, and `action` [N, ...] is what the env is to run next.
    """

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
        # If set, time-outs whose reward is special are learned from even without a final observation. If not, they
        # stay out until the collector has switched to a mode that computes one.
        self.accepts_inexact_time_outs = torch.zeros((), dtype=torch.bool, device=env.device)
        self.set_buffers(batch, plan)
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

        num_held_out = held_out.count if held_out else 0
        self._training_rows = slice(n - num_held_out)

        # What carries over from one step, and one rollout, to the next.
        self.obs = {key: field.zeros(n, device=env.device) for key, field in env.spec.obs.items()}
        self.memory = {role: snapshot(network.fresh_memory(n)) for role, network in networks_of(policy).items()}
        self.is_init = ~zeros(n)  # The memory is cleared before this step.
        self.obs_is_finite = ~zeros(n)
        self.is_transition = ~zeros(n)  # False on the step that a Gymnasium env spends on its reset
        self.trajectories = zeros(n, dtype=torch.int64)  # how many each row has started, for `traj_id`
        self.episodes = EpisodeCounter(n, self.num_steps, env.device)

        self.action = env.spec.action.zeros(n, device=env.device)
        self._t = zeros(1, dtype=torch.int64)  # the step's index, on the device so that one graph serves every step
        self._noise = zeros(n, policy.actor.distribution.size, dtype=torch.float32)
        # [T, checks, N]: the `_Flags`, then whether each of the guard's groups is finite, then whether the reward is.
        self._flags = zeros(self.num_steps, _NUM_FLAGS + len(guard.keys) + 1, n)
        self._status = zeros(_NUM_COUNTS + guard.summary_size, dtype=torch.int64)  # see `_write_status`
        # The rollout's first and last step stay uncompiled: they would double the compile time to speed up one step.
        self._compiled_step = compiled(self._store_then_act, compile)

    def set_buffers(self, batch: Leaves, plan: FinalObsPlan) -> None:
        """Points the rollout at the buffers that it fills. Call it only between two rollouts."""
        self.batch = batch
        self.steps = below(batch, "steps")
        self._stored_obs = below(self.steps, "obs")
        self._next_obs = below(self.steps, "next_obs")
        self.step_buffers, self.final_obs_buffer, self._ends_early = plan

    def restart(self, obs: Leaves, staggered: bool) -> None:
        """Takes the first observation after a reset of all envs."""
        if self._held_out:
            obs = _map_leaves(self._held_out.by_row, obs)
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
        """Returns the rollout's counts, and the summary of the guard's checks. This is its one host read."""
        values = self._status.tolist()
        return Counts(*values[:_NUM_COUNTS]), values[_NUM_COUNTS:]

    def begin_act(self) -> None:
        """Starts the rollout, and chooses its first action."""
        self._t.zero_()
        if self.final_obs_buffer:
            self.final_obs_buffer.count.zero_()
        for role, memory in self.memory.items():
            copy_into(below(self.batch, "memory", role), getattr(self.policy, role).clear(memory, self.is_init))
        self.version_watch.update()
        self.batch["policy_version",].copy_(self.policy.version)
        std = self.policy.actor.distribution.shared_std()
        if std is not None:
            self.batch["action_std",].copy_(std)
        self._fill_noise()
        self._act()

    def store_act(self) -> None:
        """Stores what the env returned, and chooses the next action."""
        self._fill_noise()
        self._compiled_step()

    def store_finish(self) -> None:
        """Stores the last step, and completes the batch."""
        self._store()
        self._finish()

    def _fill_noise(self) -> None:
        self.policy.actor.distribution.fill_noise(self._noise, self.generator)  # Inductor takes no generator.

    def _store_then_act(self) -> None:
        self._store()
        self._act()

    def _write_step(self, buffer: Tensor, value: Tensor) -> None:
        """Does `buffer[:, t] = value`, for a buffer [N, T, ...]."""
        buffer.index_copy_(1, self._t, value.unsqueeze(1))

    def _act(self) -> None:
        """Chooses the next action, and stores it with the observation that it answers."""
        actor = self.policy.actor
        memory = self.memory["actor"]
        for key, stored in self._stored_obs.items():
            self._write_step(stored, self.obs[key])
        cleared_memory = actor.clear(memory, self.is_init)
        if self._held_out:
            action, new_memory, outputs = self._act_with_held_out(self.obs, cleared_memory)
        else:
            action, new_memory, outputs = self._choose_action(self.obs, cleared_memory)
        self._write_step(self.steps["action",], action)
        for key, output in outputs.items():
            self._write_step(self.steps[key], output)
        copy_into(memory, new_memory)
        for sampler in self.samplers:
            reset_row = sampler.row
            if self._held_out:
                reset_row = self._held_out.by_row(reset_row)
            self._write_step(self.steps["reset_row",][sampler.envs], reset_row[sampler.envs])

    def _choose_action(self, obs: Leaves, memory: Leaves) -> tuple[Tensor, Leaves, Leaves]:
        """Writes `self.action`. Returns it, with the new memory and the policy's other outputs."""
        distribution = self.policy.actor.distribution
        params, new_memory, outputs = self.policy.actor.act(obs, memory)
        if self._deterministic:
            action = distribution.mode(params)
        else:
            action = distribution.sample(params, self._noise)
            if self._held_out:
                action = select(self._held_out.mask, distribution.mode(params), action)
        return self.action.copy_(action), new_memory, outputs

    def _act_with_held_out(self, obs: Leaves, memory: Leaves) -> tuple[Tensor, Leaves, Leaves]:
        """Runs `_choose_action` with the envs in their own order, since a user's policy may also read the env."""
        envs = self._held_out
        assert envs is not None
        actor_obs = _map_leaves(envs.by_env, {key: obs[key] for key in self.policy.actor.inputs})
        action, new_memory, outputs = self._choose_action(actor_obs, _map_leaves(envs.by_env, memory))
        return envs.by_row(action), _map_leaves(envs.by_row, new_memory), _map_leaves(envs.by_row, outputs)

    def _store(self) -> None:
        """Stores the env's results, and works out only what the next step needs.

        The rest waits for `_finish`, which does it once for all steps.
        """
        step = self.step_buffers.by_row(self._held_out) if self._held_out else self.step_buffers
        terminated, truncated = self.env.resolve_flags(step.terminated, step.truncated)
        timed_out = truncated
        if self.env.finite_horizon:
            timed_out = self.env.timed_out(step.terminated, step.truncated)
        done = terminated | truncated

        reward, reward_finite = self.guard.screen_reward(step.reward)
        final_obs = step.final_obs
        if self.final_obs_buffer and self.env.final_obs_is_optional:
            # Without a final observation, the step bootstraps from its own, as in rsl_rl, if at all.
            final_obs = {key: select(step.has_final_obs, x, self.obs[key]) for key, x in final_obs.items()}
        groups_finite = self.guard.screen_into(step.obs, self.obs)

        flags = _Flags(
            terminated, truncated, timed_out, self.is_init, self.is_transition, step.has_final_obs, self.obs_is_finite
        )
        self._flags.index_put_((self._t,), torch.stack([*flags, *groups_finite, reward_finite]))
        self._write_step(self.steps["reward",], reward)
        for key, stored in self._next_obs.items():
            self._write_step(stored, select(done, step.final_obs[key], self.obs[key]))
        if self.final_obs_buffer:
            self.final_obs_buffer.store(final_obs, truncated)
        self.episodes.count(self._t, reward, self.is_transition, done)

        # The memory is cleared after the end of an episode, and after a step with NaN or infinity.
        is_finite = reward_finite & self.obs_is_finite
        if groups_finite:
            self.obs_is_finite.copy_(reduce(and_, groups_finite))
            is_finite &= self.obs_is_finite
        if self._resets_late:  # The new episode starts one step later, after the step that the env spends on its reset.
            self.is_init.copy_(~((is_finite & self.is_transition) | done))
            self.is_transition.copy_(~done)
        else:
            self.is_init.copy_(done | ~is_finite)
        self._t.add_(1).remainder_(self.num_steps)

    def _finish(self) -> None:
        """Completes the batch, and writes the status for the host. The flags are [T, N], and the steps are [N, T]."""
        steps = self.steps
        step_flags, finite = self._flags.tensor_split([_NUM_FLAGS], 1)
        flags = _Flags(*step_flags.unbind(1))
        next_obs_finite, reward_finite = finite.tensor_split([-1], 1)
        done = flags.terminated | flags.truncated
        self.guard.note(finite.all(0))

        # A step counts only if its observation, its reward and the successor that it bootstraps from are finite.
        valid = flags.is_transition & flags.obs_is_finite & reward_finite.squeeze(1) & (next_obs_finite.all(1) | done)
        if self._next_obs:
            valid &= self.guard.screen_next_obs(self._next_obs).T
        elif self.final_obs_buffer:
            valid &= self.guard.screen_final_obs(self.final_obs_buffer.obs, flags.truncated)
        valid = self.guard.screen_learner_groups(self._stored_obs, valid)
        dropped = flags.is_transition & ~valid
        valid &= ~self._time_outs_to_leave_out(flags)
        if self.env.may_lack_some_final_obs and self.step_buffers.final_obs:
            valid &= flags.has_final_obs | ~flags.truncated

        steps["terminated",].copy_(flags.terminated.T)
        steps["truncated",].copy_(flags.truncated.T)
        steps["valid",].copy_(valid.T)
        steps["is_init",].copy_(flags.is_init.T)
        self.episodes.finish(flags.terminated, flags.truncated, flags.timed_out)
        params = steps.get(("action_params",))  # A user's policy has none.
        if params is not None:
            steps["log_prob",].copy_(self.policy.actor.distribution.log_prob(params, steps["action",]))
        copy_into(below(self.batch, "last_obs"), self.obs)
        if ("traj_id",) in steps:
            self._number_trajectories()
        self._write_status(flags, done, dropped)

    def _write_status(self, flags: _Flags, done: Tensor, dropped: Tensor) -> None:
        """Gathers the `Counts` and the guard's summary in one tensor, for `read_status`. The arguments are [T, N]."""
        zero = self._t.new_zeros(())
        cursors = {sampler.is_held_out: sampler.cursor for sampler in self.samplers}
        actor_output = self.steps.get(("action_params",))
        if actor_output is None:
            actor_output = self.steps["action",].float()
        needs_final_obs = done if self._next_obs else flags.truncated
        counts = dict(
            most_timeouts=flags.truncated.sum(0).max(),
            rows_drawn=cursors.get(False, zero),
            held_out_rows_drawn=cursors.get(True, zero),
            dropped_steps=dropped[:, self._training_rows].sum(),
            held_out_dropped_steps=dropped[:, self._training_rows.stop :].sum() if self._held_out else zero,
            missing_final_obs=(needs_final_obs & ~flags.has_final_obs).sum(),
            largest_output=largest_output(actor_output[self._training_rows]),
            has_end_reward=self.end_reward_watch.is_seen if self.end_reward_watch else zero,
        )
        self._status.copy_(torch.cat([torch.stack([counts[name] for name in Counts._fields]), self.guard.summary()]))

    def _number_trajectories(self) -> None:
        """Writes `traj_id`. The k-th trajectory of row i, counted from 0, gets the id k * N + i."""
        started = self.trajectories[:, None] + self.steps["is_init",].cumsum(1)
        envs = torch.arange(len(started), device=started.device)[:, None]
        self.steps["traj_id",].copy_((started - 1) * len(started) + envs)
        self.trajectories.copy_(started[:, -1])

    def _time_outs_to_leave_out(self, flags: _Flags) -> Tensor:
        """Returns the time-outs [T, N] that have no final observation, unless their reward has proved special.

        GAE passes nothing back through an invalid step, so the step before ends the sum, with an exact bootstrap.
        """
        left_out = flags.truncated
        if not self._ends_early:
            left_out = left_out & ~flags.has_final_obs
        watch = self.end_reward_watch
        if watch is None:
            return left_out if self._ends_early else torch.zeros_like(left_out)
        done = flags.terminated | flags.truncated | ~flags.is_transition
        watch.look(*(x[self._training_rows] for x in (self.steps["reward",], done.T, left_out.T)))
        return left_out & ~(watch.is_seen & self.accepts_inexact_time_outs)

    def state_tensors(self) -> dict[str, Any]:
        """Returns the live tensors that a checkpoint must hold for the running episodes to continue."""
        # The keys are those of the stored format.
        tensors = {
            "obs": self.obs,
            "memory": self.memory,
            "is_init": self.is_init,
            "obs_sound": self.obs_is_finite,
            "real": self.is_transition,
            "running": self.episodes.running,
            "staggered": self.episodes.staggered,
            "trajectories": self.trajectories,
        }
        if getattr(self.policy.actor.distribution, "holds_noise", False):  # It reuses its noise on later steps.
            tensors["noise"] = self._noise
        return tensors


def _map_leaves(function: Callable[[Tensor], Tensor], leaves: Leaves) -> Leaves:
    return {key: function(x) for key, x in leaves.items()}
