"""Films an env: for `play`, and for `video_interval` while a run trains."""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from isaac_collect.envs.base import Env
from isaac_collect.run.trainer import Callback, Metrics, Trainer
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.imports import require
from isaac_collect.utils.patching import hooked
from isaac_collect.utils.rng import global_streams, load_global_streams

_CANNOT_RENDER = "This task cannot render. Give it a render() that returns an [H, W, 3] image, or drop {}=."
_GIF_WIDTH = 320
_GIF_FRAMES = 100


def frame_of(env: Env, setting: str) -> np.ndarray:
    """Returns the env's present image [H, W, 3]. `setting` is the one that asks for it, for an error."""
    streams = global_streams(env.device)  # Filming must not change a run.
    render = env.renderer()
    try:
        image = render and render()
    except UsageError:
        raise
    except Exception as error:  # Each of OpenGL's back ends has errors of its own.
        raise UsageError(f"Rendering has failed ({error!r}). On Linux it needs EGL. Or drop {setting}=.") from error
    load_global_streams(streams, env.device)
    if image is None:
        raise UsageError(_CANNOT_RENDER.format(setting))
    return np.asarray(image)


@contextmanager
def filming(env: Env, video: Path, setting: str = "video") -> Iterator[Callable[[], None]]:
    """Opens the video, and yields a function that adds the env's present frame to it."""
    subject = env.filmed_env()
    video.parent.mkdir(parents=True, exist_ok=True)
    fps = getattr(subject, "metadata", {}).get("render_fps") or 1 / getattr(subject, "step_dt", 1 / 30)
    # imageio resizes frames to a multiple of `macro_block_size`, by default 16. Even sizes are enough.
    with require("imageio", "video").get_writer(video.resolve(), fps=fps, macro_block_size=2) as writer:
        yield lambda: writer.append_data(frame_of(env, setting))


def as_gif(video: Path) -> tuple[bytes, tuple[int, int]]:
    """Returns a small animation of a video, with its width and height. TensorBoard shows no other kind."""
    from PIL import Image

    with require("imageio", "video").get_reader(video.resolve()) as reader:
        stride = -(-reader.count_frames() // _GIF_FRAMES)
        milliseconds = 1000 * stride / reader.get_meta_data()["fps"]
        images = []
        for frame in (frame for number, frame in enumerate(reader) if number % stride == 0):
            images.append(Image.fromarray(frame))
            images[-1].thumbnail((_GIF_WIDTH, _GIF_WIDTH))
    gif = io.BytesIO()
    images[0].save(gif, "GIF", save_all=True, append_images=images[1:], duration=milliseconds, loop=0)
    return gif.getvalue(), images[0].size


class Filmer(Callback):
    """Films `video_length` steps of the training envs, from every `video_interval`th iteration on.

    It films the first one too, also after a resume, so that a run that cannot be filmed fails on its first step.
    `publish` is called with each finished video, and the iteration in which it has ended.
    """

    reads_metrics = False

    def __init__(self, folder: Path, publish: Callable[[Path, int], None]) -> None:
        self._folder = folder / "videos"
        self._publish = publish
        self._open = ExitStack()
        self._path: Path | None = None  # of the video that is being made
        self._frames = 0
        self._is_first = True

    @staticmethod
    def check(trainer: Trainer) -> None:
        """Refuses what is known beforehand to give no video."""
        if trainer.collector.executor.captures and trainer.env.capturable:
            raise UsageError(
                "This task's steps run within a graph, unseen. Set execution=eager, or drop video_interval=."
            )
        if trainer.env.renderer() is None:
            raise UsageError(_CANNOT_RENDER.format("video_interval"))

    def before_iteration(self, trainer: Trainer) -> None:
        is_due = self._is_first or trainer.iteration % (trainer.config.video_interval or 1) == 0
        self._is_first = False
        if is_due and self._path is None:
            self._path = self._folder / f"iteration_{trainer.iteration:06d}.mp4"
            self._frames = 0
            film = self._open.enter_context(filming(trainer.env, self._path, "video_interval"))
            self._open.enter_context(
                hooked(trainer.env, "step", partial(self._step, film, trainer.config.video_length))
            )

    def _step(self, film: Callable[[], None], length: int, step: Callable[..., Any], *args: Any) -> Any:
        result = step(*args)
        if self._frames < length:
            film()
            self._frames += 1
        return result

    def after_iteration(self, trainer: Trainer, metrics: Metrics) -> None:
        if self._frames >= trainer.config.video_length or trainer.iteration == trainer.config.iterations:
            self.on_end(trainer, None)

    def on_end(self, trainer: Trainer, error: BaseException | None) -> None:
        self._open.close()
        if self._path and self._frames and error is None:
            self._publish(self._path, trainer.iteration)
        self._path = None
