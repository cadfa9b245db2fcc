import imageio
import numpy as np
import torch
from support import assert_same
from support.launcher import TINY, in_a_scratch_folder  # noqa: F401
from support.sims import run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.envs.builtin import Cartpole


class Filmed(Cartpole):
    def step(self, action):
        return super().step(action + torch.randn_like(action))

    def render(self):
        torch.rand(3)  # as a renderer with noise draws
        return np.full((32, 48, 3), 200, np.uint8)


def test_videos_reach_the_folder_and_the_loggers_and_change_no_number(tmp_path):
    words = *TINY, f"task={__name__}:Filmed", "iterations=5"
    run("train", *words, "run_dir=plain")
    run("train", *words, "video_interval=4", "video_length=8", "logger=[tensorboard,wandb]", "run_dir=filmed")
    assert_same(ic.load_policy("plain").state_dict(), ic.load_policy("filmed").state_dict())
    frames = {path.stem: imageio.get_reader(path).count_frames() for path in tmp_path.glob("filmed/videos/*")}
    assert frames == {"iteration_000000": 8, "iteration_000004": 6}  # The run has ended within the second.
    images = EventAccumulator("filmed/tensorboard").Reload().Images("video")
    assert [(x.step, x.encoded_image_string[:3]) for x in images] == [(2, b"GIF"), (5, b"GIF")]
    assert len(list(tmp_path.glob("filmed/wandb/offline-*/files/media/videos/*.mp4"))) == 2


def test_a_task_that_cannot_be_filmed_fails_at_the_start(tmp_path, capsys):
    assert main(["train", *TINY, "video_interval=9", "run_dir=a"]) == 2
    assert "drop video_interval=" in capsys.readouterr().err and not (tmp_path / "a/metrics.jsonl").exists()
    assert main(["train", *TINY, f"task={__name__}:Filmed", "video_interval=9", "execution=emulated"]) == 2
    assert "execution=eager" in capsys.readouterr().err
