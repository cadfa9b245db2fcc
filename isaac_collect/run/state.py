"""All the state that a run's next iteration depends on: how it is built, saved and loaded."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from isaac_collect import __version__
from isaac_collect.collect.episode_stats import RecentEpisodes
from isaac_collect.envs.base import Env
from isaac_collect.learn.algorithm import Algorithm, adjustable_attributes, is_reward_model, stock_keys, unwrap_learner
from isaac_collect.policy.actor_critic import ActorCritic
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.run.assembly import (
    build_collector,
    build_learners,
    build_policy,
    class_name_of,
    fitted_to,
    learner_settings,
    rank_seed,
)
from isaac_collect.run.checkpoints import (
    Checkpoint,
    RankState,
    add_rows_of_ranks,
    env_state,
    has_comparable_score,
    load_weights,
    scored_settings,
    with_reward_groups_of,
)
from isaac_collect.run.config.schema import TrainConfig, family_of, section_of
from isaac_collect.run.init_from import build_teacher, load_base_run, load_teacher, take_over
from isaac_collect.run.migrations import saved_teacher_weights
from isaac_collect.utils.ranks import Ranks
from isaac_collect.utils.rng import global_streams, load_global_streams

log = logging.getLogger("isaac_collect")


class RunState:
    """A run's env, policy, collector, learners and progress. `Trainer` adds the loop.

    fresh: False if `load_state_dict` will bring the weights.
    policy, teacher: networks to use in place of those that the config describes.

    A learner is anything that trains on the batches: the algorithm, and add-ons such as RND. `learners` has them by
    the name of their config section, such as "ppo", and `algorithm` is the first of them. The `_wrapped_` attributes
    hold the same learners behind the `Algorithm` interface, which a user's class need not have.
    """

    def __init__(
        self,
        config: TrainConfig,
        ranks: Ranks,
        env: Env,
        dataset: ResetDataset | None,
        fresh: bool,
        policy: ActorCritic | None,
        teacher: ActorCritic | None,
    ) -> None:
        config = fitted_to(config, env)
        self.ranks = ranks
        self.env = env
        self.dataset = dataset
        if policy is None:
            policy = build_policy(config, env, is_new=fresh and not config.init_from)
        if config.teacher:
            teacher = build_teacher(config, env, policy)
        self.policy = policy
        self._teacher = teacher

        base_run = None
        if fresh and config.init_from:
            base_run = load_base_run(config, policy, teacher, env, dataset)
        elif fresh and teacher and config.teacher:
            load_teacher(teacher, {}, config, env)
        loaded_weights = policy.state_dict()  # before a learner adds to it

        self.collector = build_collector(config, ranks, env, policy, dataset)
        # Store the mode that the collector picked, so that a resume uses it too. "early" is the exception: only under
        # "auto" does the collector watch the rewards of time-outs, and switch modes if they matter.
        if self.collector.final_obs != "early":
            config = replace(config, final_obs=self.collector.final_obs)
        self.rebuild_learners(config)
        if base_run:
            self._wrapped_algorithm.check_weights(loaded_weights, False)  # not resuming
            take_over(self._wrapped_learners, config, base_run, ranks.rank)

        self.iteration = 0
        self.steps = 0
        self.seconds = 0.0
        self.best_return: float | None = None
        self._episodes = self._recent_episodes({})
        # The metric that chooses the best checkpoint
        self.score = "validation/episode_return" if config.validation.is_on else "episode_return"
        # The settings that the score depends on. Scores under different yardsticks cannot be compared.
        self.yardstick = {"settings": scored_settings(config.to_dict()), "env": repr(env.reward_settings())}
        self.keeps_best = True  # False after a resume with another yardstick
        self._reported_as_unsaved: set[str] | None = None  # None until the first report

    def rebuild_learners(self, config: TrainConfig) -> None:
        """Adopt `config`, and build new learners from it."""
        self.config = config
        seed = rank_seed(config, self.ranks)
        wrapped = build_learners(config, self.policy, self.collector.outline(), seed, self._teacher)
        self._wrapped_learners = wrapped
        self._wrapped_algorithm = wrapped[section_of(config.algorithm)]
        self.learners = {name: unwrap_learner(learner) for name, learner in wrapped.items()}
        self.algorithm = unwrap_learner(self._wrapped_algorithm)
        # "Stock" means built into this package. The other keys of a learner's state are from a user's subclass.
        self._stock_keys = {name: stock_keys(learner) for name, learner in wrapped.items()}

        reward_models = [learner for learner in wrapped.values() if is_reward_model(learner)]
        self._reward_models = [unwrap_learner(model) for model in reward_models]
        # The names of the user's code that may change rewards, for the check of those rewards to blame
        self._user_reward_code = [class_name_of(model) for model in reward_models if not model.is_stock]
        if config.postproc:
            self._user_reward_code.insert(0, config.postproc)

    def _recent_episodes(self, progress: Mapping[str, Any]) -> list[RecentEpisodes]:
        """Return the episode statistics of the training envs, and then of the held-out ones if there are any."""
        num_training = self.collector.num_envs
        num_held_out = self.env.num_envs - num_training
        return [
            RecentEpisodes(self.env.device, progress, held_out, count * self.ranks.world_size)
            for held_out, count in ((False, num_training), (True, num_held_out))
            if count
        ]

    def state_dict(self) -> Checkpoint:
        """Return the run's checkpoint. Every rank must call it."""
        self._report_unsaved_state()
        learners = self._wrapped_learners
        states = {name: dict(learner.state_dict()) for name, learner in learners.items()}
        rank_state: RankState = {
            "collector": self.collector.state_dict(),
            "learners": {name: _per_rank_entries(learners[name], state) for name, state in states.items()},
            "rng": global_streams(self.env.device),
        }
        # A learner's "memory", such as a replay buffer, differs between ranks. It is saved only in `rank_state`.
        shared_states = {name: {k: x for k, x in state.items() if k != "memory"} for name, state in states.items()}
        teacher_weights = None
        if self._teacher and self.config.teacher:
            teacher_weights = self._teacher.actor.state_dict()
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
            "learners": shared_states,
            "stock_keys": self._stock_keys,
            "teacher": teacher_weights,
            "ranks": self.ranks.gather(rank_state),
            "deployment": self.env.deployment(self.policy.actor.vector_keys),
        }

    def _report_unsaved_state(self) -> None:
        """Tell the user, once for each, of the parts of the env that a checkpoint does not hold."""
        if self._reported_as_unsaved is None:
            self._reported_as_unsaved = set()
            if self.env.not_saved:
                log.info("A checkpoint does not hold %s.", self.env.not_saved)
        unsaved = [name for name in self.env.unsaved_changes() if name not in self._reported_as_unsaved]
        if unsaved:
            self._reported_as_unsaved.update(unsaved)
            log.warning(
                "These have changed in the env, and a resume will start them anew: %s. To have them saved, keep "
                "numbers or tensors on the env or on a term.",
                ", ".join(unsaved),
            )

    def load_state_dict(self, state: Checkpoint, typed: dict[str, Any]) -> None:
        """Resume from a checkpoint. `typed` are the settings that the user has given for this resume."""
        self._wrapped_algorithm.check_weights(state["policy"], True)  # resuming
        state = with_reward_groups_of(self.policy, state)
        load_weights(self.policy, state)
        if self._teacher and self.config.teacher:
            load_teacher(self._teacher, saved_teacher_weights(state), self.config, self.env)
        self._load_progress(state)

        rank_state = None
        if self.ranks.rank < len(state["ranks"]):
            rank_state = state["ranks"][self.ranks.rank]
            self.collector.load_state_dict(rank_state["collector"])
            load_global_streams(rank_state["rng"], self.env.device)
        else:  # A new rank keeps its own random streams, and takes over the curriculum.
            self.env.load_curriculum(env_state(state))
        if self.dataset is not None:  # With fewer ranks than before, share out the reset states that the rest added.
            add_rows_of_ranks(state, self.dataset, first=self.ranks.world_size)

        self._load_learners(state, rank_state, typed)
        if "seed" in typed:
            log.warning("The run's saved random streams go on, so seed= reaches only what the simulator builds anew.")
        self._report_unsaved_state()

    def _load_progress(self, state: Checkpoint) -> None:
        progress = state["progress"]
        self.iteration = state["iteration"]
        self.steps = progress["steps"]
        self.seconds = progress["seconds"]
        self.keeps_best = has_comparable_score(state, self.score, self.yardstick)
        if self.keeps_best:
            self.best_return = progress["best"]
            self._episodes = self._recent_episodes(progress)
        else:
            self.best_return = None
            self._episodes = self._recent_episodes({})

    def _load_learners(self, state: Checkpoint, rank_state: RankState | None, typed: dict[str, Any]) -> None:
        for name, learner in self._wrapped_learners.items():
            if name not in state["learners"]:
                log.info("The checkpoint has no %s, so that starts anew.", name)
                continue
            if rank_state:
                per_rank = rank_state["learners"][name]
            else:  # A new rank keeps the entries that it was built with.
                per_rank = _per_rank_entries(learner, learner.state_dict())
            learner.load_state_dict(state["learners"][name] | per_rank)
            self._apply_changed_settings(name, state["learner_settings"][name], typed)

    def _apply_changed_settings(self, section: str, saved: dict[str, Any], typed: dict[str, Any]) -> None:
        """Apply the config to attributes that are both a setting and saved state, such as an adaptive learning rate.

        The loaded value stays, unless the setting differs from the `saved` one or the user `typed` it for this resume.
        """
        learner = self.learners[section]
        settings = learner_settings(self.config)[section]
        typed_names = set(typed.get(section, {}))
        if learner is self.algorithm:
            family = family_of(self.config.algorithm) or section  # A subclass of PPO also takes `ppo.` settings.
            typed_names.update(typed.get(family, {}))
        for name in adjustable_attributes(self._wrapped_learners[section]):
            if name in settings and (settings[name] != saved.get(name) or name in typed_names):
                log.info(
                    "%s.%s goes from the saved %.3g to %.3g.", section, name, getattr(learner, name), settings[name]
                )
                setattr(learner, name, settings[name])


def _per_rank_entries(learner: Algorithm, state: dict[str, Any]) -> dict[str, Any]:
    return {key: state[key] for key in learner.per_rank_keys if key in state}
