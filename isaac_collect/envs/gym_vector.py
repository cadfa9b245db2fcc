"""Gymnasium vector envs, in numpy or torch, in all three autoreset modes."""

from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.devices import resolve_device
from isaac_collect.envs.base import BoxClip, Env, Request, Step
from isaac_collect.envs.spec import EnvSpec, as_groups, describe
from isaac_collect.errors import UsageError
from isaac_collect.tensors import Leaves, flatten, nest, select


class GymnasiumEnv(Env):
    reports_timeouts = True

    def __init__(self, env: VectorEnv, device: str | torch.device | None) -> None:
        mode = env.metadata.get("autoreset_mode")
        if mode is None:
            raise UsageError("The vector env does not say how it resets. Set its metadata['autoreset_mode'].")
        # Vector envs share their metadata dict with the env class, so the attribute is the safer source.
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", mode))
        # An unseeded reset continues the env's random stream, so a seed that the user has set still decides the run.
        first = as_groups(env.reset()[0])
        sample = next(iter(first.values()))
        self._torch_device = sample.device if isinstance(sample, Tensor) else None
        self.device = resolve_device(device or self._torch_device or "cpu")
        fields = describe(self._tensors(first), env.num_envs, self.device)
        super().__init__(env, env.num_envs, EnvSpec(fields, env.single_action_space, self.device))
        self._clip = BoxClip(self.spec)

    def resets_late(self, with_inputs: bool) -> bool:
        return self._mode == AutoresetMode.NEXT_STEP and not with_inputs

    def check_inputs(self, example: TensorDict | None) -> None:
        if not isinstance(self.unwrapped.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            raise UsageError(
                "Reset inputs need a vector env that can reset one env at a time. "
                "Build it with gym.make_vec(..., vectorization_mode='sync'), or drop reset_inputs."
            )

    def _reset(self, inputs: TensorDict | None) -> Leaves:
        if inputs is None:
            return self._tensors(as_groups(self.unwrapped.reset()[0]))
        return self._reset_each(np.ones(self.num_envs, bool), inputs)

    def step(self, action: Tensor, request: Request) -> Step:
        action = self._clip(self._own_action(action))
        if self._torch_device is None:
            sent: Any = action.cpu().numpy().astype(self.single_action_space.dtype)
        else:
            sent = action.to(self._torch_device)
        raw, reward, terminated, truncated, info = self.unwrapped.step(sent)
        obs = final = self._tensors(as_groups(raw))
        reward = self._tensor(reward).float()
        flags = torch.as_tensor(terminated).bool(), torch.as_tensor(truncated).bool()
        done, timeouts = (flags[0] | flags[1]).cpu().numpy(), self.resolve_flags(*flags)[1].cpu().numpy()
        terminated, truncated = self._tensor(flags[0]), self._tensor(flags[1])
        if done.any():
            if self._mode == AutoresetMode.SAME_STEP and request.final_keys:
                final = self._final_from_info(info, obs, done)
            if request.draw:
                fresh = self._reset_each(done, request.draw(reward, terminated, truncated, final))
                obs = {key: select(terminated | truncated, fresh[key], obs[key]) for key in obs}
            elif self._mode == AutoresetMode.DISABLED:
                fresh = self._reset_where(done, {})
                obs = {key: select(terminated | truncated, fresh[key], obs[key]) for key in obs}
        return Step(obs, reward, terminated, truncated, final, timeouts)

    def _final_from_info(self, info: dict, obs: Leaves, done: np.ndarray) -> Leaves:
        if "final_obs" not in info:
            raise UsageError('The env ended an episode without info["final_obs"]. Add it, or use final_obs="early".')
        given = info["final_obs"]
        if not (isinstance(given, np.ndarray) and given.dtype == object):
            return self._tensors(as_groups(given))
        final = {key: value.clone() for key, value in obs.items()}
        for index in np.flatnonzero(done):
            for key, value in as_groups(given[index]).items():
                final[key][index] = self._tensor(value)
        return final

    def _reset_each(self, done: np.ndarray, inputs: TensorDict) -> Leaves:
        """A vector env gives all its envs the same options, so each env gets a call of its own."""
        for index in np.flatnonzero(done):
            row = flatten(inputs[int(index)].to_dict())
            options = nest({key: v.cpu().numpy().copy()[()] if isinstance(v, Tensor) else v for key, v in row.items()})
            obs = self._reset_where(np.arange(self.num_envs) == index, options)
        return obs

    def _reset_where(self, mask: np.ndarray, options: dict[str, Any]) -> Leaves:
        # A torch env that is a wrapper around a numpy one converts the mask back itself.
        sent = mask if self._torch_device is None else torch.as_tensor(mask, device=self._torch_device)
        return self._tensors(as_groups(self.unwrapped.reset(options={**options, "reset_mask": sent})[0]))

    def _tensor(self, value: Any) -> Tensor:
        """Always a copy: an env made with copy=False overwrites its arrays in a reset."""
        if isinstance(value, Tensor):
            return value.to(self.device, copy=True)
        return torch.from_numpy(np.array(value)).to(self.device)

    def _tensors(self, groups: dict) -> Leaves:
        return {key: self._tensor(value) for key, value in groups.items()}
