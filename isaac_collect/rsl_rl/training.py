"""A runner's `learn`, as a callback of our trainer. Our networks share the parameters of rsl_rl's models."""

import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect import __version__
from isaac_collect.algorithms import ALGORITHMS
from isaac_collect.collect.final_obs import choose_final_obs
from isaac_collect.envs.base import Env
from isaac_collect.envs.wrap import wrap
from isaac_collect.interop import rsl_rl_algorithm
from isaac_collect.interop.rsl_rl_env import VecEnvAdapter
from isaac_collect.interop.rsl_rl_models import network_for
from isaac_collect.learn.algorithm import Settings
from isaac_collect.policy.actor_critic import ActorCritic, networks_of
from isaac_collect.policy.network import StockNetwork
from isaac_collect.rsl_rl.handover import OUR_UPDATE, HandOver, cannot_follow, of_any_rank, ranks_of
from isaac_collect.rsl_rl.logs import RECENT_EPISODES, Report, logs_of
from isaac_collect.rsl_rl.settings import config_with
from isaac_collect.rsl_rl.shared_state import SharedState, UnusedStorage
from isaac_collect.rsl_rl.stock import Inspection
from isaac_collect.run.assembly import check_learners, open_dataset, set_up, stepping_as_configured
from isaac_collect.run.config.schema import TrainConfig, added_settings, family_of, section_of
from isaac_collect.run.trainer import Callback, Metrics, Trainer
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.objects import is_plain
from isaac_collect.utils.patching import replaced

_USES_THE_STORAGE = "the script uses rsl_rl's storage"

log = logging.getLogger("isaac_collect")


class _WithinTheirUpdate(Trainer):
    around: Callable[[Callable[[], Metrics], TensorDict], Metrics]

    def learn_from(self, batch: TensorDict) -> Metrics:
        return self.around(partial(super().learn_from, batch), batch)


class Training(Callback):
    """Lives as long as its runner, so that another call of `learn` goes on with the same episodes and graphs."""

    reads_metrics = False

    def __init__(self, runner: Any, settings: Settings, is_ported: bool) -> None:
        self.given = settings
        self._runner = runner
        self._logs = logs_of(runner)
        self._inspection = Inspection(runner, is_ported)
        self._parts = self._parts_now()
        self._stock = rsl_rl_algorithm.stock_class(type(runner.alg)).__name__
        self._settings = rsl_rl_algorithm.settings_of(runner.alg, self._stock)
        config = self._config(settings)
        plain = VecEnvAdapter(runner.env, runner.device)
        ranks = ranks_of(runner)
        dataset = open_dataset(config, ranks)
        env = _adapter(plain, config)
        set_up(env, dataset, config)
        is_student = self._stock == "Distillation"
        teacher = self._policy(env, plain, actor="teacher") if is_student else None
        models = {"actor": "student"} if is_student else {"actor": "actor", "critic": "critic"}
        policy = self._policy(env, plain, **models)
        self.trainer = _WithinTheirUpdate(config, ranks, env, dataset, policy=policy, teacher=teacher)
        self.trainer.around = self._around_update
        self.trainer.collector.timer.enabled = False
        self.trainer.log_interval = None
        self.trainer.passes_signals_on = True
        self.trainer.collector.capture()  # What a graph cannot hold shows before anything has changed.

        self._state = SharedState(runner.alg, self.trainer, teacher)
        self._state.check()
        self._trained = self._trained_now()
        self._iterations = range(0)  # of the running call of `learn`, in rsl_rl's numbering
        self._iteration = 0
        self._is_saved = False  # the last iteration that has ended
        self._would_spoil_a_save = False  # An iteration that fails leaves weights that are half updated.
        self._stats: Metrics = {"action_std": math.nan}  # of the last update
        self._last_obs: TensorDict | None = None
        self._result: Any = None  # what rsl_rl's `update` would have returned
        self._clock: Tensor | None = None  # the env's episode lengths when `learn` last returned
        self._intrinsic_return = torch.zeros(env.num_envs, device=env.device)
        self._storage = UnusedStorage(runner.alg.storage)
        if ranks.is_main:
            log.info("%s", self._describe())

    def _config(self, settings: Settings) -> TrainConfig:
        runner = self._runner
        family = self._stock.lower()
        name = settings.get("algorithm", family)
        if family_of(name) != family:
            raise UsageError(f"rsl_rl's checkpoints cannot hold {name}. Derive it from ic.{self._stock}.")
        for section in settings.keys() & ALGORITHMS.keys() - {family}:
            raise UsageError(f"This runner learns by {family}, so the {section} settings have no effect. Drop them.")
        of_the_runner = {
            "num_envs": runner.env.num_envs,
            "num_steps_per_env": self._logs.setting("num_steps_per_env"),
            "seed": int(torch.randint(2**31, ())),  # so that the script's own seed decides
            "compile": bool(runner.cfg.get("torch_compile_mode")),
            "algorithm": family,
            "final_obs": "auto" if family == "ppo" else "off",
            family: self._settings,
        }
        of_the_lab = {section_of(name): _settings_of_port(name, runner)}
        config = config_with(of_the_runner, of_the_lab, settings)
        check_learners(config)
        return config

    def _policy(self, env: Env, plain: Env, **models: str) -> ActorCritic:
        """`models` has, for each of our roles, rsl_rl's name for its model."""
        algorithm = self._runner.alg
        sets = self._runner.cfg["obs_groups"]
        example = plain.reset()
        groups = {role: sets.get(name) or sets["policy"] for role, name in models.items()}
        networks: Any = {
            role: network_for(algorithm, name, groups[role], env.spec, example) for role, name in models.items()
        }
        groups |= {"rnd_state": sets["rnd_state"]} if getattr(algorithm, "rnd", None) else {}
        return ActorCritic(
            env.spec, obs_groups=groups, image_channels="first", one_hot=False, **{"critic": False} | networks
        )

    def _describe(self) -> str:
        trainer = self.trainer
        collector = trainer.collector
        networks = (
            f"{role} {'mapped to our network' if isinstance(network, StockNetwork) else 'as it is'}"
            for role, network in networks_of(trainer.policy).items()
        )
        return (
            f"isaac_collect {__version__} runs this learn(): {type(trainer.algorithm).__name__} on "
            f"{trainer.env.device}, execution={collector.executor.mode}, final_obs={collector.final_obs}, "
            + ", ".join(networks)
            + (f", start states from {trainer.config.resets.path}" if trainer.dataset else "")
        )

    def _parts_now(self) -> list[Any]:
        runner = self._runner
        return [id(runner.env), id(runner.alg), self._logs.setting("num_steps_per_env")]

    def _trained_now(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.trainer.policy.parameters()]

    def fits(self) -> bool:
        """Whether the runner still has what this was built on."""
        return self._parts_now() == self._parts and not self._state.models_have_changed()

    def close(self) -> None:
        self._storage.restore()

    def learn(self, num_learning_iterations: int, init_at_random_ep_len: bool = False) -> None:
        runner = self._runner
        trainer = self.trainer
        loaded = getattr(getattr(runner.alg, "policy", None), "loaded_teacher", True)  # in rsl_rl 3
        if not getattr(runner.alg, "teacher_loaded", loaded):
            raise UsageError("The runner has no teacher yet. Call its load() on the teacher's checkpoint first.")
        (runner if hasattr(runner, "train_mode") else runner.alg).train_mode()
        clock = getattr(runner.env, "episode_length_buf", None)
        if init_at_random_ep_len or self._clock is None or clock is None or not torch.equal(clock, self._clock):
            trainer.collector.restart(init_at_random_ep_len)
        self._logs.open()
        first = self._logs.first_iteration()
        self._iterations = range(first, first + num_learning_iterations)
        self._iteration = first - 1
        self._would_spoil_a_save = False
        self._state.begin()
        self._follow_the_script()
        self._state.share_rank_zeros()
        with stepping_as_configured(trainer.env, trainer.config, trainer.ranks), self._state.current_in_any_save():
            trainer.run(num_learning_iterations, [self])
        self._clock = None if clock is None else runner.env.episode_length_buf.clone()

    @contextmanager
    def going_on(self) -> Iterator[int]:
        """For rsl_rl's own `learn`, after a hand-over: the iterations that remain."""
        try:
            with self._logs.going_on(self._iteration):
                yield self._iterations.stop - self._iteration - 1
        except UsageError:
            self._logs.close(has_failed=True)
            raise

    def before_iteration(self, trainer: Trainer) -> None:
        self._would_spoil_a_save = self._is_saved
        if self._state.is_lent or trainer.ranks.world_size > 1:  # Otherwise none of the script's code has run.
            self._follow_the_script()

    def _around_update(self, learn: Callable[[], Metrics], batch: TensorDict) -> Metrics:
        """A lab's wrapper of `update` runs, and finds our update where rsl_rl's was."""
        algorithm = self._runner.alg
        stats: Metrics = {}
        self._last_obs = batch["last_obs"]
        # rsl_rl has its returns before `update` is called.
        of_the_returns = {name: getattr(algorithm, name) for name in self._settings.keys() & {"gamma", "lam"}}

        def interrupt() -> NoReturn:
            """Nothing may learn from the empty storage."""
            if self.trainer.ranks.world_size > 1:  # The others would not hear of it.
                raise UsageError("The script's update uses rsl_rl's storage, which we do not fill. Set learn=theirs.")
            if stats:
                self._count_iteration()
            raise HandOver(_USES_THE_STORAGE)

        def update() -> Any:
            self._follow_the_script(of_the_returns)
            stats.update(learn())
            self._stats = stats
            self._state.note_update(stats["learning_rate"])
            if self._inspection.listeners():
                self._lend()
            return self._logs.result_of(stats)

        if not self._inspection.has_wrapped_update():
            self._result = update()
            return stats
        self._lend()
        with replaced(algorithm, OUR_UPDATE, update), replaced(self._storage, "on_use", interrupt):
            self._result = algorithm.update()
        return stats

    def _lend(self) -> None:
        """Before the script's own code runs."""
        self._state.lend()
        if self._last_obs is not None:
            self._state.show_distribution(self._last_obs)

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
            self._lend()
            self._runner.save(os.path.join(self._logs.folder, f"model_{iteration}.pt"))

    def on_end(self, trainer: Trainer, error: BaseException | None) -> None:
        self._state.lend()  # A script may catch Ctrl-C, and save.
        if not isinstance(error, HandOver):
            self._logs.close(has_failed=error is not None)
        elif self._iteration in self._iterations:  # A setting may forbid the hand-over, and end the run.
            trainer.save([self])

    def _report(self) -> Report:
        latest = self.trainer.latest
        assert latest is not None
        return Report(
            self._iterations,
            self._iteration,
            latest.collect_seconds,
            latest.learn_seconds,
            self._result,
            self._stats["action_std"],
            self._episodes(latest.batch["steps"]),
            self.trainer.env.log.means(),
            self.trainer.env.log.images,
            self._stats.get("rnd/weight"),
        )

    def _episodes(self, steps: TensorDict) -> dict[str, list[float]]:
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
        """It may change anything at any time. What we cannot follow goes on under rsl_rl."""
        self._state.hide_distribution()
        settings = self._settings
        try:
            objection = self._objection()
            if not objection:
                settings = rsl_rl_algorithm.settings_of(self._runner.alg, self._stock) | (unchanged or {})
                self._state.check()
        except UsageError as error:
            objection = cannot_follow(error)
        objection = of_any_rank(objection, self.trainer.ranks)
        if objection:
            self._state.write()
            raise HandOver(objection)
        changed = {name for name, value in settings.items() if value != self._settings[name]}
        self._settings = settings
        if changed - {"entropy_coef"} or self._trained_now() != self._trained:
            self._rebuild_learners()
        elif changed:
            self.trainer.algorithm.entropy_coef = settings["entropy_coef"]
        self._state.read()

    def _objection(self) -> str | None:
        if self._storage.is_wanted:
            return _USES_THE_STORAGE
        if not self.fits():
            return "the script has changed the runner's env, algorithm or models"
        return self._inspection.objection()

    def _rebuild_learners(self) -> None:
        """Their random streams and a port's own state go on. The optimizers' moments come through rsl_rl's."""
        trainer = self.trainer
        family = self._stock.lower()
        self._state.lend()
        states = {name: learner.state_dict() for name, learner in trainer.learners.items()}
        sections = trainer.config.learners | {family: trainer.config.learners[family] | self._settings}
        trainer.rebuild_learners(replace(trainer.config, learners=sections))
        for name in states.keys() & trainer.learners.keys():
            fresh = trainer.learners[name].state_dict()
            kept = {key: x for key, x in states[name].items() if key not in ("optimizer", "entropy_coef")}
            trainer.learners[name].load_state_dict(fresh | kept)
        self._trained = self._trained_now()


def _settings_of_port(port: str, runner: Any) -> Settings:
    """Those that it takes beyond ours, as the lab's algorithm or its config has them."""
    configured = runner.cfg["algorithm"]
    of_the_object = {name: x for name, x in vars(runner.alg).items() if is_plain(x) or isinstance(x, str)}
    known = dict(configured) | of_the_object
    return {name: known[name] for name in added_settings(port) if name in known}


def _adapter(plain: VecEnvAdapter, config: TrainConfig) -> Env:
    """The simulator's own adapter resets the env and knows its internals, so it is used only for what needs it."""
    needs_final_obs = choose_final_obs(config.final_obs, plain, False) in ("bootstrap", "all")
    needs_more = needs_final_obs or config.resets.path or config.truncation_wins is False
    return wrap(plain.unwrapped, device=plain.device) if needs_more else plain
