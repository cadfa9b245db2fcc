"""`wrap` and `make`: from whatever the user has to an Env."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import gymnasium
import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.envs.attributes import EnvAttributes
from isaac_collect.envs.base import WRAPPER_ATTRIBUTE, Env, Request, Step, as_groups, per_env
from isaac_collect.envs.builtin import TASKS
from isaac_collect.envs.extras import ExtraGroups
from isaac_collect.envs.gym_vector import GymnasiumEnv
from isaac_collect.envs.observations import describe
from isaac_collect.envs.reward_groups import RewardReader, as_lists
from isaac_collect.envs.spec import EnvSpec
from isaac_collect.envs.task import Task, TaskEnv
from isaac_collect.utils.devices import resolve_device
from isaac_collect.utils.errors import UsageError, check_choice, check_count, check_number, unknown
from isaac_collect.utils.imports import class_names, import_named, package_of
from isaac_collect.utils.objects import plain_attributes
from isaac_collect.utils.rng import forked_rng
from isaac_collect.utils.tensors import Leaves

# The adapter for each base class of a simulator's env. The first match applies, and is imported only when needed.
_SIMULATORS = {
    "ManagerBasedRLEnvWarp": "isaac_collect.sims.isaac_lab:IsaacWarpEnv",
    "DirectRLEnvWarp": "isaac_collect.sims.isaac_lab:IsaacWarpEnv",
    "ManagerBasedRLEnv": "isaac_collect.sims.isaac_lab:IsaacLabEnv",
    "DirectRLEnv": "isaac_collect.sims.isaac_lab:IsaacLabEnv",
    "ManagerBasedRlEnv": "isaac_collect.sims.mjlab:MjlabEnv",
}
_WRAPPERS = "isaac_collect.sims.wrappers:Wrappers"
_VEC_ENV = "isaac_collect.interop.rsl_rl_env:VecEnvAdapter"
_VEC_ENV_AROUND_A_SIMULATOR = "isaac_collect.interop.rsl_rl_env:VecEnvAsWrapper"
_TORCHRL_ENV = "isaac_collect.interop.torchrl:TorchRLEnv"
_VEC_ENV_MEMBERS = ("num_envs", "num_actions", "device", "get_observations", "step")
_CONTRACT_MEMBERS = ("num_envs", "device", "single_action_space", "reset", "step")


def wrap(
    env: Any,
    *,
    truncation_wins: bool | None = None,
    apply: Callable[..., None] | None = None,
    clip_actions: float | None = None,
    device: str | torch.device | None = None,
    extras: Sequence[str] | None = None,
    finite_horizon: bool | None = None,
    reward_groups: Mapping[str, Sequence[str]] | None = None,
) -> Env:
    """Returns `env` as an Env, the same one on every call. Options that are given replace those of an earlier call.

    truncation_wins: a step that is both terminated and truncated is a time-out, and not a termination.
    apply: `apply(env, env_ids, inputs)` runs after a row's scene state is written into Isaac Lab or mjlab.
    clip_actions: clamp actions to [-clip_actions, clip_actions] on their way to the env.
    device: where the tensors of a Gymnasium env or a plain VecEnv go. Other envs have a device of their own.
    extras: entries of the env's `extras` to record as observation groups, under their names.
    finite_horizon: a time-out is a termination, so nothing is bootstrapped. By default as the task's config says.
    reward_groups: the terms of the reward, by group. A policy for this env then has a value for each group.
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
        if not wrapper.is_simulator:
            raise UsageError("apply= is for Isaac Lab and mjlab. A Task gets its inputs in reset(mask, inputs).")
        wrapper.apply = apply
    _update_extra_groups(wrapper, extras, reward_groups)
    return wrapper


def _update_extra_groups(env: Env, extras: Sequence[str] | None, reward_groups: Mapping[str, Any] | None) -> None:
    """Applies the options `extras` and `reward_groups` of `wrap`, if they differ from what the env has."""
    current = env.extra_groups
    names = current.names
    if extras is not None:
        names = (extras,) if isinstance(extras, str) else tuple(extras)
    rewards = current.rewards
    if reward_groups is not None and as_lists(reward_groups) != getattr(rewards, "groups", {}):
        rewards = RewardReader(env, reward_groups) if reward_groups else None
    if names != current.names or rewards is not current.rewards:
        _set_extra_groups(env, ExtraGroups(names, rewards))


def _set_extra_groups(env: Env, groups: ExtraGroups) -> None:
    """Makes `groups` observation groups of the env. It resets the env, to learn their shapes."""
    if not env.has_extras:
        raise UsageError(f"{type(env.unwrapped).__name__} has no extras to read. Drop extras= and reward_groups=.")
    previous = env.extra_groups
    env.extra_groups = groups
    try:
        with forked_rng(env.device):
            obs = env.reset()
    except UsageError:
        env.extra_groups = previous
        raise
    fields = describe(obs, env.num_envs, env.device, env.unwrapped)
    terms = {key: field.terms for key, field in env.spec.obs.items()}
    env.spec = replace(env.spec, obs={key: replace(x, terms=terms.get(key, ())) for key, x in fields.items()})


def make(name: str, num_envs: int = 1024, device: str | torch.device = "cpu", seed: int = 0, **options: Any) -> Env:
    """Builds a built-in task: `cartpole` or `recall`."""
    if name not in TASKS:
        raise UsageError(f"{unknown('built-in task', name, TASKS)} For a simulator's task, use ic.launch or ic.wrap.")
    task: Any = TASKS[name]
    for option in options:
        # The first three parameters are num_envs, device and seed.
        check_choice(f"option of {name}:", option, list(inspect.signature(task).parameters)[3:])
    return wrap(task(num_envs, device=device, seed=seed, **options))


def _find_or_build(env: Any, device: str | torch.device | None) -> Env:
    """Returns the wrapper that the env already has, or else builds one and links the env to it."""
    if isinstance(env, type):
        raise UsageError(f"{env.__name__} is a class. Pass an instance of it.")
    adapter = _simulator_adapter(env)
    if adapter and _is_vec_env(env):
        # An rsl_rl VecEnv around a simulator counts as one more layer. It is cached, so later calls find the same one.
        around = import_named(_VEC_ENV_AROUND_A_SIMULATOR)(env)
        env = vars(env).setdefault(f"{WRAPPER_ATTRIBUTE}_layer", around)

    layers = [env]  # from the outside in
    if adapter:
        layers = import_named(_WRAPPERS)(env).layers
    # Read each layer's own __dict__, since a layer may forward attribute look-ups to the one inside it.
    linked = [getattr(layer, "__dict__", {}).get(WRAPPER_ATTRIBUTE) for layer in layers]
    existing, *inner_wrappers = linked
    if existing is not None and existing.unwrapped is layers[-1]:
        return existing

    wrapper = import_named(adapter)(env) if adapter else _build(env, device)
    inner = next(filter(None, inner_wrappers), None)
    if inner:  # `wrap` was called on an inner layer before. Carry these options over.
        wrap(wrapper, truncation_wins=inner.truncation_wins, apply=inner.apply, clip_actions=inner.clip_actions)
    setattr(layers[0], WRAPPER_ATTRIBUTE, wrapper)
    return wrapper


def _simulator_adapter(env: Any) -> str | None:
    """Returns the "module:Class" of the adapter for an Isaac Lab or mjlab env, or None for other envs."""
    if _is_torchrl_env(env):
        return None
    core = getattr(env, "unwrapped", env)
    classes = class_names(core)
    if "DirectMARLEnv" in classes:
        raise UsageError(
            f"{type(core).__name__} is a multi-agent env. Wrap it in Isaac Lab's multi_agent_to_single_agent."
        )
    if _wraps_multi_agent_env(env):
        return None
    return next((adapter for name, adapter in _SIMULATORS.items() if name in classes), None)


def _wraps_multi_agent_env(env: Any) -> bool:
    """Whether the env joins the agents of one of Isaac Lab's multi-agent envs into one."""
    core = getattr(env, "unwrapped", env)
    return "DirectMARLEnv" in class_names(getattr(core, "__dict__", {}).get("env"))


def _is_torchrl_env(env: Any) -> bool:
    return any(cls.__name__ == "EnvBase" and package_of(cls.__module__) == "torchrl" for cls in type(env).__mro__)


def _is_vec_env(env: Any) -> bool:
    """Whether the env has the members of rsl_rl's VecEnv."""
    return not hasattr(env, "single_action_space") and all(hasattr(env, name) for name in _VEC_ENV_MEMBERS)


def _build(env: Any, device: str | torch.device | None) -> Env:
    """Builds the adapter for an env that is not a known simulator."""
    if _is_torchrl_env(env):
        return import_named(_TORCHRL_ENV)(env)
    if isinstance(env, Task):
        return TaskEnv(env)
    if isinstance(env, gymnasium.vector.VectorEnv):
        return GymnasiumEnv(env, device)
    if _is_vec_env(env):
        return import_named(_VEC_ENV)(env, device)
    missing = [name for name in _CONTRACT_MEMBERS if not hasattr(env, name)]
    if missing:
        raise UsageError(
            f"Cannot wrap a {type(env).__name__}: it has no {', '.join(missing)}. Pass an Isaac Lab or mjlab env, "
            "a Gymnasium vector env (gym.make_vec), an rsl_rl VecEnv, a TorchRL env, an ic.Task, or an object with "
            "Isaac Lab's step contract."
        )
    wrapper = ContractEnv(env)
    wrapper.final_obs_is_costly = wrapper.final_obs_is_optional = _wraps_multi_agent_env(env)
    return wrapper


class ContractEnv(Env):
    """The adapter of any object with Isaac Lab's step contract.

    `reset()` returns (obs, extras), and `step(action)` returns (obs, reward, terminated, truncated, extras).
    """

    has_extras = True

    def __init__(self, env: Any) -> None:
        check_count("num_envs", env.num_envs)
        device = resolve_device(env.device)
        settings = plain_attributes(env)
        obs, _ = _unpack(env.reset(), "reset", "obs, extras")
        spec = EnvSpec(describe(as_groups(obs), env.num_envs, device, env), env.single_action_space, device)
        super().__init__(env, env.num_envs, spec)
        self._settings = settings
        self._attributes = EnvAttributes(lambda: {"env": env}, has_limit=True)

    def reward_settings(self) -> Any:
        return self._settings

    @contextmanager
    def holding_curriculum(self) -> Iterator[None]:
        """Restores nothing: this env's attributes are also its physics, which cannot be put back in part."""
        yield

    def _reset(self, inputs: TensorDict | None) -> Leaves:
        obs, extras = self.unwrapped.reset()
        self.log.add(extras or {}, count=False)
        return self.extra_groups.added_to(as_groups(obs), extras or {})

    def step(self, action: Tensor, request: Request) -> Step:
        result = self.unwrapped.step(self.action_that_runs(action))
        obs, reward, terminated, truncated, extras = _unpack(
            result, "step", "obs, reward, terminated, truncated, extras"
        )
        extras = extras or {}
        self.log.add(extras)
        if self._attributes.awaits_step:
            self._attributes.after_step()
        final = extras.get("final_obs", extras.get("final_observation"))
        self.has_shown_final_obs |= final is not None
        return Step(
            self.extra_groups.added_to(as_groups(obs), extras),
            per_env(reward),
            per_env(terminated),
            per_env(truncated),
            self.extra_groups.added_to_final(None if final is None else as_groups(final)),
        )


def _unpack(result: Any, method: str, names: str) -> tuple:
    """Returns what a method of the env has returned, after checking that it has one value for each of `names`."""
    if not isinstance(result, tuple | list) or len(result) != len(names.split()):
        raise UsageError(
            f"The env's {method} must return ({names}). If it is inside an RL wrapper, pass the env itself."
        )
    return tuple(result)
