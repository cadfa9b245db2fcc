"""The collector: steps an env with a policy, and returns rollouts of experience."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from isaac_collect.batch import Layout, Source, carrying, observations_in
from isaac_collect.collect.buffers import StepBuffers
from isaac_collect.collect.final_obs import (
    FINAL_OBS,
    EndRewardWatch,
    FinalObsBuffer,
    choose_final_obs,
    exact_final_obs,
    gives_final_obs,
    report_missing,
)
from isaac_collect.collect.rollout import Counts, FinalObsPlan, Rollout
from isaac_collect.collect.values import value_pass_for
from isaac_collect.envs.base import Request
from isaac_collect.envs.held_out import count_held_out
from isaac_collect.envs.observations import check_obs
from isaac_collect.envs.wrap import wrap
from isaac_collect.graphs.executor import Executor
from isaac_collect.graphs.journal import zeros_like_result
from isaac_collect.guards import NonFiniteGuard
from isaac_collect.policy.actor_critic import ActorCritic, check_fits, is_policy, must_be_finite, networks_of
from isaac_collect.policy.any_policy import TensorDictNetwork, as_policy
from isaac_collect.resets.dataset import as_dataset
from isaac_collect.resets.inputs import Ended, describe_ended
from isaac_collect.resets.sampler import Sampler, WithHeldOut, as_reset_inputs
from isaac_collect.utils.devices import Timer, explaining_memory
from isaac_collect.utils.errors import UsageError, check_choice, check_count, check_flag, check_state
from isaac_collect.utils.rng import global_streams, load_generator, load_global_streams, make_generator
from isaac_collect.utils.tensors import Key, Leaves, copy_into, flatten, snapshot

log = logging.getLogger("isaac_collect")


class Collector:
    """Collects rollouts of `num_steps` steps from every env. The batch's buffers are reused: clone it to keep it.

    A batch is a TensorDict [N]. `batch["steps"]` is [N, T], with obs, action, reward, value, next_value and the flags.
    Beside it lie `last_obs`, and the networks' `memory` before the first step.

    policy: an `ActorCritic`, a `TensorDictModule`, a module or function from the group `policy` to actions, or None for
        random actions.
    reset_inputs: a fixed dict, a callable `ended -> inputs`, or a ResetDataset.
    final_obs: "bootstrap" values the true final observation of a time-out; "all" also stores `next_obs`; "early"
        needs none, and leaves a time-out's step out of learning; "auto" picks "early" where that saves time, until
        that step's reward proves special; "off" bootstraps from that step's own value, as rsl_rl does.
    postproc: `batch -> batch`, run on every batch.
    stagger: start each env at a random point of its time limit.
    nonfinite: "skip" leaves steps with NaN or infinity out of learning; "raise" makes them fatal.
    deterministic: act with the distribution's mode.
    validation: a dataset of held-out rows. `validation_envs` envs, by default one in sixteen, play those with
        deterministic actions. They are spread over all envs, and are no part of the batch. `training_envs` has the
        env of each of the batch's rows.
    """

    @explaining_memory()
    def __init__(
        self,
        env: Any,
        policy: Any,
        num_steps: int,
        reset_inputs: Any = None,
        final_obs: str = "bootstrap",
        traj_ids: bool = False,
        postproc: Callable[[TensorDict], TensorDict] | None = None,
        execution: str = "auto",
        compile: bool = False,
        seed: int = 0,
        *,
        stagger: bool = False,
        nonfinite: str = "skip",
        deterministic: bool = False,
        validation: Any = None,
        validation_envs: int | None = None,
    ) -> None:
        check_count("num_steps", num_steps)
        check_choice("final_obs", final_obs, FINAL_OBS)
        check_flag("deterministic", deterministic)
        if isinstance(env, ActorCritic):
            raise UsageError("Collector takes the env, then an ic.ActorCritic or another policy. Swap the two.")
        self.env = env = wrap(env)
        num_held_out = count_held_out(validation, validation_envs, env.num_envs)
        self.num_envs = env.num_envs - num_held_out  # in the batch
        self._held_out_envs = held_out_envs = env.held_out_envs(num_held_out) if num_held_out else None
        self._env_of_row = held_out_envs.env_of_row if held_out_envs else torch.arange(env.num_envs, device=env.device)
        self.training_envs = self._env_of_row[: self.num_envs]
        self._has_users_policy = not is_policy(policy)
        self.policy = policy = as_policy(policy, env, deterministic, held_out_envs.mask if held_out_envs else None)
        self.num_steps = num_steps
        check_fits(policy, env.spec)
        self.executor = Executor(execution, env.device, compile)
        self.value_executor = Executor(execution, env.device, compile)
        self._value_pass = value_pass_for(policy, env.spec, compile)
        self.timer = Timer(env.device)
        self._postproc = postproc
        self._stagger = stagger
        self._compile = compile
        self._generator = make_generator("collector", seed, env.device)
        self._inputs = as_reset_inputs(reset_inputs, env, num_steps, self.num_envs)
        self._sampler = self._inputs if isinstance(self._inputs, Sampler) else None
        self._held_out = None
        if held_out_envs:
            self._inputs = WithHeldOut(self._inputs, as_dataset(validation), env, held_out_envs, num_steps)
            self._held_out = self._inputs.held_out
        self._samplers = [sampler for sampler in (self._sampler, self._held_out) if sampler]
        self.held_out_dropped_steps = 0  # in the last rollout
        self._needs_every_final_obs = bool(self._inputs and self._inputs.needs_final_obs)
        self._traj_ids = traj_ids
        self._buffers: TensorDict | None = None
        plan = self._plan(choose_final_obs(final_obs, env, self._needs_every_final_obs))
        may_lack_final_obs = plan.ends_early or (plan.buffer is not None and env.final_obs_is_optional)
        is_watched = may_lack_final_obs and final_obs != "early"
        self._end_reward_watch = EndRewardWatch(self.num_envs, env.device) if is_watched else None
        self._has_end_reward = False
        self.guard = NonFiniteGuard(env, must_be_finite(networks_of(policy).values()), nonfinite, self.training_envs)
        with torch.no_grad():
            self._rollout = Rollout(
                env,
                policy,
                flatten(self._buffers),
                plan=plan,
                samplers=self._samplers,
                held_out=held_out_envs,
                deterministic=deterministic,
                guard=self.guard,
                generator=self._generator,
                resets_late=self.resets_late,
                end_reward_watch=self._end_reward_watch,
                compile=compile,
            )
        self._started_at: int | None = None  # the env's count of restarts when our episodes began
        self._interrupted = False

    def _plan(self, final_obs: str) -> FinalObsPlan:
        """Make the request to the env, and the buffers, for that way of handling time-outs."""
        env = self.env
        critic = self.policy.critic
        self.final_obs = final_obs
        critic_keys = () if critic is None else tuple(critic.inputs)
        final_keys: tuple[Key, ...] = ()  # the groups whose final observations are kept
        if final_obs == "all":
            final_keys = tuple(env.spec.obs)
        elif final_obs == "bootstrap":
            final_keys = critic_keys
        needs_every_final_obs = final_obs == "all" or self._needs_every_final_obs
        self._request = Request(
            final_keys=tuple(env.spec.obs) if needs_every_final_obs else final_keys,
            on_termination=needs_every_final_obs,
            draw=self._draw if self._inputs else None,
        )
        layout = Layout.describe(
            env.spec,
            self.policy,
            env.num_envs,
            self.num_steps,
            next_obs=final_obs == "all",
            traj_ids=self._traj_ids,
            reset_rows=bool(self._samplers),
        )
        if self._buffers is None:
            self._buffers = layout.zeros()  # of all envs
        elif final_obs == "all":  # The other buffers stay, since a learner's graphs read them.
            self._buffers["steps", "next_obs"] = torch.zeros_like(self._buffers["steps", "obs"])
        self._layout = layout.for_envs(self.num_envs, reset_rows=self._sampler is not None)
        self._batch = self._layout.part_of(self._buffers)
        self._final_obs_buffer = FinalObsBuffer(env, critic, self.num_steps) if final_keys and critic_keys else None
        return FinalObsPlan(StepBuffers(env, final_keys), self._final_obs_buffer, ends_early=final_obs == "early")

    def _learn_from_time_outs(self) -> None:
        """Their reward has proved special, so their steps are no longer left out."""
        self._has_end_reward = True
        exact = exact_final_obs(self.env, has_critic=self.policy.critic is not None)
        if self.final_obs == "early" and self.env.no_final_obs is None:
            self._rollout.use(flatten(self._buffers), self._plan(exact or "early"))
        how = "as in rsl_rl, since the env gives no final observation"
        if exact and gives_final_obs(self.env):
            how = f"with final_obs={exact}"
        log.info("The reward on a time-out's step is special, so that step is now learned from, %s.", how)

    def __iter__(self) -> Iterator[TensorDict]:
        while True:
            yield self.collect()

    @explaining_memory()
    @torch.no_grad()
    def collect(self) -> TensorDict:
        """The next rollout. It costs one host read."""
        for sampler in self._samplers:
            sampler.follow_dataset()
        if self._started_at != self.env.restarts:
            self._restart()
        self._started_at = None  # Both stay so unless the rollout ends well.
        self._interrupted = True
        self.env.log.clear()
        self._capture()

        if self._is_one_graph:
            self.timer.switch("rollout")
            self.executor.run(self._whole_rollout)
        else:
            self._step_by_step()
        self.timer.switch(None)
        counts, nonfinite = self._rollout.read_status()
        self._interrupted = False
        self._follow(counts)

        if self._value_pass and not self._is_one_graph:
            self.timer.switch("values")
            self._capture_values()
            self.value_executor.run(self._values)
            self.timer.switch(None)
        self._started_at = self.env.restarts
        self.guard.review(nonfinite, counts.dropped_steps, self.num_envs * self.num_steps, counts.largest_output)
        batch = self._batch.copy()
        if counts.has_end_reward and not self._has_end_reward:
            self._learn_from_time_outs()
        return self._with_source(self._postprocess(batch))

    def _step_by_step(self) -> None:
        rollout = self._rollout
        run = self.executor.run
        switch = self.timer.switch
        # A user's network may keep what it computes, so only our own run under inference_mode.
        faster = nullcontext if self.policy.actor.has_user_code or self._compile else torch.inference_mode
        switch("policy")
        run(rollout.begin_act)
        try:
            for t in range(1, self.num_steps + 1):
                switch("simulator")
                step = self.env.step(rollout.action, self._request)
                switch("policy")
                rollout.step_buffers.check(step)
                if self._final_obs_buffer and self._final_obs_buffer.expect(step):
                    self._capture(mid_rollout=True)
                if t == self.num_steps and self._end_reward_watch:
                    rollout.has_no_exact_way.fill_(self.final_obs != "early" or not gives_final_obs(self.env))
                with faster():
                    rollout.step_buffers.load(step)
                    run(rollout.store_act if t < self.num_steps else rollout.store_finish)
        finally:
            self.env.make_writable()

    def _whole_rollout(self) -> None:
        rollout = self._rollout
        rollout.begin_act()
        for t in range(1, self.num_steps + 1):
            step = self.env.step(rollout.action, self._request)
            rollout.step_buffers.check(step)
            rollout.step_buffers.load(step)
            if t < self.num_steps:
                rollout.store_act()
            else:
                rollout.store_finish()
        self._values()

    def _values(self) -> None:
        if self._value_pass:
            self._value_pass(self._rollout.batch, self._rollout.memory["critic"], self._final_obs_buffer)

    def _follow(self, counts: Counts) -> None:
        """What the host has to do about the rollout that it has just read of."""
        if self._sampler:
            self._sampler.advance(counts.rows_drawn)
        if self._held_out:
            self._held_out.advance(counts.held_out_rows_drawn)
            self.held_out_dropped_steps = counts.held_out_dropped_steps
        if counts.missing_final_obs and self._rollout.step_buffers.final_obs:
            report_missing(self.final_obs, self.env)
        if self._final_obs_buffer:
            self._final_obs_buffer.use(counts.most_timeouts)

    @explaining_memory()
    @torch.no_grad()
    def fake_tensordict(self) -> TensorDict:
        """A new zero-filled batch with the structure of a real one. Asking for it changes nothing."""
        fake = self._layout.zeros()
        if self._postproc is not None:
            fake = zeros_like_result(lambda: self._postprocess(fake.copy()), self.env.device)
        return self._as_fake(fake)

    def outline(self) -> TensorDict:
        """A fake batch whose observations take no memory, and cannot be written."""
        if self._postproc:
            return self.fake_tensordict()
        return self._as_fake(self._layout.zeros(hollow=True))

    def _as_fake(self, fake: TensorDict) -> TensorDict:
        """With what a learner must know beyond the shapes."""
        may_switch = self.final_obs == "early" and self._end_reward_watch is not None and not self.env.no_final_obs
        return carrying(fake, Source(self.env, observations_in(self._batch), self.guard.also_check, may_switch))

    def episodes(self) -> TensorDict:
        """The episodes that ended in the last rollout. It costs one host read."""
        steps = self._rollout.steps if self._sampler else {}
        return self._rollout.episodes.records(steps, self._envs(held_out=False), self._env_of_row)

    def validation_episodes(self) -> TensorDict:
        """The same for the envs that play held-out rows."""
        if self._held_out is None:
            raise UsageError("This collector plays no held-out rows. Build it with validation=<a dataset>.")
        return self._rollout.episodes.records(self._rollout.steps, self._envs(held_out=True), self._env_of_row)

    def _envs(self, held_out: bool) -> slice:
        return slice(self.num_envs, self.env.num_envs) if held_out else slice(0, self.num_envs)

    def _with_source(self, batch: TensorDict) -> TensorDict:
        """So that `to_torchrl` can work out the hidden states of each step."""
        actor = self.policy.actor
        if not (isinstance(actor, TensorDictNetwork) and actor.recurrent):
            return batch
        watch = self._rollout.version_watch
        that_acted = watch.checksum.clone()

        def memory_by_step(batch: TensorDict) -> tuple[Leaves, Leaves]:
            memory = flatten(batch["memory", "actor"])
            before, after = actor.memory_by_step(flatten(batch["steps", "obs"]), memory, batch["steps", "is_init"])
            has_changed = watch.checksum_now() != that_acted
            for x in (*before.values(), *after.values()):
                x.masked_fill_(has_changed, torch.nan)
            return before, after

        return carrying(batch, Source(memory_by_step=memory_by_step))

    @property
    def resets_late(self) -> bool:
        """Whether a finished env spends the next step on its reset."""
        return self.env.resets_late(self._inputs is not None)

    def episode_totals(self, held_out: bool = False) -> Tensor:
        """The count, the summed return and the summed length of those that staggering did not cut short. No read."""
        return self._rollout.episodes.totals(self._envs(held_out))

    def state_dict(self) -> dict[str, Any]:
        """All that the next rollout depends on, but for the policy's weights.

        A policy of your own draws from the global generators, so with one this holds their states too.
        """
        running = self._started_at == self.env.restarts
        return {
            "generator": self._generator.get_state(),
            "env": self.env.state_dict(),
            "sampler": self._sampler.state_dict() if self._sampler else None,
            "held_out": self._held_out.state_dict() if self._held_out else None,
            "num_envs": self.num_envs,
            "training_envs": self.training_envs.clone(),
            "episodes": snapshot(flatten(self._rollout.carried())) if running else None,
            "end_reward": snapshot(self._end_reward_watch.carried()) if self._end_reward_watch else None,
            "users_policy": self._state_of_users_policy() if self._has_users_policy else None,
        }

    def _state_of_users_policy(self) -> dict[str, Any]:
        return {"streams": global_streams(self.env.device), "version": self._rollout.version_watch.state_dict()}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A Task with the same env count goes on in mid-episode. Any other env starts new episodes."""
        check_state("Collector", state, "sampler")
        load_generator(self._generator, state["generator"])
        if self._has_users_policy and (of_the_policy := state.get("users_policy")):
            load_global_streams(of_the_policy["streams"], self.env.device)
            self._rollout.version_watch.load_state_dict(of_the_policy["version"])
        goes_on = self.env.load_state_dict(state["env"])
        if self._sampler:
            goes_on &= state["sampler"] is not None and self._sampler.load_state_dict(state["sampler"])
        if self._held_out:
            goes_on &= state.get("held_out") is not None and self._held_out.load_state_dict(state["held_out"])
        first_envs = torch.arange(state.get("num_envs", self.env.num_envs))  # which trained in older releases
        goes_on &= state.get("training_envs", first_envs).tolist() == self.training_envs.tolist()
        carried = flatten(self._rollout.carried())
        saved = state["episodes"] or {}
        goes_on &= {key: x.shape for key, x in carried.items()} == {key: x.shape for key, x in saved.items()}
        if goes_on:
            copy_into(carried, saved)
        self._started_at = self.env.restarts if goes_on else None
        if self._end_reward_watch and (watched := state.get("end_reward")):
            of_the_watch = self._end_reward_watch.carried()
            copy_into({name: x for name, x in of_the_watch.items() if goes_on or x.dim() < 2}, watched)
            if watched["is_seen"] and not self._has_end_reward:
                self._learn_from_time_outs()

    @property
    def _is_one_graph(self) -> bool:
        return self.executor.captures and self.env.capturable and (self._inputs is None or self._inputs.capturable)

    @torch.no_grad()
    def capture(self) -> None:
        """Capture every graph ahead of the first rollout, without stepping a real simulator."""
        if self.env.capturable and self._started_at is None:
            self._restart()
        self._capture()
        if self._value_pass and not self._is_one_graph:
            self._capture_values()

    def restart(self, stagger: bool) -> None:
        """Have the next rollout take up the env anew, since someone else has used it."""
        self._started_at = None
        self._stagger = stagger

    @contextmanager
    def unstaggered(self) -> Iterator[None]:
        """Within this, every episode is whole: they all start anew, and none is cut short."""
        stagger = self._stagger
        self.restart(stagger=False)
        try:
            yield
        finally:
            self._stagger = stagger

    def _restart(self) -> None:
        inputs = None
        if self._interrupted:
            for sampler in self._samplers:
                sampler.advance(int(sampler.cursor), with_outcomes=False)
        if self._inputs:
            inputs = self._inputs.draw(Ended.nothing(self.env), None)
        if self._inputs and self._inputs.is_computed:
            self.env.check_inputs(inputs)
        for sampler in self._samplers:
            sampler.advance(sampler.envs.stop - sampler.envs.start, with_outcomes=False)
        obs = self.env.reset(inputs)
        check_obs(obs, self.env.spec.obs, self.env.num_envs)
        if self._stagger:
            self.env.stagger(self._generator)
        for sampler in self._samplers:
            sampler.is_staggered.fill_(self._stagger)
        self._rollout.restart(obs, self._stagger)

    def _draw(self, reward: Tensor, terminated: Tensor, truncated: Tensor, final_obs: Leaves) -> TensorDict:
        assert self._inputs is not None
        raw_flags = terminated, truncated
        terminated, truncated = self.env.resolve_flags(*raw_flags)
        timed_out = self.env.timed_out(*raw_flags) if self.env.finite_horizon else truncated

        def details() -> dict[str, Any]:
            envs = self._held_out_envs
            totals = self._rollout.episodes.including(envs.by_row(reward) if envs else reward)
            return describe_ended(
                terminated, truncated, snapshot(final_obs), *(map(envs.by_env, totals) if envs else totals)
            )

        return self._inputs.draw(Ended(terminated | truncated, details, timed_out), terminated)

    def _capture(self, mid_rollout: bool = False) -> None:
        """Capture the rollout, on first use and whenever something that its graphs froze has changed."""
        env = self.env
        rollout = self._rollout
        slots = self._final_obs_buffer
        if slots and not mid_rollout:
            slots.new_rollout(all_at_once=self._is_one_graph)

        def functions() -> list[Callable[[], None]]:
            check_fits(self.policy, env.spec)
            if self.executor.captures and not mid_rollout:
                rollout.clear_observations()  # The rollout overwrites them, and a warm-up need keep no copy of zeros.
            if self._is_one_graph:
                return [self._whole_rollout]
            if self.executor.captures:
                rollout.step_buffers.scramble(make_generator("warm-up", 0, env.device))
            return [rollout.begin_act, rollout.store_act, rollout.store_finish]

        task = (env.unwrapped, self._inputs, env.clip_actions) if self._is_one_graph else None
        frozen = (
            self.final_obs,
            self._has_end_reward,
            slots and slots.capacity,
            env.truncation_wins,
            env.finite_horizon,
            self.guard.of_learners,
        )
        self.executor.ensure(functions, self.policy, frozen, task)

    def _capture_values(self) -> None:
        self.value_executor.ensure(lambda: [self._values], self.policy, self._final_obs_buffer)

    def _postprocess(self, batch: TensorDict) -> TensorDict:
        if self._postproc is None:
            return batch
        result = self._postproc(batch)
        if not isinstance(result, TensorDictBase):
            raise UsageError(f"postproc returned {type(result).__name__}. End it with `return batch`.")
        return result
