"""`wrap` and `make`: from whatever the user has to an Env."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import torch

from isaac_collect.devices import resolve_device
from isaac_collect.envs.base import WRAPPER_ATTRIBUTE, Env
from isaac_collect.envs.builtin import TASKS
from isaac_collect.envs.contract import MEMBERS, ContractEnv
from isaac_collect.envs.gym_vector import GymnasiumEnv
from isaac_collect.envs.sims.isaac_lab import IsaacLabEnv
from isaac_collect.envs.sims.isaac_warp import IsaacWarpEnv
from isaac_collect.envs.sims.mjlab import MjlabEnv
from isaac_collect.envs.sims.rehearsal import class_names
from isaac_collect.envs.sims.simulator import SimulatorEnv
from isaac_collect.envs.sims.wrappers import Wrappers
from isaac_collect.envs.task import Task, TaskEnv
from isaac_collect.envs.vec_env import AroundASimulator, VecEnvAdapter, is_vec_env
from isaac_collect.errors import UsageError, check_choice, check_number, unknown

_WARP_ENVS = {"ManagerBasedRLEnvWarp", "DirectRLEnvWarp"}


def wrap(
    env: Any,
    *,
    truncation_wins: bool | None = None,
    apply: Callable[..., None] | None = None,
    clip_actions: float | None = None,
    device: str | torch.device | None = None,
    extras: Sequence[str] | None = None,
    finite_horizon: bool | None = None,
) -> Env:
    """The one wrapper of `env`. Options that are given replace those of an earlier call.

    truncation_wins: a step with both flags is a time-out, and not a termination.
    apply: `apply(env, env_ids, inputs)` runs after a row's scene state is written into Isaac Lab or mjlab.
    clip_actions: clamp actions to [-clip_actions, clip_actions] on their way to the env.
    device: where the tensors of a Gymnasium env or a plain VecEnv go. Other envs have a device of their own.
    extras: entries of the env's `extras` to record as observation groups, under their names.
    finite_horizon: a time-out is a termination, so nothing is bootstrapped. By default as the task's config says.
    """
    wrapper = env if isinstance(env, Env) else _find_or_build(env, device)
    if device is not None and resolve_device(device) != wrapper.device:
        raise UsageError(f"The env is on {wrapper.device}, not on {device}. Build it on the device that you want.")
    if truncation_wins is not None:
        wrapper.truncation_wins = truncation_wins
    if finite_horizon is not None:
        wrapper.finite_horizon = finite_horizon
    if clip_actions is not None:
        check_number("clip_actions", clip_actions, above=True)
        if not isinstance(wrapper.single_action_space, gymnasium.spaces.Box):
            raise UsageError("clip_actions needs continuous actions. Set it to null.")
        wrapper.clip_actions = clip_actions
    if apply is not None:
        if not isinstance(wrapper, SimulatorEnv):
            raise UsageError("apply= is for Isaac Lab and mjlab. A Task gets its inputs in reset(mask, inputs).")
        wrapper.apply = apply
    if (
        extras is not None
        and (names := (extras,) if isinstance(extras, str) else tuple(extras)) != wrapper.extra_groups.names
    ):
        wrapper.record_extras(names)
    return wrapper


def make(name: str, num_envs: int = 1024, device: str | torch.device = "cpu", seed: int = 0, **options: Any) -> Env:
    """Build a built-in task: `cartpole` or `recall`."""
    if name not in TASKS:
        raise UsageError(f"{unknown('built-in task', name, TASKS)} For a simulator's task, use ic.launch or ic.wrap.")
    task: Any = TASKS[name]
    for option in options:
        check_choice(f"option of {name}:", option, list(inspect.signature(task).parameters)[3:])
    return wrap(task(num_envs, device=device, seed=seed, **options))


def _find_or_build(env: Any, device: str | torch.device | None) -> Env:
    if isinstance(env, type):
        raise UsageError(f"{env.__name__} is a class. Pass an instance of it.")
    core = getattr(env, "unwrapped", env)
    kinds = class_names(core)
    joins_agents = "DirectMARLEnv" in class_names(getattr(core, "__dict__", {}).get("env"))
    is_isaac_lab = bool(kinds & {"ManagerBasedRLEnv", "DirectRLEnv", *_WARP_ENVS}) and not joins_agents
    is_mjlab = "ManagerBasedRlEnv" in kinds
    if (is_isaac_lab or is_mjlab) and is_vec_env(env):
        env = vars(env).setdefault(f"{WRAPPER_ATTRIBUTE}_layer", AroundASimulator(env))
    layers = Wrappers(env).layers if is_isaac_lab or is_mjlab else [env]
    known = [getattr(layer, "__dict__", {}).get(WRAPPER_ATTRIBUTE) for layer in layers]
    if known[0] is not None and known[0].unwrapped is layers[-1]:
        return known[0]
    if "DirectMARLEnv" in kinds:
        raise UsageError(
            f"{type(core).__name__} is a multi-agent env. Wrap it in Isaac Lab's multi_agent_to_single_agent."
        )
    wrapper: Env
    if is_isaac_lab:
        wrapper = IsaacWarpEnv(env) if kinds & _WARP_ENVS else IsaacLabEnv(env)
    elif is_mjlab:
        wrapper = MjlabEnv(env)
    elif isinstance(env, Task):
        wrapper = TaskEnv(env)
    elif isinstance(env, gymnasium.vector.VectorEnv):
        wrapper = GymnasiumEnv(env, device)
    elif is_vec_env(env):
        wrapper = VecEnvAdapter(env, device)
    elif missing := [name for name in MEMBERS if not hasattr(env, name)]:
        raise UsageError(
            f"Cannot wrap a {type(env).__name__}: it has no {', '.join(missing)}. Pass an Isaac Lab or mjlab env, "
            "a Gymnasium vector env (gym.make_vec), an rsl_rl VecEnv, an ic.Task, or an object with Isaac Lab's "
            "step contract."
        )
    else:
        wrapper = ContractEnv(env)
        wrapper.final_obs_is_costly = wrapper.final_obs_is_optional = joins_agents
    for inner in [adapter for adapter in known[1:] if adapter][:1]:  # Options given before the env got its wrapper
        wrap(wrapper, truncation_wins=inner.truncation_wins, apply=inner.apply, clip_actions=inner.clip_actions)
    setattr(layers[0], WRAPPER_ATTRIBUTE, wrapper)
    return wrapper
