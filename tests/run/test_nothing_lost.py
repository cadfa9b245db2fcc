"""Going back, a full disk, a kill and too little memory lose no work, and block no command."""

import json
import os
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from support.launcher import TINY, before_iteration, in_a_scratch_folder, saved  # noqa: F401
from support.sims import metrics, run

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.run.folder import RunFolder


@contextmanager
def files_of_at_most(size):
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


class Rising(ic.envs.builtin.Cartpole):
    """Its reward grows with each step that it has taken."""

    capturable = False

    def __init__(self, num_envs, device, max_episode_length):
        super().__init__(num_envs, device, max_episode_length=3)
        self.calls = 0

    def step(self, action):
        self.calls += 1
        reward, fallen = super().step(action)
        return self.calls * reward, fallen


def test_going_back_keeps_the_best_weights_and_each_try_that_was_set_aside():
    run(
        "train",
        *TINY,
        "task=test_nothing_lost:Rising",
        "iterations=4",
        "save_interval=1",
        "keep_checkpoints=all",
        "run_dir=a",
    )
    best = Path("a/checkpoints/best.pt").read_bytes()
    second = Path("a/checkpoints/iteration_000002.pt").read_bytes()
    for gamma in (0.5, 0.6):
        run("train", "resume=a", "checkpoint=1", "iterations=2", f"ppo.gamma={gamma}")
    assert Path("a/checkpoints/best.pt").read_bytes() == best
    set_aside = [path.read_bytes() for path in Path("a/checkpoints").glob("iteration_000002*.dropped")]
    assert len(set(set_aside)) == 2
    assert second in set_aside
    run("train", "resume=a", "iterations=5")
    assert ic.load_policy("a", "best").version == 5


def test_a_signal_does_not_wait_for_the_next_line_of_metrics(monkeypatch):
    previous = signal.signal(signal.SIGUSR1, lambda *_: None)
    before_iteration(monkeypatch, 2, lambda _: os.kill(os.getpid(), signal.SIGUSR1))
    run("train", *TINY, "iterations=99", "log_interval=50", "run_dir=a")
    signal.signal(signal.SIGUSR1, previous)
    assert saved("a") == [2]


@pytest.mark.parametrize("words", [[], ["resume=auto"]])
def test_after_a_first_save_that_failed_the_same_command_finishes(words, capsys):
    command = ["train", "num_envs=8", "iterations=2", "run_dir=a", *words]
    with files_of_at_most(12_000):
        assert main(command) == 1
    assert "Free some room" in capsys.readouterr().err
    assert main(command) == 0
    assert [line["iteration"] for line in metrics(Path("a"))] == [1, 2]


def test_after_a_full_disk_the_same_collect_finishes_and_finished_data_is_not_overwritten(capsys):
    run("train", *TINY, "iterations=1", "run_dir=a")
    command = ["collect", "run=a", "iterations=2", "num_envs=4096", "out=data"]
    with files_of_at_most(2**18):
        assert main(command) == 1
    assert "Free some room" in capsys.readouterr().err
    assert main(command) == 0
    assert json.loads(Path("data/manifest.json").read_text())["format"] == 1
    assert main(command) == 2


def test_a_run_that_was_killed_after_its_last_save_finishes_its_outputs():
    command = [*TINY, "iterations=2", "resets.path=starts.npz", "resets.order=failures", "resume=auto", "run_dir=a"]
    run("train", *command)
    table = Path("a/failure_rates.csv").read_bytes()
    for name in ("failure_rates.csv", "curves.png"):
        Path("a", name).unlink()
    run("train", *command)
    assert Path("a/failure_rates.csv").read_bytes() == table
    assert Path("a/curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("error", [MemoryError, RuntimeError])
def test_too_little_memory_is_not_called_damage(error, monkeypatch, capsys):
    def load(*args, **kwargs):
        raise error("DefaultCPUAllocator: can't allocate memory")

    run("train", *TINY, "iterations=2", "save_interval=1", "run_dir=a")
    torch.save({"state": torch.zeros(3, 4)}, "starts.pt")
    monkeypatch.setattr(torch, "load", load)
    for words, file in (("resume=a", "iteration_000002.pt"), ("resets.path=starts.pt", "starts.pt")):
        assert main(["train", words, "iterations=3"]) == 1
        assert f"{file} does not fit in memory" in capsys.readouterr().err
    assert saved("a") == [1, 2]


def test_a_checkpoint_holds_only_the_used_rows_of_a_replay_buffer():
    sac = ["sac.batch_size=16", "sac.num_warmup_transitions=500", "sac.save_replay_buffer=true"]
    run("train", "algorithm=sac", "num_envs=8", "policy.hidden_dims=[8]", *sac, "iterations=1", "run_dir=a")
    assert RunFolder("a").find("latest")[0].stat().st_size < 2**20  # The buffer has 250 MiB.


def test_wandbs_steps_keep_rising_and_a_sweeps_run_is_found_again(monkeypatch):
    import wandb

    logged = []
    monkeypatch.setattr(wandb.Run, "log", lambda run, values, step: logged.append((run.id, step)))
    with monkeypatch.context() as agent:
        agent.setenv("WANDB_RUN_ID", "of-the-sweep")
        run("train", *TINY, "logger=wandb", "log_interval=3", "save_interval=6", "iterations=12", "run_dir=a")
    wandb.teardown()
    for _ in range(2):
        run("train", "resume=a", "checkpoint=6")
    names, steps = zip(*logged)
    assert set(names) == {"of-the-sweep"}
    assert steps == tuple(range(3, 25, 3))
