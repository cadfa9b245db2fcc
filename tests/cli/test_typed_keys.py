"""A key that is typed is used or refused, by every command."""

import csv
from pathlib import Path

import numpy as np
import pytest
from support.sims import run

import isaac_collect as ic
from isaac_collect.cli.main import main

SMALL = ["task=cartpole", "num_envs=8", "policy.hidden_dims=[4]", "num_steps_per_env=4"]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("starts.npz", state=np.random.default_rng(0).uniform(-0.1, 0.1, (20, 4)))
    np.savez("other.npz", state=np.zeros((3, 4)))


@pytest.mark.parametrize(
    ("command", "word"),
    [
        *((command, "ppo.gamma=0.5") for command in ("play", "evaluate", "collect", "export")),
        *((command, "logger=wandb") for command in ("play", "evaluate", "collect", "warmup", "profile")),
        ("play", "validation.fraction=0.5"),
        ("collect", "validation.fraction=0.5"),
        ("evaluate", "stagger=true"),
        ("evaluate", "validation.num_envs=2"),
        ("warmup", "run_dir=b"),
        ("train", "resets.floor=0.3"),
    ],
)
def test_a_key_that_a_command_does_not_read_is_refused(command, word, capsys):
    if command in ("train", "warmup", "profile"):
        words = SMALL
    else:
        run("train", *SMALL, "resets.path=starts.npz", "iterations=1", "run_dir=a")
        words = ["run=a"]
    capsys.readouterr()
    assert main([command, *words, word]) != 0
    assert word.partition("=")[0].partition(".")[0] in capsys.readouterr().err


def splits(*words):
    run("evaluate", "run=a", "out=table.csv", *words)
    return [(int(row["reset_row"]), row["split"]) for row in csv.DictReader(Path("table.csv").read_text().splitlines())]


def test_evaluate_labels_each_row_and_with_validation_keys_plays_only_those():
    trained = set()

    def note(trainer, _):
        trained.update(trainer.latest.batch["steps", "reset_row"].flatten().tolist())

    words = "resets.path=starts.npz", "validation.fraction=0.25", "env.max_episode_length=2"
    ic.train(*SMALL, *words, "iterations=3", "run_dir=a", callbacks=[note])
    assert len(trained) == 15
    assert splits() == [(row, "training" if row in trained else "validation") for row in range(20)]
    assert splits("validation.fraction=0.25") == [(row, "validation") for row in range(20) if row not in trained]
    assert splits("validation.path=other.npz") == [(row, "validation") for row in range(3)]


def test_a_run_plays_without_its_file_of_start_states():
    run("train", *SMALL, "resets.path=starts.npz", "resets.order=failures", "iterations=1", "run_dir=a")
    Path("starts.npz").unlink()
    run("play", "run=a", "episodes=2")
    run("play", "run=a", "episodes=2", "resets.path=other.npz")
