"""The adapters of Isaac Lab's envs: manager-based, direct and Warp.

A direct env computes its observations, rewards and resets in its own methods, and a Warp env in Warp kernels.
"""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from gymnasium.spaces import Discrete
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.envs.base import as_groups
from isaac_collect.sims import isaac_versions
from isaac_collect.sims.internals import internal, warn_if_untested
from isaac_collect.sims.scene_state import SceneState
from isaac_collect.sims.simulator import SimulatorEnv
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.imports import class_names
from isaac_collect.utils.tensors import Leaves, snapshot

# quantity -> the attribute of `asset.data` that it is read from
_DATA = {
    "root_pose": "root_link_pose_w",
    "root_velocity": "root_com_vel_w",
    "joint_position": "joint_pos",
    "joint_velocity": "joint_vel",
}


class _Scene(SceneState):
    """Reads and writes the articulations and rigid objects of an Isaac Lab scene."""

    def widths(self) -> dict[str, dict[str, int]]:
        # A pose is a position and a quaternion. A velocity is linear, and then angular.
        root = {"root_pose": 7, "root_velocity": 6}
        scene = self.env.scene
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
    """The adapter of Isaac Lab's manager-based and direct envs."""

    def __init__(self, env: Any) -> None:
        warn_if_untested("isaaclab")
        self._direct = "DirectRLEnv" in class_names(env.unwrapped)
        self.resets_terms_in_python = not self._direct
        self.quaternions = isaac_versions.quaternion_order()
        super().__init__(env, _Scene(env.unwrapped))
        # These tasks report every time-out as a termination too.
        self.truncation_wins = bool(class_names(env.unwrapped) & {"FactoryEnv", "AssemblyEnv", "DisassemblyEnv"})

    def _first_observation(self, device: torch.device) -> Leaves:
        if not self._direct:
            return super()._first_observation(device)
        obs = self._reset_and_observe(device)
        self._probe_side_effects(lambda: self._compute_obs(()), self._stateful_objects(()))
        return obs

    def _compute_obs(self, groups: Iterable[str]) -> Leaves:
        if self._direct:
            return snapshot(as_groups(isaac_versions.direct_observations(self.unwrapped)))
        return super()._compute_obs(groups)

    def _stateful_objects(self, groups: Iterable[str]) -> list[Any]:
        if not self._direct:
            return super()._stateful_objects(groups)
        if self.unwrapped.cfg.observation_noise_model:
            return [internal(self.unwrapped, "_observation_noise_model")]
        return []

    def _stateful_tables(self) -> tuple[str, ...]:
        delays = () if isaac_versions.is_version_2() else ("_group_obs_term_delay_buffer",)
        return "_group_obs_term_history_buffer", *delays

    def _step_simulator(self, action: Tensor) -> tuple:
        if isinstance(self.single_action_space, Discrete):
            action = action[:, None]
        return self._outer.step(action)

    def check_nothing_ended(self, terminated: Tensor, truncated: Tensor) -> None:
        if self._direct and bool((terminated | truncated).any()):
            raise UsageError(
                f"{type(self.unwrapped).__name__} resets without _reset_idx, so it cannot take reset inputs. Drop them."
            )

    def renderer(self) -> Callable[[], Any]:
        return partial(isaac_versions.frame, self.unwrapped)

    def _after_write(self, env_ids: Tensor) -> None:
        """Refreshes what a direct task caches of the state, or the first observation would mix two states."""
        refresh = getattr(self.unwrapped, "_compute_intermediate_values", None)
        if refresh is not None:
            parameters = inspect.signature(refresh).parameters
            offered = {"env_ids": env_ids, "dt": self.unwrapped.physics_dt}
            refresh(**{name: value for name, value in offered.items() if name in parameters})


class IsaacWarpEnv(IsaacLabEnv):
    """The adapter of Isaac Lab's Warp envs.

    Their observation code runs in Warp's graphs, on state that `SideEffectGuard` cannot restore.
    """

    no_final_obs = "Isaac Lab's Warp envs give no final observation."

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.resets_terms_in_python = False
        self.log.always_new = self._direct  # Its kernels write the log's tensors, unseen by torch.

    def _first_observation(self, device: torch.device) -> Leaves:
        return self._reset_and_observe(device)

    def reward_term_names(self) -> list[str]:
        return []  # Its kernels keep no term's reward for a single step.

    def _needs_hook(self, final_keys: tuple, draws: bool) -> bool:
        return not self._direct and super()._needs_hook(final_keys, draws)

    def check_inputs(self, example: TensorDict | None) -> None:
        if self._direct:
            raise UsageError(
                f"{type(self.unwrapped).__name__} resets inside a Warp graph, so it cannot take reset inputs. "
                "Use the task's torch form (sim.frontend=torch), or drop them."
            )
        super().check_inputs(example)
