"""Short trainings in real `torch.cuda` graphs. Each has a process of its own, and is typed as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same, torchrun

ROOT = Path(__file__).parents[2]
SMALL = ["num_envs=8", "num_steps_per_env=4", "iterations=2", "policy.hidden_dims=[16]", "ppo.num_learning_epochs=1"]
LSTM = ["policy=lstm", "policy.rnn_hidden_dim=8"]
GO2, GO1 = "Isaac-Velocity-Flat-UnitreeGo2", "Mjlab-Velocity-Flat-Unitree-Go1"
TASKS = [pytest.param(GO2, id="isaac"), pytest.param(GO1, id="mjlab")]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def python(*words):
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def assert_it_learned_in_graphs(said, steps):
    lines = [json.loads(line) for line in Path("a/metrics.jsonl").read_text().splitlines()]
    assert "cuda_graph" in said and lines[-1]["steps"] == steps
    assert all(line["first_ratio_error"] < 1e-3 and line["grad_norm"] > 0 for line in lines)


def test_the_gpu_check_trains_an_lstm_on_isaac_labs_go2_from_a_file_of_start_states(tmp_path):
    said = python(ROOT / "benchmarks/gpu_check.py", "go2", "--out", tmp_path)
    assert "cuda_graph" in said and "Go2, num_envs=8: return" in said and "go2: passed" in said


def test_an_lstm_trains_on_mjlabs_go1_from_a_file_of_start_states():
    np.savez("starts.npz", joint_position=np.linspace(-0.1, 0.1, 60).reshape(5, 12))
    said = python("-m", "isaac_collect", "train", f"task={GO1}", *LSTM, *SMALL, "resets.path=starts.npz", "run_dir=a")
    assert_it_learned_in_graphs(said, 2 * 8 * 4)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_two_ranks_on_two_devices_stay_identical(task):
    assert os.environ["STANDIN_GPUS"] == "2"
    done = torchrun(ROOT / "tests/two_ranks.py", "words", f"task={task}", *SMALL, "run_dir=a")
    assert done.returncode == 0, done.stderr
    assert_it_learned_in_graphs(done.stdout + done.stderr, 2 * 2 * 8 * 4)
    first, second = (torch.load(f"rank{rank}.pt") for rank in range(2))
    assert [first["actions"].device.index, second["actions"].device.index] == [0, 1]
    assert_same(*({name: x.cpu() for name, x in state["shared"]["policy"].items()} for state in (first, second)))


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_warmup(task):
    said = python("-m", "isaac_collect", "warmup", f"task={task}", *LSTM, *SMALL)
    assert "Every graph was captured" in said and "minibatch" in said and "emulat" not in said


@pytest.mark.slow
def test_the_rnn_example_on_isaac_lab():
    said = python(ROOT / "scripts/rnn_ppo.py", "--task", GO2, "--num-envs", 4, "--iterations", 1)
    assert "iteration    1" in said
