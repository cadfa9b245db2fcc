"""Adapters for envs that follow rsl_rl's `VecEnv` contract."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.envs.base import Env, Request, Step, as_groups, per_env
from isaac_collect.envs.observations import describe
from isaac_collect.envs.spec import EnvSpec
from isaac_collect.utils.devices import resolve_device
from isaac_collect.utils.errors import UsageError, check_count
from isaac_collect.utils.tensors import Leaves


def _action_space(env: Any) -> Box:
    return Box(-np.inf, np.inf, (int(env.num_actions),))


def _step(env: Any, action: Tensor) -> tuple[Any, Tensor, Tensor, Tensor, Any]:
    """Steps a `VecEnv`, and returns the observations, reward, terminated, truncated and extras.

    The env's flags may be bool, long or float.
    """
    result = env.step(action)
    if not isinstance(result, tuple | list) or len(result) != 4:
        raise UsageError(f"{type(env).__name__}.step must return (obs, reward, dones, extras), as rsl_rl 3 asks.")
    obs, reward, dones, extras = result
    dones = per_env(dones)
    extras = extras or {}
    time_outs = extras.get("time_outs")
    if time_outs is None:
        truncated = torch.zeros_like(dones, dtype=torch.bool)
    else:  # Some envs refresh `time_outs` only when an episode ends, so it counts only with `dones`.
        truncated = torch.logical_and(dones, per_env(time_outs).to(dones.device))
    return obs, per_env(reward), torch.logical_xor(dones, truncated), truncated, extras


class VecEnvAdapter(Env):
    """An `Env` that needs nothing but the `VecEnv` contract.

    Such an env cannot be reset, so its running episodes go on. The `VecEnv` itself is always stepped, since users put
    recorders and patches on it.
    """

    can_restart = False
    has_extras = final_obs_is_costly = final_obs_is_optional = True

    def __init__(self, env: Any, device: str | torch.device | None = None) -> None:
        check_count("num_envs", env.num_envs)
        self.unwrapped = env
        self._env_device = resolve_device(env.device)
        self.device = self._env_device if device is None else resolve_device(device)
        fields = describe(self._observe(), env.num_envs, self.device, None)
        super().__init__(env, env.num_envs, EnvSpec(fields, _action_space(env), self.device))
        self.not_saved = f"the state of {type(env).__name__}, such as a curriculum"

    def _observe(self) -> Leaves:
        with torch.inference_mode():
            obs = self.unwrapped.get_observations()
        if isinstance(obs, tuple):
            raise UsageError("get_observations returns a tuple, as for rsl_rl 2. Return a TensorDict of groups.")
        return self._groups(obs)

    def _groups(self, obs: Any) -> Leaves:
        groups = as_groups(obs)
        if self._env_device == self.device:
            return groups
        return {key: x.to(self.device) for key, x in groups.items()}

    def _reset(self, inputs: TensorDict | None) -> Leaves:
        return self.extra_groups.added_to(self._observe(), getattr(self.unwrapped, "extras", {}))

    @torch.inference_mode()
    def step(self, action: Tensor, request: Request) -> Step:
        obs, reward, terminated, truncated, extras = _step(
            self.unwrapped, self.action_that_runs(action).to(self._env_device)
        )
        self.log.add(extras)
        self.has_shown_final_obs |= "final_obs" in extras
        final = extras.get("final_obs") if request.final_keys else None  # Only some envs provide it.
        return Step(
            self.extra_groups.added_to(self._groups(obs), extras),
            reward.to(self.device),
            terminated.to(self.device),
            truncated.to(self.device),
            self.extra_groups.added_to_final(None if final is None else self._groups(final)),
        )

    def stagger(self, generator: torch.Generator) -> None:
        """Randomises the episode lengths by assignment, as rsl_rl does, since wrappers forward that.

        Each env may have its own time limit.
        """
        counter, limit = super()._clock()
        if counter is None or limit is None:
            return super().stagger(generator)
        share = torch.rand(counter.shape, generator=generator, device=generator.device).to(counter.device)
        self.unwrapped.episode_length_buf = (share * torch.as_tensor(limit, device=counter.device)).to(counter.dtype)

    def _clock(self) -> tuple[Tensor | None, int | None]:
        """Returns the episode counter [N], and the shortest of the envs' time limits."""
        counter, limit = super()._clock()
        if limit is None:
            return counter, None
        return counter, int(torch.as_tensor(limit).min())


class VecEnvAsWrapper(gymnasium.Wrapper):
    """Shows a `VecEnv` as a wrapper of its simulator, whose adapter then adds final observations and reset inputs."""

    def __init__(self, vec_env: Any) -> None:
        self.vec_env = vec_env
        self.env = vec_env.unwrapped
        self.single_action_space = _action_space(vec_env)

    def reset(self, **options: Any) -> tuple[Any, Any]:
        # rsl_rl never calls `reset`, so a user's subclass need not edit the observations that it returns.
        resettable = self.vec_env if hasattr(self.vec_env, "reset") else self.env
        extras = resettable.reset()[1]
        return self.vec_env.get_observations(), extras

    def step(self, action: Tensor) -> Any:
        obs, reward, terminated, truncated, extras = _step(self.vec_env, action)
        both = truncated & getattr(self.env, "reset_terminated", False)  # `dones` cannot tell that both happened.
        return obs, reward, terminated | both, truncated, extras
