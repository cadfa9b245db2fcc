"""mjlab: its adapter and its viewers."""

import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gymnasium.spaces import Box
from torch import Tensor

from isaac_collect.envs.base import Env
from isaac_collect.sims.internals import warn_if_untested
from isaac_collect.sims.scene_state import SceneState, motion_command
from isaac_collect.sims.simulator import SimulatorEnv
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.patching import replaced
from isaac_collect.utils.tensors import Key

# quantity -> where it is read, and what writes it
_ACCESS = {
    "root_pose": ("root_link_pose_w", "write_root_link_pose_to_sim"),
    "root_velocity": ("root_com_vel_w", "write_root_com_velocity_to_sim"),
    "joint_position": ("joint_pos", "write_joint_position_to_sim"),
    "joint_velocity": ("joint_vel", "write_joint_velocity_to_sim"),
}
# The arrays of a tracking task's reference clip that are saved for export
MOTION_OUTPUTS = ("joint_pos", "joint_vel", "body_pos_w", "body_quat_w", "body_lin_vel_w", "body_ang_vel_w")


class _Scene(SceneState):
    """Reads and writes the entities of an mjlab scene."""

    def widths(self) -> dict[str, dict[str, int]]:
        widths = {}
        for name, entity in self.env.scene.entities.items():
            root = {} if entity.is_fixed_base else {"root_pose": 7, "root_velocity": 6}
            joints = {}
            if entity.num_joints:
                joints = dict.fromkeys(("joint_position", "joint_velocity"), entity.num_joints)
            if root or joints:
                widths[name] = root | joints
        return widths

    def read(self, asset: str, quantity: str) -> Tensor:
        return getattr(self.env.scene[asset].data, _ACCESS[quantity][0])

    def write(self, asset: str, quantity: str, value: Tensor, env_ids: Tensor) -> None:
        getattr(self.env.scene[asset], _ACCESS[quantity][1])(value, env_ids=env_ids)


class MjlabEnv(SimulatorEnv):
    """The adapter of mjlab's manager-based env."""

    quaternions = "wxyz"
    pauses_commands = True

    def __init__(self, env: Any) -> None:
        warn_if_untested("mjlab")
        super().__init__(env, _Scene(env.unwrapped))

    def _action_space(self) -> Box:
        space = self.unwrapped.single_action_space  # of mjlab's own class
        return Box(space.low, space.high, space.shape)

    def deployment(self, actor_keys: list[Key]) -> dict[str, Any]:
        """Adds a tracking task's reference motion."""
        deployment = super().deployment(actor_keys)
        command = motion_command(self.unwrapped)
        if command is None:
            return deployment
        bodies = {"anchor_body_name": command.cfg.anchor_body_name, "body_names": ",".join(command.cfg.body_names)}
        motion = {name: getattr(command.motion, name).cpu() for name in MOTION_OUTPUTS}
        return deployment | {"motion": motion, "metadata": deployment.get("metadata", {}) | bodies}

    def _stateful_tables(self) -> tuple[str, ...]:
        return "_group_obs_term_history_buffer", "_group_obs_term_delay_buffer", "_group_obs_class_instances"

    def _step_simulator(self, action: Tensor) -> tuple:
        with replaced(self.unwrapped.cfg, "auto_reset", True):
            return self._outer.step(action)

    def _advance_to_final_obs(self) -> None:
        """Also refreshes kinematics and sensors, which mjlab does only after its resets."""
        self.unwrapped.sim.forward()
        super()._advance_to_final_obs()
        self.unwrapped.sim.sense()


def choose_viewer(wanted: bool | str) -> str:
    """Returns the viewer's name. For True it is "native" (a window) if there is a display, or "viser" (a web page)."""
    has_display = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if wanted == "native" and not has_display:
        raise UsageError("viewer=native needs a display, and there is none. Use viewer=viser, or video=<file.mp4>.")
    if isinstance(wanted, str):
        return wanted
    return "native" if has_display else "viser"


class _Playback:
    """The env that a viewer sees. The iterator from `start` acts and steps, so the viewer's policy does nothing."""

    def __init__(self, env: Env, start: Callable[[], Iterator[None]]) -> None:
        self.unwrapped = env.unwrapped
        self.num_envs = env.num_envs
        self.device = env.device
        self.cfg = env.unwrapped.cfg
        self._env = env
        self._start = start
        self.is_over = False
        self.error: Exception | None = None
        self.reset()

    def reset(self) -> None:
        self._steps = self._start()
        self.step(None)

    def get_observations(self) -> None:
        pass

    def step(self, actions: None) -> None:
        try:
            next(self._steps)
        except StopIteration:
            self.is_over = True
        except Exception as error:  # A viewer would only print it, and pause.
            self.is_over = True
            self.error = self.error or error
        self._env.make_writable()  # The viewer writes to the simulator, as when the user pushes the robot.


def watch(env: Env, kind: str, start: Callable[[], Iterator[None]]) -> None:
    """Runs the viewer `kind` until the steps of `start()` have ended, or the user has closed it."""
    viewers = importlib.import_module("mjlab.viewer")
    playback = _Playback(env, start)
    with ExitStack() as stack:
        if kind == "viser":
            # Whoever reaches the page can steer the simulator, so only this machine does.
            server = importlib.import_module("viser").ViserServer(host="127.0.0.1", label="isaac-collect")
            stack.callback(server.stop)
            viewer: Any = viewers.ViserPlayViewer(playback, lambda obs: None, viser_server=server)
        else:
            viewer = viewers.NativeMujocoViewer(playback, lambda obs: None)
            stack.enter_context(_joining_new_threads())
        is_open = viewer.is_running
        viewer.is_running = lambda: is_open() and not playback.is_over
        viewer.run()
    if playback.error:
        raise playback.error


@contextmanager
def _joining_new_threads() -> Iterator[None]:
    """Waits for the threads started within. Python can hang at exit while a viewer is still closing its window."""
    before = set(threading.enumerate())
    try:
        yield
    finally:
        for thread in set(threading.enumerate()) - before:
            thread.join(timeout=10)
