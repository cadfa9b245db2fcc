"""Run deterministic episodes, and print their statistics."""

import logging
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from isaac_collect.cli.scoring import starts_note
from isaac_collect.cli.settings import OVERRIDES_HELP, RUN_HELP, config_of, open_run
from isaac_collect.collect.episodes import Episodes
from isaac_collect.envs.base import Env
from isaac_collect.envs.gym_vector import GymnasiumEnv
from isaac_collect.resets.inputs import read_for_env
from isaac_collect.run.assembly import open_task
from isaac_collect.run.checkpoints import Checkpoint, env_state, policy_from
from isaac_collect.run.config.omega import literal
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.config.schema import TrainConfig
from isaac_collect.run.config.sections import ResetsConfig, ValidationConfig
from isaac_collect.run.folder import RunFolder
from isaac_collect.run.video import filming
from isaac_collect.score.summary import summary
from isaac_collect.sims.isaac_lab import IsaacLabEnv
from isaac_collect.sims.mjlab import MjlabEnv, choose_viewer, watch
from isaac_collect.utils.errors import UsageError, check_choice, check_count
from isaac_collect.utils.imports import require
from isaac_collect.utils.ranks import join_ranks
from isaac_collect.utils.settings import defaults_of

KEYS = f"""{RUN_HELP}\
  episodes=32  # 1 with a video or a window. Viser plays until Ctrl-C
  row=<number>  # play only this row of the start states, as evaluate's reset_row numbers them
  video=<file.mp4>
  viewer=false  # true. On mjlab also native or viser; true is Viser where there is no display
{OVERRIDES_HELP}"""
_VIDEO_SUFFIXES = (".mp4", ".mkv", ".mov", ".avi")

log = logging.getLogger("isaac_collect")


def run(overrides: Overrides) -> None:
    folder, checkpoint = open_run(overrides)
    video = overrides.take("video")
    viewer = overrides.take("viewer", False)
    episodes = overrides.take("episodes")
    row = overrides.take("row")
    if row is not None and "path" in overrides.get("validation", {}):  # Each file numbers its rows from 0.
        overrides.set_typed("resets.path", literal(overrides.get("validation")["path"]))
        overrides.drop("validation.path")
    check_choice("viewer", viewer, (False, True, "native", "viser"))
    if str(video).lower() == "true":
        video = folder.path / "play.mp4"
    elif str(video).lower() == "false":
        video = None
    defaults = {"num_envs": 1 if video or viewer else 32, "resets": _resets_to_play(folder, overrides)}
    config = replace(
        config_of("play", folder, overrides, defaults), reward_groups={}
    )  # No reward groups, since the task's config for play may lack one of their terms.
    if row is not None:
        check_count("row", row, least=0)
        config = replace(config, validation=ValidationConfig())  # A held-out row can be played too.
        episodes = episodes or 1
        print(f"Row {row} of {config.resets.path}")
    video = Path(video).expanduser() if video else None
    play(config, checkpoint, episodes, video, viewer, overrides.get("env", {}), row)


def _resets_to_play(folder: RunFolder, overrides: Overrides) -> dict[str, Any]:
    """Returns play's defaults for `resets`. A run whose file is not on this machine still plays."""
    paths = folder.read_config()["resets"]["path"] or []
    if "path" in overrides.get("resets", {}):  # Another file may lack the run's column of sampling weights.
        return {"order": "shuffle", "weights": None, "success": None}
    if isinstance(paths, str):
        paths = [paths]
    missing = [path for path in paths if not Path(path).exists()]
    if missing:
        log.warning("The run's start states are not in %s, so the task's own starts are played.", missing[0])
        return defaults_of(ResetsConfig)
    return {}


def play(
    config: TrainConfig,
    checkpoint: Checkpoint,
    count: int | None,
    video: Path | None,
    viewer: bool | str,
    typed_env: dict[str, Any],
    row: int | None = None,
) -> None:
    """Plays `count` episodes, in a viewer or to a video if asked. `typed_env` holds the user's `env.*` settings."""
    if count is not None:
        check_count("episodes", count)
    if video:
        check_video(video, bool(viewer))
    if row is not None and config.resets.path is None:
        raise UsageError("row= picks one of the start states. Add resets.path=<file>.")
    with (
        join_ranks(config.env_device) as ranks,
        open_task(config, ranks, play=True, video=bool(video), viewer=bool(viewer), typed_env=typed_env) as (
            env,
            dataset,
        ),
    ):
        print(starts_note(config, env))
        mjlab_viewer = _mjlab_viewer(env, viewer)
        count = count or _default_episodes(mjlab_viewer, is_watched=bool(video or viewer))
        if isinstance(env, IsaacLabEnv | MjlabEnv):  # The task's config for play sets the curriculum's stage.
            env.load_wrappers(env_state(checkpoint))
        else:
            env.load_curriculum(env_state(checkpoint))
        table = None if dataset is None else read_for_env(dataset, _rows_to_play(len(dataset), row), env)
        # Episode number i starts from row i, and the rows repeat when they run out.
        inputs_of = None if table is None else lambda numbers: table.rows(numbers % len(table))
        episodes = Episodes(env, policy_from(checkpoint, env.device), count, inputs_of, nonfinite=config.nonfinite)
        if mjlab_viewer:
            watch(env, mjlab_viewer, episodes.steps)
        else:
            with filming(env, video) if video else nullcontext(lambda: None) as film:
                for _ in episodes.steps():
                    film()
    if video:
        print(f"The video is in {video}")
    print(summary(episodes.records()) if episodes.finished else "No episode has ended.")


def _rows_to_play(count: int, row: int | None) -> torch.Tensor:
    if row is None:
        return torch.arange(count)
    if row >= count:
        raise UsageError(f"There is no row {row}. The start states have rows 0 to {count - 1}.")
    return torch.tensor([row])


def _mjlab_viewer(env: Env, viewer: bool | str) -> str | None:
    """Returns which of mjlab's viewers to open. Isaac Lab and Gymnasium open their windows themselves."""
    if not viewer or (viewer is True and isinstance(env, IsaacLabEnv | GymnasiumEnv)):
        return None
    if not isinstance(env, MjlabEnv):
        raise UsageError(f"This task has no viewer of that kind. Drop viewer={str(viewer).lower()}.")
    return choose_viewer(viewer)


def _default_episodes(mjlab_viewer: str | None, is_watched: bool) -> int:
    if mjlab_viewer == "viser":  # A web page takes a while to open, so it plays until it is stopped.
        return sys.maxsize
    return 1 if is_watched else 32


def check_video(video: Path, viewer: bool) -> None:
    """Refuses a video that cannot be written, before a simulator takes its time to start."""
    if viewer:
        raise UsageError("video= and viewer=true do not go together. Drop one of the two.")
    if video.suffix.lower() not in _VIDEO_SUFFIXES:
        raise UsageError(f"video={video} does not name a video file. End it in one of {', '.join(_VIDEO_SUFFIXES)}.")
    if video.exists():
        raise UsageError(f"{video} exists. Remove it, or pick another video=.")
    require("imageio_ffmpeg", "video")
