"""Shows a task while it is played. Each context yields what to call after every step, if anything."""

import importlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from isaac_collect.envs.base import Env
from isaac_collect.envs.gym_vector import GymnasiumEnv
from isaac_collect.envs.isaac_lab import IsaacLabEnv
from isaac_collect.envs.mjlab import MjlabEnv
from isaac_collect.errors import UsageError, require


@contextmanager
def filming(env: Env, video: Path) -> Iterator[Callable[[], None] | None]:
    if isinstance(env, IsaacLabEnv):  # It records by itself.
        yield None
        return
    subject = (
        env.unwrapped.envs[0] if isinstance(env, GymnasiumEnv) and hasattr(env.unwrapped, "envs") else env.unwrapped
    )
    if not hasattr(subject, "render"):
        raise UsageError("This task cannot render. Give it a render() that returns an [H, W, 3] image, or drop video=.")
    video.parent.mkdir(parents=True, exist_ok=True)
    fps = getattr(subject, "metadata", {}).get("render_fps", 30)
    require("imageio_ffmpeg", "video")
    with require("imageio", "video").get_writer(video.resolve(), fps=fps, macro_block_size=2) as writer:
        yield lambda: writer.append_data(np.asarray(subject.render()))
    print(f"The video is in {video}")


@contextmanager
def viewing(env: Env, viewer: bool) -> Iterator[Callable[[], None] | None]:
    if not viewer or isinstance(env, IsaacLabEnv | GymnasiumEnv):  # They open their own window.
        yield None
        return
    if not isinstance(env, MjlabEnv):
        raise UsageError("This task has no viewer. Drop viewer=true.")
    mujoco, sim = importlib.import_module("mujoco"), env.unwrapped.sim
    data = mujoco.MjData(sim.mj_model)
    with importlib.import_module("mujoco.viewer").launch_passive(sim.mj_model, data) as window:

        def show() -> None:
            if not window.is_running():
                raise KeyboardInterrupt
            for name in ("qpos", "qvel", "mocap_pos", "mocap_quat"):
                if getattr(data, name).size:
                    getattr(data, name)[:] = getattr(sim.data, name)[0].cpu().numpy()
            mujoco.mj_forward(sim.mj_model, data)
            window.sync()
            time.sleep(env.unwrapped.step_dt)

        yield show
