"""One iteration of training, and all the state that the next one depends on."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict

from isaac_collect import __version__
from isaac_collect.collect.collector import Collector
from isaac_collect.devices import Ranks, global_streams, load_global_streams
from isaac_collect.envs.base import Env
from isaac_collect.errors import UsageError
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.run import trust
from isaac_collect.run.assembly import (
    build_collector,
    build_learners,
    build_policy,
    family_of,
    fitted_to,
    learner_settings,
    rank_seed,
)
from isaac_collect.run.checkpoints import Checkpoint, env_state, has_normalized_values, load_weights
from isaac_collect.run.config import TrainConfig, section_of
from isaac_collect.run.init_from import build_teacher, open_weights, take_over

_OF_EACH_RANK = ("generator", "memory")  # the entries of a learner's state in which ranks differ
_RECENT_EPISODES = 100

log = logging.getLogger("isaac_collect")


class Trainer:
    def __init__(
        self,
        config: TrainConfig,
        ranks: Ranks,
        env: Env,
        dataset: ResetDataset | None,
        fresh: bool = True,
        policy: Any = None,
        teacher: Any = None,
    ) -> None:
        self.ranks, self.env, self.dataset, config = ranks, env, dataset, fitted_to(config, env)
        self.policy = build_policy(config, env, is_new=fresh and not config.init_from) if policy is None else policy
        self._teacher = build_teacher(config, env, self.policy, fresh) if config.teacher else teacher
        base = None
        if fresh and config.init_from:
            base = open_weights(config.init_from, [*config.imports, *trust.modules_of(config.policy)], config.policy)
            base.load_into(self.policy)
            base.load_into_env(env)
        self.collector = build_collector(config, ranks, env, self.policy, dataset)
        self.collector.timer.enabled = True
        if self.collector.final_obs != "early":  # The run keeps that choice. A stored "early" would watch no rewards.
            config = replace(config, final_obs=self.collector.final_obs)
        self.rebuild_learners(config)
        if base:
            self._check_values_stay_normalized()
            take_over(self.learners, config, base)
        if self._has_only_our_sac():  # Its rollouts are too short to pay for a check each time.
            self.collector.executor.checks_every = self.algorithm.executor.checks_every = config.log_interval
        self.should_stop: Callable[[], bool] = lambda: False
        self.is_stopping = False
        self.iteration = self.steps = 0
        self.seconds = 0.0
        self.best_return: float | None = None
        self._episodes = RecentEpisodes()

    def _has_only_our_sac(self) -> bool:
        """Then the graphs read no Python value that the user's code could change."""
        is_ours = type(self.env.unwrapped).__module__.startswith("isaac_collect.") or not self.env.capturable
        return self.config.algorithm == "sac" and is_ours and not self.policy.actor.has_user_code

    def _check_values_stay_normalized(self) -> None:
        if self.config.ppo.get("normalize_value") is False and has_normalized_values(self.policy.state_dict()):
            raise UsageError("This critic has learned normalised values. Keep ppo.normalize_value=true.")

    def rebuild_learners(self, config: TrainConfig) -> None:
        self.config = config
        seed = rank_seed(config, self.ranks)
        self.learners = build_learners(config, self.policy, self.collector.outline(), seed, self._teacher)
        self.algorithm = self.learners[section_of(config.algorithm)]
        self._reward_models = {name: model for name, model in self.learners.items() if hasattr(model, "reward")}

    def learn_from(self, batch: TensorDict) -> dict[str, float]:
        stats = dict[str, float]()
        self.collector.timer.switch("update")
        for model in self._reward_models.values():
            batch["steps", "reward"] += model.reward(batch).detach()
        if users_code := [name for name in (self.config.postproc, *self.config.reward_models) if name]:
            self.collector.guard.check_added_reward(batch, " and ".join(users_code))
        for name, learner in self.learners.items():
            prefix = "" if learner is self.algorithm else f"{name}/"
            stats |= {prefix + key: float(value) for key, value in (learner.update(batch) or {}).items()}
        self.collector.timer.switch(None)
        return stats

    def run_iteration(self) -> dict[str, Any] | None:
        """The metrics, if this iteration is one that logs or saves. If any rank `should_stop`, it is."""
        config, started, timer = self.config, time.perf_counter(), self.collector.timer
        batch = self.collector.collect()
        stats = self.learn_from(batch)
        self._episodes.add(self.collector)
        self.iteration += 1
        self.is_stopping = self.ranks.any(self.should_stop())
        intervals = (config.log_interval, config.save_interval)
        is_last = self.is_stopping or self.iteration == config.iterations
        is_due = is_last or any(self.iteration % interval == 0 for interval in intervals)
        outcomes = self._episodes.read(self.ranks) if is_due else {}
        terms = {f"env/{name}": value for name, value in self.env.log.means().items()} if is_due else {}
        seconds, steps = time.perf_counter() - started, batch["steps"].numel() * self.ranks.world_size
        self.steps, self.seconds = self.steps + steps, self.seconds + seconds
        if not is_due:
            return None
        progress = {
            "iteration": self.iteration,
            "steps": self.steps,
            "steps_per_second": steps / seconds,
            "seconds": self.seconds,
        }
        if taken := stats.keys() & (progress | outcomes).keys():
            raise UsageError(f"The learner logs {taken.pop()!r}, which is one of the run's own metrics. Rename it.")
        return progress | outcomes | stats | {f"seconds/{name}": s for name, s in timer.drain().items()} | terms

    def state_dict(self) -> Checkpoint:
        """Every rank must call it."""
        learners = {name: dict(learner.state_dict()) for name, learner in self.learners.items()}
        own = {
            "collector": self.collector.state_dict(),
            "learners": {name: _of_this_rank(state) for name, state in learners.items()},
            "rng": global_streams(self.env.device),
        }
        return {
            "version": __version__,
            "iteration": self.iteration,
            "progress": {
                "steps": self.steps,
                "seconds": self.seconds,
                "best": self.best_return,
                "recent": self._episodes.state(),
            },
            "spec": self.env.spec.to_plain(),
            "policy_settings": self.config.policy,
            "policy": self.policy.state_dict(),
            "learner_settings": learner_settings(self.config),
            "learners": {name: {k: x for k, x in state.items() if k != "memory"} for name, state in learners.items()},
            "ranks": self.ranks.gather(own),
            "deployment": self.env.deployment(self.policy.actor.vector_keys),
        }

    def load_state_dict(self, state: Checkpoint, typed: dict[str, Any]) -> None:
        """`typed` are the settings that the user has given for this resume."""
        if has_normalized_values(self.policy.state_dict()) > has_normalized_values(state["policy"]):
            raise UsageError(
                "ppo.normalize_value cannot be switched on within a run. Start a new one, with init_from=."
            )
        load_weights(self.policy, state)
        self._check_values_stay_normalized()
        progress, saved_ranks = state["progress"], state["ranks"]
        self.iteration, self.steps, self.seconds = state["iteration"], progress["steps"], progress["seconds"]
        self.best_return, self._episodes = progress["best"], RecentEpisodes(progress["recent"])
        own = saved_ranks[self.ranks.rank] if self.ranks.rank < len(saved_ranks) else None
        if own:
            self.collector.load_state_dict(own["collector"])
            load_global_streams(own["rng"], self.env.device)
        else:  # A new rank keeps its own random streams, and takes over the curriculum.
            self.env.load_curriculum(env_state(state))
        for name, learner in self.learners.items():
            if name not in state["learners"]:
                log.info("The checkpoint has no %s, so that starts anew.", name)
                continue
            of_this_rank = own["learners"][name] if own else _of_this_rank(learner.state_dict())
            learner.load_state_dict(state["learners"][name] | of_this_rank)
            self._follow_overrides(name, state["learner_settings"][name], typed)
        if "seed" in typed:
            log.warning("The run's saved random streams go on, so seed= reaches only what the simulator builds anew.")
        if self.env.not_saved:
            log.info("A checkpoint does not hold %s.", self.env.not_saved)

    def _follow_overrides(self, section: str, saved: dict[str, Any], typed: dict[str, Any]) -> None:
        """These two are state as well as settings, so the saved values win unless the user says otherwise."""
        learner, settings = self.learners[section], learner_settings(self.config)[section]
        family = family_of(self.config.algorithm) or section
        given = typed.get(section, {}) | (typed.get(family, {}) if learner is self.algorithm else {})
        for name in ("learning_rate", "entropy_coef"):
            if name in settings and hasattr(learner, name) and (settings[name] != saved.get(name) or name in given):
                log.info(
                    "%s.%s goes from the saved %.3g to %.3g.", section, name, getattr(learner, name), settings[name]
                )
                setattr(learner, name, settings[name])


def _of_this_rank(state: dict[str, Any]) -> dict[str, Any]:
    return {key: state[key] for key in _OF_EACH_RANK if key in state}


class _Sums(NamedTuple):
    episodes: float
    returns: float
    lengths: float


class RecentEpisodes:
    """Means over the latest rollouts that together hold at least 100 episodes."""

    def __init__(self, state: Iterable[Sequence[float]] = ()) -> None:
        self._rollouts = deque(_Sums(*sums) for sums in state)
        self._unread, self._dropped = list[torch.Tensor](), 0

    def state(self) -> list[list[float]]:
        return list(map(list, self._rollouts))

    def add(self, collector: Collector) -> None:
        """Without a host read."""
        self._unread.append(collector.episode_totals())
        self._dropped += collector.guard.dropped_steps

    def read(self, ranks: Ranks) -> dict[str, Any]:
        sums, rollouts = torch.stack(self._unread).sum(0), self._rollouts
        *values, dropped = ranks.sum(torch.cat([sums, sums.new_full((1,), self._dropped)])).tolist()
        self._unread, self._dropped = [], 0
        if (latest := _Sums(*values)).episodes:
            rollouts.append(latest)
        while rollouts and sum(r.episodes for r in rollouts) - rollouts[0].episodes >= _RECENT_EPISODES:
            rollouts.popleft()
        total = _Sums(*map(sum, zip(*rollouts))) if rollouts else None
        return {
            "episode_return": total and total.returns / total.episodes,
            "episode_length": total and total.lengths / total.episodes,
            "episodes": int(latest.episodes),
            "nonfinite_steps": int(dropped),
        }
