"""Films a task while it is played."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from isaac_collect.envs.base import Env
from isaac_collect.envs.gym_vector import GymnasiumEnv
from isaac_collect.envs.sims import isaac_versions
from isaac_collect.envs.sims.isaac_lab import IsaacLabEnv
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
