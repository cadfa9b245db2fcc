"""Small runs of the launcher, in a scratch folder."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from isaac_collect.run.folder import RunFolder
from isaac_collect.run.trainer import Trainer

TINY = (
    "num_envs=8",
    "num_steps_per_env=6",
    "policy.hidden_dims=[8]",
    "policy.rnn_hidden_dim=6",
    "ppo.num_learning_epochs=1",
    "env.max_episode_length=7",
    "device=cpu",
)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("starts.npz", state=np.random.default_rng(0).uniform(-0.2, 0.2, (30, 4)))


def start(*words, **options):
    return subprocess.Popen(
        [sys.executable, "-m", "isaac_collect", "train", *words], stderr=subprocess.PIPE, text=True, **options
    )


def wait_for(process, folder, iteration):
    while not RunFolder(folder).metrics_path.exists() or len(RunFolder(folder).metrics()) < iteration:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def before_iteration(monkeypatch, number, action):
    original = Trainer.run_iteration

    def run_iteration(trainer):
        if trainer.iteration + 1 == number:
            action(trainer)
        return original(trainer)

    monkeypatch.setattr(Trainer, "run_iteration", run_iteration)


def saved(folder):
    return sorted(int(path.stem[-6:]) for path in Path(folder).glob("checkpoints/iteration_*.pt"))
