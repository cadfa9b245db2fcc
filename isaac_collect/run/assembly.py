"""Builds a run's objects from its config: the env and its start states, the policy, the collector, the learners."""

import inspect
import io
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict

from isaac_collect.algorithms import ALGORITHMS, REWARD_MODELS
from isaac_collect.batch import source_of
from isaac_collect.collect.collector import Collector
from isaac_collect.collect.final_obs import choose_final_obs
from isaac_collect.collect.record import success_terms
from isaac_collect.envs.base import Env
from isaac_collect.envs.spec import EnvSpec
from isaac_collect.envs.wrap import wrap
from isaac_collect.graphs.executor import Executor
from isaac_collect.learn.algorithm import Algorithm, Settings, as_algorithm, needs_of, unwrap_learner, wrap_learner
from isaac_collect.policy.actor_critic import ActorCritic, complete_settings, from_stored
from isaac_collect.policy.bounded import find_action_range
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.resets.fields import as_key
from isaac_collect.run.config.learners import settings_of_learner
from isaac_collect.run.config.schema import TrainConfig, family_of, learner_class, section_of
from isaac_collect.run.tasks.loader import Launch
from isaac_collect.run.tasks.registry import find_task, stepping_with
from isaac_collect.utils.errors import UsageError, check_choice
from isaac_collect.utils.imports import import_callable, qualified
from isaac_collect.utils.patching import replaced
from isaac_collect.utils.ranks import Ranks
from isaac_collect.utils.rng import mix_seed, seed_global_streams

log = logging.getLogger("isaac_collect")


def rank_seed(config: TrainConfig, ranks: Ranks) -> int:
    """Return this rank's seed. It is not seed + rank, which would repeat the next seed's run."""
    if ranks.is_main:
        return config.seed
    return mix_seed(f"rank {ranks.rank}", config.seed) % 2**31


@contextmanager
def open_task(
    config: TrainConfig, ranks: Ranks, built: Env | None = None, **launch: Any
) -> Iterator[tuple[Env, ResetDataset | None]]:
    """Seed the process, start the task or take the `built` env, and yield it with its start states.

    `launch` has further fields of `Launch`, such as `play`.
    """
    dataset = open_dataset(config, ranks)  # before the simulator, so that a bad file fails at once
    open_held_out(config, ranks, dataset)  # only to check it. The collector opens it again.
    seed = rank_seed(config, ranks)
    seed_global_streams(seed)
    if ranks.device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config.tf32
        torch.backends.cudnn.benchmark = True  # Shapes never change.
    launch.setdefault("log_dir", config.run_dir)
    opening: AbstractContextManager[Env]
    if built:
        opening = nullcontext(built)
    else:
        opening = _start_task(config, Launch(config.num_envs, ranks.device, seed, **launch))
    with opening as env:
        set_up(env, dataset, config, launch.get("play", False))
        with stepping_as_configured(env, config, ranks):
            yield env, dataset


@contextmanager
def stepping_as_configured(env: Any, config: TrainConfig, ranks: Ranks) -> Iterator[None]:
    """Make the env's step follow the settings `physics` and `step_graphs`, until the context ends."""
    with stepping_with(env, config.physics), _stepping_in_graphs(env, config, ranks):
        yield


@contextmanager
def _stepping_in_graphs(env: Any, config: TrainConfig, ranks: Ranks) -> Iterator[None]:
    """Put step graphs on the env until the context ends. Any that the user has put there are left alone."""
    if not config.step_graphs:
        yield
        return
    from isaac_collect.sims.step_graphs import graph_step, graphs_of

    if graphs_of(env):
        yield
        return
    graphs = graph_step(env, config.execution, config.compile)
    try:
        yield
        if ranks.is_main and graphs.regions:
            log.info("The simulator's step:\n%s", graphs.report())
    finally:
        graphs.remove()


def set_up(env: Env, dataset: ResetDataset | None, config: TrainConfig, is_for_play: bool = False) -> None:
    """Apply the run's settings to an env and its start states."""
    apply = config.resets.apply
    if apply == "motion_frame":
        apply = "isaac_collect:apply_motion_frame"
    wrap(
        env,
        truncation_wins=config.truncation_wins,
        finite_horizon=config.finite_horizon,
        clip_actions=config.clip_actions,
        apply=import_callable("resets.apply", apply) if apply else None,
        extras=config.extras or None,
        reward_groups=config.reward_groups or None,
    )
    if dataset is not None and dataset.order == "failures" and not is_for_play:
        dataset.failed = _failure_test(env, config.resets.success)


def _start_task(config: TrainConfig, launch: Launch) -> AbstractContextManager[Env]:
    if config.task is None:
        raise UsageError("This run's env was built in Python. Say how to build it, with task=<id or module:factory>.")
    loader = find_task(config.task, config.imports, config.env, config.presets, config.sim, launch.device)
    loader.check_physics(config.physics)
    return loader.open(launch)


def open_dataset(config: TrainConfig, ranks: Ranks) -> ResetDataset | None:
    """Return the start states to train on. The rows of `validation.fraction` are the same under every seed."""
    if config.resets.path is None:
        return None
    whole = read_rows(config.resets.path, config, ranks)
    validation = config.validation
    if validation.fraction is None:
        return whole
    return whole.split(1 - validation.fraction, by=validation.by)[0]


def open_held_out(config: TrainConfig, ranks: Ranks, training: ResetDataset | None) -> ResetDataset | None:
    """Return the start states for validation, if the run has any."""
    if config.validation.path is not None:
        return read_rows(config.validation.path, config, ranks, held_out=True)
    if training is None or config.validation.fraction is None:
        return None
    return training.rest()


def read_rows(path: Any, config: TrainConfig, ranks: Ranks, held_out: bool = False) -> ResetDataset:
    """Open this rank's share of a file of start states, with the run's `resets.*` settings."""
    left_out = ["path", "success", "apply"]
    if held_out:
        left_out += ["order", "weights"]
    options = {name: x for name, x in vars(config.resets).items() if name not in left_out}
    dataset = ResetDataset(path, shard=(ranks.rank, ranks.world_size), seed=config.seed, **options)
    if held_out and config.resets.weights and config.resets.fields is None:
        dataset.weight_fields = [as_key(config.resets.weights)]  # if the file has that column too
    return dataset


def _failure_test(env: Env, names: list[str] | None) -> Callable[[TensorDict], torch.Tensor] | None:
    """Return the test for failure in a task that ends on success: every other end is one, a time-out included."""
    success = success_terms(env, names)
    if not success:
        return None
    return lambda ended: ~torch.stack([env.terminations()[name] for name in success]).any(0)


def fitted_to(config: TrainConfig, env: Env) -> TrainConfig:
    """Return the config with the settings that only the env can settle. The run keeps them."""
    if config.policy["distribution"] == "squashed":
        bounds = find_action_range(env, config.policy["action_range"])
        config = replace(config, policy=config.policy | {"action_range": bounds})
    if config.policy["distribution"] == "stretched" and config.policy["action_range"] is None:
        config = _stretched_to_the_space(config, env)
    algorithms = [as_algorithm(planned.cls) for planned in plan_learners(config).values()]
    readers = [algorithm for algorithm in algorithms if needs_of(algorithm).next_obs]
    if readers:
        config = _with_next_obs(config, env, can_wait=all(reader.is_stock for reader in readers))
    return config


def _with_next_obs(config: TrainConfig, env: Env, can_wait: bool) -> TrainConfig:
    """Return the config with final_obs=all, which puts `next_obs` in the batch.

    With `can_wait`, that is only where final observations are computed anyway. It is for stock learners, which
    take up `next_obs` if the collector switches to it in mid-run.
    """
    if config.final_obs not in ("auto", "bootstrap") or env.no_final_obs:
        return config
    if config.final_obs == "auto" and env.final_obs_is_optional:
        return config
    is_computed = choose_final_obs(config.final_obs, env, needed_by_resets=False) == "bootstrap"
    if can_wait and not is_computed:
        return config
    return replace(config, final_obs="all")


def _stretched_to_the_space(config: TrainConfig, env: Env) -> TrainConfig:
    """Return the config with the action space's bounds as the policy's action range.

    A stretched policy maps [-1, 1] to that range, as rl_games does, so `clip_actions=1` becomes the largest bound.
    Where there is nothing to stretch, the policy gets the default distribution.
    """
    space = env.spec.action_space
    if not isinstance(space, Box) or not space.is_bounded() or ((space.low == -1) & (space.high == 1)).all():
        return replace(config, policy=config.policy | {"distribution": None})
    if config.clip_actions == 1:
        env.clip_actions = float(np.abs([space.low, space.high]).max())
    bounds = [space.low.ravel().tolist(), space.high.ravel().tolist()]
    return replace(config, policy=config.policy | {"action_range": bounds}, clip_actions=env.clip_actions)


def build_policy(config: TrainConfig, env: Env, is_new: bool = True) -> ActorCritic:
    """Build the policy. Without `is_new`, its settings are read as those that an earlier run has stored."""
    torch.manual_seed(config.seed)
    if is_new:
        return ActorCritic(env.spec, **complete_settings(config.policy))
    return from_stored(env.spec, config.policy)


def build_collector(
    config: TrainConfig,
    ranks: Ranks,
    env: Env,
    policy: ActorCritic,
    dataset: ResetDataset | None,
    traj_ids: bool = False,
    deterministic: bool = False,
) -> Collector:
    torch.manual_seed(mix_seed("simulator", rank_seed(config, ranks)))  # Simulators draw from torch's global stream.
    return Collector(
        env,
        policy,
        config.num_steps_per_env,
        reset_inputs=dataset,
        final_obs=config.final_obs,
        traj_ids=traj_ids,
        deterministic=deterministic,
        postproc=import_callable("postproc", config.postproc) if config.postproc else None,
        execution=config.execution,
        compile=config.compile,
        seed=rank_seed(config, ranks),
        stagger=config.stagger,
        nonfinite=config.nonfinite,
        validation=open_held_out(config, ranks, dataset),
        validation_envs=config.validation.num_envs,
    )


class PlannedLearner(NamedTuple):
    """A learner's class, and the settings for its constructor."""

    cls: Any
    settings: Settings


def plan_learners(config: TrainConfig) -> dict[str, PlannedLearner]:
    """Return the run's learners by section, with the algorithm first.

    A section is the key of a learner's settings in the config, such as `ppo`.
    A subclass of a stock algorithm also gets that algorithm's settings.
    """
    section = section_of(config.algorithm)
    algorithm = learner_class(config.algorithm)
    family = family_of(config.algorithm)
    settings = config.learners[family] if family else {}
    if section not in ALGORITHMS:
        settings = settings | config.learners[section]
    # Companions are further learners that its settings ask for, as PPO's `rnd_cfg` does.
    settings, companions = as_algorithm(algorithm).learners_for_run(settings, config.to_dict())
    planned = {section: PlannedLearner(algorithm, settings)}
    for name, model in REWARD_MODELS.items():
        chosen = config.learners[name]
        if chosen and chosen | model.switched_off != chosen:  # Its settings do not switch it off.
            planned[name] = PlannedLearner(model, chosen)
    for name in config.reward_models:
        planned[section_of(name)] = PlannedLearner(learner_class(name, "reward"), config.learners[section_of(name)])
    for name in config.extra_learners:
        planned[section_of(name)] = PlannedLearner(learner_class(name), config.learners[section_of(name)])
    return planned | {name: PlannedLearner(*companion) for name, companion in companions.items()}


def learner_settings(config: TrainConfig) -> dict[str, Settings]:
    return {section: planned.settings for section, planned in plan_learners(config).items()}


def executors_of(learner: Any) -> list[Executor]:
    return wrap_learner(learner).executors()


def check_learners(config: TrainConfig) -> None:
    """Check the learners' settings, before a simulator takes its time to start."""
    if config.postproc is not None:
        import_callable("postproc", config.postproc)
    if config.reward_groups and not needs_of(learner_class(config.algorithm)).critic:
        raise UsageError(f"{config.algorithm} has no use for reward groups. Set reward_groups={{}}.")
    for section, planned in plan_learners(config).items():
        _with_code_imported(section, planned)
        as_algorithm(planned.cls).check_run(planned.settings, config.to_dict())


def _with_code_imported(section: str, planned: PlannedLearner) -> Settings:
    """Return the settings with each function's name replaced by the function. A None is left to the class's default."""
    settings = dict(planned.settings)
    for name, setting in settings_of_learner(planned.cls).items():
        if not setting.code:
            continue
        named = settings.pop(name, None)
        if named is not None:
            settings[name] = import_callable(f"{section}.{name}", named)
    return settings


def build_learners(
    config: TrainConfig, policy: ActorCritic, fake_batch: TensorDict, seed: int, teacher: Any
) -> dict[str, Algorithm]:
    """Build and capture the run's learners, by section. A user's plain class comes wrapped as an `Algorithm`."""
    learners = {}
    for section, planned in plan_learners(config).items():
        needs = needs_of(planned.cls)
        settings = {"execution": config.execution, "compile": config.compile, "seed": seed}
        settings |= _with_code_imported(section, planned)
        if section == section_of(config.algorithm):
            settings |= _speed_settings(config)
        if as_algorithm(planned.cls).needs_teacher(planned.settings):
            settings["teacher"] = teacher
        _guard_groups(section, needs.groups, policy.spec, fake_batch)
        is_extra = section in map(section_of, config.extra_learners)
        # An extra learner leaves the policy's version and normalisers alone. The flag is cleared on the class first,
        # since the constructor reads it to decide whether it trains the policy's estimator.
        with replaced(planned.cls, "advances_policy", False) if is_extra else nullcontext():
            learners[section] = wrap_learner(_build_learner(section, planned.cls, policy, fake_batch, settings))
        if is_extra:
            learners[section].advances_policy = False
    for learner in learners.values():
        learner.capture()
        if not learner.is_stock:
            _check_state_loads(class_name_of(learner), learner.state_dict())
    return learners


def class_name_of(learner: Algorithm) -> str:
    """Return the name by which messages know a learner's class."""
    return qualified(type(unwrap_learner(learner)))


def _speed_settings(config: TrainConfig) -> Settings:
    """Return only the settings that are switched on, so that a user's class need not take the rest."""
    settings: Settings = {}
    if config.precision == "bf16":
        settings["use_mixed_precision"] = True
    if config.rnn_kernel != "auto":
        settings["rnn_kernel"] = config.rnn_kernel
    return settings


def _guard_groups(section: str, groups: Sequence[str], spec: EnvSpec, fake_batch: TensorDict) -> None:
    """Have the collector leave out steps with NaN in the observation groups that a learner reads."""
    for group in groups:
        check_choice(f"observation group that {section} needs:", group, spec.groups)
    source_of(fake_batch).guard(key for key in spec.obs if key[0] in groups)


def _build_learner(section: str, cls: Any, policy: ActorCritic, fake_batch: TensorDict, settings: Settings) -> Any:
    try:
        inspect.signature(cls).bind(policy, fake_batch, **settings)
    except TypeError as error:
        raise UsageError(
            f"{qualified(cls)} is called with the policy, the fake batch and {', '.join(settings)}, but: {error}. "
            f"Mend its arguments, or the {section}.* settings."
        ) from error
    return cls(policy, fake_batch, **settings)


def _check_state_loads(name: str, state: Any) -> None:
    """Refuse a state that a checkpoint cannot hold, at the start and not when the run is to be resumed."""
    try:
        content = io.BytesIO()
        torch.save(dict(state), content)
        torch.load(io.BytesIO(content.getvalue()), weights_only=True)
    except Exception as error:
        raise UsageError(
            f"A checkpoint cannot hold the state_dict() of {name}. Return a dict of tensors, numbers, text and lists."
        ) from error
