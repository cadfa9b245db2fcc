"""The training loop, and the callbacks through which all else happens between iterations."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict

from isaac_collect.envs.base import Env
from isaac_collect.envs.builtin import TASKS
from isaac_collect.guards import signs_of_divergence, skipped_every_step
from isaac_collect.learn.algorithm import needs_of
from isaac_collect.policy.actor_critic import ActorCritic
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.run.config.schema import TrainConfig
from isaac_collect.run.state import RunState
from isaac_collect.utils.errors import DIVERGED, DivergenceError, UsageError
from isaac_collect.utils.process import stop_signals
from isaac_collect.utils.ranks import Ranks

Metrics = dict[str, Any]

_MOST_IDLE_ITERATIONS = 10  # A run fails after this many in a row without a finite gradient.

log = logging.getLogger("isaac_collect")


@dataclass(frozen=True, kw_only=True)
class TrainerOptions:
    """How the loop fits into the program around it. The defaults are the launcher's.

    keeps_log: False where the program keeps the log. Then no phase is timed, no episode counted and no line logged.
    passes_signals_on: a signal that ends the loop is raised again, or a script would go on as if training had finished.
    around_update: called as `around_update(learn, batch)` in place of `learn()`, and returns the statistics.
    """

    keeps_log: bool = True
    passes_signals_on: bool = False
    around_update: Callable[[Callable[[], Metrics], TensorDict], Metrics] | None = None


class Iteration(NamedTuple):
    """The batch of one iteration, and the time that its two halves took."""

    batch: TensorDict
    collect_seconds: float
    learn_seconds: float

    @property
    def seconds(self) -> float:
        return self.collect_seconds + self.learn_seconds


class Callback:
    """Work between iterations. Override what you need. What one rank's callback asks for, all ranks do."""

    reads_metrics = True  # Otherwise `after_iteration` gets only the learners' statistics, which cost no further read.

    def before_iteration(self, trainer: "Trainer") -> None:
        pass

    def after_iteration(self, trainer: "Trainer", metrics: Metrics) -> None:
        """To end the run after this iteration, call `trainer.stop()`."""

    def on_log(self, trainer: "Trainer", metrics: Metrics) -> None:
        """Called when a line of metrics is due."""

    def on_divergence(self, trainer: "Trainer") -> None:
        """Called when the last update shows signs of divergence."""

    def wants_save(self, trainer: "Trainer") -> bool:
        return False

    def on_save(self, trainer: "Trainer") -> None:
        """Called when a callback wants a save, at the end, and after an error that has left the weights sound."""

    def on_end(self, trainer: "Trainer", error: BaseException | None) -> None:
        pass


class AfterEachIteration(Callback):
    """Calls a user's function after each iteration. The function ends the run by returning True."""

    def __init__(self, function: Callable[["Trainer", Metrics], object]) -> None:
        self._function = function

    def after_iteration(self, trainer: "Trainer", metrics: Metrics) -> None:
        if self._function(trainer, dict(metrics)) is True:
            trainer.stop()


class Trainer(RunState):
    """The training loop: collect a batch, learn from it, and call the callbacks. `RunState` has the objects."""

    def __init__(
        self,
        config: TrainConfig,
        ranks: Ranks,
        env: Env,
        dataset: ResetDataset | None,
        fresh: bool = True,
        policy: ActorCritic | None = None,
        teacher: ActorCritic | None = None,
        options: TrainerOptions | None = None,
    ) -> None:
        super().__init__(config, ranks, env, dataset, fresh, policy, teacher)
        self.options = options or TrainerOptions()
        self.collector.timer.enabled = self.options.keeps_log
        self.latest: Iteration | None = None  # None while an iteration runs
        self._idle_iterations = 0  # in a row, without a finite gradient
        self._reads_every_iteration = False  # A callback on some rank has `reads_metrics`.
        self._should_stop = False

    def run(self, iterations: int, callbacks: Sequence[Callback] = ()) -> None:
        """Run that many more iterations, or fewer if a signal or a callback ends them. It can be called again."""
        first = self.iteration
        self._should_stop = False
        self._reads_every_iteration = self.ranks.any(any(callback.reads_metrics for callback in callbacks))
        self._choose_how_often_graphs_are_checked()
        with stop_signals(self.options.passes_signals_on) as signalled:
            try:
                for remaining in reversed(range(iterations)):
                    if self._iterate(callbacks, signalled, is_last=remaining == 0):
                        break
                self.save(callbacks)
            except BaseException as error:
                self._after_failure(callbacks, error, has_learned=self.iteration > first)
                raise
            for callback in callbacks:
                callback.on_end(self, None)

    def stop(self) -> None:
        """End `run` after this iteration, on every rank, with a line of metrics and a checkpoint."""
        self._should_stop = True

    def _iterate(self, callbacks: Sequence[Callback], signalled: threading.Event, is_last: bool) -> bool:
        """Run one iteration, with its callbacks, log and save. Return True if the run is to stop."""
        for callback in callbacks:
            callback.before_iteration(self)
        stats = self.run_iteration()

        metrics = self._metrics(stats) if self._reads_every_iteration else None
        for callback in callbacks:
            callback.after_iteration(self, metrics or stats)
        wants_save = any(callback.wants_save(self) for callback in callbacks)
        is_stopping, saves = self.ranks.any_each(self._should_stop or signalled.is_set(), wants_save)

        is_line_due = is_last or is_stopping or saves or self.iteration % self.config.log_interval == 0
        if self.options.keeps_log and is_line_due:
            self._log(callbacks, metrics or self._metrics(stats))
        self._check_for_divergence(callbacks, stats)
        if saves:
            self.save(callbacks)
        return is_stopping

    def run_iteration(self) -> dict[str, float]:
        """Collect a batch, and learn from it. Returns the learners' statistics."""
        self.latest = None
        started = time.perf_counter()
        batch = self.collector.collect()
        collected = time.perf_counter()
        stats = self.learn_from(batch)
        if self.options.keeps_log:
            self._count_episodes()
        self.latest = Iteration(batch, collected - started, time.perf_counter() - collected)
        self.iteration += 1
        self.steps += batch["steps"].numel() * self.ranks.world_size
        self.seconds += self.latest.seconds
        return stats

    def _count_episodes(self) -> None:
        """Add the rollout's episodes to the statistics of the training envs, and of those held out for validation."""
        collector = self.collector
        for episodes in self._episodes:
            dropped_steps = collector.held_out_dropped_steps if episodes.held_out else collector.guard.dropped_steps
            episodes.add(collector.episode_totals(episodes.held_out), dropped_steps)

    def learn_from(self, batch: TensorDict) -> dict[str, float]:
        """Let each reward model add to the reward and each learner update. Return their statistics."""
        if self.options.around_update:
            return self.options.around_update(partial(self._update_learners, batch), batch)
        return self._update_learners(batch)

    def _update_learners(self, batch: TensorDict) -> dict[str, float]:
        self.collector.timer.switch("update")
        for model in self._reward_models:
            batch["steps", "reward"] += model.reward(batch).detach()
        if self._user_reward_code:
            self.collector.guard.check_added_reward(batch, " and ".join(self._user_reward_code))
        stats: dict[str, float] = {}
        for name, learner in self.learners.items():
            prefix = "" if learner is self.algorithm else f"{name}/"
            learner_stats = learner.update(batch) or {}
            stats |= {prefix + key: float(value) for key, value in learner_stats.items()}
        self.collector.timer.switch(None)
        return stats

    def _metrics(self, stats: dict[str, float]) -> Metrics:
        """Return the metrics that would be logged now. Counts and times cover the iterations since the last log."""
        assert self.latest is not None
        progress = {
            "iteration": self.iteration,
            "steps": self.steps,
            "steps_per_second": self.latest.batch["steps"].numel() * self.ranks.world_size / self.latest.seconds,
            "seconds": self.seconds,
        }
        outcomes = {name: x for episodes in self._episodes for name, x in episodes.read(self.ranks).items()}
        clashes = stats.keys() & (progress | outcomes).keys()
        if clashes:
            raise UsageError(f"The learner logs {clashes.pop()!r}, which is one of the run's own metrics. Rename it.")
        terms = {f"env/{name}": value for name, value in self.env.log.means().items()}
        times = {f"seconds/{name}": seconds for name, seconds in self.collector.timer.seconds().items()}
        return progress | outcomes | stats | times | terms

    def _log(self, callbacks: Sequence[Callback], metrics: Metrics) -> None:
        for episodes in self._episodes:
            episodes.mark_as_logged()
        self.collector.timer.clear()
        for callback in callbacks:
            callback.on_log(self, metrics)

    def _check_for_divergence(self, callbacks: Sequence[Callback], stats: dict[str, float]) -> None:
        if signs_of_divergence(stats):
            for callback in callbacks:
                callback.on_divergence(self)
        if skipped_every_step(stats):
            self._idle_iterations += 1
        else:
            self._idle_iterations = 0
        if self._idle_iterations >= _MOST_IDLE_ITERATIONS:
            raise DivergenceError(f"No gradient was finite for {_MOST_IDLE_ITERATIONS} iterations. {DIVERGED}")

    def save(self, callbacks: Sequence[Callback]) -> None:
        """Have the callbacks save, unless the policy's weights are not finite."""
        if not torch.stack([parameter.isfinite().all() for parameter in self.policy.parameters()]).all():
            raise DivergenceError(f"The policy's weights are not finite, so they were not saved. {DIVERGED}")
        for callback in callbacks:
            callback.on_save(self)

    def _after_failure(self, callbacks: Sequence[Callback], error: BaseException, has_learned: bool) -> None:
        """Save what can be saved after an error, and tell the callbacks."""
        is_alone = self.ranks.world_size == 1  # Other ranks would not know of the error, and a save needs them all.
        if isinstance(error, DivergenceError):
            for callback in callbacks:
                callback.on_divergence(self)
        elif isinstance(error, Exception) and is_alone and has_learned:
            try:
                self.save(callbacks)
            except Exception as failure:
                log.warning("The iterations since the last checkpoint could not be saved (%s).", failure)
        for callback in callbacks:
            callback.on_end(self, error)

    def _choose_how_often_graphs_are_checked(self) -> None:
        """Set how often the executors, which capture and replay the CUDA graphs, check that those are still current.

        A graph keeps the Python values that it was captured with, and only the user's code changes those. Without such
        code an off-policy run (one that needs `next_obs`) checks rarely: its rollouts are too short to pay for it.
        """
        has_user_code = (
            not all(learner.is_stock for learner in self._wrapped_learners.values())
            or self._reads_every_iteration
            or self.policy.actor.has_user_code
            or (self.env.capturable and type(self.env.unwrapped) not in TASKS.values())
        )
        is_rare = needs_of(self.algorithm).next_obs and not has_user_code
        for executor in (self.collector.executor, *self._wrapped_algorithm.executors()):
            executor.checks_every = self.config.log_interval if is_rare else 1

    @property
    def latest_score(self) -> float | None:
        """The return that chooses the best checkpoint, as of the last line of metrics."""
        return self._episodes[-1].score  # of the validation envs, if there are any
