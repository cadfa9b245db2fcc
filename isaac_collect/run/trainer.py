"""The training loop, its callbacks, and all the state that the next iteration depends on."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect import __version__
from isaac_collect.collect.episode_stats import RecentEpisodes
from isaac_collect.envs.base import Env
from isaac_collect.envs.builtin import TASKS
from isaac_collect.guards import signs_of_divergence, took_no_step
from isaac_collect.learn.algorithm import Algorithm, as_algorithm, needs_of, stock_keys
from isaac_collect.policy.actor_critic import ActorCritic
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.run.assembly import (
    build_collector,
    build_learners,
    build_policy,
    executors_of,
    fitted_to,
    learner_settings,
    rank_seed,
)
from isaac_collect.run.checkpoints import (
    Checkpoint,
    add_rows_of_ranks,
    env_state,
    has_the_same_score,
    load_weights,
    scored_settings,
    teacher_weights,
    with_reward_groups_of,
)
from isaac_collect.run.config.schema import TrainConfig, family_of, section_of
from isaac_collect.run.init_from import build_teacher, load_base_run, load_teacher, take_over
from isaac_collect.utils.errors import DIVERGED, DivergenceError, UsageError
from isaac_collect.utils.imports import qualified
from isaac_collect.utils.process import stop_signals
from isaac_collect.utils.ranks import Ranks
from isaac_collect.utils.rng import global_streams, load_global_streams

_MOST_IDLE_ITERATIONS = 10


log = logging.getLogger("isaac_collect")


Metrics = dict[str, Any]


class Iteration(NamedTuple):
    batch: TensorDict
    collect_seconds: float
    learn_seconds: float

    @property
    def seconds(self) -> float:
        return self.collect_seconds + self.learn_seconds


class Callback:
    """Derive from it, and override what you need. What one rank's callback asks for, all ranks do."""

    reads_metrics = True  # Otherwise `after_iteration` gets only the learners' statistics, which cost no further read.

    def before_iteration(self, trainer: "Trainer") -> None:
        pass

    def after_iteration(self, trainer: "Trainer", metrics: Metrics) -> None:
        """To end the run after this iteration, call `trainer.stop()`."""

    def on_log(self, trainer: "Trainer", metrics: Metrics) -> None:
        """When a line of metrics is due."""

    def on_divergence(self, trainer: "Trainer") -> None:
        """The last update shows signs of it."""

    def wants_save(self, trainer: "Trainer") -> bool:
        return False

    def on_save(self, trainer: "Trainer") -> None:
        """When a callback wants a save, at the end, and after an error that has left the weights sound."""

    def on_end(self, trainer: "Trainer", error: BaseException | None) -> None:
        pass


class AfterEachIteration(Callback):
    """A function of the user's. It ends the run by returning True."""

    def __init__(self, function: Callable[["Trainer", Metrics], object]) -> None:
        self._function = function

    def after_iteration(self, trainer: "Trainer", metrics: Metrics) -> None:
        if self._function(trainer, dict(metrics)) is True:
            trainer.stop()


class Trainer:
    """A run's env, policy, collector and learners. Unless it is `fresh`, `load_state_dict` brings its weights."""

    def __init__(
        self,
        config: TrainConfig,
        ranks: Ranks,
        env: Env,
        dataset: ResetDataset | None,
        fresh: bool = True,
        policy: ActorCritic | None = None,
        teacher: ActorCritic | None = None,
    ) -> None:
        config = fitted_to(config, env)
        self.ranks = ranks
        self.env = env
        self.dataset = dataset
        self.policy = build_policy(config, env, is_new=fresh and not config.init_from) if policy is None else policy
        self._teacher = build_teacher(config, env, self.policy) if config.teacher else teacher
        base = None
        if fresh and config.init_from:
            base = load_base_run(config, self.policy, self._teacher, env, dataset)
        elif fresh and self._teacher and config.teacher:
            load_teacher(self._teacher, {}, config, env)
        loaded = self.policy.state_dict()  # before a learner adds to it
        self.collector = build_collector(config, ranks, env, self.policy, dataset)
        self.collector.timer.enabled = True
        if self.collector.final_obs != "early":  # The run keeps that choice. A stored "early" would watch no rewards.
            config = replace(config, final_obs=self.collector.final_obs)
        self.rebuild_learners(config)
        if base:
            self._check_weights(loaded, resuming=False)
            take_over(self.learners, config, base, ranks.rank)

        self.iteration = 0
        self.steps = 0
        self.seconds = 0.0
        self.best_return: float | None = None
        self.log_interval: int | None = config.log_interval  # None where someone else keeps the log
        self.passes_signals_on = False  # within a script that would otherwise go on as if training had finished
        self.latest: Iteration | None = None
        self._episodes = self._recent_episodes({})
        # The metric that chooses the best checkpoint
        self.score = "validation/episode_return" if self.config.validation.is_on else "episode_return"
        # What that is measured by. Returns under two yardsticks cannot be compared.
        self.yardstick = {"settings": scored_settings(config.to_dict()), "env": repr(env.reward_settings())}
        self.keeps_best = True  # False after a resume with another yardstick
        self._named_as_unsaved: set[str] | None = None
        self._idle_iterations = 0
        self._reads_every_iteration = False
        self._should_stop = False

    def rebuild_learners(self, config: TrainConfig) -> None:
        self.config = config
        seed = rank_seed(config, self.ranks)
        self.learners = build_learners(config, self.policy, self.collector.outline(), seed, self._teacher)
        self.algorithm = self.learners[section_of(config.algorithm)]
        self._stock_keys = {name: stock_keys(learner) for name, learner in self.learners.items()}
        self._reward_models = [model for model in self.learners.values() if hasattr(model, "reward")]
        of_the_user = [qualified(type(x)) for x in self._reward_models if not getattr(x, "is_stock", False)]
        self._changers_of_the_reward = list(filter(None, [config.postproc, *of_the_user]))

    def run(self, iterations: int, callbacks: Sequence[Callback] = ()) -> None:
        """That many more iterations, or fewer if a signal or a callback ends them. It can be called again."""
        first = self.iteration
        self._should_stop = False
        self._reads_every_iteration = self.ranks.any(any(callback.reads_metrics for callback in callbacks))
        self._choose_how_often_graphs_are_checked()
        with stop_signals(self.passes_signals_on) as signalled:
            try:
                for remaining in reversed(range(iterations)):
                    if self._iterate(callbacks, signalled, is_last=not remaining):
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
        """One iteration, with all that follows it. True if the run is to stop."""
        for callback in callbacks:
            callback.before_iteration(self)
        stats = self.run_iteration()

        metrics = self._metrics(stats) if self._reads_every_iteration else None
        for callback in callbacks:
            callback.after_iteration(self, metrics or stats)
        wants_save = any(callback.wants_save(self) for callback in callbacks)
        is_stopping, saves = self.ranks.any_each(self._should_stop or signalled.is_set(), wants_save)

        if self.log_interval and (is_last or is_stopping or saves or self.iteration % self.log_interval == 0):
            self._log(callbacks, metrics or self._metrics(stats))
        self._guard(callbacks, stats)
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
        if self.log_interval:
            self._count_episodes()
        self.latest = Iteration(batch, collected - started, time.perf_counter() - collected)
        self.iteration += 1
        self.steps += batch["steps"].numel() * self.ranks.world_size
        self.seconds += self.latest.seconds
        return stats

    def _count_episodes(self) -> None:
        collector = self.collector
        for episodes in self._episodes:
            dropped_steps = collector.held_out_dropped_steps if episodes.held_out else collector.guard.dropped_steps
            episodes.add(collector.episode_totals(episodes.held_out), dropped_steps)

    def learn_from(self, batch: TensorDict) -> dict[str, float]:
        self.collector.timer.switch("update")
        for model in self._reward_models:
            batch["steps", "reward"] += model.reward(batch).detach()
        if self._changers_of_the_reward:
            self.collector.guard.check_added_reward(batch, " and ".join(self._changers_of_the_reward))
        stats: dict[str, float] = {}
        for name, learner in self.learners.items():
            prefix = "" if learner is self.algorithm else f"{name}/"
            own = learner.update(batch) or {}
            stats |= {prefix + key: float(value) for key, value in own.items()}
        self.collector.timer.switch(None)
        return stats

    def _metrics(self, stats: dict[str, float]) -> Metrics:
        """The line that would be logged now. Its counts and times cover the iterations since the last one."""
        assert self.latest is not None
        progress = {
            "iteration": self.iteration,
            "steps": self.steps,
            "steps_per_second": self.latest.batch["steps"].numel() * self.ranks.world_size / self.latest.seconds,
            "seconds": self.seconds,
        }
        outcomes = {name: x for episodes in self._episodes for name, x in episodes.read(self.ranks).items()}
        taken = stats.keys() & (progress | outcomes).keys()
        if taken:
            raise UsageError(f"The learner logs {taken.pop()!r}, which is one of the run's own metrics. Rename it.")
        terms = {f"env/{name}": value for name, value in self.env.log.means().items()}
        times = {f"seconds/{name}": seconds for name, seconds in self.collector.timer.seconds().items()}
        return progress | outcomes | stats | times | terms

    def _log(self, callbacks: Sequence[Callback], metrics: Metrics) -> None:
        for episodes in self._episodes:
            episodes.mark_as_logged()
        self.collector.timer.clear()
        for callback in callbacks:
            callback.on_log(self, metrics)

    def _guard(self, callbacks: Sequence[Callback], stats: dict[str, float]) -> None:
        if signs_of_divergence(stats):
            for callback in callbacks:
                callback.on_divergence(self)
        self._idle_iterations = self._idle_iterations + 1 if took_no_step(stats) else 0
        if self._idle_iterations >= _MOST_IDLE_ITERATIONS:
            raise DivergenceError(f"No gradient was finite for {_MOST_IDLE_ITERATIONS} iterations. {DIVERGED}")

    def save(self, callbacks: Sequence[Callback]) -> None:
        if not torch.stack([parameter.isfinite().all() for parameter in self.policy.parameters()]).all():
            raise DivergenceError(f"The policy's weights are not finite, so they were not saved. {DIVERGED}")
        for callback in callbacks:
            callback.on_save(self)

    def _after_failure(self, callbacks: Sequence[Callback], error: BaseException, has_learned: bool) -> None:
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
        """Off-policy rollouts are too short to pay for a check each time, and only the user's code needs one."""
        has_user_code = (
            not all(getattr(learner, "is_stock", False) for learner in self.learners.values())
            or self._reads_every_iteration
            or self.policy.actor.has_user_code
            or (self.env.capturable and type(self.env.unwrapped) not in TASKS.values())
        )
        is_rare = needs_of(self.algorithm).next_obs and not has_user_code
        for executor in (self.collector.executor, *executors_of(self.algorithm)):
            executor.checks_every = self.config.log_interval if is_rare else 1

    def _recent_episodes(self, progress: Mapping[str, Any]) -> list[RecentEpisodes]:
        """Those of the training envs, and then those of the held-out ones if there are any."""
        counts = {False: self.collector.num_envs, True: self.env.num_envs - self.collector.num_envs}
        return [
            RecentEpisodes(self.env.device, progress, held_out, count * self.ranks.world_size)
            for held_out, count in counts.items()
            if count
        ]

    @property
    def latest_score(self) -> float | None:
        """The return that chooses the best checkpoint, as of the last line of metrics."""
        return self._episodes[-1].score

    def _check_weights(self, weights: Mapping[str, Tensor], resuming: bool) -> None:
        if isinstance(self.algorithm, Algorithm):
            self.algorithm.check_weights(weights, resuming)

    def state_dict(self) -> Checkpoint:
        """Every rank must call it."""
        self._name_what_is_not_saved()
        learners = {name: dict(learner.state_dict()) for name, learner in self.learners.items()}
        own = {
            "collector": self.collector.state_dict(),
            "learners": {name: _of_this_rank(self.learners[name], state) for name, state in learners.items()},
            "rng": global_streams(self.env.device),
        }
        return {
            "version": __version__,
            "iteration": self.iteration,
            "progress": {
                "steps": self.steps,
                "seconds": self.seconds,
                "best": self.best_return,
                "score": self.score,
                "yardstick": self.yardstick,
                **{episodes.name: episodes.state() for episodes in self._episodes},
            },
            "spec": self.env.spec.to_plain(),
            "policy_settings": self.config.policy,
            "policy": self.policy.state_dict(),
            "learner_settings": learner_settings(self.config),
            "learners": {name: {k: x for k, x in state.items() if k != "memory"} for name, state in learners.items()},
            "stock_keys": self._stock_keys,
            "teacher": self._teacher.actor.state_dict() if self._teacher and self.config.teacher else None,
            "ranks": self.ranks.gather(own),
            "deployment": self.env.deployment(self.policy.actor.vector_keys),
        }

    def _name_what_is_not_saved(self) -> None:
        if self._named_as_unsaved is None:
            self._named_as_unsaved = set()
            if self.env.not_saved:
                log.info("A checkpoint does not hold %s.", self.env.not_saved)
        unsaved = [name for name in self.env.unsaved_changes() if name not in self._named_as_unsaved]
        if unsaved:
            self._named_as_unsaved.update(unsaved)
            log.warning(
                "These have changed in the env, and a resume will start them anew: %s. To have them saved, keep "
                "numbers or tensors on the env or on a term.",
                ", ".join(unsaved),
            )

    def load_state_dict(self, state: Checkpoint, typed: dict[str, Any]) -> None:
        """`typed` are the settings that the user has given for this resume."""
        self._check_weights(state["policy"], resuming=True)
        state = with_reward_groups_of(self.policy, state)
        load_weights(self.policy, state)
        if self._teacher and self.config.teacher:
            load_teacher(self._teacher, teacher_weights(state), self.config, self.env)
        progress = state["progress"]
        saved_ranks = state["ranks"]
        self.iteration = state["iteration"]
        self.steps = progress["steps"]
        self.seconds = progress["seconds"]
        self.keeps_best = has_the_same_score(state, self.score, self.yardstick)
        self.best_return = progress["best"] if self.keeps_best else None
        self._episodes = self._recent_episodes(progress if self.keeps_best else {})
        own = saved_ranks[self.ranks.rank] if self.ranks.rank < len(saved_ranks) else None
        if own:
            self.collector.load_state_dict(own["collector"])
            load_global_streams(own["rng"], self.env.device)
        else:  # A new rank keeps its own random streams, and takes over the curriculum.
            self.env.load_curriculum(env_state(state))
        if self.dataset is not None:  # Those of the ranks that are gone
            add_rows_of_ranks(state, self.dataset, first=self.ranks.world_size)
        for name, learner in self.learners.items():
            if name not in state["learners"]:
                log.info("The checkpoint has no %s, so that starts anew.", name)
                continue
            of_this_rank = own["learners"][name] if own else _of_this_rank(learner, learner.state_dict())
            learner.load_state_dict(state["learners"][name] | of_this_rank)
            self._follow_overrides(name, state["learner_settings"][name], typed)
        if "seed" in typed:
            log.warning("The run's saved random streams go on, so seed= reaches only what the simulator builds anew.")
        self._name_what_is_not_saved()

    def _follow_overrides(self, section: str, saved: dict[str, Any], typed: dict[str, Any]) -> None:
        """Some settings are also state, so their saved values win unless the user says otherwise."""
        learner = self.learners[section]
        settings = learner_settings(self.config)[section]
        family = family_of(self.config.algorithm) or section
        given = typed.get(section, {}) | (typed.get(family, {}) if learner is self.algorithm else {})
        for name in as_algorithm(type(learner)).adjustable:
            if name in settings and hasattr(learner, name) and (settings[name] != saved.get(name) or name in given):
                log.info(
                    "%s.%s goes from the saved %.3g to %.3g.", section, name, getattr(learner, name), settings[name]
                )
                setattr(learner, name, settings[name])


def _of_this_rank(learner: Any, state: dict[str, Any]) -> dict[str, Any]:
    return {key: state[key] for key in as_algorithm(type(learner)).keys_of_each_rank if key in state}
