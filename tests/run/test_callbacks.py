"""The open loop: callbacks, extra learners, and a trainer that runs more than once."""

import copy
import os
from pathlib import Path

import pytest
import torch
from support import TESTS, assert_same, torchrun
from support.launcher import TINY, in_a_scratch_folder, saved  # noqa: F401
from support.sims import metrics, run

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.run.assembly import open_task
from isaac_collect.run.config.schema import TrainConfig
from isaac_collect.run.folder import RunFolder
from isaac_collect.run.trainer import Trainer
from isaac_collect.utils.ranks import join_ranks


def stop_after_three(trainer, metrics):
    return metrics["iteration"] == 3


class OnTheSecondRank(ic.Callback):
    reads_metrics = os.environ.get("RANK") == "1"

    def wants_save(self, trainer):
        return trainer.ranks.rank == 1 and trainer.iteration == 2

    def after_iteration(self, trainer, metrics):
        if trainer.ranks.rank == 1 and trainer.iteration == 4:
            trainer.stop()


class Recorder(ic.Callback):
    def __init__(self):
        self.calls = []

    def __getattribute__(self, name):
        if name.startswith(("on_", "before_", "after_")):
            return lambda trainer, *rest: self.calls.append(f"{name} {trainer.iteration}")
        return super().__getattribute__(name)


def without_times(folder):
    return [{name: x for name, x in line.items() if "second" not in name} for line in metrics(Path(folder))]


def test_a_function_sees_every_iteration_and_changes_neither_the_weights_nor_the_log():
    seen, args = [], (*TINY, "iterations=7", "log_interval=3")
    ic.train(*args, "run_dir=plain")
    ic.train(*args, "run_dir=watched", callbacks=[lambda trainer, metrics: seen.append(metrics)])
    assert [line["iteration"] for line in seen] == [1, 2, 3, 4, 5, 6, 7]
    assert [line["iteration"] for line in without_times("plain")] == [3, 6, 7]
    assert without_times("watched") == without_times("plain")
    assert seen[5] == metrics(Path("watched"))[1] and seen[3]["episode_return"] is not None
    assert_same(ic.load_policy("watched").state_dict(), ic.load_policy("plain").state_dict())


def test_a_callback_ends_the_run_with_a_line_and_a_checkpoint_from_which_it_resumes_exactly():
    run("train", *TINY, "iterations=5", "run_dir=whole")
    run("train", *TINY, "iterations=5", "log_interval=9", "callbacks=test_callbacks:stop_after_three", "run_dir=a")
    assert saved("a") == [3] and [line["iteration"] for line in metrics(Path("a"))] == [3]
    run("train", "resume=a")
    assert_same(ic.load_policy("a").state_dict(), ic.load_policy("whole").state_dict())


def test_the_hooks_come_in_order_and_an_error_in_one_loses_nothing():
    def fail(trainer, metrics):
        assert trainer.iteration < 3

    recorder = Recorder()
    with pytest.raises(AssertionError):
        ic.train(*TINY, "save_interval=2", "log_interval=7", "run_dir=a", callbacks=[recorder, fail])
    assert recorder.calls == [
        *("before_iteration 0", "after_iteration 1"),
        *("before_iteration 1", "after_iteration 2", "on_log 2", "on_save 2"),
        *("before_iteration 2", "after_iteration 3", "on_save 3", "on_end 3"),
    ]
    assert saved("a") == [2, 3]


@pytest.mark.parametrize("execution", ["eager", "emulated"])
def test_what_a_callback_sets_takes_effect(execution):
    def freeze(trainer, metrics):
        trainer.algorithm.learning_rate = 0.0
        weights.append(copy.deepcopy(dict(trainer.policy.named_parameters())))

    weights = []
    ic.train(*TINY, "iterations=2", "ppo.schedule=fixed", f"execution={execution}", callbacks=[freeze])
    assert_same(*weights)


@pytest.mark.parametrize(
    ("named", "message"), [("stop", "module:function"), ("test_callbacks:saved", "trainer, metrics")]
)
def test_a_bad_callback_is_refused_before_a_folder_is_made(named, message, capsys):
    assert main(["train", *TINY, f"callbacks=[{named}]", "run_dir=a"]) == 2
    assert message in capsys.readouterr().err and not Path("a").exists()


@pytest.mark.parametrize("key", ["callbacks", "extra_learners"])
def test_a_stored_run_cannot_choose_code_through_them(key, capsys):
    run("train", *TINY, "iterations=1", "run_dir=a")
    folder = RunFolder("a")
    folder.write_config(folder.read_config() | {key: ["shutil:rmtree"]})
    assert main(["train", "resume=a", "iterations=2"]) == 2
    assert "standard library" in capsys.readouterr().err
    run("play", "run=a", "episodes=1")  # It needs neither.


def test_a_trainer_that_runs_twice_equals_one_that_runs_once():
    def trained(*lengths):
        config = TrainConfig(num_envs=8, num_steps_per_env=5, device="cpu")
        with join_ranks("cpu") as ranks, open_task(config, ranks) as (env, dataset):
            trainer = Trainer(config, ranks, env, dataset)
            for length in lengths:
                trainer.run(length)
            return trainer.policy.state_dict()

    assert_same(trained(1, 2), trained(3))


class Shrink(ic.Learner):
    """Pulls the actions towards zero."""

    def loss(self, minibatch):
        size = minibatch.mean(self.unroll(minibatch)["actor"].output.square().sum(-1))
        return size, {"size": size}


@pytest.mark.parametrize("execution", ["eager", pytest.param("emulated", marks=pytest.mark.slow)])
def test_an_extra_learner_has_its_own_optimizer_and_resumes_exactly(execution):
    plain = (*TINY, f"execution={execution}", "ppo.schedule=fixed", "ppo.learning_rate=0")
    args = (*plain, "extra_learners=[test_callbacks:Shrink]", "shrink.learning_rate=0.03")
    run("train", *plain, "iterations=3", "run_dir=plain")
    run("train", *args, "iterations=3", "run_dir=whole")
    run("train", *args, "iterations=2", "run_dir=a")
    run("train", "resume=a", "iterations=3")
    policy = ic.load_policy("whole")
    assert_same(ic.load_policy("a").state_dict(), policy.state_dict())
    assert (policy.version, policy.actor.normalizer.count) == (3, 3 * 8 * 6)  # Only the algorithm counts.
    size = [p.actor.step(torch.zeros(1, 4), None)[0].abs() for p in (policy, ic.load_policy("plain"))]
    assert size[0] < size[1] / 3 and metrics(Path("a"))[-1]["shrink/learning_rate"] == 0.03


@pytest.mark.slow
def test_what_one_rank_asks_for_all_ranks_do():
    args = "iterations=9", "callbacks=test_callbacks:OnTheSecondRank", "run_dir=a"
    done = torchrun(TESTS / "two_ranks.py", "words", *TINY, *args)
    assert done.returncode == 0, done.stderr
    assert saved("a") == [2, 4]
