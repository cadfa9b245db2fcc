import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from support import TESTS, assert_same, torchrun
from support.launcher import (
    TINY,
    in_a_scratch_folder,  # noqa: F401
    start,
    wait_for,
)
from support.sims import metrics, run
from tensordict import TensorDict

import isaac_collect as ic
from isaac_collect.cli.main import COMMANDS, main
from isaac_collect.run.folder import RunFolder
from isaac_collect.run.trainer import Trainer

ROOT = TESTS.parent


@pytest.mark.parametrize(("execution", "order"), [("eager", "shuffle"), ("emulated", "failures")])
@pytest.mark.slow
def test_five_iterations_and_five_more_equal_ten(execution, order):
    common = (*TINY, "policy=lstm", "resets.path=starts.npz", f"resets.order={order}", f"execution={execution}")
    run("train", *common, "iterations=10", "run_dir=whole")
    run("train", *common, "iterations=5", "run_dir=parts")
    run("train", "resume=parts", "iterations=10")
    assert_same(ic.load_policy("whole").state_dict(), ic.load_policy("parts").state_dict())
    whole, parts = (
        [(m["iteration"], m["episode_return"], m["kl"]) for m in metrics(Path(p))] for p in ("whole", "parts")
    )
    assert whole == parts and whole[-1][0] == 10 and ic.load_policy("parts").version == 10


def test_a_run_folder(capsys):
    name = "a run, [1] é=${x}; $(y)"
    run("train", *TINY, "iterations=6", "save_interval=1", "keep_checkpoints=2", "profile=true", f"run_dir={name}")
    folder = Path(name)
    saved = sorted(path.name for path in (folder / "checkpoints").iterdir())
    assert saved == ["best.pt", "iteration_000005.pt", "iteration_000006.pt"] and (folder / "curves.png").exists()
    lines = metrics(folder)
    assert RunFolder(folder).load("best")["progress"]["best"] == max(m["episode_return"] or 0 for m in lines)
    assert all(lines[0][f"seconds/{part}"] > 0 for part in ("simulator", "policy", "values", "update"))
    assert {"simulator", "update"} <= {
        e["name"] for e in json.loads((folder / "trace.json").read_text())["traceEvents"]
    }
    assert "steps/s" in capsys.readouterr().err
    assert main(["train", *TINY, f"run_dir={name}"]) == 2 and metrics(folder) == lines


def test_a_damaged_checkpoint_falls_back_to_the_one_before(capsys):
    run("train", *TINY, "iterations=4", "save_interval=2", "run_dir=a")
    expected, last = ic.load_policy("a").state_dict(), Path("a/checkpoints/iteration_000004.pt")
    data = bytearray(last.read_bytes())
    data[data.index(expected["actor.mlp.0.weight"].numpy().tobytes())] ^= 1
    last.write_bytes(data)
    run("train", "resume=a")
    assert "iteration_000004.pt is damaged" in capsys.readouterr().err
    assert_same(ic.load_policy("a").state_dict(), expected)
    assert [line["iteration"] for line in metrics(Path("a"))] == [1, 2, 3, 4]


def test_resume_takes_other_env_counts_rates_and_gpu_generators():
    run("train", *TINY, "policy=gru", "iterations=2", "resets.path=starts.npz", "run_dir=a")
    state = RunFolder("a").load()
    own, from_cuda = state["ranks"][0], torch.arange(16, dtype=torch.uint8)
    own["collector"]["generator"] = own["collector"]["env"]["generator"] = own["learners"]["ppo"]["generator"] = (
        from_cuda
    )
    RunFolder("a").save(state, 3, False)
    run("train", "resume=a", "iterations=3", "num_envs=5", "ppo.learning_rate=0.5e-4", "ppo.schedule=fixed")
    assert metrics(Path("a"))[-1]["learning_rate"] == 0.5e-4 and metrics(Path("a"))[-1]["steps"] == 6 * (8 + 8 + 5)
    assert main(["train", "resume=a", "policy=lstm"]) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_saves_and_exits_cleanly(number):
    process = start(*TINY, "iterations=100000", "save_interval=100000", "run_dir=a")
    wait_for(process, "a", 2)
    assert main(["train", "resume=a"]) == 2  # The folder is taken.
    process.send_signal(number)
    assert "Traceback" not in process.communicate()[1] and process.returncode == 0
    assert RunFolder("a").load()["iteration"] == len(metrics(Path("a")))


@pytest.mark.slow
def test_twenty_kills_each_leave_a_run_that_resumes():
    chance, context = random.Random(0), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["isaac_collect.cli.main", "torch._dynamo"])  # so that torch is imported only once
    words = [*TINY, "policy=lstm", "resets.path=starts.npz", "save_interval=1", "iterations=100000"]
    for kill in range(20):
        done = len(RunFolder("a").metrics())
        process = context.Process(target=main, args=[["train", *(["resume=a"] if kill else [*words, "run_dir=a"])]])
        process.start()
        while len(RunFolder("a").metrics()) <= done:
            assert process.is_alive()
            time.sleep(0.01)
        time.sleep(0.1 * chance.random())
        process.kill()
        process.join()
    assert "damaged" not in Path("a/train.log").read_text() and not list(Path("a").rglob("*.damaged"))
    total = len(RunFolder("a").metrics()) + 1
    run("train", "resume=a", f"iterations={total}")
    run("train", *words, f"iterations={total}", "save_interval=1000", "run_dir=b")
    assert_same(ic.load_policy("a").state_dict(), ic.load_policy("b").state_dict())
    assert [line["iteration"] for line in metrics(Path("a"))] == list(range(1, total + 1))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.long
def test_memory_stays_flat_over_2000_iterations(monkeypatch):
    resident, iterate = [], Trainer.run_iteration

    def measured(trainer):
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
        return iterate(trainer)

    monkeypatch.setattr(Trainer, "run_iteration", measured)
    run("train", *TINY, "policy=lstm", "ppo.num_mini_batches=1", "resets.path=starts.npz", "iterations=2000")
    print("growth in bytes:", resident[-1] - resident[200])
    assert len(resident) == 2000 and resident[-1] - resident[200] < 2 * 2**20


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train task=cartpol", "Did you mean 'cartpole'"),
        ("train task=Isaac-Cartpole", "pip install isaaclab"),
        ("train task=Mjlab-Cartpole-Balance", "pip install mjlab"),
        ("train task=nowhere:make", "Cannot import 'nowhere'"),
        ("train task=support:Walk env.colour=red", "colour"),
        ("train task=CartPole-v1 env.colour=red", "colour"),
        ("train num_env=4", "Did you mean 'num_envs'"),
        ("train gamma=0.9", "Did you mean 'ppo.gamma'"),
        ("train num_envs=0", "num_envs=0"),
        ("train num_envs=many", "whole number"),
        ("train num_envs 4", "key=value"),
        ("train seed=1,2", "--multirun"),
        ("train device=cuda:99", "device=cuda:99"),
        ("train policy=lstn", "Did you mean 'lstm'"),
        ("train policy.hidden=[3]", "policy.hidden_dims"),
        ("train policy.hidden_dims=[3", "brackets"),
        ("train policy.obs_groups.critic=[state]", "observation group"),
        ("train ppo.learning_rate=-1", "learning_rate=-1"),
        ("train resets.path=starts.npz resets.success=goal", "resets.order=failures"),
        ("train ppo=3", "ppo.<name>"),
        ("train env.hide_speed=true", "hide_velocity"),
        ("train logger=neptune", "wandb, tensorboard"),
        ("train resets.path=none.csv", "does not exist"),
        ("train resets.order=failures", "resets.path"),
        ("train resume=nowhere", "not a run folder"),
        ("train init_from=starts.npz", "rsl_rl"),
        ("play", "run="),
        ("export run=nowhere", "not a run folder"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_no_run(words, message, capsys):
    assert main(words.split()) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") <= 3 and not list(Path().glob("runs/*/*"))


def test_help_version_and_tasks(capsys):
    for command in COMMANDS:
        run(command, "--help")
        assert f"usage: isaac-collect {command}" in capsys.readouterr().out
    run("--version")
    run("tasks")
    listing = capsys.readouterr().out
    assert all(text in listing for text in (ic.__version__, "recall", "Pendulum-v1", "mjlab: not installed"))


def test_layers_of_settings_and_a_users_task_and_network():
    Path("mine.yaml").write_text(
        "task: support:Walk\nseed: 3\nfinal_obs: off\n"
        "policy: {critic: {hidden_dims: [5]}, actor: {network: 'test_launcher:Linear'}}\n"
    )
    run(
        "train", "config=mine.yaml", "num_envs=4", "iterations=1", "+env.limit=3", "policy.hidden_dims=[7]", "run_dir=a"
    )
    config, policy = RunFolder("a").read_config(), ic.load_policy("a")
    assert (config["seed"], config["final_obs"], config["env"]) == (3, "off", {"limit": 3})
    assert policy.critic.mlp[0].out_features == 7 and isinstance(policy.actor.module, Linear)
    run("export", "run=a")


class Linear(torch.nn.Linear):
    def __init__(self, shapes, outputs):
        super().__init__(shapes["policy"][0], outputs)

    def step(self, obs, memory):
        return self(obs["policy"]), memory


@pytest.mark.parametrize("words", ["train resume=a iterations=2", "play run=a", "export run=a"])
def test_a_network_edited_since_its_run_is_named_as_the_cause(words, monkeypatch, capsys):
    Path("mine.yaml").write_text("policy: {actor: {network: 'test_launcher:Linear'}}\n")
    run("train", "config=mine.yaml", *TINY, "iterations=1", "run_dir=a")

    class Edited(Linear):
        def __init__(self, shapes, outputs):
            super().__init__(shapes, outputs)
            self.gain = torch.nn.Parameter(torch.ones(1))

    with monkeypatch.context() as patch:
        patch.setattr("test_launcher.Linear", Edited)
        assert main(words.split()) == 2
    error = capsys.readouterr().err
    assert "Restore the network's code" in error and "gain" in error
    run("train", "resume=a", "iterations=2")
    assert len(metrics(Path("a"))) == 2


def test_play_evaluate_and_collect(capsys):
    run("train", *TINY, "policy=lstm", "iterations=1", "run_dir=a")
    run("play", "run=a", "episodes=5")
    assert "5 episodes" in capsys.readouterr().out
    run("evaluate", "run=a", "resets.path=starts.npz")
    expected = ic.evaluate(ic.make("cartpole", 3, max_episode_length=7), ic.load_policy("a"), "starts.npz")
    assert_same(ic.ResetDataset("a/evaluation.csv")[torch.arange(30)]["episode_return"], expected["episode_return"])
    run("collect", "run=a", "iterations=2")
    first, second = (TensorDict.load_memmap(path) for path in sorted(Path("a/data").glob("window_*")))
    goes_on = ~(first["steps", "terminated"] | first["steps", "truncated"])[:, -1]
    assert_same(first["steps", "next_obs", "policy"][goes_on, -1], second["steps", "obs", "policy"][goes_on, 0])
    assert ic.to_torchrl(second).shape == (8, 6) and main(["collect", "run=a"]) == 2
    assert main(["play", "run=a", "video=a.mp4"]) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train resume=a iterations=2 env.hide_velocity=true", "its obs was"),
        ("train resume=a iterations=2 env.discrete=true", "its action was"),
        ("play run=a video=film", ".mp4"),
        ("play run=a video=True viewer=true", "Drop one"),
    ],
)
def test_a_mistake_with_an_existing_run_leaves_it_as_it_was(words, message, capsys):
    run("train", *TINY, "iterations=1", "run_dir=a")
    before = RunFolder("a").read_config()
    assert main(words.split()) == 2 and message in capsys.readouterr().err
    assert RunFolder("a").read_config() == before and len(metrics(Path("a"))) == 1


def test_play_writes_a_video(monkeypatch):
    import imageio

    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    run("train", "task=CartPole-v1", "num_envs=2", "num_steps_per_env=8", "iterations=1", "run_dir=a")
    run("play", "run=a", "video=my video.mp4")
    with imageio.get_reader("my video.mp4") as reader:
        assert reader.get_data(3).shape == (400, 600, 3)


def test_warmup_reports_and_steps_no_simulator(capsys):
    Path("untouchable.py").write_text(
        "from support import ScriptedEnv\n"
        "def make(num_envs, device):\n    env = ScriptedEnv.random(num_envs, device=device)\n"
        "    env.step = None\n    return env\n"
        "from support import Walk\n"
        "class Reads(Walk):\n    def step(self, action):\n"
        "        action.sum().item()\n        return super().step(action)\n"
    )
    run("warmup", "task=untouchable:make", "num_envs=4", "policy=gru", "policy.rnn_hidden_dim=4", "num_steps_per_env=3")
    report = capsys.readouterr().out
    assert all(
        text in report
        for text in ("steps.obs.critic", "[4, 3, 5]", "store_act", "values", "minibatch", "memory in all")
    )
    assert main(["warmup", "task=untouchable:Reads", "num_envs=4", "num_steps_per_env=3"]) == 2
    assert "untouchable.py:9" in capsys.readouterr().err and not Path("runs").exists()


def test_wandb_and_tensorboard_continue_one_run():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run("train", *TINY, "iterations=2", "logger=wandb,tensorboard", "run_dir=a")
    run("train", "resume=a", "iterations=4")
    assert {path.stem for path in Path("a/wandb").glob("offline-*/*.wandb")} == {
        f"run-{Path('a/wandb_id').read_text()}"
    }
    attached = {path.name for path in Path("a/wandb").glob("offline-*/files/**/*")}
    assert {"config.yaml", "iteration_000004.pt"} <= attached
    logged = EventAccumulator("a/tensorboard").Reload().Scalars("kl")
    assert [(e.step, e.value) for e in logged] == [(m["iteration"], pytest.approx(m["kl"])) for m in metrics(Path("a"))]


def test_a_failing_logger_does_not_end_the_run(capsys):
    run("train", *TINY, "iterations=1", "run_dir=a")
    Path("a/tensorboard").write_text("a file where its folder should be")
    run("train", "resume=a", "iterations=3", "logger=tensorboard")
    assert "tensorboard logger failed" in capsys.readouterr().err and len(metrics(Path("a"))) == 3


@pytest.mark.slow
def test_multirun_gives_each_job_a_folder():
    run("train", "--multirun", *TINY, "iterations=1", "seed=1,2", "imports=json,csv", "run_dir=sweep")
    assert [RunFolder(path).read_config()["seed"] for path in sorted(Path("sweep").iterdir())] == [1, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.slow
def test_two_ranks_stay_identical_and_draw_disjoint_rows():
    result = torchrun(ROOT / "tests" / "two_ranks.py")
    assert result.returncode == 0, result.stderr
    first, second = (torch.load(f"rank{rank}.pt") for rank in range(2))
    assert_same(first["shared"], second["shared"])
    assert first["rows"].isdisjoint(second["rows"]) and len(first["rows"] | second["rows"]) == 9
    assert not torch.equal(first["actions"], second["actions"])
    assert first["shared"]["policy"]["actor.normalizer.count"] == 2 * 3 * 6 * 4
    assert [line["steps"] for line in metrics(Path("a"))] == [48, 96, 144]
    run("train", "resume=a", "iterations=4")


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.slow
def test_a_rank_that_dies_ends_the_job():
    result = torchrun(
        "-m",
        "isaac_collect",
        "train",
        "task=two_ranks:Dies",
        "num_envs=4",
        "iterations=100000",
        "device=cpu",
        "run_dir=a",
    )
    assert result.returncode != 0 and 0 < len(metrics(Path("a"))) < 10


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_signal_to_torchrun_alone_saves_the_run(name):
    words = ["-m", "isaac_collect", "train", *TINY, "iterations=1000000", "save_interval=1000000", "run_dir=a"]
    with torchrun(*words, "device=cpu", launch=subprocess.Popen) as job:
        while job.poll() is None and not any(path.stat().st_size for path in Path().glob("a/metrics.jsonl")):
            time.sleep(0.1)
        job.send_signal(getattr(signal, name))
        job.communicate(timeout=100)  # The ranks hold its pipes until they end.
    assert RunFolder("a").load()["iteration"] == metrics(Path("a"))[-1]["iteration"]


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.slow
def test_the_ranks_states_reach_the_first_rank_alone_and_in_small_pieces():
    result = torchrun(ROOT / "tests" / "two_ranks.py", "gather")
    assert result.returncode == 0, result.stderr


def test_a_newer_format_is_refused(capsys):
    run("train", *TINY, "iterations=1", "run_dir=a")
    RunFolder("a").save(RunFolder("a").load() | {"format": 99}, 3, False)
    assert main(["export", "run=a"]) == 2 and "Upgrade" in capsys.readouterr().err
