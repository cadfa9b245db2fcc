"""Isaac Lab, manager-based and direct."""

import inspect
from collections.abc import Iterable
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

_DATA = {
    "root_pose": "root_link_pose_w",
    "root_velocity": "root_com_vel_w",
    "joint_position": "joint_pos",
    "joint_velocity": "joint_vel",
}


class _Scene(SceneState):
    def widths(self) -> dict[str, dict[str, int]]:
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
        obs = self._observation_of_a_reset(device)
        self._probe(lambda: self._compute(()), self._stateful(()))
        return obs

    def _compute(self, groups: Iterable[str]) -> Leaves:
        if self._direct:
            return snapshot(as_groups(isaac_versions.direct_observations(self.unwrapped)))
        return super()._compute(groups)

    def _stateful(self, groups: Iterable[str]) -> list[Any]:
        if not self._direct:
            return super()._stateful(groups)
        if self.unwrapped.cfg.observation_noise_model:
            return [internal(self.unwrapped, "_observation_noise_model")]
        return []

    def _stateful_tables(self) -> tuple[str, ...]:
        delays = () if isaac_versions.is_version_2() else ("_group_obs_term_delay_buffer",)
        return "_group_obs_term_history_buffer", *delays

    def _step_simulator(self, action: Tensor) -> tuple:
        return self._outer.step(action[:, None] if isinstance(self.single_action_space, Discrete) else action)

    def check_nothing_ended(self, terminated: Tensor, truncated: Tensor) -> None:
        if self._direct and bool((terminated | truncated).any()):
            raise UsageError(
                f"{type(self.unwrapped).__name__} resets without _reset_idx, so it cannot take reset inputs. Drop them."
            )

    def _after_write(self, env_ids: Tensor) -> None:
        """Direct tasks cache values derived from the state, which would mix two states in the first observation."""
        refresh = getattr(self.unwrapped, "_compute_intermediate_values", None)
        if refresh is not None:
            parameters = inspect.signature(refresh).parameters
            offered = {"env_ids": env_ids, "dt": self.unwrapped.physics_dt}
            refresh(**{name: value for name, value in offered.items() if name in parameters})


class IsaacWarpEnv(IsaacLabEnv):
    """Their observation code runs in Warp's own graphs, on state that no rehearsal reaches."""

    no_final_obs = "Isaac Lab's Warp envs give no final observation."

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.resets_terms_in_python = False
        self.log.always_new = self._direct  # Its kernels write the log's tensors, unseen by torch.

    def _first_observation(self, device: torch.device) -> Leaves:
        return self._observation_of_a_reset(device)

    def _needs_hook(self, final_keys: tuple, draws: bool) -> bool:
        return not self._direct and super()._needs_hook(final_keys, draws)

    def check_inputs(self, example: TensorDict | None) -> None:
        if self._direct:
            raise UsageError(
                f"{type(self.unwrapped).__name__} resets inside a Warp graph, so it cannot take reset inputs. "
                "Use the task's torch form (sim.frontend=torch), or drop them."
            )
        super().check_inputs(example)
