"""Run deterministic episodes, and print their statistics."""

from pathlib import Path

from isaac_collect.cli.commands.of_a_run import OVERRIDES, RUN_KEYS, config_of, open_run
from isaac_collect.cli.layers import Given
from isaac_collect.errors import check_choice
from isaac_collect.training.playback import play

KEYS = f"""{RUN_KEYS}\
  episodes=32  # 1 with a video or a window. Viser plays until Ctrl-C
  video=<file.mp4>
  viewer=false  # true. On mjlab also native or viser; true is Viser where there is no display
{OVERRIDES}"""


def run(given: Given) -> None:
    folder, checkpoint = open_run(given)
    video, viewer, episodes = given.take("video"), given.take("viewer", False), given.take("episodes")
    check_choice("viewer", viewer, (False, True, "native", "viser"))
    if str(video).lower() in ("true", "false"):
        video = folder.path / "play.mp4" if str(video).lower() == "true" else None
    config = config_of(folder, given, {"num_envs": 1 if video or viewer else 32})
    play(config, checkpoint, episodes, Path(video).expanduser() if video else None, viewer)
