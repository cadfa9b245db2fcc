"""Gymnasium vector envs, in numpy or torch, in all three autoreset modes."""

import re
import warnings
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Graph, OneOf, Sequence, Text
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.envs.attributes import EnvAttributes, wrappers_of
from isaac_collect.envs.base import BoxClip, Env, Request, Step, as_groups, per_env
from isaac_collect.envs.observations import describe, leaf_spaces
from isaac_collect.envs.spec import WIDER, EnvSpec
from isaac_collect.utils.devices import resolve_device
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Leaves, dotted, flatten, nest, select


class GymnasiumEnv(Env):
    """The adapter of a Gymnasium vector env. It leaves out observations that are not numbers."""

    reports_timeouts = True

    def __init__(self, env: VectorEnv, device: str | torch.device | None) -> None:
        mode = env.metadata.get("autoreset_mode")
        if mode is None:
            raise UsageError("The vector env does not say how it resets. Set its metadata['autoreset_mode'].")
        # Vector envs share their metadata dict with the env class, so the attribute is the safer source.
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", mode))
        spaces = leaf_spaces(getattr(env, "single_observation_space", None))
        self._left_out = [key for key, space in spaces.items() if isinstance(space, Text | Sequence | Graph | OneOf)]
        for key in self._left_out:
            message = f"The observation {dotted(key)!r} is a {type(spaces[key]).__name__} space, and is left out."
            if len(self._left_out) == len(spaces):
                raise UsageError(f"{message} Nothing remains. Encode it as numbers, in a wrapper.")
            warnings.warn(f"{message} To use it, encode it as numbers in a wrapper.", stacklevel=2)
        attributes = EnvAttributes(lambda: _wrappers(env))
        # An unseeded reset continues the env's random stream, so a seed that the user has set still decides the run.
        first = self._groups(env.reset()[0])
        sample = next(iter(first.values()))
        self._torch_device = sample.device if isinstance(sample, Tensor) else None  # None for a numpy env
        self.device = resolve_device(device or self._torch_device or "cpu")
        fields = describe(self._tensors(first), env.num_envs, self.device, env)
        super().__init__(env, env.num_envs, EnvSpec(fields, env.single_action_space, self.device))
        self._clip = BoxClip(self.spec)
        self._attributes = attributes
        self._action_dtype = np.dtype(env.single_action_space.dtype)
        self._rounds_actions = isinstance(env.single_action_space, Box) and self._action_dtype.kind != "f"
        self.not_saved = "the inner state of Gymnasium's envs"
        if isinstance(env.unwrapped, AsyncVectorEnv):
            self.not_saved += ", or of their wrappers in the worker processes"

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
            return self._tensors(self._groups(self.unwrapped.reset()[0]))
        return self._reset_each(np.ones(self.num_envs, bool), inputs)

    def filmed_env(self) -> Any:
        return getattr(self.unwrapped, "envs", [self.unwrapped])[0]

    def seed_episodes(self, seed: int) -> None:
        super().seed_episodes(seed)
        self.unwrapped.reset(seed=seed % 2**31)  # It takes a seed only with a reset. The next one goes on from there.

    def random_streams(self) -> list[Tensor]:
        if isinstance(self.unwrapped.unwrapped, SyncVectorEnv | AsyncVectorEnv):  # Each env has a generator of its own.
            return super().random_streams()
        state = repr(self.unwrapped.unwrapped.np_random.bit_generator.state)
        return [*super().random_streams(), torch.tensor(list(state.encode()))]

    def action_that_runs(self, action: Tensor) -> Tensor:
        action = self._clip(super().action_that_runs(action))
        if self._rounds_actions:  # A cast would cut towards zero.
            return action.round()
        return action

    def step(self, action: Tensor, request: Request) -> Step:
        action = self.action_that_runs(action)
        if self._torch_device is None:
            sent: Any = action.cpu().numpy().astype(self._action_dtype)
        else:
            sent = action.to(self._torch_device)
        raw, reward, terminated, truncated, info = self.unwrapped.step(sent)
        if self._attributes.awaits_step:
            self._attributes.after_step()
        obs = final = self._tensors(self._groups(raw))
        reward = per_env(self._tensor(reward)).float()
        flags = per_env(torch.as_tensor(terminated)).bool(), per_env(torch.as_tensor(truncated)).bool()
        done = (flags[0] | flags[1]).cpu().numpy()
        timeouts = self.resolve_flags(*flags)[1].cpu().numpy()
        terminated = self._tensor(flags[0])
        truncated = self._tensor(flags[1])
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

    def _restore(self, changes: dict[str, Any], saved_num_envs: int | None) -> None:
        """Restores the wrappers' state. With another env count, the saved envs' wrappers are dealt out in turn."""
        restored = {}
        matches = []
        for path, saved in changes.items():
            match = re.fullmatch(r"([^/]* of env )(\d+)(/.*)", path)  # the names that `_wrappers` gives
            if match:
                matches.append((match, saved))
            else:
                restored[path] = saved
        num_saved = 1 + max((int(match[2]) for match, _ in matches), default=0)
        for match, saved in matches:
            prefix, saved_index, attribute = match.groups()
            for index in range(int(saved_index), self.num_envs, num_saved):
                restored[f"{prefix}{index}{attribute}"] = saved
        super()._restore(restored, saved_num_envs)

    def _final_from_info(self, info: dict, obs: Leaves, done: np.ndarray) -> Leaves:
        """Returns the final observation from `info`, which has either one batch or one object for each env."""
        reported = info.get("final_obs", info.get("final_observation"))  # the second in ManiSkill
        if reported is None:
            raise UsageError('The env ended an episode without info["final_obs"]. Add it, or use final_obs="early".')
        if not (isinstance(reported, np.ndarray) and reported.dtype == object):
            return self._tensors(self._groups(reported))
        final = {key: value.clone() for key, value in obs.items()}
        for index in np.flatnonzero(done):
            for key, value in self._groups(reported[index]).items():
                final[key][index] = self._tensor(value)
        return final

    def _reset_each(self, done: np.ndarray, inputs: TensorDict) -> Leaves:
        """Resets the envs that are `done` one by one, since a vector env gives all its envs the same options."""
        envs: range | list[int] = range(self.num_envs)  # the env of each row of `inputs`
        if len(inputs) != self.num_envs:  # Only the held-out envs have inputs: see `Draw`.
            envs = self.held_out_envs(len(inputs)).envs.tolist()
        for index in np.flatnonzero(done).tolist():
            row = flatten(inputs[envs.index(index)].to_dict()) if index in envs else {}
            options = nest({key: _as_option(value) for key, value in row.items()})
            obs = self._reset_where(np.arange(self.num_envs) == index, options)
        return obs

    def _reset_where(self, mask: np.ndarray, options: dict[str, Any]) -> Leaves:
        # A torch env that is a wrapper around a numpy one converts the mask back itself.
        sent = mask if self._torch_device is None else torch.as_tensor(mask, device=self._torch_device)
        return self._tensors(self._groups(self.unwrapped.reset(options={**options, "reset_mask": sent})[0]))

    def _tensor(self, value: Any) -> Tensor:
        """Returns a copy on the device. It must copy: an env made with copy=False overwrites its arrays in a reset."""
        x = value.clone() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        return x.to(self.device, WIDER.get(x.dtype))

    def _groups(self, obs: Any) -> dict:
        groups = as_groups(obs)
        return {key: x for key, x in groups.items() if not any(key[: len(k)] == k for k in self._left_out)}

    def _tensors(self, groups: dict) -> Leaves:
        return {key: self._tensor(value) for key, value in groups.items()}


def _as_option(value: Any) -> Any:
    """Returns a tensor as a numpy array or scalar, and anything else unchanged."""
    if isinstance(value, Tensor):
        return value.cpu().numpy().copy()[()]  # `[()]` turns an array without dimensions into a scalar.
    return value


def _wrappers(env: VectorEnv) -> dict[str, Any]:
    """Returns the wrappers of the vector env and of each of its envs, by name."""
    found = wrappers_of(env)
    for index, single in enumerate(getattr(env.unwrapped, "envs", ())):
        found |= {f"{name} of env {index}": wrapper for name, wrapper in wrappers_of(single).items()}
    return found
