"""A runner's `learn`, as a callback of our trainer. `trainer_setup.py` builds that trainer."""

import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.interop import rsl_rl_algorithm
from isaac_collect.learn.algorithm import Settings
from isaac_collect.rsl_rl.handover import UPDATE_OVERRIDE, HandOver, objection_from_error, objection_on_any_rank
from isaac_collect.rsl_rl.logs import RECENT_EPISODES, Report, logs_of
from isaac_collect.rsl_rl.shared_state import SharedState, UnusedStorage
from isaac_collect.rsl_rl.stock import Inspection
from isaac_collect.rsl_rl.trainer_setup import build_trainer, config_for_runner, describe_trainer
from isaac_collect.run.assembly import stepping_as_configured
from isaac_collect.run.trainer import Callback, Metrics, Trainer, TrainerOptions
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.patching import replaced

_USES_THE_STORAGE = "the script uses rsl_rl's storage"

log = logging.getLogger("isaac_collect")


class Training(Callback):
    """Runs a runner's `learn` on our trainer: it feeds rsl_rl's log, saves, and follows what the script changes.

    It lives as long as its runner, so that another call of `learn` goes on with the same episodes and graphs.
    """

    reads_metrics = False

    def __init__(self, runner: Any, settings: Settings, is_ported: bool) -> None:
        self.given = settings  # the user's settings that this was built with
        self._runner = runner
        self._logs = logs_of(runner)
        self._inspection = Inspection(runner, is_ported)
        self._built_on = self._runner_parts()
        self._stock_name = rsl_rl_algorithm.stock_class(type(runner.alg)).__name__
        self._algorithm_settings = rsl_rl_algorithm.settings_of(runner.alg, self._stock_name)
        num_steps = self._logs.setting("num_steps_per_env")
        config = config_for_runner(runner, self._stock_name, self._algorithm_settings, num_steps, settings)
        options = TrainerOptions(keeps_log=False, passes_signals_on=True, around_update=self._around_update)
        self.trainer, teacher = build_trainer(runner, self._stock_name, config, options)
        env = self.trainer.env

        self._shared = SharedState(runner.alg, self.trainer, teacher)
        self._shared.check()
        self._requires_grad = self._requires_grad_flags()
        self._iterations = range(0)  # of the running call of `learn`, in rsl_rl's numbering
        self._iteration = 0
        self._is_saved = False  # whether the last iteration that has ended is saved
        # True while a save would overwrite the last iteration's checkpoint, perhaps with half updated weights.
        self._would_spoil_a_save = False
        self._stats: Metrics = {"action_std": math.nan}  # of the last update
        self._last_obs: TensorDict | None = None
        self._update_result: Any = None  # what rsl_rl's `update` would have returned
        self._episode_lengths: Tensor | None = None  # the env's episode lengths when `learn` last returned
        self._intrinsic_return = torch.zeros(env.num_envs, device=env.device)  # RND's, of each running episode
        self._storage = UnusedStorage(runner.alg.storage)
        if self.trainer.ranks.is_main:
            log.info("%s", describe_trainer(self.trainer))

    def _runner_parts(self) -> list[Any]:
        runner = self._runner
        return [id(runner.env), id(runner.alg), self._logs.setting("num_steps_per_env")]

    def _requires_grad_flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.trainer.policy.parameters()]

    def fits(self) -> bool:
        """Return whether the runner still has the env, algorithm and models that this was built on."""
        return self._runner_parts() == self._built_on and not self._shared.models_have_changed()

    def close(self) -> None:
        self._storage.restore()

    def learn(self, num_learning_iterations: int, init_at_random_ep_len: bool = False) -> None:
        """Do what the runner's `learn` does. Raises `HandOver` if rsl_rl has to go on."""
        runner = self._runner
        trainer = self.trainer
        loaded = getattr(getattr(runner.alg, "policy", None), "loaded_teacher", True)  # in rsl_rl 3
        if not getattr(runner.alg, "teacher_loaded", loaded):
            raise UsageError("The runner has no teacher yet. Call its load() on the teacher's checkpoint first.")
        if hasattr(runner, "train_mode"):
            runner.train_mode()
        else:
            runner.alg.train_mode()
        lengths = getattr(runner.env, "episode_length_buf", None)
        if init_at_random_ep_len or not self._env_is_as_left(lengths):
            trainer.collector.restart(init_at_random_ep_len)
        self._logs.open()
        first = self._logs.first_iteration()
        self._iterations = range(first, first + num_learning_iterations)
        self._iteration = first - 1
        self._would_spoil_a_save = False
        self._shared.begin()
        self._follow_the_script()
        self._shared.broadcast_from_main()
        with stepping_as_configured(trainer.env, trainer.config, trainer.ranks), self._shared.syncing_before_saves():
            trainer.run(num_learning_iterations, [self])
        self._episode_lengths = None if lengths is None else runner.env.episode_length_buf.clone()

    def _env_is_as_left(self, lengths: Tensor | None) -> bool:
        """Return whether the env's episode lengths are those with which `learn` last returned."""
        if self._episode_lengths is None or lengths is None:
            return False
        return torch.equal(lengths, self._episode_lengths)

    @contextmanager
    def continuing_in_rsl_rl(self) -> Iterator[int]:
        """Yield the number of iterations that remain for rsl_rl's `learn` after a hand-over, and keep its log going."""
        try:
            with self._logs.continuing_in_rsl_rl(self._iteration):
                yield self._iterations.stop - self._iteration - 1
        except UsageError:
            self._logs.close(has_failed=True)
            raise

    def before_iteration(self, trainer: Trainer) -> None:
        self._would_spoil_a_save = self._is_saved
        if self._shared.may_have_changed or trainer.ranks.world_size > 1:  # Otherwise the script has not run.
            self._follow_the_script()

    def _around_update(self, learn: Callable[[], Metrics], batch: TensorDict) -> Metrics:
        """Run our update. If the script has wrapped rsl_rl's `update`, its wrapper runs and finds ours inside."""
        algorithm = self._runner.alg
        stats: Metrics = {}
        self._last_obs = batch["last_obs"]
        # rsl_rl computes returns before `update`, so a wrapper's change of gamma or lam waits for the next one.
        return_settings = {
            name: getattr(algorithm, name) for name in self._algorithm_settings.keys() & {"gamma", "lam"}
        }

        def interrupt() -> NoReturn:
            """Hand over when the script touches rsl_rl's storage, since nothing may learn from it while it is empty."""
            if self.trainer.ranks.world_size > 1:  # The others would not hear of it.
                raise UsageError("The script's update uses rsl_rl's storage, which we do not fill. Set learn=theirs.")
            if stats:  # Our update has run already.
                self._count_iteration()
            raise HandOver(_USES_THE_STORAGE)

        def update() -> Any:
            self._follow_the_script(return_settings)
            stats.update(learn())
            self._stats = stats
            self._shared.note_update(stats["learning_rate"])
            if self._inspection.listeners():
                self._sync_for_script()
            return self._logs.result_of(stats)

        if not self._inspection.has_wrapped_update():
            self._update_result = update()
            return stats
        self._sync_for_script()
        with replaced(algorithm, UPDATE_OVERRIDE, update), replaced(self._storage, "on_use", interrupt):
            self._update_result = algorithm.update()
        return stats

    def _sync_for_script(self) -> None:
        """Bring rsl_rl's objects up to date, before the script's code runs."""
        self._shared.sync_to_rsl_rl()
        if self._last_obs is not None:
            self._shared.show_distribution(self._last_obs)

    def after_iteration(self, trainer: Trainer, metrics: Metrics) -> None:
        self._count_iteration()
        self._logs.write(self._report())

    def _count_iteration(self) -> None:
        self._iteration += 1
        self._is_saved = False
        self._would_spoil_a_save = False
        self._runner.current_learning_iteration = self._iteration

    def wants_save(self, trainer: Trainer) -> bool:
        return self._logs.folder is not None and self._iteration % self._logs.setting("save_interval") == 0

    def on_save(self, trainer: Trainer) -> None:
        iteration = self._runner.current_learning_iteration
        if self._logs.folder is not None and iteration is not None and not self._would_spoil_a_save:
            self._is_saved = True
            self._sync_for_script()
            self._runner.save(os.path.join(self._logs.folder, f"model_{iteration}.pt"))

    def on_end(self, trainer: Trainer, error: BaseException | None) -> None:
        self._shared.sync_to_rsl_rl()  # A script may catch Ctrl-C, and save.
        if not isinstance(error, HandOver):
            self._logs.close(has_failed=error is not None)
        elif self._iteration in self._iterations:  # Save, since a setting may forbid the hand-over and end the run.
            trainer.save([self])

    def _report(self) -> Report:
        latest = self.trainer.latest
        assert latest is not None
        return Report(
            self._iterations,
            self._iteration,
            latest.collect_seconds,
            latest.learn_seconds,
            self._update_result,
            self._stats["action_std"],
            self._episodes(latest.batch["steps"]),
            self.trainer.env.log.means(),
            self.trainer.env.log.images,
            self._stats.get("rnd/weight"),
        )

    def _episodes(self, steps: TensorDict) -> dict[str, list[float]]:
        """Return the latest episodes' returns and lengths, under the names of rsl_rl's buffers. `steps` is [N, T]."""
        ended = self.trainer.collector.episodes()
        columns = {"rewbuffer": ended["episode_return"], "lenbuffer": ended["episode_length"]}
        rnd = self.trainer.learners.get("rnd")
        if rnd:
            done = (steps["terminated"] | steps["truncated"]).T
            totals = []
            for reward, is_last in zip(rnd.last_reward.T, done):
                totals.append(self._intrinsic_return + reward)
                self._intrinsic_return = totals[-1].masked_fill(is_last, 0.0)
            extrinsic = ended["episode_return"]
            intrinsic = torch.stack(totals)[done]
            columns |= {"rewbuffer": extrinsic + intrinsic, "erewbuffer": extrinsic, "irewbuffer": intrinsic}
        return dict(zip(columns, torch.stack(list(columns.values()))[:, -RECENT_EPISODES:].tolist()))

    def _follow_the_script(self, unchanged: Settings | None = None) -> None:
        """Adopt what the script has changed, which may be anything at any time. Hand over if we cannot follow.

        `unchanged` are settings that keep these values for this update.
        """
        self._shared.hide_distribution()
        settings = self._algorithm_settings
        try:
            objection = self._objection()
            if not objection:
                settings = rsl_rl_algorithm.settings_of(self._runner.alg, self._stock_name) | (unchanged or {})
                self._shared.check()
        except UsageError as error:
            objection = objection_from_error(error)
        objection = objection_on_any_rank(objection, self.trainer.ranks)
        if objection:
            self._shared.write()
            raise HandOver(objection)
        changed = {name for name, value in settings.items() if value != self._algorithm_settings[name]}
        self._algorithm_settings = settings
        # entropy_coef can be set in place. Any other change needs new learners.
        if changed - {"entropy_coef"} or self._requires_grad_flags() != self._requires_grad:
            self._rebuild_learners()
        elif changed:
            self.trainer.algorithm.entropy_coef = settings["entropy_coef"]
        self._shared.read()

    def _objection(self) -> str | None:
        """Return the reason why our learner cannot go on, if there is one."""
        if self._storage.was_accessed:
            return _USES_THE_STORAGE
        if not self.fits():
            return "the script has changed the runner's env, algorithm or models"
        return self._inspection.objection()

    def _rebuild_learners(self) -> None:
        """Build the learners anew, for changed settings or newly frozen parameters.

        Their random streams and a port's added state go on. The optimizers' moments come through rsl_rl's.
        """
        trainer = self.trainer
        family = self._stock_name.lower()
        self._shared.sync_to_rsl_rl()
        states = {name: learner.state_dict() for name, learner in trainer.learners.items()}
        sections = trainer.config.learners | {family: trainer.config.learners[family] | self._algorithm_settings}
        trainer.rebuild_learners(replace(trainer.config, learners=sections))
        for name in states.keys() & trainer.learners.keys():
            fresh = trainer.learners[name].state_dict()
            kept = {key: x for key, x in states[name].items() if key not in ("optimizer", "entropy_coef")}
            trainer.learners[name].load_state_dict(fresh | kept)
        self._requires_grad = self._requires_grad_flags()
