"""Shows a task while it is played. Each context yields what to call after every step, if anything."""

import importlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from isaac_collect.envs.base import Env
from isaac_collect.envs.gym_vector import GymnasiumEnv
from isaac_collect.envs.sims import isaac_versions
from isaac_collect.envs.sims.isaac_lab import IsaacLabEnv
from isaac_collect.envs.sims.mjlab import MjlabEnv
from isaac_collect.errors import UsageError, require

_VIDEO_SUFFIXES = (".mp4", ".mkv", ".mov", ".avi")


def check_video(video: Path, viewer: bool) -> None:
    """Before a simulator takes its time to start."""
    if viewer:
        raise UsageError("video= and viewer=true do not go together. Drop one of the two.")
    if video.suffix.lower() not in _VIDEO_SUFFIXES:
        raise UsageError(f"video={video} does not name a video file. End it in one of {', '.join(_VIDEO_SUFFIXES)}.")
    if video.exists():
        raise UsageError(f"{video} exists. Remove it, or pick another video=.")
    require("imageio_ffmpeg", "video")


@contextmanager
def filming(env: Env, video: Path) -> Iterator[Callable[[], None]]:
    subject = (
        env.unwrapped.envs[0] if isinstance(env, GymnasiumEnv) and hasattr(env.unwrapped, "envs") else env.unwrapped
    )
    if not hasattr(subject, "render"):
        raise UsageError("This task cannot render. Give it a render() that returns an [H, W, 3] image, or drop video=.")
    render = partial(isaac_versions.frame, subject) if isinstance(env, IsaacLabEnv) else subject.render
    video.parent.mkdir(parents=True, exist_ok=True)
    fps = getattr(subject, "metadata", {}).get("render_fps") or 1 / getattr(subject, "step_dt", 1 / 30)
    with require("imageio", "video").get_writer(video.resolve(), fps=fps, macro_block_size=2) as writer:
        yield lambda: writer.append_data(np.asarray(render()))
    print(f"The video is in {video}")


@contextmanager
def viewing(env: Env, viewer: bool) -> Iterator[Callable[[], None] | None]:
    if not viewer or isinstance(env, IsaacLabEnv | GymnasiumEnv):  # They open their own window.
        yield None
        return
    if not isinstance(env, MjlabEnv):
        raise UsageError("This task has no viewer. Drop viewer=true.")
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        raise UsageError("viewer=true needs a display, and there is none. Use video=<file.mp4>.")
    mujoco, sim = importlib.import_module("mujoco"), env.unwrapped.sim
    data = mujoco.MjData(sim.mj_model)
    with _window(sim.mj_model, data) as window:
        _aim(window.cam, env.unwrapped, mujoco)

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


@contextmanager
def _window(model: Any, data: Any) -> Iterator[Any]:
    before = set(threading.enumerate())
    window = importlib.import_module("mujoco.viewer").launch_passive(model, data)
    started = set(threading.enumerate()) - before
    try:
        yield window
    finally:
        window.close()
        for thread in started:  # Python can hang at exit while the viewer's thread is still closing its window.
            thread.join(timeout=10)


def _aim(camera: Any, env: Any, mujoco: Any) -> None:
    """Place the camera as the task's viewer config says, and follow the entity that it names, or the first."""
    config = env.cfg.viewer
    camera.distance, camera.elevation, camera.azimuth = config.distance, config.elevation, config.azimuth
    camera.lookat[:] = config.lookat
    if config.origin_type.name != "WORLD" and env.scene.entities:
        entity = env.scene[config.entity_name or next(iter(env.scene.entities))]
        body = entity.body_names.index(config.body_name) if config.body_name else 0
        camera.type, camera.trackbodyid = mujoco.mjtCamera.mjCAMERA_TRACKING, int(entity.indexing.body_ids[body])
