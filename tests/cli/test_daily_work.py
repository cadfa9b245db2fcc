"""Fine-tuning, requeued jobs, what a run records, the tooling from Python, and the loop on start states."""

import csv
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from support import HAS_TORCHSCRIPT, TESTS, ScriptedEnv, Walk, assert_same, small_policy
from support.launcher import TINY, in_a_scratch_folder  # noqa: F401
from support.sims import metrics, run
from tensordict import TensorDict

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.run.folder import RunFolder


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def weights(folder, checkpoint="latest"):
    return {name: x for name, x in ic.load_policy(folder, checkpoint).state_dict().items() if name != "version"}


def table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_fine_tuning_starts_a_new_run_and_leaves_the_base_alone(capsys):
    words = (
        "policy=gru",
        "policy.activation=tanh",
        "env.hide_velocity=true",
        "keep_checkpoints=all",
        "save_interval=1",
    )
    run("train", *TINY, *words, "iterations=5", "run_dir=base")
    before = files_of("base")
    assert len(list(Path("base/checkpoints").glob("iteration_*"))) == 5
    shutil.copy("base/checkpoints/iteration_000003.pt", "lone.pt")
    for name, source, iteration in [
        ("a", "init_from=base", 5),
        ("b", "init_from=base checkpoint=2", 2),
        ("c", "init_from=base/checkpoints/iteration_000004.pt", 4),
        ("d", "init_from=lone.pt env.hide_velocity=true", 3),
        ("e", "init_from=base task=support:Walk env.limit=4", None),
    ]:
        status = main(["train", *source.split(), "num_envs=4", "iterations=0", "device=cpu", f"run_dir={name}"])
        if iteration is None:
            assert status == 2 and "Use a task with the same shapes" in capsys.readouterr().err
            continue
        assert_same(weights(name), weights("base", iteration))
        new, old = (
            state["learners"]["ppo"]["optimizer"]
            for state in (RunFolder(name).load(), RunFolder("base").load(iteration))
        )
        assert_same(new, old)
        assert RunFolder(name).read_config()["policy"]["activation"] == "tanh"
    run(
        "train",
        "init_from=base",
        "num_envs=4",
        "iterations=2",
        "ppo.schedule=fixed",
        "ppo.learning_rate=3e-5",
        "run_dir=f",
    )
    run("train", "resume=f", "iterations=3")
    assert [(m["iteration"], m["learning_rate"]) for m in metrics(Path("f"))] == [(n, 3e-5) for n in (1, 2, 3)]
    assert files_of("base") == before


def test_fine_tuning_on_another_task_of_the_same_shapes_and_from_the_first_release():
    shutil.copytree(TESTS / "fixtures/run_format_1", "old")
    other = "task=isaac_collect.envs.builtin:Cartpole"
    run("train", "init_from=old", other, "num_envs=4", "iterations=0", "device=cpu", "run_dir=a")
    assert_same(weights("a"), weights("old"))
    assert RunFolder("a").read_config()["env"] == {}


def test_a_policy_without_a_critic_is_fine_tuned_with_a_new_one():
    words = ("algorithm=support.own_parts:Reinforce", "policy.critic=false", "policy.hidden_dims=[5]")
    run("train", *words, "num_envs=4", "iterations=1", "device=cpu", "run_dir=a")
    run("train", "init_from=a", "num_envs=4", "iterations=0", "device=cpu", "run_dir=b")
    assert_same(ic.load_policy("a").actor.state_dict(), ic.load_policy("b").actor.state_dict())
    assert ic.load_policy("b").critic is not None


@pytest.mark.slow
def test_a_requeued_job_runs_the_same_command_again(capsys):
    run("train", *TINY, "policy=lstm", "iterations=1", "run_dir=base")
    words = (*TINY, "policy=lstm", "ppo.learning_rate=2e-4", "seed=5", "init_from=base", "resume=auto")
    run("train", *words, "iterations=4", "run_dir=whole")
    for iterations in (2, 4, 4):
        run("train", *words, f"iterations={iterations}", "run_dir=./parts/")
    assert_same(weights("whole"), weights("parts"))
    assert "warning" not in capsys.readouterr().err and len(metrics(Path("parts"))) == 4


def test_a_resume_logs_what_it_changes_and_keeps_the_old_config():
    run("train", *TINY, "iterations=1", "run_dir=a")
    first = Path("a/config.yaml").read_text()
    run("train", "resume=a", "iterations=2", "ppo.gamma=0.61", "env.max_episode_length=9")
    assert Path("a/history/config_until_1.yaml").read_text() == first
    assert [
        yaml.safe_load(Path(f"a/{name}.yaml").read_text())["max_episode_length"]
        for name in ("history/env_until_1", "env")
    ] == [7, 9]
    changes = [
        line.split("changes ")[1].split(". The")[0]
        for line in Path("a/train.log").read_text().splitlines()
        if "changes" in line
    ]
    assert changes == ["env.max_episode_length from 7 to 9", "iterations from 1 to 2", "ppo.gamma from 0.97 to 0.61"]


def test_a_run_records_versions_and_the_state_of_the_tasks_code():
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        return subprocess.run(["git", *identity, *words], check=True, capture_output=True, text=True).stdout

    Path("tracked_task.py").write_text("from support import HAS_TORCHSCRIPT, Walk\nclass Mine(Walk):\n    GAIN = 1\n")
    for words in (["init"], ["add", "tracked_task.py"], ["commit", "-m", "first"]):
        git(*words)
    Path("tracked_task.py").write_text("from support import HAS_TORCHSCRIPT, Walk\nclass Mine(Walk):\n    GAIN = 2.5\n")
    run("train", "task=tracked_task:Mine", "num_envs=4", "iterations=1", "device=cpu", "run_dir=a")
    assert git("rev-parse", "HEAD") in Path("a/git.diff").read_text()
    assert yaml.safe_load(Path("a/env.yaml").read_text()).items() >= {"GAIN": 2.5, "rate": 0.2}.items()
    assert yaml.safe_load(Path("a/versions.yaml").read_text())["numpy"] == np.__version__
    git("stash")
    git("apply", "a/git.diff")
    assert "2.5" in Path("tracked_task.py").read_text()


class WithTerms(ScriptedEnv):
    def step(self, action):
        *result, extras = super().step(action)
        return *result, extras | {"log": {"Episode_Reward/upright": 0.25, "falls": 3.0}}


@pytest.mark.slow
def test_train_and_export_from_python_on_an_env_of_ones_own(capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    env = WithTerms.random()
    folder = ic.train("iterations=2", "policy=gru", "policy.rnn_hidden_dim=4", "logger=tensorboard", env=env)
    assert ic.train(f"resume={folder}", "iterations=3", env=env) == folder and env.time == 3 * 24
    assert any(line.split() == ["Episode_Reward/upright", "0.25"] for line in capsys.readouterr().out.splitlines())
    logged = EventAccumulator(str(folder / "tensorboard")).Reload()
    names = {"Train/mean_reward": "episode_return", "Loss/value": "value_loss", "Policy/mean_std": "action_std"}
    names |= {"Episode_Reward/upright": "env/Episode_Reward/upright", "Episode/falls": "env/falls"}
    for theirs, ours in names.items():
        assert [event.value for event in logged.Scalars(theirs)] == pytest.approx([m[ours] for m in metrics(folder)])
    scripted = [Path("out/policy.pt")] if HAS_TORCHSCRIPT else []
    assert ic.export(ic.load_policy(folder), "out") == [Path("out/policy.onnx"), *scripted]
    assert main(["play", f"run={folder}"]) == 2 and "built in Python" in capsys.readouterr().err
    for words, message in [("num_envs=5", "num_envs=6"), ("env.rate=1", "built already"), ("-m", "one run")]:
        with pytest.raises(ic.UsageError, match=message):
            ic.train(words, env=env)


def test_train_from_python_equals_the_command():
    run("train", *TINY, "iterations=2", "run_dir=a")
    assert_same(weights(ic.train(*TINY, "iterations=2")), weights("a"))


def test_recorded_states_start_episodes():
    run("train", *TINY, "iterations=1", "run_dir=a")
    run("collect", "run=a", "iterations=2", "states=seen.npz", "execution=emulated")
    seen = torch.cat(
        [TensorDict.load_memmap(path)["steps", "obs", "policy"] for path in sorted(Path("a/data").glob("w*"))], 1
    )
    env, dataset = ic.make("cartpole", 96), ic.ResetDataset("seen.npz", "sequential")
    first = ic.Collector(env, small_policy(env), 1, dataset).collect()["steps", "obs", "policy"][:, 0]
    assert_same(first, seen.transpose(0, 1).flatten(0, 1))
    assert main(["collect", "run=a", "out=b", "states=seen.npz"]) == 2 and not Path("b").exists()


def test_an_evaluation_has_repeats_labels_and_terminations():
    names = ["=1+1", "-tilt, é", "@sum", "calm"]
    with open("starts.csv", "w", newline="", encoding="utf-8") as file:
        rows = [[name, -row, 0, 0, 0.2 * (row < 2), 3 * (row < 2)] for row, name in enumerate(names)]
        csv.writer(file).writerows([["name", "repeat", "x", "v", "a", "w"], *rows])
    run("train", *TINY, "iterations=1", "run_dir=a")
    run("evaluate", "run=a", "resets.path=starts.csv", "resets.fields={state:[x,v,a,w]}", "repeats=3")
    rows = table("a/evaluation.csv")
    assert [(row["reset_row"], row["repeat"]) for row in rows] == [(str(r), str(n)) for r in range(4) for n in range(3)]
    assert [(row["name"], row["label.repeat"], row["termination"]) for row in rows[::3]] == [
        ("'=1+1", "0", "terminated"),
        ("'-tilt, é", "-1", "terminated"),
        ("'@sum", "-2", "time_out"),
        ("calm", "-3", "time_out"),
    ]
    assert "x" not in rows[0]


def test_repeats_of_a_random_task_differ():
    task = Walk(3)
    records = ic.evaluate(task, small_policy(task), {"start": [[0.5, 0.5], [2.0, 2.0]]}, repeats=20)
    assert_same(records["obs", "start"][:, 0], torch.tensor([0.5, 2.0]).repeat_interleave(20))
    assert len(records["episode_length"][:20].unique()) > 1


def test_failure_rates_are_saved_as_a_table():
    np.savez("rows.npz", state=[[0, 0, 0.2, 3.0], [0, 0, 0, 0]], kind=["+doomed", "easy"])
    run(
        "train", *TINY, "iterations=3", "resets.path=rows.npz", "resets.order=failures", "resets.floor=0.9", "run_dir=a"
    )
    doomed, easy = table("a/failure_rates.csv")
    assert (doomed["kind"], float(doomed["failure_rate"]), easy["kind"]) == ("'+doomed", 1.0, "easy")
    assert float(easy["failure_rate"]) < 0.2


class Staged(Walk):
    """It pays 1 until its curriculum has seen 12 steps, and then -1."""

    capturable = False

    def __init__(self, num_envs=4, device="cpu"):
        super().__init__(num_envs, device, rate=0.0)
        self.steps = 0

    def step(self, action):
        self.steps += 1
        _, ends = super().step(action)
        return torch.full((self.num_envs,), 1.0 if self.steps < 12 else -1.0), ends


def test_evaluate_scores_the_stage_that_training_has_reached():
    np.savez("rows.npz", start=np.zeros((3, 2)))
    run("train", "task=test_daily_work:Staged", "num_envs=4", "policy.hidden_dims=[8]", "iterations=1", "run_dir=a")
    run("evaluate", "run=a", "resets.path=rows.npz")
    assert [float(line["episode_return"]) for line in table("a/evaluation.csv")] == [-5] * 3


def test_evaluate_leaves_trainings_counters_alone():
    task = Staged()
    policy = small_policy(task)
    ic.Collector(task, policy, 3).collect()
    ic.evaluate(task, policy, {"start": torch.zeros(9, 2)})
    assert task.steps == 3
