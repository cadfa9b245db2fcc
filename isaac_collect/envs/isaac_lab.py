"""Isaac Lab, manager-based and direct."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from gymnasium.spaces import Discrete
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.devices import forked_rng
from isaac_collect.envs import isaac_versions
from isaac_collect.envs.base import Request, Step
from isaac_collect.envs.rehearsal import class_names
from isaac_collect.envs.scene_state import SceneState
from isaac_collect.envs.simulator import SimulatorEnv
from isaac_collect.envs.spec import as_groups
from isaac_collect.errors import UsageError
from isaac_collect.tensors import Leaves, snapshot

_DATA = {
    "root_pose": "root_link_pose_w",
    "root_velocity": "root_com_vel_w",
    "joint_position": "joint_pos",
    "joint_velocity": "joint_vel",
}


class _Scene(SceneState):
    def widths(self) -> dict[str, dict[str, int]]:
        root, scene = {"root_pose": 7, "root_velocity": 6}, self.env.scene
        jointed = {
            name: root | dict.fromkeys(("joint_position", "joint_velocity"), asset.num_joints)
            for name, asset in scene.articulations.items()
        }
        return jointed | dict.fromkeys(scene.rigid_objects, root)

    def read(self, asset: str, quantity: str) -> Tensor:
        return isaac_versions.read(self.env.scene[asset], _DATA[quantity])

    def write(self, asset: str, quantity: str, value: Tensor, env_ids: Tensor) -> None:
        isaac_versions.write(self.env.scene[asset], quantity, value.contiguous(), env_ids)


class IsaacLabEnv(SimulatorEnv):
    """Takes final observations just before the env's own `_reset_idx`, and writes reset inputs just after it."""

    def __init__(self, env: Any) -> None:
        self._direct = "DirectRLEnv" in class_names(env.unwrapped)
        self.quaternions = isaac_versions.quaternion_order()
        super().__init__(env, _Scene(env.unwrapped))
        # These tasks report every time-out as a termination too.
        self.truncation_wins = bool(class_names(env.unwrapped) & {"FactoryEnv", "AssemblyEnv", "DisassemblyEnv"})

    def _first_observation(self, device: torch.device) -> Leaves:
        if not self._direct:
            return super()._first_observation(device)
        with forked_rng(device):
            obs = snapshot(as_groups(self._outer.reset()[0]))
        self._probe(lambda: self._compute(()), self._stateful(()))
        return obs

    def _compute(self, groups: Iterable[str]) -> Leaves:
        if self._direct:
            return snapshot(as_groups(isaac_versions.direct_observations(self.unwrapped)))
        return super()._compute(groups)

    def _stateful(self, groups: Iterable[str]) -> list[Any]:
        return (
            [getattr(self.unwrapped, "_observation_noise_model", None)] if self._direct else super()._stateful(groups)
        )

    def step(self, action: Tensor, request: Request) -> Step:
        env = self.unwrapped
        final, timeouts, resets = None, None, 0

        def before_reset() -> TensorDict | None:
            nonlocal final, timeouts, resets
            resets += 1
            if request.final_keys and resets == 1:  # A second call is a reset that someone asked for in the viewer.
                # The env has just waited for the device to find its resets, so this read costs next to nothing.
                timeouts = self.resolve_flags(env.reset_terminated, env.reset_time_outs)[1].cpu().numpy()
                if self.no_final_obs:
                    final = snapshot(as_groups(env.obs_buf))
                elif request.on_termination or timeouts.any():
                    final = self._final_obs(request.final_keys)
            if request.draw is None or resets > 1:
                return None
            return request.draw(env.reward_buf, env.reset_terminated, env.reset_time_outs, final or {})

        action = self._own_action(action)
        with self._writing(before_reset):
            is_discrete = isinstance(self.single_action_space, Discrete)
            obs, reward, terminated, truncated, extras = self._outer.step(action[:, None] if is_discrete else action)
        if request.draw and not resets and bool((terminated | truncated).any()):
            raise UsageError(
                f"{type(env).__name__} resets without _reset_idx, so it cannot take reset inputs. Drop them."
            )
        self.log.add(extras)
        return Step(as_groups(obs), reward, terminated, truncated, final, timeouts)

    def _after_write(self, env_ids: Tensor) -> None:
        """Direct tasks cache values derived from the state, which would mix two states in the first observation."""
        refresh = getattr(self.unwrapped, "_compute_intermediate_values", None)
        if refresh is not None:
            parameters = inspect.signature(refresh).parameters
            offered = {"env_ids": env_ids, "dt": self.unwrapped.physics_dt}
            refresh(**{name: value for name, value in offered.items() if name in parameters})
