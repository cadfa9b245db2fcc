"""mjlab's own viewers: a MuJoCo window, or a web page through Viser. They decide when the next step is taken."""

import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from isaac_collect.envs.base import Env
from isaac_collect.errors import UsageError


def choose_viewer(wanted: bool | str) -> str:
    has_display = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if wanted == "native" and not has_display:
        raise UsageError("viewer=native needs a display, and there is none. Use viewer=viser, or video=<file.mp4>.")
    return wanted if isinstance(wanted, str) else "native" if has_display else "viser"


class _Playback:
    """The env that a viewer sees. Our own loop acts and steps, so the viewer's policy has nothing to do."""

    def __init__(self, env: Env, start: Callable[[], Iterator[None]]) -> None:
        self.unwrapped = env.unwrapped
        self.num_envs = env.num_envs
        self.device = env.device
        self.cfg = env.unwrapped.cfg
        self._env, self._start = env, start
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
            self.is_over, self.error = True, self.error or error
        self._env.hand_back()  # The viewer writes to the simulator, as when the user pushes the robot.


def watch(env: Env, kind: str, start: Callable[[], Iterator[None]]) -> None:
    """Returns when the steps that `start()` gives have ended, or the user has closed the viewer."""
    viewers, playback = importlib.import_module("mjlab.viewer"), _Playback(env, start)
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
    """Python can hang at exit while the viewer's thread is still closing its window."""
    before = set(threading.enumerate())
    try:
        yield
    finally:
        for thread in set(threading.enumerate()) - before:
            thread.join(timeout=10)
