"""Everything in which Isaac Lab 2.3 and 3.0 differ. The 2.3 branches have run only with Isaac Sim stubbed."""

import argparse
import atexit
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import Tensor

from isaac_collect.utils.errors import UsageError, check_choice
from isaac_collect.utils.process import close_last, exit_status, flush_output, track_exit_status

_legacy_apps: list[Any] = []  # 2.3's Isaac Sim app, once it has been started


@cache
def is_version_2() -> bool:
    """True for Isaac Lab 2.3, which lacks `launch_simulation`.

    Version numbers do not tell: a source install of 2.3 calls itself 0.5x.
    """
    return not hasattr(importlib.import_module("isaaclab.app"), "launch_simulation")


def quaternion_order() -> str:
    return "wxyz" if is_version_2() else "xyzw"


def direct_observations(env: Any) -> Any:
    """Computes the observation as `DirectRLEnv.step` does."""
    if not is_version_2():
        return env._compute_observations()
    obs = env._get_observations()
    if env.cfg.observation_noise_model:
        obs["policy"] = env._observation_noise_model(obs["policy"])
    return obs


def read(asset: Any, name: str) -> Tensor:
    value = getattr(asset.data, name)
    return value if is_version_2() else value.torch


def write(asset: Any, quantity: str, value: Tensor, env_ids: Tensor) -> None:
    """Writes an asset's root_pose, root_velocity, joint_position or joint_velocity in the envs `env_ids`."""
    if is_version_2():
        getattr(asset, f"write_{quantity}_to_sim")(value, env_ids=env_ids)
        if quantity.startswith("root"):  # The write leaves these as they were computed for the old state.
            # A timestamp in the past makes Isaac Lab compute a cached value anew.
            asset.data._root_com_pose_w.timestamp = asset.data._root_link_vel_w.timestamp = -1.0
    else:
        arguments = {quantity.removeprefix("joint_"): value, "env_ids": env_ids.int()}
        getattr(asset, f"write_{quantity}_to_sim_index")(**arguments)


def register_tasks(options: dict[str, Any]) -> None:
    """Imports Isaac Lab's tasks. In 2.3 that needs a running Isaac Sim, which then lives as long as the process."""
    if is_version_2() and not _legacy_apps:
        from isaaclab.app import AppLauncher  # The wheel's `isaaclab.app` is empty. Only this form finds the class.

        with _as_local_rank(options):
            _legacy_apps.append(AppLauncher({"headless": True, **options}).app)
        atexit.register(_close_legacy_app)
    importlib.import_module("isaaclab_tasks")


def _close_legacy_app() -> None:
    """Closes 2.3's Isaac Sim. Its `close` ends the process with status 0, so after a failure this exits first."""
    flush_output()
    status = exit_status()
    if status:
        os._exit(status)
    _legacy_apps[0].close()


@contextmanager
def _as_local_rank(options: dict[str, Any]) -> Iterator[None]:
    """Sets LOCAL_RANK to the index of `device` while a launcher starts.

    With `distributed`, a launcher ignores `device` and takes the GPU of LOCAL_RANK, visible or not.
    """
    before = os.environ.get("LOCAL_RANK")
    if before is None or not options.get("distributed"):
        yield
        return
    os.environ["LOCAL_RANK"] = options["device"].partition(":")[2] or before
    try:
        yield
    finally:
        os.environ["LOCAL_RANK"] = before


def load_configs(task: str, agent: str | None, presets: list[str], play: bool) -> tuple[Any, Any]:
    """Returns the task's env config, and its agent config if `agent` names one."""
    utils = importlib.import_module("isaaclab_tasks.utils")
    if not is_version_2():
        return utils.resolve_task_config(task, agent, play_mode=play, overrides=presets)
    if presets:
        raise UsageError("Isaac Lab 2.3 has no presets. Drop presets=, or upgrade to 3.0.")
    play_task = task.removesuffix("-v0") + "-Play-v0"
    has_play_task = play and play_task in importlib.import_module("gymnasium").registry
    env_cfg = utils.load_cfg_from_registry(play_task if has_play_task else task, "env_cfg_entry_point")
    if not agent:
        return env_cfg, agent
    return env_cfg, utils.load_cfg_from_registry(task, agent)


def check_no_env_is_open() -> None:
    context = getattr(sys.modules.get("isaaclab.sim.simulation_context"), "SimulationContext", None)
    if context is not None and isinstance(getattr(context, "_instance", None), context):
        raise UsageError(
            "Isaac Lab allows one env in a process, and one is open. Close it first, use it for both jobs, as "
            "ic.evaluate can, or start another process."
        )


@contextmanager
def launched(env_cfg: Any, options: dict[str, Any]) -> Iterator[None]:
    """Starts 3.0's launcher, and leaves it to `close_last` to close. On 2.3, `register_tasks` has started it."""
    with track_exit_status():
        if not is_version_2():
            launcher = importlib.import_module("isaaclab.app").launch_simulation(env_cfg, options)
            with _as_local_rank(options):
                launcher.__enter__()
            close_last(lambda status: launcher.__exit__(SystemExit, SystemExit(status), None))
        yield


def with_display(options: dict[str, Any], viewer: bool, video: bool) -> dict[str, Any]:
    """Returns the launcher's options, with a visualizer if a window or a video needs one."""
    if is_version_2():
        if viewer or video:
            raise UsageError("On Isaac Lab 2.3, open the viewer with sim.headless=false. Video needs 3.0.")
        return options
    options = dict(options)
    wants_window = not options.pop("headless", True)  # 3.0 is headless unless a visualizer is named
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module("isaaclab.app").add_launcher_args(parser)
    known = sorted(
        {
            *vars(parser.parse_args([])),
            "headless",
            "distributed",
            "physics",
            "renderer",
            "enable_cameras",
            "require_kit",
        }
    )
    for name in options:  # The launcher would ignore a typo.
        check_choice("key", f"sim.{name}", (f"sim.{option}" for option in known))
    if viewer or video or wants_window:
        options.setdefault("visualizer", ["newton"])
    if isinstance(options.get("visualizer"), str):
        options["visualizer"] = [options["visualizer"]]
    return options


def frame(env: Any) -> Any:
    """Returns an image [H, W, 3] from the first visualizer that gives one."""
    for visualizer in env.sim.visualizers:
        if hasattr(visualizer, "render_rgb_array") and (image := visualizer.render_rgb_array()) is not None:
            return image
    raise UsageError("No visualizer of this task gives images. Set sim.visualizer=newton, or drop video=.")
