"""`evaluate failures=` writes the states from shortly before each failure."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from support.launcher import TINY, in_a_scratch_folder  # noqa: F401
from support.sims import run

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.envs.builtin import Cartpole
from isaac_collect.envs.task import TaskEnv

LIMIT = 37  # Some episodes fail before this step, and the others time out.


@pytest.fixture(autouse=True)
def a_run(in_a_scratch_folder):  # noqa: F811
    run("train", *TINY, "iterations=1", f"env.max_episode_length={LIMIT}", "run_dir=a")


def episodes_in(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def steps_until_the_pole_falls(state):
    """One state at a time, without the collector."""
    task, actor = Cartpole(1), ic.load_policy("a").actor
    task.state["state"][0] = torch.from_numpy(state)
    for steps in range(1, 2 * LIMIT):
        action, _ = actor.step(task.observe(), actor.initial_memory(1))
        if task.step(action.detach().clamp(-1, 1))[1]:
            return steps


@pytest.mark.parametrize(("typed", "nearest", "farthest"), [("[3,7]", 3, 7), ("5", 5, 5), ("[25,19]", 19, 25)])
def test_each_state_lies_so_many_steps_before_its_episodes_failure(typed, nearest, farthest):
    run("evaluate", "run=a", "episodes=23", "num_envs=5", "failures=falls.npz", f"steps_before={typed}", "out=a.csv")
    episodes = episodes_in("a.csv")
    failed = {i: int(x["episode_length"]) for i, x in enumerate(episodes) if x["termination"] == "terminated"}
    assert 0 < len(failed) < len(episodes)
    expected = [(i, steps) for i, length in failed.items() for steps in range(min(farthest, length), nearest - 1, -1)]
    rows = np.load("falls.npz")
    assert list(zip(rows["source_episode"], map(steps_until_the_pole_falls, rows["state"]))) == expected


def test_the_scores_are_as_without_the_file_and_training_holds_out_whole_failures():
    words = "run=a", "episodes=23", "vary.max_episode_length=[35,50]"
    run("evaluate", *words, "out=plain.csv")
    run("evaluate", *words, "out=a.csv", "failures=falls.npz")
    assert episodes_in("a.csv") == episodes_in("plain.csv")
    run("train", "init_from=a", "iterations=1", "resets.path=falls.npz", "validation.fraction=0.3", "run_dir=b")
    run("evaluate", "run=b", "out=b.csv")
    source = np.load("falls.npz")["source_episode"]
    splits = {(source[int(x["reset_row"])], x["split"]) for x in episodes_in("b.csv")}
    assert len(splits) == sum(x["termination"] == "terminated" for x in episodes_in("a.csv"))
    assert {split for _, split in splits} == {"training", "validation"}


def test_a_few_episodes_are_from_all_over_the_file_and_name_their_failure(capsys):
    run("evaluate", "run=a", "episodes=60", "env.max_episode_length=99", "failures=falls.npz")
    run("train", "init_from=a", "iterations=1", "resets.path=falls.npz", "run_dir=b")
    assert f"env.max_episode_length={LIMIT}" in capsys.readouterr().out.partition("As in that run:")[2]
    run("evaluate", "run=b", "episodes=14", "repeats=2", "by=source_episode", "out=b.csv")
    assert f"falls.npz, and last at most {LIMIT} steps. Add resets.path=null" in capsys.readouterr().out
    rows, sources = ([int(x[name]) for x in episodes_in("b.csv")] for name in ("reset_row", "source_episode"))
    assert sources == np.load("falls.npz")["source_episode"][rows].tolist()
    assert len(set(rows)) == 7 and len(set(sources)) > 4

    np.savez("others.npz", state=np.zeros((3, 4)))
    run("evaluate", "run=b", "resets.path=[falls.npz,others.npz]", "episodes=5")


class FallingSucceeds(TaskEnv):
    def terminations(self):
        return {"success": self.has_fallen}

    def step(self, action, request):
        step = super().step(action, request)
        self.has_fallen = step.terminated.clone()
        return step


def falling_succeeds(num_envs, device, max_episode_length):
    env = FallingSucceeds(Cartpole(num_envs, device, max_episode_length=max_episode_length))
    env.has_fallen = torch.zeros(num_envs, dtype=torch.bool)
    return env


def test_where_a_task_ends_on_success_every_other_end_is_a_failure():
    task = f"task={__name__}:falling_succeeds"
    run("evaluate", "run=a", task, "episodes=23", "failures=falls.npz", "steps_before=1", "out=a.csv")
    timed_out = [i for i, x in enumerate(episodes_in("a.csv")) if x["termination"] == "time_out"]
    assert 0 < len(timed_out) < 23 and np.load("falls.npz")["source_episode"].tolist() == timed_out


@pytest.mark.parametrize(
    ("words", "message"),
    [("env.max_episode_length=2", "No episode has failed"), ("steps_before=99", "came too early")],
)
def test_no_empty_file_is_written(words, message, capsys):
    run("evaluate", "run=a", "episodes=23", "failures=falls.npz", words)
    assert message in capsys.readouterr().out and not Path("falls.npz").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("failure=falls.npz", "Did you mean 'failures'"),
        ("steps_before=3", "Add failures="),
        ("failures=falls.csv", "must end in .npz"),
        ("failures=mine.npz", "mine.npz exists"),
        ("failures=falls.npz steps_before=0", "from 1 to 1000"),
        ("failures=falls.npz steps_before=[0.2,0.6]", "from 1 to 1000"),
        ("failures=falls.npz steps_before=[1,2,3]", "from 1 to 1000"),
        ("failures=falls.npz episodes=9000000", "the limit is 2"),
    ],
)
def test_bad_input_is_refused_before_anything_is_played(words, message, capsys):
    Path("mine.npz").write_text("mine")
    assert main(["evaluate", "run=a", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert Path("mine.npz").read_text() == "mine" and not Path("a/evaluation.csv").exists()
