"""Builds our config and `Trainer` from an rsl_rl runner. Our networks share the parameters of rsl_rl's models."""

from typing import Any

import torch

from isaac_collect import __version__
from isaac_collect.algorithms import ALGORITHMS
from isaac_collect.collect.final_obs import choose_final_obs
from isaac_collect.envs.base import Env
from isaac_collect.envs.wrap import wrap
from isaac_collect.interop.rsl_rl_env import VecEnvAdapter
from isaac_collect.interop.rsl_rl_models import network_for
from isaac_collect.learn.algorithm import Settings
from isaac_collect.policy.actor_critic import ActorCritic, networks_of
from isaac_collect.policy.network import StockNetwork
from isaac_collect.rsl_rl.handover import ranks_of
from isaac_collect.rsl_rl.settings import config_with
from isaac_collect.run.assembly import check_learners, open_dataset, set_up
from isaac_collect.run.config.learners import added_settings
from isaac_collect.run.config.schema import TrainConfig, family_of, section_of
from isaac_collect.run.trainer import Trainer, TrainerOptions
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.objects import is_plain


def config_for_runner(
    runner: Any, stock_name: str, algorithm_settings: Settings, num_steps_per_env: int, user_settings: Settings
) -> TrainConfig:
    """Return the checked config of a run that does what the runner would, with the user's settings on top.

    `stock_name` is the name of rsl_rl's class that the runner's algorithm is or derives from.
    """
    family = stock_name.lower()
    name = user_settings.get("algorithm", family)
    if family_of(name) != family:
        raise UsageError(f"rsl_rl's checkpoints cannot hold {name}. Derive it from ic.{stock_name}.")
    unused = user_settings.keys() & (ALGORITHMS.keys() - {family})
    if unused:
        raise UsageError(f"This runner learns by {family}, so the {unused.pop()} settings have no effect. Drop them.")
    runner_settings = {
        "num_envs": runner.env.num_envs,
        "num_steps_per_env": num_steps_per_env,
        "seed": int(torch.randint(2**31, ())),  # so that the script's own seed decides
        "compile": bool(runner.cfg.get("torch_compile_mode")),
        "algorithm": family,
        "final_obs": "auto" if family == "ppo" else "off",
        family: algorithm_settings,
    }
    port_settings = {section_of(name): _settings_of_port(name, runner)}
    config = config_with(runner_settings, port_settings, user_settings)
    check_learners(config)
    return config


def _settings_of_port(port: str, runner: Any) -> Settings:
    """Return the settings that a port adds to the stock algorithm's, from the runner's algorithm or its config.

    A port is the user's subclass of rsl_rl's algorithm, rewritten on our learner.
    """
    attributes = {name: x for name, x in vars(runner.alg).items() if is_plain(x) or isinstance(x, str)}
    known = dict(runner.cfg["algorithm"]) | attributes
    return {name: known[name] for name in added_settings(port) if name in known}


def build_trainer(
    runner: Any, stock_name: str, config: TrainConfig, options: TrainerOptions
) -> tuple[Trainer, ActorCritic | None]:
    """Return a trainer on the runner's env and models, and the teacher if the runner distils."""
    vec_env = VecEnvAdapter(runner.env, runner.device)
    ranks = ranks_of(runner)
    dataset = open_dataset(config, ranks)
    env = _choose_adapter(vec_env, config)
    set_up(env, dataset, config)
    teacher = None
    if stock_name == "Distillation":
        teacher = _build_policy(runner, env, vec_env, actor="teacher")
        policy = _build_policy(runner, env, vec_env, actor="student")
    else:
        policy = _build_policy(runner, env, vec_env, actor="actor", critic="critic")
    trainer = Trainer(config, ranks, env, dataset, policy=policy, teacher=teacher, options=options)
    trainer.collector.capture()  # Code that no graph can hold fails here, while rsl_rl can still take over.
    return trainer, teacher


def _choose_adapter(vec_env: VecEnvAdapter, config: TrainConfig) -> Env:
    """Return the simulator's adapter only where a setting needs it, since it resets the env and knows its internals."""
    needs_final_obs = choose_final_obs(config.final_obs, vec_env, False) in ("bootstrap", "all")
    if needs_final_obs or config.resets.path or config.truncation_wins is False:
        return wrap(vec_env.unwrapped, device=vec_env.device)
    return vec_env


def _build_policy(runner: Any, env: Env, vec_env: Env, **models: str) -> ActorCritic:
    """Return a policy on the runner's models. `models` has, for each of our roles, rsl_rl's name for its model."""
    obs_sets = runner.cfg["obs_groups"]
    example = vec_env.reset()
    groups = {role: obs_sets.get(name) or obs_sets["policy"] for role, name in models.items()}
    networks: dict[str, Any] = {"critic": False}  # no critic, unless `models` names one
    for role, name in models.items():
        networks[role] = network_for(runner.alg, name, groups[role], env.spec, example)
    if getattr(runner.alg, "rnd", None):
        groups["rnd_state"] = obs_sets["rnd_state"]
    return ActorCritic(env.spec, obs_groups=groups, image_channels="first", one_hot=False, **networks)


def describe_trainer(trainer: Trainer) -> str:
    """Return the line that tells the user how this `learn()` runs."""
    collector = trainer.collector
    parts = [
        f"{type(trainer.algorithm).__name__} on {trainer.env.device}",
        f"execution={collector.executor.mode}",
        f"final_obs={collector.final_obs}",
    ]
    for role, network in networks_of(trainer.policy).items():
        how = "mapped to our network" if isinstance(network, StockNetwork) else "as it is"
        parts.append(f"{role} {how}")
    if trainer.dataset:
        parts.append(f"start states from {trainer.config.resets.path}")
    return f"isaac_collect {__version__} runs this learn(): {', '.join(parts)}"
