"""Held-out rows: played as `evaluate` plays them, and of no effect on learning."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from support import MODES, TESTS, Meter, assert_same, device_of, small_policy, torchrun
from support.launcher import TINY, in_a_scratch_folder  # noqa: F401
from support.sims import metrics, run

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.envs.builtin import Cartpole
from isaac_collect.run.folder import RunFolder


def rows(count, seed=0):
    return {"state": np.random.default_rng(seed).uniform(-0.15, 0.15, (count, 4))}


class Fragile(Cartpole):
    """Far out, the reward is huge, and further out it and the observation are NaN."""

    def step(self, action):
        reward, _ = super().step(action)
        position = self.state["state"][:, 0]
        return (reward + position.square()).masked_fill(position > 1e7, torch.nan), self.state["state"][
            :, 2
        ].abs() > 0.2

    def observe(self):
        return super().observe().masked_fill(self.state["state"][:, :1] > 1e7, torch.nan)


SAC = "algorithm=sac sac.num_warmup_transitions=9 sac.replay_buffer_capacity=999 sac.batch_size=8 sac.num_updates=2"
LEARNERS = {
    "lstm": "policy=lstm policy.rnn_hidden_dim=5 resets.order=failures",
    "scaled": "ppo.normalize_value=true ppo.rnd_cfg={weight:1,state_normalization:true,reward_normalization:true}",
    "sac": SAC,
}


@pytest.mark.parametrize(("learner", "mode"), [*((name, "eager") for name in LEARNERS), ("lstm", "emulated")])
def test_rows_that_would_poison_training_leave_it_as_harmless_ones_do(learner, mode):
    np.savez("harmless.npz", **rows(3))
    np.savez("poison.npz", state=[[1e6, 0, 0, 0], [1e8, 0, 0, 0], [0, 0, 0.3, 0]])
    args = [arg for arg in TINY if not arg.startswith("ppo.")] + LEARNERS[learner].split()
    args += ["task=test_validation:Fragile", "policy.normalize_obs=true", "nonfinite=raise", f"execution={mode}"]
    args += ["resets.path=starts.npz", "validation.num_envs=3", "iterations=3", "log_interval=1"]
    for name in ("harmless", "poison"):
        run("train", *args, f"validation.path={name}.npz", f"run_dir={name}")
    harmless, poison = (RunFolder(name).load() for name in ("harmless", "poison"))
    assert_same(poison["policy"], harmless["policy"])
    assert_same(*(x["ranks"][0]["collector"]["sampler"]["order"]["failure_rate"] for x in (poison, harmless)))
    calm, wild = (metrics(Path(name))[-1] for name in ("harmless", "poison"))
    differing = {name for name in calm if calm[name] != wild[name] and "second" not in name}
    assert "validation/episode_return" in differing and all(name.startswith("validation/") for name in differing)
    assert calm["steps"] == 3 * 5 * 6 and wild["validation/nonfinite_steps"] > 0


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("has_training_rows", [True, False])
def test_held_out_episodes_are_those_of_evaluate_and_cost_no_host_read(mode, has_training_rows):
    env = ic.make("cartpole", 7, device_of(mode), max_episode_length=30)
    training, held_out = ic.ResetDataset(rows(20)).split(0.7, seed=5)
    policy = small_policy(env, "gru")
    options = {"validation": held_out, "validation_envs": 2, "execution": mode}
    collector = ic.Collector(env, policy, 24, training if has_training_rows else None, **options)
    played = []
    for _ in range(5):
        batch = collector.collect()
        played.append(collector.validation_episodes())
        assert batch.shape == collector.fake_tensordict().shape == (5,)
        assert torch.isin(collector.episodes()["env"], collector.training_envs).all()
        if has_training_rows:
            assert set(batch["steps", "reset_row"].flatten().tolist()) <= set(training.shard_row_numbers().tolist())
        else:
            first = batch["steps", "obs", "policy"][batch["steps", "is_init"]]
            assert "reset_row" not in batch["steps"] and (first[:, 1].abs() <= 0.05).all()
    with Meter() as meter:
        collector.collect()
    assert meter.reads == 1
    played, expected = torch.cat(played), ic.evaluate(env, policy, held_out)
    length_of = dict(zip(expected["reset_row"].tolist(), expected["episode_length"].tolist()))
    assert set(played["reset_row"].tolist()) == set(length_of) and len(set(length_of.values())) > 1
    assert played["episode_length"].tolist() == [length_of[row] for row in played["reset_row"].tolist()]


def test_on_gymnasium_only_the_held_out_envs_get_options():
    env = gymnasium.make_vec("Pendulum-v1", 3, vectorization_mode="sync", max_episode_steps=2)
    collector = ic.Collector(env, lambda obs: obs[:, :1], 5, validation={"x_init": [1e-9], "y_init": [1e-9]})
    assert collector.collect()["steps", "reward"].max() < -0.01
    assert (collector.validation_episodes()["episode_return"] > -0.01).all() and len(
        collector.validation_episodes()
    ) == 2


def test_it_chooses_the_best_checkpoint_and_resumes_exactly():
    args = *TINY, "resets.path=starts.npz", "validation.fraction=0.3", "validation.num_envs=2", "save_interval=1"
    args += "env.max_episode_length=30", "num_steps_per_env=16"
    run("train", *args, "iterations=6", "run_dir=whole")
    run("train", *args, "iterations=3", "run_dir=a")
    run("train", "resume=a", "iterations=6")
    assert_same(ic.load_policy("a").state_dict(), ic.load_policy("whole").state_dict())
    curve, again = ([line["validation/episode_return"] for line in metrics(Path(name))] for name in ("whole", "a"))
    best = RunFolder("a").load("best")
    assert curve == again and best["progress"]["best"] == curve[best["iteration"] - 1] == max(filter(None, curve))
    assert best["progress"]["best"] not in [line["episode_return"] for line in metrics(Path("a"))]
    run("evaluate", "run=a")
    run("play", "run=a", "num_envs=1", "episodes=1")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("validation.fraction=0.2", "need a dataset"),
        ("resets.path=starts.npz validation.fraction=0.001", "no rows"),
        ("validation.num_envs=2", "needs held-out rows"),
        ("validation.path=starts.npz validation.num_envs=8", "none of the 8 to train"),
        ("validation.path=starts.npz validation.fraction=0.5", "exclude each other"),
        ("validation.path=missing.npz", "does not exist"),
    ],
)
def test_bad_settings_leave_no_run(args, message, capsys):
    assert main(["train", *TINY, *args.split(), "run_dir=a"]) == 2
    assert message in capsys.readouterr().err and not Path("a").exists()


@pytest.mark.slow
def test_two_ranks_share_the_held_out_rows():
    args = "resets.path=starts.npz", "validation.fraction=0.2", "validation.num_envs=2", "iterations=4", "run_dir=a"
    done = torchrun(TESTS / "two_ranks.py", "words", *TINY, *args, "stagger=false", "resets.order=failures")
    assert done.returncode == 0, done.stderr
    training, held_out = ic.ResetDataset("starts.npz").split(0.8)
    trained_on = set.union(*(torch.load(f"rank{rank}.pt", weights_only=False)["rows"] for rank in range(2)))
    assert trained_on <= set(training.shard_row_numbers().tolist())
    assert sum(line["validation/episodes"] for line in metrics(Path("a"))) >= 2 * 2 * 3
    listed = np.loadtxt("a/failure_rates.csv", delimiter=",", skiprows=1)[:, 0]
    assert set(listed).isdisjoint(held_out.shard_row_numbers().tolist()) and len(listed) == 24
