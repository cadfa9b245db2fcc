import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from support.launcher import TINY, in_a_scratch_folder  # noqa: F401
from support.sims import run

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.envs.builtin import Cartpole

LONG = "env.max_episode_length=60"


def train(folder, *words):
    run("train", *TINY, "iterations=2", *words, f"run_dir={folder}")


def read(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def returns_of(rows, name):
    return np.array([float(row["episode_return"]) for row in rows if row["run"] == name])


def error_of(capsys, *words):
    capsys.readouterr()
    assert main(list(words)) == 2
    return capsys.readouterr().err


def test_seeds_form_groups_and_the_summary_follows_from_the_episodes(capsys):
    for rate in (0.001, 0.03):
        for seed in (3, 4, 5):
            train(f"sweep/{rate}/{seed}", f"ppo.learning_rate={rate}", "ppo.schedule=fixed", f"seed={seed}")
    run("compare", "runs=sweep", "episodes=21", LONG, "out=a")
    assert "same start and the same random draws" in capsys.readouterr().out
    episodes, summary = read("a/episodes.csv"), read("a/summary.csv")
    assert [(x["group"], x["seeds"]) for x in summary] == [(f"ppo.learning_rate={x}", "3") for x in (0.001, 0.03)]
    slow, fast = ([returns_of(episodes, f"sweep/{rate}/{seed}").mean() for seed in (3, 4, 5)] for rate in (0.001, 0.03))
    found = [float(summary[1][f"{name}_{end}"]) for name in ("episode_return", "difference") for end in ("low", "high")]
    own = stats.ttest_1samp(fast, 0).confidence_interval()
    assert found == pytest.approx([*own, *stats.ttest_ind(fast, slow, equal_var=False).confidence_interval()])
    fell = [[x["termination"] == "terminated" for x in episodes if x["run"] == f"sweep/0.03/{s}"] for s in (3, 4, 5)]
    expected = np.clip(stats.ttest_1samp(np.mean(fell, 1), 0).confidence_interval(), 0, 1)
    assert [float(summary[1][f"terminated_{end}"]) for end in ("low", "high")] == pytest.approx(expected)
    assert len(episodes) == 6 * 21 and Path("a/compare.png").stat().st_size > 10_000

    run("compare", "runs=[sweep/0.03/5,sweep/0.001/*]", "episodes=21", LONG, "out=a")  # whatever was played before
    assert returns_of(read("a/episodes.csv"), "sweep/0.03/5").tolist() == returns_of(episodes, "sweep/0.03/5").tolist()


def test_a_label_shows_a_path_as_it_was_typed():
    np.savez("rows.npz", state=np.zeros((3, 4)))
    train("with", "resets.path=rows.npz")
    train("without")
    run("compare", "runs=[with,without]", "episodes=4")
    assert [x["group"] for x in read("comparison/summary.csv")] == ["resets.path=rows.npz", "resets.path=null"]


class Weighted(Cartpole):
    def __init__(self, num_envs, weight=1.0, draws_by_count=False, **options):
        super().__init__(num_envs, **options)
        self.weight, self.draws_by_count = weight, draws_by_count

    def step(self, action):
        reward, terminated = super().step(action)
        if self.draws_by_count:
            torch.rand(int(terminated.sum()))
        return self.weight * reward, terminated


WEIGHTED = f"task={__name__}:Weighted"


def test_copies_of_a_policy_tie_whatever_their_weights_and_names(capsys):
    train("=a", WEIGHTED)
    run("train", "init_from==a", "env.weight=9.0", "iterations=0", "run_dir=$b$")
    shutil.copytree("=a", "_copy")
    run("compare", "runs=[=a,$b$,_copy]", "episodes=19", LONG, f"imports=[{__name__}]")
    rows = read("comparison/episodes.csv")
    assert returns_of(rows, "'=a").tolist() == returns_of(rows, "$b$").tolist() and returns_of(rows, "$b$").std() > 0
    summary = read("comparison/summary.csv")
    assert [x["verdict"] for x in summary] == ["", "within the noise", "within the noise"]
    assert {x["seeds"] for x in summary} == {"1"} and summary[0]["runs"] == "'=a"  # A copy is no second seed.


def test_a_task_whose_draws_follow_the_policy_is_not_paired(capsys):
    for seed in (0, 1):
        train(seed, WEIGHTED, "env.draws_by_count=true", f"seed={seed}")
    run("compare", "runs=[0,1]", "episodes=8", LONG, f"imports=[{__name__}]")
    assert "not taken as paired" in capsys.readouterr().out


def test_gymnasiums_episodes_are_paired(capsys):
    for seed in (0, 1):
        run(
            "train",
            "task=Pendulum-v1",
            "num_envs=2",
            "num_steps_per_env=4",
            "iterations=1",
            f"seed={seed}",
            f"run_dir={seed}",
        )
    run("compare", "runs=[0,1]", "episodes=3", "env.max_episode_steps=4")
    assert "same start and the same random draws" in capsys.readouterr().out


def test_rsl_rls_checkpoint_ties_with_the_run_that_it_came_from():
    train("ours", "policy=lstm")
    run("export", "run=ours", "format=rsl_rl", "out=theirs")
    run("compare", "runs=[theirs/model_2.pt,ours]", "resets.path=starts.npz", "repeats=2", LONG)
    rows = read("comparison/episodes.csv")
    assert returns_of(rows, "ours").tolist() == returns_of(rows, "theirs/model_2.pt").tolist()
    expected = ic.evaluate(
        ic.make("cartpole", 5, max_episode_length=60), ic.load_policy("ours"), "starts.npz", repeats=2
    )
    assert returns_of(rows, "ours").tolist() == expected["episode_return"].tolist()
    assert [x["group"] for x in read("comparison/summary.csv")] == ["rsl_rl", "isaac_collect"]


def test_vary_plays_the_same_episodes_under_each_value():
    train("a")
    run("evaluate", "run=a", "vary.max_episode_length=[9,200]", "episodes=11", "out=e.csv")
    lengths = np.array([int(row["episode_length"]) for row in read("e.csv")]).reshape(2, 11)
    assert lengths[0].tolist() == lengths[1].clip(max=9).tolist() and len(set(lengths[1])) > 1
    run("compare", "runs=a", "vary.max_episode_length=[9,200]", "episodes=11")
    assert [float(x["episode_length"]) for x in read("comparison/summary.csv")] == pytest.approx(lengths.mean(1))
    assert Path("e.png").exists()


def test_evaluate_summarises_by_label_and_names_the_worst_rows(capsys):
    train("a")
    angles = [0.2, 0.0, -0.1, 0.01, 0.15, 0.02]
    lines = [f"0,0,{x},0,{'=steep' if abs(x) > 0.05 else 'level'}" for x in angles]
    Path("rows.csv").write_text("\n".join(["x,v,angle,rate,kind", *lines]))
    words = "run=a", "resets.path=rows.csv", "resets.fields={state:[x,v,angle,rate]}", LONG
    capsys.readouterr()
    run("evaluate", *words)
    out, rows = capsys.readouterr().out, read("a/evaluation.csv")
    steep = np.mean([float(row["episode_return"]) for row in rows if row["kind"] == "'=steep"])
    assert "Iteration 2 of a" in out and ["=steep", "3", f"{steep:.4g}"] in [x.split()[:3] for x in out.splitlines()]
    worst = min(rows, key=lambda row: float(row["episode_return"]))
    assert out.partition("The worst episodes:")[2].splitlines()[2].split()[0] == worst["reset_row"]
    assert not any(name.startswith("obs.") for name in worst)
    run("play", *words, "row=4")
    assert f"1 episodes: mean return {float(rows[4]['episode_return']):.3f}" in capsys.readouterr().out
    assert "no row 6" in error_of(capsys, "play", *words, "row=6")
    assert "kind" in error_of(capsys, "evaluate", *words, "by=knid")


def test_bad_input_is_refused_by_name_and_no_file_is_lost(capsys):
    train("a")
    train("blind", "env.hide_velocity=true")
    assert "The run blind cannot be scored" in error_of(capsys, "compare", "runs=[a,blind]")
    assert "nothing* in runs= matches no run" in error_of(capsys, "compare", "runs=[a,nothing*]")
    assert "twice" in error_of(capsys, "compare", "runs=[a,./a]")
    assert "needs a list" in error_of(capsys, "compare", "runs=a", "vary.max_episode_length=3")
    Path("summary.csv").write_text("mine")
    assert "is not a comparison" in error_of(capsys, "compare", "runs=a", "out=.")
    assert Path("summary.csv").read_text() == "mine" and not Path("comparison").exists()


def test_a_row_is_called_held_out_only_if_it_is_known_to_be(capsys):
    np.savez("other.npz", state=np.zeros((4, 4)))
    train("a", "resets.path=starts.npz", "validation.fraction=0.2")
    shutil.copy("starts.npz", "copy.npz")

    def splits(path):
        run("evaluate", "run=a", f"resets.path={path}", "out=e.csv")
        return sorted(row["split"] for row in read("e.csv"))

    assert splits("copy.npz") == ["training"] * 24 + ["validation"] * 6
    assert splits("other.npz") == ["validation"] * 4 and splits("[other.npz,copy.npz]") == [""] * 34
    run("play", "run=a", "row=1", "validation.path=other.npz")
    assert "other.npz\n" in capsys.readouterr().out.rpartition("Row 1 of")[2]
    assert "env" in error_of(capsys, "evaluate", "run=a", "vary.env=[3,5]")
