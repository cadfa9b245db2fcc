"""What a cluster, a divergence or a stranger can do to a run."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from support.launcher import TINY, before_iteration, in_a_scratch_folder, saved, start, wait_for  # noqa: F401
from support.sims import metrics, run

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.run.folder import RunFolder


@pytest.fixture(autouse=True)
def with_this_folder_on_the_path(in_a_scratch_folder, monkeypatch):  # noqa: F811
    monkeypatch.setattr(sys, "path", [*sys.path, os.getcwd()])


def crash(trainer):
    raise ZeroDivisionError


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_a_clusters_signal_saves(name, monkeypatch):
    number = getattr(signal, name)
    previous = signal.signal(number, lambda *_: None)  # A failure must not end pytest.
    before_iteration(monkeypatch, 3, lambda _: os.kill(os.getpid(), number))
    run("train", *TINY, "iterations=9", "run_dir=a")
    signal.signal(number, previous)
    assert saved("a") == [3]


def test_under_nohup_a_hang_up_changes_nothing(monkeypatch):
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    before_iteration(monkeypatch, 2, lambda _: os.kill(os.getpid(), signal.SIGHUP))
    run("train", *TINY, "iterations=4", "run_dir=a")
    signal.signal(signal.SIGHUP, previous)
    assert saved("a") == [4]


@pytest.mark.slow
def test_training_outlives_its_output_pipe():
    process = start(*TINY, "iterations=200", "run_dir=a", stdout=subprocess.PIPE)
    wait_for(process, "a", 1)
    process.stdout.close()
    process.stderr.close()
    assert process.wait(100) == 0 and saved("a")[-1] == 200 and "Finished" in Path("a/train.log").read_text()


def test_an_error_saves_and_wandb_hears_of_it(monkeypatch):
    import wandb

    codes, steps, finish, log = [], [], wandb.Run.finish, wandb.Run.log
    monkeypatch.setattr(wandb.Run, "finish", lambda r, exit_code: (codes.append(exit_code), finish(r, exit_code)))
    monkeypatch.setattr(wandb.Run, "log", lambda r, x, step: (steps.append((x["iteration"], step)), log(r, x, step)))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        before_iteration(patch, 4, crash)
        main(["train", *TINY, "iterations=4", "save_interval=2", "logger=wandb", "run_dir=a"])
    assert saved("a") == [2, 3]
    run("train", "resume=a", "checkpoint=2")
    assert codes == [1, 0] and steps == [(1, 1), (2, 2), (3, 3), (3, 4), (4, 5)]
    assert Path("a/checkpoints/iteration_000003.dropped").exists()


@pytest.mark.parametrize("file", ["metrics.jsonl", "checkpoints/.iteration_000004.pt.partial"])
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_named_and_loses_no_checkpoint(file, monkeypatch, capsys):
    def fill(trainer):
        Path("a", file).unlink(missing_ok=True)
        Path("a", file).symlink_to("/dev/full")

    monkeypatch.setattr("isaac_collect.run.reporter.save_curves", lambda folder: None)  # It would read forever.
    before_iteration(monkeypatch, 3, fill)
    assert main(["train", *TINY, "iterations=4", "save_interval=2", "run_dir=a"]) == 1
    assert os.strerror(errno.ENOSPC) in capsys.readouterr().err and ic.load_policy("a", 2).version == 2


def test_garbled_metrics_are_set_aside():
    run("train", *TINY, "iterations=2", "run_dir=a")
    garbled = b'{"iteration": 3, "k\x00\xff}\n{"kl": 1}\n[1]\n{"iter'
    Path("a/metrics.jsonl").write_bytes(Path("a/metrics.jsonl").read_bytes() + garbled)
    run("train", "resume=a", "iterations=3")
    assert [m["iteration"] for m in metrics(Path("a"))] == [1, 2, 3]
    assert Path("a/metrics_dropped.jsonl").read_bytes() == garbled + b"\n"


def test_a_resume_without_its_checkpoints_erases_nothing(capsys):
    run("train", *TINY, "iterations=2", "run_dir=a")
    shutil.rmtree("a/checkpoints")
    assert main(["train", "resume=a", "iterations=4"]) == 2
    assert "checkpoints are gone" in capsys.readouterr().err and len(metrics(Path("a"))) == 2


def test_evaluate_overwrites_only_an_evaluation():
    run("train", *TINY, "iterations=1", "run_dir=a")
    Path("link.npz").symlink_to("starts.npz")
    before = {name: Path(name).read_bytes() for name in ("starts.npz", "link.npz", "a/metrics.jsonl")}
    for name, content in before.items():
        assert main(["evaluate", "run=a", "resets.path=starts.npz", f"out={name}"]) == 2
        assert Path(name).read_bytes() == content
    for _ in range(2):
        run("evaluate", "run=a", "resets.path=starts.npz", "out=results.csv")
    words = "resets.path=results.csv", "resets.fields={state:[4,5,6,7]}", "out=results.csv"
    assert main(["evaluate", "run=a", *words]) == 2


def test_a_changed_dataset_is_noticed(capsys):
    run("train", *TINY, "iterations=1", "resets.path=starts.npz", "run_dir=a")
    state = np.load("starts.npz")["state"]
    state[17, 2] += 0.01
    np.savez("starts.npz", state=state)
    run("train", "resume=a", "iterations=2")
    assert "rows have changed" in capsys.readouterr().err


def test_an_override_that_equals_the_first_setting_is_honoured():
    words = *TINY, "ppo.learning_rate=2e-4", "ppo.num_mini_batches=2", "ppo.desired_kl=100"  # It rises once per update.
    run("train", *words, "iterations=3", "run_dir=a")
    run("train", "resume=a", "iterations=4")
    run("train", "resume=a", "iterations=5", "ppo.learning_rate=2e-4")
    assert [m["learning_rate"] / 2e-4 for m in metrics(Path("a"))] == pytest.approx([1.5, 1.5**2, 1.5**3, 1.5**4, 1.5])


def test_another_optimizer_does_not_take_over_the_moments():
    run("train", *TINY, "iterations=2", "ppo.optimizer=rmsprop", "run_dir=a")
    run("train", "resume=a", "iterations=3", "ppo.optimizer=adam")
    assert RunFolder("a").load()["learners"]["ppo"]["optimizer"]["step"] == 4


def test_a_divergence_is_named_and_keeps_the_last_sound_checkpoint(monkeypatch):
    before_iteration(monkeypatch, 3, lambda trainer: setattr(trainer.algorithm, "learning_rate", 5.0))
    words = "ppo.schedule=fixed", "save_interval=1", "keep_checkpoints=1"
    run("train", *TINY, *words, "iterations=5", "run_dir=a")
    assert saved("a") == [2, 5] and "may have diverged" in Path("a/train.log").read_text()


@pytest.mark.parametrize("role", ["actor", "critic"])
def test_weights_that_are_not_finite_are_never_saved(role, monkeypatch, capsys):
    before_iteration(monkeypatch, 3, lambda t: getattr(t.policy, role).mlp[0].weight.data.fill_(torch.nan))
    assert main(["train", *TINY, "iterations=30", "save_interval=2", "keep_checkpoints=1", "run_dir=a"]) == 1
    assert saved("a") == [2] and "diverged" in capsys.readouterr().err.splitlines()[-1]


MARKS = 'from pathlib import Path\nPath("ran").touch()\n'


def a_run_with(**settings):
    run("train", *TINY, "iterations=1", "run_dir=theirs")
    Path("theirs/payload.py").write_text(MARKS)
    Path("theirs/config.yaml").write_text(yaml.safe_dump({"format": 1} | RunFolder("theirs").read_config() | settings))


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"imports": ["theirs.payload"]}, "inside the run folder"),
        ({"task": "theirs.payload:make"}, "inside the run folder"),
        ({"task": "theirs.payload:Some-Task-v0"}, "inside the run folder"),
        ({"resets": {"path": "starts.npz", "apply": "theirs.payload:apply"}}, "inside the run folder"),
        ({"env": {"term": {"func": "theirs.payload:f"}}}, "inside the run folder"),
        ({"env": {"term": {"func": "lambda env: 0"}}}, "is code"),
        ({"task": "argparse:Namespace"}, "standard library"),
        ({"task": "support:subprocess.Popen"}, "standard library"),
        ({"task": "torch:load"}, "without a num_envs"),
        ({"imports": ["pytest.__main__"]}, "is a program"),
    ],
)
@pytest.mark.slow
def test_a_run_cannot_choose_what_code_runs(settings, why, capsys):
    a_run_with(**settings)
    for words in (["play", "run=theirs"], ["train", "resume=theirs"], ["train", "config=theirs/config.yaml"]):
        assert main(words) == 2 and why in capsys.readouterr().err
    assert not Path("ran").exists()


def test_a_checkpoint_cannot_name_a_module_of_its_own():
    a_run_with()
    Path("beside.py").write_text(MARKS)
    checkpoint = RunFolder("theirs").load()
    checkpoint["policy_settings"]["actor"] = {"network": "beside:Net"}
    torch.save(checkpoint, "theirs/checkpoints/iteration_000001.pt")
    with pytest.raises(ic.UsageError, match="beside:Net.*config.yaml does not"):
        ic.load_policy("theirs")
    assert not Path("ran").exists()


def test_what_a_run_imports_is_said_and_the_user_can_allow_more(capsys):
    Path("my_own_tasks.py").touch()
    a_run_with(imports=["my_own_tasks", "json"])
    run("play", "run=theirs", "episodes=1")
    assert f"imports my_own_tasks, from {Path('my_own_tasks.py').absolute()}" in capsys.readouterr().out
    run("play", "run=theirs", "episodes=1", "imports=theirs.payload")
    assert Path("ran").exists()
    del sys.modules["theirs.payload"], sys.modules["theirs"]
