"""The loop in a runner's `learn`. Our networks share rsl_rl's parameters, so its models are always current."""

import logging
import os
import time
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from isaac_collect.collect.final_obs import choose_final_obs
from isaac_collect.compat import rsl_rl_algorithm
from isaac_collect.compat.rsl_rl_models import SharedNetwork, network_for
from isaac_collect.envs.base import Env
from isaac_collect.envs.vec_env import VecEnvAdapter
from isaac_collect.envs.wrap import wrap
from isaac_collect.errors import UsageError
from isaac_collect.policy.actor_critic import ActorCritic
from isaac_collect.policy.protocol import networks_of
from isaac_collect.rsl_rl.logs import Report, logs_of
from isaac_collect.rsl_rl.settings import config_with
from isaac_collect.training.assembly import open_dataset, set_up
from isaac_collect.training.config import TrainConfig
from isaac_collect.training.learners import check_learners, is_ppo
from isaac_collect.training.ranks import Ranks
from isaac_collect.training.trainer import Trainer
from isaac_collect.version import __version__

_LOSSES = {"value_loss": "value", "surrogate_loss": "surrogate", "entropy": "entropy"}
log = logging.getLogger("isaac_collect")


class Training:
    """Lives as long as its runner, so that another call of `learn` goes on with the same episodes and graphs."""

    def __init__(self, runner: Any, settings: dict[str, Any]) -> None:
        self._runner, self._logs, algorithm = runner, logs_of(runner), runner.alg
        rsl_rl_algorithm.check_class(type(algorithm), is_ported=":" in settings.get("algorithm", ""))
        self._settings = rsl_rl_algorithm.settings_of(algorithm)
        of_the_runner = {
            "num_envs": runner.env.num_envs,
            "num_steps_per_env": runner.cfg["num_steps_per_env"],
            "seed": int(torch.randint(2**31, ())),  # so that the script's own seed decides
            "compile": bool(runner.cfg.get("torch_compile_mode")),
            "ppo": self._settings,
        }
        config = config_with(of_the_runner, settings)
        check_learners(config)
        if not is_ppo(config.algorithm):
            raise UsageError(f"rsl_rl's checkpoints cannot hold {config.algorithm}. Derive it from ic.PPO.")
        plain = VecEnvAdapter(runner.env, runner.device)
        ranks = Ranks(runner.gpu_global_rank, runner.gpu_world_size, plain.device)
        dataset, env = open_dataset(config, ranks), _adapter(plain, config)
        set_up(env, dataset, config)
        policy = self._policy(env, plain)
        self._trainer = Trainer(config, ranks, env, dataset, policy=policy)
        self._trainer.collector.timer.enabled = False
        self._rate = algorithm.optimizer.defaults["lr"]  # the last one that rsl_rl's objects and ours agreed on
        self._clock: Tensor | None = None  # the env's episode lengths when `learn` last returned
        _release_storage(algorithm)
        if ranks.is_main:
            log.info("%s", self._describe())

    def _policy(self, env: Env, plain: Env) -> ActorCritic:
        sets, example = self._runner.cfg["obs_groups"], plain.reset()
        groups = {"actor": sets.get("actor") or sets["policy"], "critic": sets["critic"]}
        networks: Any = {
            role: network_for(self._runner.alg, role, own, env.spec, example) for role, own in groups.items()
        }
        return ActorCritic(env.spec, obs_groups=groups, image_channels="first", one_hot=False, **networks)

    def _describe(self) -> str:
        trainer, collector = self._trainer, self._trainer.collector
        networks = (
            f"{role} {'mapped to our network' if isinstance(network, SharedNetwork) else 'as it is'}"
            for role, network in networks_of(trainer.policy).items()
        )
        return (
            f"isaac_collect {__version__} runs this learn(): {type(trainer.algorithm).__name__} on "
            f"{trainer.env.device}, execution={collector.executor.mode}, final_obs={collector.final_obs}, "
            + ", ".join(networks)
            + (f", start states from {trainer.config.resets.path}" if trainer.dataset else "")
        )

    def learn(self, count: int, stagger: bool) -> None:
        runner, logs = self._runner, self._logs
        (runner if hasattr(runner, "train_mode") else runner.alg).train_mode()
        self._read_state()
        clock = getattr(runner.env, "episode_length_buf", None)
        if stagger or self._clock is None or clock is None or not torch.equal(clock, self._clock):
            self._trainer.collector.restart(stagger)
        logs.open()
        iterations = range(logs.first_iteration(), logs.first_iteration() + count)
        try:
            for iteration in iterations:
                report = self._iterate(iterations, iteration)
                runner.current_learning_iteration = iteration
                saves = logs.folder is not None and iteration % runner.cfg["save_interval"] == 0
                if saves or getattr(runner, "iteration_callbacks", None):
                    self._write_state()
                logs.write(report)
                if saves:
                    self._save()
        except BaseException:
            logs.close(has_failed=True)
            raise
        finally:  # A script may catch Ctrl-C, and save.
            self._write_state()
        if logs.folder is not None and runner.current_learning_iteration is not None:
            self._save()
        logs.close(has_failed=False)
        self._clock = None if clock is None else runner.env.episode_length_buf.clone()

    def _save(self) -> None:
        self._runner.save(os.path.join(self._logs.folder or "", f"model_{self._runner.current_learning_iteration}.pt"))

    def _iterate(self, iterations: range, iteration: int) -> Report:
        trainer, started = self._trainer, time.perf_counter()
        self._follow_the_script()
        batch = trainer.collector.collect()
        collected = time.perf_counter()
        stats = trainer.learn_from(batch)
        self._agree_on(stats["learning_rate"])
        ended = trainer.collector.episodes()
        returns, lengths = torch.stack([ended["episode_return"], ended["episode_length"]])[:, -100:].tolist()
        losses = {theirs: stats[ours] for ours, theirs in _LOSSES.items() if ours in stats}
        return Report(
            iterations,
            iteration,
            collected - started,
            time.perf_counter() - collected,
            losses | {name: x for name, x in stats.items() if name.startswith("extra_loss")},
            stats["learning_rate"],
            stats["action_std"],
            {"rewbuffer": returns, "lenbuffer": lengths},
            trainer.env.log.means(),
            trainer.env.log.images,
        )

    def _follow_the_script(self) -> None:
        """It may change a setting of rsl_rl's algorithm at any time, such as in `save` or in a callback."""
        algorithm, trainer = self._runner.alg, self._trainer
        settings = rsl_rl_algorithm.settings_of(algorithm)
        changed = {name for name, value in settings.items() if value != self._settings[name]}
        if changed == {"entropy_coef"}:
            trainer.algorithm.entropy_coef = settings["entropy_coef"]
        elif changed:
            self._write_state()
            trainer.rebuild_learners(replace(trainer.config, ppo=trainer.config.ppo | settings))
            self._read_state()
        self._settings = settings
        if (rate := self._their_rate()) != self._rate:
            trainer.algorithm.learning_rate = rate

    def _their_rate(self) -> float:
        """rsl_rl has it twice. Its adaptive schedule goes by the attribute, which older versions do not load."""
        algorithm = self._runner.alg
        is_set = algorithm.learning_rate != self._rate and self._settings.get("schedule") == "adaptive"
        return float(algorithm.learning_rate if is_set else algorithm.optimizer.param_groups[0]["lr"])

    def _agree_on(self, rate: float) -> None:
        self._rate = self._runner.alg.learning_rate = rate
        for group in self._runner.alg.optimizer.param_groups:
            group["lr"] = rate

    def _shared_networks(self) -> list[SharedNetwork]:
        return [network for network in networks_of(self._trainer.policy).values() if isinstance(network, SharedNetwork)]

    def _read_state(self) -> None:
        """What `load` may have changed, beside the parameters."""
        optimizer, policy, ours = self._runner.alg.optimizer, self._trainer.policy, self._trainer.algorithm
        rsl_rl_algorithm.check_parameters(optimizer, policy)
        ours.load_moments(rsl_rl_algorithm.read_optimizer(optimizer, dict(policy.named_parameters())))
        ours.learning_rate = rate = self._their_rate()
        self._agree_on(rate)
        for network in self._shared_networks():
            network.read_normalizer()

    def _write_state(self) -> None:
        state = self._trainer.algorithm.state_dict()["optimizer"]
        rsl_rl_algorithm.write_optimizer(
            self._runner.alg.optimizer, dict(self._trainer.policy.named_parameters()), state
        )
        for network in self._shared_networks():
            network.write_normalizer()


def _adapter(plain: VecEnvAdapter, config: TrainConfig) -> Env:
    """The simulator's own adapter resets the env and knows its internals, so it is used only for what needs it."""
    needs_final_obs = choose_final_obs(config.final_obs, plain, False) in ("bootstrap", "all")
    needs_more = needs_final_obs or config.resets.path or config.truncation_wins is False
    return wrap(plain.unwrapped, device=plain.device) if needs_more else plain


def _release_storage(algorithm: Any) -> None:
    """rsl_rl has made room for a rollout's observations, which nothing will fill."""
    if (stored := getattr(getattr(algorithm, "storage", None), "observations", None)) is not None:
        algorithm.storage.observations = stored.apply(lambda x: x.new_zeros(()).expand(x.shape))
