"""Clips, tables, configs and paths mean what their authors meant, or are refused."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from gymnasium.spaces import Box
from support import Walk, small_policy
from support.configs import skrl_config
from support.launcher import TINY, in_a_scratch_folder  # noqa: F401
from support.rl_games_peer import config_like_factorys
from support.sims import run

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.interop.agent_file import convert_any
from isaac_collect.run.folder import RunFolder

USER = {"num_envs": 8, "device": "cpu"}


def reference_of(motions, step_dt=0.02, **settings):
    env = Walk()
    env.step_dt = step_dt
    policy = small_policy(env)
    fake = ic.Collector(env, policy, 4).fake_tensordict()
    small = {"hidden_dims": [4], "replay_buffer_capacity": 9}
    return ic.AMP(policy, fake, motions=motions, obs_group="policy", **small, **settings).reference


def steady_motion(fps, frames=30):
    """Its first value is the time."""
    return np.arange(frames)[:, None] / fps * [1.0, -3.0]


def save_clip(name, fps, frames=30, **about):
    if name.endswith(".npz"):
        np.savez(name, state=steady_motion(fps, frames), fps=fps)
    else:
        clip = {"LoopMode": "Wrap", "FrameDuration": 1 / fps, "Frames": steady_motion(fps, frames).tolist()}
        Path(name).write_text(json.dumps(clip | about, indent=1))


@pytest.mark.parametrize("name", ["walk.npz", "walk.txt", "walk.json"])
@pytest.mark.parametrize("fps", [30, 50, 120, 200])
def test_a_clips_transitions_last_one_step_at_any_frame_rate(name, fps):
    save_clip(name, fps)
    before, after = reference_of(name).chunk(2, 1)
    torch.testing.assert_close(after - before, torch.tensor([0.02, -0.06]).expand_as(before), atol=1e-5, rtol=0)


@pytest.mark.parametrize("motions", ["clips [new]", "clips [new]/*.npz", ["clips [new]/a.npz", "clips [new]/b*"]])
def test_a_folder_or_a_glob_is_its_clips(motions):
    Path("clips [new]").mkdir()
    Path("clips [new]/README.md").write_text("Two walks.")
    save_clip("clips [new]/a.npz", 50, 7)
    save_clip("clips [new]/b.npz", 100, 12)
    assert len(reference_of(motions)) == 6 + 10
    with pytest.raises(ic.UsageError, match=r"frame rates \[50.0, 100.0\].*step_dt"):
        reference_of(motions, step_dt=None)


@pytest.mark.parametrize("duration", [None, "n/a", 0, float("nan")])
def test_a_frame_duration_that_is_no_time_is_refused(duration):
    save_clip("walk.json", 50, FrameDuration=duration)
    with pytest.raises(ic.UsageError, match="walk.json: frame_duration"):
        reference_of("walk.json")


def test_clips_get_the_share_of_their_motion_weights():
    save_clip("a.txt", 50, 11, MotionWeight=3.0)
    save_clip("b.txt", 50, 101, MotionWeight=1.0)
    rows = reference_of(["a.txt", "b.txt"])
    assert len(rows) == 400
    assert rows[:300, 0].max() < 0.2


def test_clips_are_joined_by_name():
    x, y = np.full((5, 1), 0.1), np.full((5, 1), 5.0)
    np.savez("a.npz", x=x, y=y, joint_names=["hip", "knee"])
    np.savez("b.npz", y=y, x=x)
    assert len(reference_of(["a.npz", "b.npz"]).unique(dim=0)) == 1
    for other in ({"x": x, "z": y}, {"x": x, "y": y, "joint_names": ["knee", "hip"]}):
        np.savez("b.npz", **other)
        with pytest.raises(ic.UsageError, match=r"b.npz has the (fields|joint_names)"):
            reference_of(["a.npz", "b.npz"])


@pytest.mark.parametrize("text", ["0,1,2\n0.5,-0.25,3\n0.3,0.75,7\n", "0;1;2\n3;-0,25;3\n4;0,75;7\n"])
def test_a_header_of_column_numbers_is_no_start_state(text):
    Path("starts.csv").write_text(text)
    assert ic.ResetDataset("starts.csv", fields={"state": "0:3"})[torch.arange(2)]["state"][:, 2].tolist() == [3, 7]
    Path("starts.csv").write_text("0,1,2\n4,5,6\n")
    with pytest.raises(ic.UsageError, match="could be a header or a row"):
        ic.ResetDataset("starts.csv", fields={"state": "0:3"})


def test_picking_columns_by_number_draws_no_advice_to_do_so(capsys):
    Path("starts.csv").write_text("0.1,0,0.01,0\n-0.1,0,0.02,0\n")
    words = "resets.path=starts.csv", "resets.fields={state:'0:4'}", "resets.order=failures"
    run("train", *TINY, "iterations=1", *words)
    assert "column names" not in capsys.readouterr().err


def test_rl_games_actions_are_stretched_to_the_space():
    torques = []

    def pendulum():
        return gym.wrappers.TransformAction(gym.make("Pendulum-v1"), lambda x: torques.append(x[0]) or x, None)

    config = config_like_factorys(central=False, rnn=None, bound_loss_type="regularisation")
    del config["params"]["env"]
    Path("agent.yaml").write_text(yaml.safe_dump(config))
    folder = ic.train("agent=agent.yaml", "iterations=3", "run_dir=a", env=gym.vector.SyncVectorEnv([pendulum] * 8))
    assert (min(torques), max(torques)) == (-2, 2)
    assert RunFolder(folder).read_config()["policy"]["action_range"] == [[-2], [2]]


def test_a_stretched_gaussian_is_a_plain_one_in_other_units():
    env = Walk()
    plain = small_policy(env, init_std=0.3).actor.distribution
    stretched = small_policy(env, init_std=0.3, distribution="stretched", action_range=[[0, -3], [4, 3]])
    stretched = stretched.actor.distribution
    params, noise = torch.randn(2, 5, 2)
    action = stretched.sample(params, noise)
    torch.testing.assert_close(action, torch.tensor([2, 0]) + torch.tensor([2, 3]) * plain.sample(params, noise))
    torch.testing.assert_close(stretched.log_prob(params, action), plain.log_prob(params, plain.sample(params, noise)))


def test_skrl_1s_names_give_the_same_settings():
    old = skrl_config()
    renamed = {
        "gae_lambda": "lambda",
        "task_reward_scale": "task_reward_weight",
        "observation_preprocessor": "state_preprocessor",
        "amp_observation_preprocessor": "amp_state_preprocessor",
    }
    old["agent"] = {renamed.get(name, name): x for name, x in old["agent"].items() if name != "style_reward_scale"}
    old["agent"] |= {"style_reward_weight": 0.85, "discriminator_reward_scale": 2.0, "clip_predicted_values": True}
    assert convert_any(old, USER) == convert_any(skrl_config(), USER)


@pytest.mark.parametrize("name", ["0_policy=lstm,seed=0", "läufe", "2024_01", "walk (1)", "1e3"])
def test_paths_are_taken_as_typed(name):
    run("train", *TINY, "iterations=1", f"run_dir={name}")
    run("train", "num_envs=4", "iterations=1", "algorithm=distillation", f"teacher={name}", "run_dir=a")
    shutil.copy("starts.npz", f"{name}.npz")
    amp = "amp.obs_group=policy", "amp.hidden_dims=[8]", "amp.replay_buffer_capacity=9", f"amp.motions={name}.npz"
    run("train", *TINY, "iterations=1", *amp, "run_dir=b")
    assert RunFolder("a").read_config()["teacher"].split("/checkpoints")[0].endswith(name)
    assert RunFolder("b").read_config()["amp"]["motions"].endswith(f"{name}.npz")


@pytest.mark.slow
def test_a_sweep_fills_in_a_folder_that_is_named_after_the_seed():
    Path("mine.yaml").write_text("task: recall\nnum_envs: 8\niterations: 1\nrun_dir: runs/s${seed}\n")
    assert main(["train", "config=mine.yaml", "--multirun", "seed=4,5"]) == 0
    assert [RunFolder(f"runs/s{seed}").read_config()["seed"] for seed in (4, 5)] == [4, 5]


class LabsPPO(ic.PPO):
    def __init__(self, policy, fake_batch, penalty=0.0, **settings):
        super().__init__(policy, fake_batch, **settings)
        LabsPPO.received = penalty, self.config.gamma


def test_a_forks_own_key_reaches_the_class_that_takes_it(capsys):
    algorithm = {"class_name": "PPO", "gamma": 0.83, "penalty": 0.37}
    networks = {"actor_hidden_dims": [4], "critic_hidden_dims": [4]}
    Path("agent.yaml").write_text(yaml.safe_dump({"algorithm": algorithm, "policy": networks}))
    words = "train", "agent=agent.yaml", "num_envs=4", "iterations=1"
    assert main(list(words)) == 2
    assert "algorithm.penalty" in capsys.readouterr().err
    run(*words, f"algorithm={__name__}:LabsPPO", "run_dir=a")
    assert LabsPPO.received == (0.37, 0.83)
    run(*words, "algorithm=sac", "--cfg", "job")


def test_clipped_actions_lie_inside_a_float64_box():
    space, seen = Box(-0.1, 0.1, (1,), np.float64), []

    def pendulum():
        return gym.wrappers.TransformAction(gym.make("Pendulum-v1"), lambda x: seen.append(float(x[0])) or x, space)

    env = gym.vector.SyncVectorEnv([pendulum] * 4)
    ic.Collector(env, small_policy(env), 8).collect()
    assert 0.0999 < max(map(abs, seen)) <= 0.1


def test_sac_takes_no_guard_for_its_bounds():
    env = Walk(action_space=Box(-np.inf, np.inf, (2,)))
    with pytest.raises(ic.UsageError, match="action_range"):
        ic.ActorCritic(ic.wrap(env, clip_actions=100), distribution="squashed")
    env = Walk(action_space=Box(-np.inf, np.inf, (2,)))
    policy = ic.ActorCritic(ic.wrap(env, clip_actions=3), distribution="squashed")
    assert policy.actor.distribution.range_scale.tolist() == [3, 3]
