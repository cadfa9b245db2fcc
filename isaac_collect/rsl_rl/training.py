"""A runner's `learn`, as a callback of our trainer. Our networks share the parameters of rsl_rl's models."""

import logging
import os
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect import __version__
from isaac_collect.collect.final_obs import choose_final_obs
from isaac_collect.devices import Ranks
from isaac_collect.envs.base import Env
from isaac_collect.envs.wrap import wrap
from isaac_collect.errors import UsageError
from isaac_collect.interop import rsl_rl_algorithm
from isaac_collect.interop.rsl_rl_algorithm import (
    check_parameters,
    optimizer_of_rnd,
    read_optimizer,
    read_rnd,
    write_optimizer,
    write_rnd,
)
from isaac_collect.interop.rsl_rl_env import VecEnvAdapter
from isaac_collect.interop.rsl_rl_models import network_for, read_normalizer, their_normalizer, write_normalizer
from isaac_collect.policy.actor_critic import ActorCritic, networks_of
from isaac_collect.policy.network import StockNetwork
from isaac_collect.rsl_rl.logs import RECENT_EPISODES, Report, logs_of
from isaac_collect.rsl_rl.runners import config_with
from isaac_collect.run.assembly import check_learners, open_dataset, set_up, stepping_in_graphs
from isaac_collect.run.config import TrainConfig, family_of
from isaac_collect.run.trainer import Callback, Metrics, Trainer

_LOSSES = {f"{name}_loss": name for name in ("value", "surrogate", "symmetry", "behavior")}
_LOSSES |= {"entropy": "entropy", "rnd/loss": "rnd"}

log = logging.getLogger("isaac_collect")


class Training(Callback):
    """Lives as long as its runner, so that another call of `learn` goes on with the same episodes and graphs."""

    reads_metrics = False

    def __init__(self, runner: Any, settings: dict[str, Any]) -> None:
        self._runner = runner
        self._logs = logs_of(runner)
        algorithm = runner.alg
        self._stock = rsl_rl_algorithm.check_class(type(algorithm), is_ported=":" in settings.get("algorithm", ""))
        self._settings = rsl_rl_algorithm.settings_of(algorithm, self._stock)
        family = self._stock.lower()
        of_the_runner = {
            "num_envs": runner.env.num_envs,
            "num_steps_per_env": runner.cfg["num_steps_per_env"],
            "seed": int(torch.randint(2**31, ())),  # so that the script's own seed decides
            "compile": bool(runner.cfg.get("torch_compile_mode")),
            "algorithm": family,
            "final_obs": "auto" if family == "ppo" else "off",
            family: self._settings,
        }
        config = config_with(of_the_runner, settings)
        check_learners(config)
        if family_of(config.algorithm) != family:
            raise UsageError(f"rsl_rl's checkpoints cannot hold {config.algorithm}. Derive it from ic.{self._stock}.")
        plain = VecEnvAdapter(runner.env, runner.device)
        ranks = Ranks(runner.gpu_global_rank, runner.gpu_world_size, plain.device)
        dataset = open_dataset(config, ranks)
        env = _adapter(plain, config)
        set_up(env, dataset, config)
        teacher = None if family == "ppo" else self._policy(env, plain, actor="teacher")
        models = {"actor": "actor", "critic": "critic"} if family == "ppo" else {"actor": "student"}
        self._trainer = Trainer(config, ranks, env, dataset, policy=self._policy(env, plain, **models), teacher=teacher)
        self._trainer.collector.timer.enabled = False
        self._trainer.log_interval = None
        self._trainer.passes_signals_on = True
        self._iterations = range(0)  # of the running call of `learn`, in rsl_rl's numbering
        self._iteration = 0
        self._is_written = False  # whether rsl_rl's objects have our latest state
        self._is_saved = False  # the last iteration that has ended
        self._would_spoil_a_save = False  # An iteration that fails leaves weights that are half updated.
        self._state = SharedState(algorithm, self._trainer, teacher)
        self._clock: Tensor | None = None  # the env's episode lengths when `learn` last returned
        self._intrinsic_return = torch.zeros(env.num_envs, device=env.device)
        _release_storage(algorithm)
        if ranks.is_main:
            log.info("%s", self._describe())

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
        trainer = self._trainer
        collector = self._trainer.collector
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

    def learn(self, count: int, stagger: bool) -> None:
        runner = self._runner
        logs = self._logs
        loaded = getattr(getattr(runner.alg, "policy", None), "loaded_teacher", True)  # in rsl_rl 3
        if not getattr(runner.alg, "teacher_loaded", loaded):
            raise UsageError("The runner has no teacher yet. Call its load() on the teacher's checkpoint first.")
        (runner if hasattr(runner, "train_mode") else runner.alg).train_mode()
        self._state.read()
        clock = getattr(runner.env, "episode_length_buf", None)
        if stagger or self._clock is None or clock is None or not torch.equal(clock, self._clock):
            self._trainer.collector.restart(stagger)
        logs.open()
        self._iterations = range(logs.first_iteration(), logs.first_iteration() + count)
        self._iteration = self._iterations.start - 1
        self._would_spoil_a_save = False
        self._is_written = False
        with stepping_in_graphs(self._trainer.env, self._trainer.config, self._trainer.ranks):
            self._trainer.run(count, [self])
        self._clock = None if clock is None else runner.env.episode_length_buf.clone()

    def before_iteration(self, trainer: Trainer) -> None:
        self._would_spoil_a_save = self._is_saved
        self._follow_the_script()
        self._is_written = False

    def after_iteration(self, trainer: Trainer, metrics: Metrics) -> None:
        self._iteration += 1
        self._is_saved = False
        self._would_spoil_a_save = False
        self._runner.current_learning_iteration = self._iteration
        self._state.write_rate(metrics["learning_rate"])
        report = self._report(metrics)
        if getattr(self._runner, "iteration_callbacks", None):
            self._write_state()
        self._logs.write(report)

    def wants_save(self, trainer: Trainer) -> bool:
        return self._logs.folder is not None and self._iteration % self._runner.cfg["save_interval"] == 0

    def on_save(self, trainer: Trainer) -> None:
        iteration = self._runner.current_learning_iteration
        if self._logs.folder is not None and iteration is not None and not self._would_spoil_a_save:
            self._is_saved = True
            self._write_state()
            self._runner.save(os.path.join(self._logs.folder, f"model_{iteration}.pt"))

    def on_end(self, trainer: Trainer, error: BaseException | None) -> None:
        self._write_state()  # A script may catch Ctrl-C, and save.
        self._logs.close(has_failed=error is not None)

    def _write_state(self) -> None:
        if not self._is_written:
            self._state.write()
        self._is_written = True

    def _report(self, stats: Metrics) -> Report:
        latest = self._trainer.latest
        assert latest is not None
        losses = {theirs: stats[ours] for ours, theirs in _LOSSES.items() if ours in stats}
        return Report(
            self._iterations,
            self._iteration,
            latest.collect_seconds,
            latest.learn_seconds,
            losses | {name: x for name, x in stats.items() if name.startswith("extra_loss")},
            stats["learning_rate"],
            stats["action_std"],
            self._episodes(latest.batch["steps"]),
            self._trainer.env.log.means(),
            self._trainer.env.log.images,
            stats.get("rnd/weight"),
        )

    def _episodes(self, steps: TensorDict) -> dict[str, list[float]]:
        ended = self._trainer.collector.episodes()
        columns = {"rewbuffer": ended["episode_return"], "lenbuffer": ended["episode_length"]}
        rnd = self._trainer.learners.get("rnd")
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

    def _follow_the_script(self) -> None:
        """It may change a setting of rsl_rl's algorithm at any time, such as in `save` or in a callback."""
        algorithm = self._runner.alg
        trainer = self._trainer
        settings = rsl_rl_algorithm.settings_of(algorithm, self._stock)
        family = self._stock.lower()
        changed = {name for name, value in settings.items() if value != self._settings[name]}
        if changed == {"entropy_coef"}:
            trainer.algorithm.entropy_coef = settings["entropy_coef"]
        elif changed:
            self._state.write()
            sections = trainer.config.learners
            trainer.rebuild_learners(replace(trainer.config, learners=sections | {family: sections[family] | settings}))
            self._state.read()
        self._settings = settings
        self._state.read_rate()


def _adapter(plain: VecEnvAdapter, config: TrainConfig) -> Env:
    """The simulator's own adapter resets the env and knows its internals, so it is used only for what needs it."""
    needs_final_obs = choose_final_obs(config.final_obs, plain, False) in ("bootstrap", "all")
    needs_more = needs_final_obs or config.resets.path or config.truncation_wins is False
    return wrap(plain.unwrapped, device=plain.device) if needs_more else plain


def _release_storage(algorithm: Any) -> None:
    """rsl_rl has made room for a rollout's observations, which nothing will fill."""
    stored = getattr(getattr(algorithm, "storage", None), "observations", None)
    if stored is not None:
        algorithm.storage.observations = stored.apply(lambda x: x.new_zeros(()).expand(x.shape))


class SharedState:
    """Keeps rsl_rl's objects and our learners in step. Parameters are shared, and the rest is copied either way."""

    def __init__(self, algorithm: Any, trainer: Trainer, teacher: Any) -> None:
        self._theirs = algorithm
        self._trainer = trainer
        self._teachers = [] if teacher is None else [teacher.actor]
        networks = networks_of(trainer.policy)
        if teacher is not None:
            networks = {"student": trainer.policy.actor, "teacher": teacher.actor}
        self._normalizers = {name: n.normalizer for name, n in networks.items() if n.normalizer is not None}
        self._rate = algorithm.optimizer.defaults["lr"]  # the last one that both sides agreed on

    def read(self) -> None:
        """What `load` may have changed."""
        theirs = self._theirs
        trainer = self._trainer
        check_parameters(theirs.optimizer, trainer.policy, *self._teachers)
        trainer.algorithm.load_moments(read_optimizer(theirs.optimizer, dict(trainer.policy.named_parameters())))
        trainer.algorithm.learning_rate = rate = self._their_rate()
        self.write_rate(rate)
        for name, ours in self._normalizers.items():
            read_normalizer(ours, their_normalizer(theirs, name))
        rnd = trainer.learners.get("rnd")
        if rnd:
            optimizer = optimizer_of_rnd(theirs)
            read_rnd(rnd.model, theirs.rnd)
            rnd.load_moments(read_optimizer(optimizer, dict(theirs.rnd.named_parameters())))
            rnd.learning_rate = optimizer.param_groups[0]["lr"]

    def write(self) -> None:
        theirs = self._theirs
        trainer = self._trainer
        moments = trainer.algorithm.state_dict()["optimizer"]
        write_optimizer(theirs.optimizer, dict(trainer.policy.named_parameters()), moments)
        for name, ours in self._normalizers.items():
            if name != "teacher":
                write_normalizer(ours, their_normalizer(theirs, name))
        rnd = trainer.learners.get("rnd")
        if rnd:
            optimizer = optimizer_of_rnd(theirs)
            write_rnd(rnd.model, theirs.rnd)
            write_optimizer(optimizer, dict(theirs.rnd.named_parameters()), rnd.state_dict()["optimizer"])

    def read_rate(self) -> None:
        rate = self._their_rate()
        if rate != self._rate:
            self._trainer.algorithm.learning_rate = rate

    def write_rate(self, rate: float) -> None:
        self._rate = self._theirs.learning_rate = rate
        for group in self._theirs.optimizer.param_groups:
            group["lr"] = rate

    def _their_rate(self) -> float:
        """rsl_rl has it twice. Its adaptive schedule goes by the attribute, which older versions do not load."""
        theirs = self._theirs
        is_adaptive = getattr(theirs, "schedule", None) == "adaptive" and theirs.desired_kl is not None
        is_set = is_adaptive and theirs.learning_rate != self._rate
        return float(theirs.learning_rate if is_set else theirs.optimizer.param_groups[0]["lr"])
