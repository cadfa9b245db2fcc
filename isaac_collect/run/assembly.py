"""From a config to the objects of a run."""

import inspect
import io
import logging
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict

from isaac_collect.algorithms.amp import AMP, AMPConfig
from isaac_collect.algorithms.ppo_config import PPOConfig
from isaac_collect.algorithms.rnd import RND
from isaac_collect.algorithms.symmetry import SymmetryConfig, find_mirror_function
from isaac_collect.collect.collector import Collector
from isaac_collect.collect.final_obs import choose_final_obs
from isaac_collect.devices import Ranks, mix_seed
from isaac_collect.envs.base import Env
from isaac_collect.envs.wrap import wrap
from isaac_collect.errors import UsageError, check_choice
from isaac_collect.objects import import_callable, import_named, qualified
from isaac_collect.policy.actor_critic import ActorCritic, complete_settings, from_stored
from isaac_collect.policy.bounded import find_action_range
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.resets.motions import read_clips
from isaac_collect.run.config import ALGORITHMS, TrainConfig, section_of
from isaac_collect.run.tasks import Launch, find_task

_METHODS = ("update", "state_dict", "load_state_dict")
_SHARED_WITH_RND = ("num_learning_epochs", "num_mini_batches")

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


def set_up(env: Env, dataset: ResetDataset | None, config: TrainConfig) -> None:
    apply = config.resets.apply
    if apply == "motion_frame":
        apply = "isaac_collect:apply_motion_frame"
    wrap(
        env,
        truncation_wins=config.truncation_wins,
        finite_horizon=config.finite_horizon,
        clip_actions=config.clip_actions,
        apply=import_named(apply) if apply else None,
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


def learner_class(name: str, *more_methods: str) -> Any:
    kind = ALGORITHMS.get(name) or import_callable("algorithm", name)
    if missing := [method for method in (*_METHODS, *more_methods) if not hasattr(kind, method)]:
        raise UsageError(f"{name} is no learner: it lacks {', '.join(missing)}. Add that, or derive from ic.Learner.")
    return kind


def has_graphs(learner: Any) -> bool:
    return hasattr(learner, "capture") and hasattr(learner, "executors")


def family_of(algorithm: str) -> str | None:
    """The built-in algorithm that it is, or derives from."""
    kind = learner_class(algorithm)
    return next((name for name, base in ALGORITHMS.items() if isinstance(kind, type) and issubclass(kind, base)), None)


def learner_settings(config: TrainConfig) -> dict[str, dict[str, Any]]:
    """By section. A class that derives from PPO also gets `ppo.*`, and likewise for the other algorithms."""
    own = section_of(config.algorithm)
    sections: dict[str, Any] = {own: {}}
    if config.uses_amp:  # First of the reward models, since it scales the task's reward and should not scale theirs.
        sections["amp"] = config.amp
    sections |= {section_of(name): {} for name in config.reward_models} | config.learners
    if family := family_of(config.algorithm):
        # Options that are off are not passed, since a subclass may have an argument of such a name.
        unset = [name for name in PPOConfig.OPTIONS if getattr(config, family).get(name) == getattr(PPOConfig, name)]
        sections[own] = {name: x for name, x in getattr(config, family).items() if name not in unset} | sections[own]
    if family == "ppo" and (rnd := sections[own].pop("rnd_cfg", None)) is not None:
        sections["rnd"] = {name: sections[own][name] for name in _SHARED_WITH_RND} | rnd
    if family == "ppo" and "linear" in (x.get("schedule") for x in (config.ppo, config.ppo.get("critic_cfg") or {})):
        sections[own]["decay_iterations"] = sections[own].get("decay_iterations") or max(config.iterations, 1)
    return sections


def check_learners(config: TrainConfig) -> None:
    """Before a simulator takes its time to start."""
    learner_class(config.algorithm)
    for name in config.reward_models:
        learner_class(name, "reward")
    for key, function in {"ppo.extra_loss": config.ppo.get("extra_loss"), "postproc": config.postproc}.items():
        if function is not None:
            import_callable(key, function)
    if (family := family_of(config.algorithm)) and (symmetry := getattr(config, family).get("symmetry_cfg")):
        find_mirror_function(SymmetryConfig.from_settings(symmetry).data_augmentation_func)
    if config.uses_amp and not (amp := AMPConfig.from_settings(config.amp)).is_from_env:
        read_clips(amp.motions, amp.fields, amp.clips)
    if family == "sac" and config.iterations:
        steps = config.iterations * config.num_steps_per_env * config.num_envs
        warm_up = config.sac["num_warmup_transitions"]
        if steps < warm_up:
            warnings.warn(
                f"The run ends after {steps:,} steps, and SAC learns only after {warm_up:,}. Raise iterations, or "
                "lower sac.num_warmup_transitions.",
                stacklevel=1,
            )


def build_learners(config: TrainConfig, policy: Any, fake_batch: TensorDict, seed: int, teacher: Any) -> dict[str, Any]:
    learners, own = {}, section_of(config.algorithm)
    kinds: dict[str, Any] = {"rnd": RND, "amp": AMP}
    kinds |= {section_of(name): learner_class(name) for name in (config.algorithm, *config.reward_models)}
    for section, given in learner_settings(config).items():
        kind = kinds[section]
        settings = {"execution": config.execution, "compile": config.compile, "seed": seed} | given
        if extra_loss := settings.pop("extra_loss", None):
            settings["extra_loss"] = import_callable("ppo.extra_loss", extra_loss)
        if section == own:
            settings |= {"use_mixed_precision": True} if config.precision == "bf16" else {}
            if config.rnn_kernel != "auto" and family_of(config.algorithm) != "sac":
                settings["rnn_kernel"] = config.rnn_kernel
            settings |= {} if teacher is None else {"teacher": teacher}
        try:
            inspect.signature(kind).bind(policy, fake_batch, **settings)
        except TypeError as error:
            raise UsageError(
                f"{qualified(kind)} is called with the policy, the fake batch and {', '.join(settings)}, but: {error}. "
                f"Mend its arguments, or the {section}.* settings."
            ) from error
        learners[section] = learner = kind(policy, fake_batch, **settings)
        if has_graphs(learner):
            learner.capture()
        if not kind.__module__.startswith("isaac_collect."):
            _check_state_loads(qualified(kind), learner.state_dict())
    return learners


def _check_state_loads(name: str, state: Any) -> None:
    """Now, and not when the run is to be resumed."""
    try:
        torch.save(dict(state), content := io.BytesIO())
        torch.load(io.BytesIO(content.getvalue()), weights_only=True)
    except Exception as error:
        raise UsageError(
            f"A checkpoint cannot hold the state_dict() of {name}. Return a dict of tensors, numbers, text and lists."
        ) from error
