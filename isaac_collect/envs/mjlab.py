"""mjlab."""

from typing import Any

from gymnasium.spaces import Box
from torch import Tensor

from isaac_collect.envs.base import Request, Step
from isaac_collect.envs.scene_state import SceneState
from isaac_collect.envs.simulator import SimulatorEnv, replaced
from isaac_collect.envs.spec import as_groups
from isaac_collect.tensors import Leaves, nest, snapshot

# quantity -> where it is read, and what writes it
_ACCESS = {
    "root_pose": ("root_link_pose_w", "write_root_link_pose_to_sim"),
    "root_velocity": ("root_com_vel_w", "write_root_com_velocity_to_sim"),
    "joint_position": ("joint_pos", "write_joint_position_to_sim"),
    "joint_velocity": ("joint_vel", "write_joint_velocity_to_sim"),
}


class _Scene(SceneState):
    def widths(self) -> dict[str, dict[str, int]]:
        widths = {}
        for name, entity in self.env.scene.entities.items():
            root = {} if entity.is_fixed_base else {"root_pose": 7, "root_velocity": 6}
            joints = dict.fromkeys(("joint_position", "joint_velocity") if entity.num_joints else (), entity.num_joints)
            if root or joints:
                widths[name] = root | joints
        return widths

    def read(self, asset: str, quantity: str) -> Tensor:
        return getattr(self.env.scene[asset].data, _ACCESS[quantity][0])

    def write(self, asset: str, quantity: str, value: Tensor, env_ids: Tensor) -> None:
        getattr(self.env.scene[asset], _ACCESS[quantity][1])(value, env_ids=env_ids)


class MjlabEnv(SimulatorEnv):
    """Steps with auto-reset off, and resets the finished envs itself.

    On such a step the env computes observations twice. The first time is made a rehearsal, and the second covers all
    envs, so that history, filters and noise advance once for each env, as they do with auto-reset.
    """

    quaternions = "wxyz"

    def __init__(self, env: Any) -> None:
        super().__init__(env, _Scene(env.unwrapped))

    def _action_space(self) -> Box:
        space = self.unwrapped.single_action_space  # of mjlab's own class
        return Box(space.low, space.high, space.shape)

    def step(self, action: Tensor, request: Request) -> Step:
        env, action = self.unwrapped, self._own_action(action)
        if not request.final_keys and request.draw is None:
            with replaced(env.cfg, "auto_reset", True):
                obs, reward, terminated, truncated, extras = self._outer.step(action)
            self.log.add(extras)
            return Step(as_groups(obs), reward, terminated, truncated, None)

        manager = env.observation_manager
        compute = manager.compute
        final: Leaves | None = None
        timeouts, any_done = None, False

        def compute_or_rehearse(update_history: bool = False, env_ids: Tensor | None = None) -> Any:
            nonlocal final, timeouts, any_done
            if not update_history or not (any_done := bool(env.reset_buf.any())):
                return compute(update_history, env_ids)
            timeouts = self.resolve_flags(env.reset_terminated, env.reset_time_outs)[1].cpu().numpy()
            if self.no_final_obs:
                final = snapshot(as_groups(env.obs_buf))
            elif env.recorder_manager.active_terms:  # They read every group.
                final = self._final_obs(self.spec.obs)
            elif request.final_keys and (request.on_termination or timeouts.any()):
                final = self._final_obs(request.final_keys)
            return env.obs_buf | nest(final or {})

        with replaced(env.cfg, "auto_reset", False), replaced(manager, "compute", compute_or_rehearse):
            obs, reward, terminated, truncated, extras = self._outer.step(action)
        self.log.add(extras)
        if any_done:
            reward, terminated, truncated = reward.clone(), terminated.clone(), truncated.clone()
            ids = env.reset_buf.nonzero()[:, 0]
            inputs = request.draw(reward, terminated, truncated, final or {}) if request.draw else None
            env.recorder_manager.record_pre_reset(ids)
            with self._writing(lambda: inputs), replaced(manager, "compute", lambda *_, **__: compute(True)):
                obs, extras = env.reset(env_ids=ids)
            self.log.add(extras)
        return Step(as_groups(obs), reward, terminated, truncated, final, timeouts)
