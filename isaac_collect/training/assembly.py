"""From a config to the objects of a run."""

import logging
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict

from isaac_collect.collect.collector import Collector
from isaac_collect.collect.final_obs import choose_final_obs
from isaac_collect.devices import mix_seed
from isaac_collect.envs.action_bounds import find_action_range
from isaac_collect.envs.base import Env
from isaac_collect.envs.sims.motion import apply_motion_frame
from isaac_collect.envs.sims.step_graphs import graph_step, graphs_of
from isaac_collect.envs.wrap import wrap
from isaac_collect.errors import UsageError, check_choice, import_callable, import_named
from isaac_collect.policy.actor_critic import ActorCritic, complete_settings, from_stored
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.tasks.registry import find_task
from isaac_collect.tasks.starters import Launch
from isaac_collect.training.config import TrainConfig
from isaac_collect.training.learners import family_of
from isaac_collect.training.ranks import Ranks

log = logging.getLogger("isaac_collect")


def rank_seed(config: TrainConfig, ranks: Ranks) -> int:
    """Not seed + rank, which would repeat the next seed's run."""
    return config.seed if ranks.is_main else mix_seed(f"rank {ranks.rank}", config.seed) % 2**31


@contextmanager
def open_task(
    config: TrainConfig, ranks: Ranks, built: Env | None = None, **launch: Any
) -> Iterator[tuple[Env, ResetDataset | None]]:
    dataset = open_dataset(config, ranks)  # before the simulator, so that a bad file fails at once
    seed = rank_seed(config, ranks)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    if ranks.device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config.tf32
        torch.backends.cudnn.benchmark = True  # Shapes never change.
    with nullcontext(built) if built else _start(config, Launch(config.num_envs, ranks.device, seed, **launch)) as env:
        set_up(env, dataset, config)
        with stepping_in_graphs(env, config, ranks):
            yield env, dataset


@contextmanager
def stepping_in_graphs(env: Env, config: TrainConfig, ranks: Ranks) -> Iterator[None]:
    """Graphs that the user has put on the env are theirs to remove."""
    if not config.step_graphs or graphs_of(env):
        yield
        return
    graphs = graph_step(env, config.execution, config.compile)
    try:
        yield
        if ranks.is_main and graphs.regions:
            log.info("The simulator's step:\n%s", graphs.report())
    finally:
        graphs.remove()


def set_up(env: Env, dataset: ResetDataset | None, config: TrainConfig) -> None:
    name = config.resets.apply
    wrap(
        env,
        truncation_wins=config.truncation_wins,
        finite_horizon=config.finite_horizon,
        clip_actions=config.clip_actions,
        apply=apply_motion_frame if name == "motion_frame" else import_named(name) if name else None,
        extras=config.extras or None,
    )
    if dataset is not None and dataset.order == "failures":
        dataset.failed = _not_a_success(env, config.resets.success)


def _start(config: TrainConfig, launch: Launch) -> AbstractContextManager[Env]:
    if config.task is None:
        raise UsageError("This run's env was built in Python. Say how to build it, with task=<id or module:factory>.")
    return find_task(config.task, config.imports, config.env, config.presets, config.sim, launch.device).open(launch)


def open_dataset(config: TrainConfig, ranks: Ranks) -> ResetDataset | None:
    options = asdict(config.resets)
    path, _, _ = options.pop("path"), options.pop("success"), options.pop("apply")
    return (
        None if path is None else ResetDataset(path, shard=(ranks.rank, ranks.world_size), seed=config.seed, **options)
    )


def _not_a_success(env: Env, names: list[str] | None) -> Callable[[TensorDict], torch.Tensor] | None:
    """Where a task ends on success, every other end is a failure, a time-out included."""
    terms = list(env.terminations())
    if names and not terms:
        raise UsageError("resets.success names termination terms, and this task has none. Drop it.")
    for name in names or ():
        check_choice("termination term", name, terms)
    success = [name for name in terms if name == "success"] if names is None else names
    if not success:
        return None
    return lambda ended: ~torch.stack([env.terminations()[name] for name in success]).any(0)


def fitted_to(config: TrainConfig, env: Env) -> TrainConfig:
    """With the settings that only the env can settle. The run keeps them."""
    if config.policy["distribution"] == "squashed" and config.policy["action_range"] is None:
        config = replace(config, policy=config.policy | {"action_range": find_action_range(env)})
    if config.policy["distribution"] == "stretched" and config.policy["action_range"] is None:
        config = _stretched_to_the_space(config, env)
    if family_of(config.algorithm) == "sac" and config.final_obs in ("auto", "bootstrap"):
        is_sure = not env.no_final_obs and not (config.final_obs == "auto" and env.final_obs_is_optional)
        if is_sure and choose_final_obs(config.final_obs, env, needed_by_resets=False) == "bootstrap":
            config = replace(config, final_obs="all")
    return config


def _stretched_to_the_space(config: TrainConfig, env: Env) -> TrainConfig:
    """As in rl_games, the clip at 1 moves with the stretch. Where there is nothing to stretch, the policy is plain."""
    space = env.spec.action_space
    if not isinstance(space, Box) or not space.is_bounded() or ((space.low == -1) & (space.high == 1)).all():
        return replace(config, policy=config.policy | {"distribution": None})
    if config.clip_actions == 1:
        env.clip_actions = float(np.abs([space.low, space.high]).max())
    bounds = [space.low.ravel().tolist(), space.high.ravel().tolist()]
    return replace(config, policy=config.policy | {"action_range": bounds}, clip_actions=env.clip_actions)


def build_policy(config: TrainConfig, env: Env, is_new: bool = True) -> ActorCritic:
    torch.manual_seed(config.seed)
    return ActorCritic(env.spec, **complete_settings(config.policy)) if is_new else from_stored(env.spec, config.policy)


def build_collector(
    config: TrainConfig,
    ranks: Ranks,
    env: Env,
    policy: ActorCritic,
    dataset: ResetDataset | None,
    traj_ids: bool = False,
) -> Collector:
    torch.manual_seed(mix_seed("simulator", rank_seed(config, ranks)))  # Simulators draw from torch's global stream.
    return Collector(
        env,
        policy,
        config.num_steps_per_env,
        reset_inputs=dataset,
        final_obs=config.final_obs,
        traj_ids=traj_ids,
        postproc=import_callable("postproc", config.postproc) if config.postproc else None,
        execution=config.execution,
        compile=config.compile,
        seed=rank_seed(config, ranks),
        stagger=config.stagger,
        nonfinite=config.nonfinite,
    )
