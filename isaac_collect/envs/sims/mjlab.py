"""mjlab."""

from contextlib import ExitStack
from typing import Any

from gymnasium.spaces import Box
from torch import Tensor

from isaac_collect.envs.sims.internals import internal, replaced, warn_if_untested
from isaac_collect.envs.sims.motion import count_late_failures
from isaac_collect.envs.sims.scene_state import SceneState
from isaac_collect.envs.sims.simulator import SimulatorEnv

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
    quaternions = "wxyz"

    def __init__(self, env: Any) -> None:
        warn_if_untested("mjlab")
        super().__init__(env, _Scene(env.unwrapped))

    def _action_space(self) -> Box:
        space = self.unwrapped.single_action_space  # of mjlab's own class
        return Box(space.low, space.high, space.shape)

    def _stateful_tables(self) -> tuple[str, ...]:
        return "_group_obs_term_history_buffer", "_group_obs_term_delay_buffer", "_group_obs_class_instances"

    def _step_simulator(self, action: Tensor) -> tuple:
        with replaced(self.unwrapped.cfg, "auto_reset", True):
            return self._outer.step(action)

    def _before_final_obs(self, env_ids: Tensor, hooks: ExitStack) -> None:
        """mjlab refreshes kinematics, commands and sensors only after its resets, so that is done here once before."""
        env, commands = self.unwrapped, self.unwrapped.command_manager
        env.sim.forward()
        with ExitStack() as unmeasured:  # The step's own update, below, counts the commands' metrics.
            for name in commands.active_terms:
                internal(term := commands.get_term(name), "_update_metrics")
                unmeasured.enter_context(replaced(term, "_update_metrics", lambda: None))
            commands.compute(dt=env.step_dt)
        env.sim.sense()
        # The other envs' commands have now advanced. What is left for the step is what a reset of these envs does.
        compute = commands.compute
        hooks.enter_context(replaced(commands, "compute", lambda dt: compute(dt=0.0, env_ids=env_ids)))
        hooks.callback(count_late_failures, env)
