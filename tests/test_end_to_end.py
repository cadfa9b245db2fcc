"""Whole commands, as a user runs them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.sims import metrics, run

import isaac_collect as ic
from benchmarks.gpu_check import PARTS
from isaac_collect.collect.episodes import Episodes

pytestmark = pytest.mark.slow
LONG = pytest.mark.long
ROOT = Path(__file__).parents[1]


def python(*words, **options):
    result = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(("task", "solved"), [("CartPole-v1", 475), pytest.param("Pendulum-v1", -200, marks=LONG)])
def test_gymnasiums_tasks_are_solved_with_the_defaults(task, solved, tmp_path):
    run("train", f"task={task}", "device=cpu", f"run_dir={tmp_path}")
    with ic.launch(task, 25, "cpu", seed=7) as env:
        assert Episodes(env, ic.load_policy(tmp_path), 50).run()["episode_return"].mean() >= solved


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_trains(source, tmp_path):
    copy = tmp_path / "copy"
    for name in ("isaac_collect", "configs"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, copy)
        target = next(tmp_path.glob("*.whl"))
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "copy"],
        ):
            subprocess.run(["git", *words], cwd=copy, check=True, capture_output=True)
        target = f"git+{copy.as_uri()}"
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site", target)
    shutil.rmtree(copy)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert str(tmp_path / "site") in python(
        "-c", "from isaac_collect.cli.hydra import CONFIGS; print(CONFIGS)", **options
    )
    python(
        tmp_path / "site/bin/isaac-collect", "train", "policy=gru", "num_envs=8", "iterations=2", "run_dir=a", **options
    )
    assert len(metrics(tmp_path / "a")) == 2


def test_the_velocity_estimator_trains_and_exports_as_its_docstring_says(tmp_path):
    text = (ROOT / "scripts/velocity_estimator.py").read_text()
    assert len(text.splitlines()) < 60 and "from isaac_collect" not in text
    shutil.copy(ROOT / "scripts/velocity_estimator.py", tmp_path)
    train, export = (line.split() for line in re.findall(r"isaac-collect (.*)", text.replace("\\\\\n", "")))
    python("-m", "isaac_collect", *train, "iterations=25", "num_envs=128", cwd=tmp_path)
    errors = [line["extra_loss/velocity"] for line in metrics(tmp_path / "runs/estimator")]
    assert errors[-1] < 0.5 * errors[0] and "policy.pt" in python("-m", "isaac_collect", *export, cwd=tmp_path)


def test_the_scripts_run(tmp_path):
    assert "iteration    2" in python(ROOT / "scripts/rnn_ppo.py", "--num-envs", 8, "--iterations", 2, cwd=tmp_path)
    assert "actor.rnn.weight_hh_l0" in torch.load(tmp_path / "rnn_ppo_policy.pt")
    assert "iteration   2" in python(ROOT / "scripts/torchrl_ppo.py", 2, cwd=tmp_path)
    assert "Finished 1" in python(ROOT / "scripts/train.py", "num_envs=8", "iterations=1", cwd=tmp_path)
    assert "minibatch" in python(ROOT / "scripts/warmup.py", "num_envs=8", "num_steps_per_env=2", cwd=tmp_path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, run make gpu-check itself")
def test_the_gpu_check_runs_its_other_steps_and_fails_without_a_gpu(tmp_path):
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"ARGS=--rehearse --out {tmp_path}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert re.findall(r"^(\w+): passed", result.stdout, re.MULTILINE) == list(PARTS), result.stdout
    assert result.returncode and "No GPU" in result.stderr and "No GPU" in (tmp_path / "kernels.md").read_text()
