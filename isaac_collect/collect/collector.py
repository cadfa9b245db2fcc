"""The collector: steps an env with a policy, and returns rollouts of experience.

Start at `Collector.collect`. The collector does the host's part: it calls the env, launches the graphs, and reads one
set of counts per rollout. The tensor work of each step is in `rollout.py`, and the critic's is in `values.py`.

`postproc` and the fetching of more start states stay outside the graphs, and run once per rollout.

knowledge_base/glossary.md defines the terms, such as host read, final observation and staggering.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from isaac_collect.batch import Layout, Source, attach_batch_source, observations_in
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
from isaac_collect.collect.state import CollectorState
from isaac_collect.collect.values import value_pass_for
from isaac_collect.envs.base import Request, check_obs
from isaac_collect.envs.held_out import count_held_out
from isaac_collect.envs.wrap import wrap
from isaac_collect.graphs.executor import Executor
from isaac_collect.graphs.journal import zeros_like_result
from isaac_collect.guards import NonFiniteGuard
from isaac_collect.policy.actor_critic import ActorCritic, check_fits, is_policy, networks_of, required_finite_keys
from isaac_collect.policy.any_policy import as_policy
from isaac_collect.policy.past_weights import PastWeights
from isaac_collect.policy.tensordict_network import TensorDictNetwork
from isaac_collect.resets.dataset import as_dataset
from isaac_collect.resets.inputs import Ended, episode_end_details
from isaac_collect.resets.sampler import Sampler, WithHeldOut, as_reset_inputs
from isaac_collect.utils.devices import Timer, explain_out_of_memory
from isaac_collect.utils.errors import UsageError, check_choice, check_count, check_flag
from isaac_collect.utils.rng import make_generator
from isaac_collect.utils.tensors import Key, Leaves, flatten, snapshot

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

    @explain_out_of_memory()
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

        # The envs. The buffers have a row for each: first the training envs, which are the batch, then the held-out.
        self.env = env = wrap(env)
        num_held_out = count_held_out(validation, validation_envs, env.num_envs)
        self.num_envs = env.num_envs - num_held_out  # in the batch
        if num_held_out:
            held_out_envs = env.held_out_envs(num_held_out)
            held_out_mask = held_out_envs.mask
            self._env_of_row = held_out_envs.env_of_row
        else:
            held_out_envs = held_out_mask = None
            self._env_of_row = torch.arange(env.num_envs, device=env.device)
        self._held_out_envs = held_out_envs
        self.training_envs = self._env_of_row[: self.num_envs]

        # The policy, and how it runs
        has_user_policy = not is_policy(policy)
        self.policy = policy = as_policy(policy, env, deterministic, held_out_mask)
        replays = isinstance(policy.actor, TensorDictNetwork) and policy.actor.replays_its_memory
        self._past_weights = PastWeights(policy.actor) if replays else None  # type: ignore[arg-type]
        self.num_steps = num_steps
        check_fits(policy, env.spec)
        self.executor = Executor(execution, env.device, compile)
        self.value_executor = Executor(execution, env.device, compile)  # for the critic's pass after the rollout
        self._value_pass = value_pass_for(policy, env.spec, compile)
        self.timer = Timer(env.device)
        self._postproc = postproc
        self._stagger = stagger
        self._compile = compile
        self._generator = make_generator("collector", seed, env.device)

        # Where episodes start. A sampler draws the rows of a dataset.
        self._inputs = as_reset_inputs(reset_inputs, env, num_steps, self.num_envs)
        self._sampler = self._inputs if isinstance(self._inputs, Sampler) else None
        self._held_out_sampler = None
        if held_out_envs:
            self._inputs = WithHeldOut(self._inputs, as_dataset(validation), env, held_out_envs, num_steps)
            self._held_out_sampler = self._inputs.held_out
        self._samplers = [sampler for sampler in (self._sampler, self._held_out_sampler) if sampler]
        self.held_out_dropped_steps = 0  # lost to NaN or infinity in the last rollout

        # The buffers, which depend on how time-outs are handled
        self._resets_need_final_obs = bool(self._inputs and self._inputs.needs_final_obs)
        self._traj_ids = traj_ids
        self._buffers: TensorDict | None = None
        plan = self._set_final_obs_mode(choose_final_obs(final_obs, env, self._resets_need_final_obs))
        may_lack_final_obs = plan.ends_early or (plan.buffer is not None and env.final_obs_is_optional)
        self._end_reward_watch: EndRewardWatch | None = None
        if may_lack_final_obs and final_obs != "early":
            self._end_reward_watch = EndRewardWatch(self.num_envs, env.device)
        self._has_end_reward = False  # True once the task is seen to pay a special reward on a time-out's step

        self.guard = NonFiniteGuard(
            env, required_finite_keys(networks_of(policy).values()), nonfinite, self.training_envs
        )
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
        self._state = CollectorState(
            env, self._rollout, self._sampler, self._held_out_sampler, self.training_envs, has_user_policy
        )
        self._started_at: int | None = None  # `env.restarts` when the running episodes began. None forces a reset.
        self.turns = 0  # counts rollouts and loads, by which a reader of the steps knows that it has missed some
        self._interrupted = False  # The last rollout did not reach its end.

    def __iter__(self) -> Iterator[TensorDict]:
        while True:
            yield self.collect()

    @explain_out_of_memory()
    @torch.no_grad()
    def collect(self) -> TensorDict:
        """Returns the next rollout. It costs one host read."""
        for sampler in self._samplers:
            sampler.follow_dataset()
        if self._started_at != self.env.restarts:
            self._restart()
        # If this rollout raises, these two make the next one start new episodes.
        self._started_at = None
        self._interrupted = True
        self.turns += 1
        self.env.log.clear()
        self._capture()

        if self._is_one_graph:
            self.timer.switch("rollout")
            self.executor.run(self._whole_rollout)
        else:
            self._step_by_step()
        self.timer.switch(None)
        counts, guard_summary = self._rollout.read_status()
        self._interrupted = False
        self._apply_counts(counts)

        if self._value_pass and not self._is_one_graph:
            self.timer.switch("values")
            self._capture_values()
            self.value_executor.run(self._values)
            self.timer.switch(None)
        self._started_at = self.env.restarts

        self.guard.review(guard_summary, counts.dropped_steps, self.num_envs * self.num_steps, counts.largest_output)
        batch = self._batch.copy()
        if counts.has_end_reward and not self._has_end_reward:
            self._learn_from_time_outs()
        return self._with_its_weights(self._postprocess(batch))

    def _step_by_step(self) -> None:
        """Runs a rollout in which the host calls the env, and one graph runs between each two calls."""
        rollout = self._rollout
        run = self.executor.run
        switch_timer = self.timer.switch
        # inference_mode is faster, but a user's network may keep the tensors that it computes.
        use_inference_mode = not (self.policy.actor.has_user_code or self._compile)
        autograd_mode = torch.inference_mode if use_inference_mode else nullcontext

        switch_timer("policy")
        run(rollout.begin_act)
        try:
            for t in range(self.num_steps):
                is_last = t == self.num_steps - 1
                switch_timer("simulator")
                step = self.env.step(rollout.action, self._request_for(t))
                switch_timer("policy")
                rollout.step_buffers.check(step)
                if self._final_obs_buffer and self._final_obs_buffer.reserve_for(step):
                    self._capture(mid_rollout=True)  # The buffer has grown, and the graphs still point at the old one.
                # The last step decides which time-outs are learned from: see `Rollout._time_outs_to_leave_out`.
                if is_last and self._end_reward_watch:
                    can_switch_mode = self.final_obs == "early" and gives_final_obs(self.env)
                    rollout.accepts_inexact_time_outs.fill_(not can_switch_mode)
                with autograd_mode():
                    rollout.step_buffers.load(step)
                    run(rollout.store_finish if is_last else rollout.store_act)
        finally:
            self.env.make_writable()

    def _whole_rollout(self) -> None:
        """Runs all steps of a capturable env, and the value pass, as one graph."""
        rollout = self._rollout
        rollout.begin_act()
        for t in range(self.num_steps):
            step = self.env.step(rollout.action, self._request)
            rollout.step_buffers.check(step)
            rollout.step_buffers.load(step)
            if t < self.num_steps - 1:
                rollout.store_act()
            else:
                rollout.store_finish()
        self._values()

    def _values(self) -> None:
        """Writes `value` and `next_value` into the batch, if the policy has a critic."""
        if self._value_pass:
            self._value_pass(self._rollout.batch, self._rollout.memory["critic"], self._final_obs_buffer)

    def _apply_counts(self, counts: Counts) -> None:
        """Brings the samplers and the final observations' buffer up to date with the rollout that has just run."""
        if self._sampler:
            self._sampler.advance(counts.rows_drawn)
        if self._held_out_sampler:
            self._held_out_sampler.advance(counts.held_out_rows_drawn)
            self.held_out_dropped_steps = counts.held_out_dropped_steps
        if counts.missing_final_obs and self._rollout.step_buffers.final_obs and not self.env.may_lack_some_final_obs:
            report_missing(self.final_obs, self.env)
        if self._final_obs_buffer:
            self._final_obs_buffer.cover(counts.most_timeouts)

    def _postprocess(self, batch: TensorDict) -> TensorDict:
        if self._postproc is None:
            return batch
        result = self._postproc(batch)
        if not isinstance(result, TensorDictBase):
            raise UsageError(f"postproc returned {type(result).__name__}. End it with `return batch`.")
        return result

    def _with_its_weights(self, batch: TensorDict) -> TensorDict:
        """Lets `to_torchrl` work out each step's hidden states again, for a TorchRL policy that does not store them."""
        if self._past_weights is None:
            return batch
        return attach_batch_source(batch, Source(acted=self._past_weights.keep(self.policy.version)))

    def _request_for(self, t: int) -> Request:
        actor = self.policy.actor
        if not (self.env.reads_the_policy and isinstance(actor, TensorDictNetwork)):
            return self._request
        outputs = {key: self._rollout.steps[key][:, t] for key in actor.stored_outputs()}
        return replace(self._request, written=actor.as_written(outputs, self._rollout.memory["actor"]))

    # The batch's structure

    @explain_out_of_memory()
    @torch.no_grad()
    def fake_tensordict(self) -> TensorDict:
        """Returns a new zero-filled batch with the structure of a real one. Asking for it changes nothing."""
        fake = self._layout.zeros()
        if self._postproc is not None:
            fake = zeros_like_result(lambda: self._postprocess(fake.copy()), self.env.device)
        return self._attach_source(fake)

    def outline(self) -> TensorDict:
        """Returns a fake batch whose observations take no memory, and cannot be written."""
        if self._postproc:
            return self.fake_tensordict()
        return self._attach_source(self._layout.zeros(hollow=True))

    def _attach_source(self, fake: TensorDict) -> TensorDict:
        """Attaches to a fake batch what a learner must know beyond the shapes."""
        may_switch_mode = self.final_obs == "early" and self._end_reward_watch is not None and not self.env.no_final_obs
        source = Source(self.env, observations_in(self._batch), self.guard.also_check, may_switch_mode)
        return attach_batch_source(fake, source)

    # Finished episodes

    def episodes(self) -> TensorDict:
        """Returns the episodes that ended in the last rollout. It costs one host read."""
        steps = self._rollout.steps if self._sampler else {}  # only for `reset_row`
        return self._rollout.episodes.records(steps, self._rows(held_out=False), self._env_of_row)

    def validation_episodes(self) -> TensorDict:
        """Returns the episodes on held-out rows that ended in the last rollout. It costs one host read."""
        if self._held_out_sampler is None:
            raise UsageError("This collector plays no held-out rows. Build it with validation=<a dataset>.")
        return self._rollout.episodes.records(self._rollout.steps, self._rows(held_out=True), self._env_of_row)

    def logs(self) -> dict[str, float]:
        """Returns the mean of each term that the task has logged in the last rollout. It costs one host read."""
        return self.env.log.means()

    def episode_totals(self, held_out: bool = False) -> Tensor:
        """Returns the count, summed return and summed length of the last rollout's episodes, without a host read.

        Episodes that staggering has cut short are left out.
        """
        return self._rollout.episodes.totals(self._rows(held_out))

    def _rows(self, held_out: bool) -> slice:
        """Returns the buffers' rows of the held-out envs, or of the training envs."""
        if held_out:
            return slice(self.num_envs, self.env.num_envs)
        return slice(0, self.num_envs)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """Returns all that the next rollout depends on, except the policy's weights.

        A policy of your own draws from the global generators, so with one this holds their states too.
        """
        return self._state.save(has_running_episodes=self._started_at == self.env.restarts)

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores a saved state. A Task with the same env count goes on in mid-episode; other envs start anew."""
        episodes_continue = self._state.load(state)
        self.turns += 1
        self._started_at = self.env.restarts if episodes_continue else None
        has_end_reward = self._state.load_end_reward_watch(state, episodes_continue)
        if has_end_reward and not self._has_end_reward:
            self._learn_from_time_outs()

    # Resets

    @property
    def resets_late(self) -> bool:
        """Whether a finished env spends the next step on its reset."""
        return self.env.resets_late(self._inputs is not None)

    def restart(self, stagger: bool) -> None:
        """Makes the next rollout start new episodes. Call it after other code has used the env."""
        self._started_at = None
        self._stagger = stagger

    @contextmanager
    def unstaggered(self) -> Iterator[None]:
        """A context in which every episode is whole: they all start anew, and none is cut short."""
        stagger = self._stagger
        self.restart(stagger=False)
        try:
            yield
        finally:
            self._stagger = stagger

    def _restart(self) -> None:
        """Starts a new episode in every env."""
        if self._interrupted:  # The host has not yet counted the rows that the broken rollout drew.
            for sampler in self._samplers:
                sampler.advance(int(sampler.cursor), with_outcomes=False)
        inputs = None
        if self._inputs:
            inputs = self._inputs.draw(Ended.nothing(self.env), None)
            if self._inputs.is_computed:
                self.env.check_inputs(inputs)
        for sampler in self._samplers:  # Each env has drawn one row.
            sampler.advance(sampler.envs.stop - sampler.envs.start, with_outcomes=False)

        obs = self.env.reset(inputs)
        check_obs(obs, self.env.spec.obs, self.env.num_envs)
        if self._stagger:
            self.env.stagger(self._generator)
        for sampler in self._samplers:
            sampler.is_staggered.fill_(self._stagger)
        self._rollout.restart(obs, self._stagger)

    def _draw(self, reward: Tensor, raw_terminated: Tensor, raw_truncated: Tensor, final_obs: Leaves) -> TensorDict:
        """Returns the reset inputs [N] for the envs that have just ended. The env calls it in the middle of a step."""
        assert self._inputs is not None
        terminated, truncated = self.env.resolve_flags(raw_terminated, raw_truncated)
        timed_out = truncated
        if self.env.finite_horizon:
            timed_out = self.env.timed_out(raw_terminated, raw_truncated)

        def details() -> dict[str, Any]:
            held_out = self._held_out_envs
            episodes = self._rollout.episodes
            if held_out:  # The episodes are counted by row, and the env wants them in its own order.
                returns, lengths = map(held_out.by_env, episodes.totals_after(held_out.by_row(reward)))
            else:
                returns, lengths = episodes.totals_after(reward)
            return episode_end_details(terminated, truncated, snapshot(final_obs), returns, lengths)

        return self._inputs.draw(Ended(terminated | truncated, details, timed_out), terminated)

    # Time-outs

    def _set_final_obs_mode(self, mode: str) -> FinalObsPlan:
        """Builds the request to the env, and the buffers, for one way of handling time-outs."""
        env = self.env
        critic = self.policy.critic
        self.final_obs = mode
        critic_keys = () if critic is None else tuple(critic.inputs)
        final_keys: tuple[Key, ...] = ()  # the groups whose final observations are kept
        if mode == "all":
            final_keys = tuple(env.spec.obs)
        elif mode == "bootstrap":
            final_keys = critic_keys

        draw = self._draw if self._inputs else None
        if mode == "all" or self._resets_need_final_obs:
            self._request = Request(final_keys=tuple(env.spec.obs), on_termination=True, draw=draw)
        else:
            self._request = Request(final_keys=final_keys, on_termination=False, draw=draw)

        layout = Layout.describe(
            env.spec,
            self.policy,
            env.num_envs,
            self.num_steps,
            next_obs=mode == "all",
            traj_ids=self._traj_ids,
            reset_rows=bool(self._samplers),
        )
        if self._buffers is None:
            self._buffers = layout.zeros()  # of all envs
        elif mode == "all":  # The other buffers stay, since a learner's graphs read them.
            self._buffers["steps", "next_obs"] = torch.zeros_like(self._buffers["steps", "obs"])
        self._layout = layout.for_envs(self.num_envs, reset_rows=self._sampler is not None)
        self._batch = self._layout.part_of(self._buffers)

        self._final_obs_buffer: FinalObsBuffer | None = None
        if final_keys and critic_keys:
            self._final_obs_buffer = FinalObsBuffer(env, critic, self.num_steps)
        return FinalObsPlan(StepBuffers(env, final_keys), self._final_obs_buffer, ends_early=mode == "early")

    def _learn_from_time_outs(self) -> None:
        """Stops leaving the steps of time-outs out of learning, since `EndRewardWatch` found their reward special."""
        self._has_end_reward = True
        exact_mode = exact_final_obs(self.env, has_critic=self.policy.critic is not None)
        if self.final_obs == "early" and self.env.no_final_obs is None:
            self._rollout.set_buffers(flatten(self._buffers), self._set_final_obs_mode(exact_mode or "early"))
        how = "as in rsl_rl, since the env gives no final observation"
        if exact_mode and gives_final_obs(self.env):
            how = f"with final_obs={exact_mode}"
        log.info("The reward on a time-out's step is special, so that step is now learned from, %s.", how)

    # Graphs

    @property
    def _is_one_graph(self) -> bool:
        """Whether the env's steps are captured too, so that a rollout is a single graph."""
        return self.executor.captures and self.env.capturable and (self._inputs is None or self._inputs.capturable)

    @torch.no_grad()
    def capture(self) -> None:
        """Captures every graph ahead of the first rollout, without stepping a real simulator."""
        if self.env.capturable and self._started_at is None:
            self._restart()
        self._capture()
        if self._value_pass and not self._is_one_graph:
            self._capture_values()

    def _capture(self, mid_rollout: bool = False) -> None:
        """Captures the rollout's graphs, on first use and whenever something that they froze has changed."""
        env = self.env
        rollout = self._rollout
        final_obs_buffer = self._final_obs_buffer
        if final_obs_buffer and not mid_rollout:
            final_obs_buffer.new_rollout(is_one_graph=self._is_one_graph)

        def functions_to_capture() -> list[Callable[[], None]]:
            check_fits(self.policy, env.spec)
            if self.executor.captures and not mid_rollout:
                rollout.clear_observations()  # The rollout overwrites them, and a capture need not back up zeros.
            if self._is_one_graph:
                return [self._whole_rollout]
            if self.executor.captures:
                rollout.step_buffers.scramble(make_generator("warm-up", 0, env.device))
            return [rollout.begin_act, rollout.store_act, rollout.store_finish]

        # A graph freezes the Python values that it read. `ensure` captures again when one of these has changed.
        frozen_task = None
        if self._is_one_graph:
            frozen_task = (env.unwrapped, self._inputs, env.clip_actions)
        frozen_settings = (
            self.final_obs,
            self._has_end_reward,
            final_obs_buffer.capacity if final_obs_buffer else None,
            env.truncation_wins,
            env.finite_horizon,
            self.guard.learner_keys,
        )
        self.executor.ensure(functions_to_capture, self.policy, frozen_settings, frozen_task)

    def _capture_values(self) -> None:
        self.value_executor.ensure(lambda: [self._values], self.policy, self._final_obs_buffer)
