"""What an env's observations, actions and state mean is never guessed in silence, nor lost."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import MODES, ScriptedEnv, Walk, device_of, small_policy, train
from support.sims import metrics, run
from support.spaces import vector
from tensordict import TensorDict
from torch import nn

import isaac_collect as ic

CNN = {"output_channels": [4], "kernel_size": 3, "stride": 1}


class Shows(Walk):
    def __init__(self, *shape):
        super().__init__()
        self.x = torch.randn(6, *shape)

    def observe(self):
        return {"policy": self.x}


@pytest.mark.parametrize(
    ("shape", "options", "planes"),
    [
        ((12, 10, 10), {}, lambda x: x),
        ((10, 10, 12), {}, lambda x: x.permute(0, 3, 1, 2)),
        ((12, 9, 8), {"image_channels": "first"}, lambda x: x),
        ((35,), {"obs_shapes": {"policy": [1, 7, 5]}}, lambda x: x.view(6, 1, 7, 5)),
    ],
)
def test_the_first_convolution_gets_the_planes_that_are_meant(shape, options, planes):
    task, seen = Shows(*shape), []
    actor = small_policy(task, cnn=CNN, **options).actor
    next(m for m in actor.modules() if isinstance(m, nn.Conv2d)).register_forward_pre_hook(lambda _, x: seen.extend(x))
    actor.step(task.observe(), None)
    assert torch.equal(seen[0], planes(task.x))


def test_doubt_about_an_image_is_said_and_can_be_settled():
    with pytest.warns(UserWarning, match="image_channels"):
        small_policy(Shows(12, 9, 8), cnn=CNN)
    with pytest.raises(ic.UsageError, match="cnn settings have no effect"):
        small_policy(Shows(35), cnn=CNN)
    assert small_policy(Shows(12, 9, 8), obs_shapes={"policy": [864]}).actor.vector_dim == 864
    with pytest.raises(ic.UsageError, match="product is 35"):
        small_policy(Shows(35), obs_shapes={"policy": [1, 6, 6]})


def test_choices_are_one_hot_or_named():
    env = vector(spaces.MultiDiscrete([2, 3], start=[0, 5]))
    with pytest.warns(UserWarning, match="Discrete"):
        small_policy(env)
    policy = small_policy(env, one_hot=True)
    assert policy.actor.vector({("policy",): torch.tensor([[1, 5]])}).tolist() == [[0, 1, 1, 0, 0]]
    assert train(env, policy, 1)[2][0]["first_ratio_error"] < 1e-5


@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (spaces.Box(0, 9, (3,), np.uint16), spaces.MultiBinary(3)),
        (spaces.MultiBinary(4), spaces.MultiBinary([2, 2])),
        (spaces.Box(-1, 1, (3,), np.float64), spaces.Box(-3, 3, (2,), np.int32)),
    ],
)
def test_unusual_spaces_train(observations, actions):
    env = vector(observations, actions)
    assert train(env, small_policy(env), 1)[2][0]["first_ratio_error"] < 1e-5


def test_text_is_left_out_by_name():
    with pytest.warns(UserWarning, match="'mission' is a Text"):
        env = ic.wrap(vector(spaces.Dict(policy=spaces.Box(-1, 1, (3,)), mission=spaces.Text(5))))
    assert list(ic.Collector(env, small_policy(env), 4).collect()["steps", "obs"].keys()) == ["policy"]


def test_columns_maniskills_name_and_log_terms():
    class Unusual(ScriptedEnv):
        def step(self, action):
            obs, reward, terminated, truncated, _ = super().step(action)
            logs = {"episode": {"won": torch.zeros(1) if self.time % 2 else torch.ones(3)}, "log": {"other": 1.0}}
            return obs, reward[:, None], terminated[:, None], truncated, {"final_observation": self.final, **logs}

    envs = [ic.wrap(kind.random()) for kind in (ScriptedEnv, Unusual)]
    usual, unusual = (ic.Collector(env, small_policy(env), 8).collect()["steps"] for env in envs)
    assert usual["truncated"].any() and (usual == unusual).all() and envs[1].log.means() == {"won": 0.75}


class Hurries(Walk):
    capturable, steps = False, 0

    def step(self, action):
        self.steps += 1
        self.max_episode_length = 50 if self.steps < 3 else 2
        return super().step(action)


@pytest.mark.parametrize("mode", MODES)
def test_a_time_limit_that_shrinks_within_a_window_bootstraps_right(mode):
    tasks = [Hurries(limit=50, rate=0, device=device_of(mode)) for _ in range(2)]
    slots, whole = (
        ic.Collector(task, small_policy(task, "gru"), 12, final_obs=kind, execution=mode).collect()["steps"]
        for task, kind in zip(tasks, ("bootstrap", "all"))
    )
    assert slots["truncated"].sum() == 30
    torch.testing.assert_close(slots["next_value"], whole["next_value"])


@pytest.mark.parametrize("mode", MODES)
def test_nan_in_a_final_observation_that_only_the_actor_reads_is_not_valid(mode):
    flags = torch.zeros(2, 4, 6, dtype=torch.bool)
    flags[1, 1] = True
    env = ScriptedEnv(*flags, device=device_of(mode))
    env.tamper = lambda env: env.final["policy"][2, 0].fill_(torch.nan)
    steps = ic.Collector(env, small_policy(env), 4, final_obs="all", execution=mode).collect()["steps"]
    assert (~steps["valid"]).nonzero().tolist() == [[2, 1]]


class Noisy(nn.Module):
    def __init__(self, shapes, outputs):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 16), nn.Dropout(0.5), nn.Linear(16, outputs))

    def step(self, obs, memory):
        return self.layers(obs["policy"]), memory


def test_evaluation_has_no_dropout(tmp_path):
    run(
        "train",
        "task=support:Walk",
        "num_envs=6",
        "iterations=1",
        "policy.actor.network=test_meaning:Noisy",
        f"run_dir={tmp_path}",
    )
    policy = ic.load_policy(tmp_path)
    assert not any(module.training for module in policy.modules())
    returns = ic.evaluate(Walk(rate=0), policy.train(), ic.ResetDataset({"start": torch.ones(6, 2)}))["episode_return"]
    torch.testing.assert_close(returns, returns[:1].expand(6))
    assert policy.actor.module.layers[1].training
    assert "Actor: policy [2] -> Noisy -> Gaussian" in (tmp_path / "train.log").read_text()


@pytest.mark.parametrize(("std_type", "raw"), [("scalar", 0.37), ("log", np.log(0.37))])
def test_init_std_reaches_a_users_actor(std_type, raw):
    policy = small_policy(Walk(), actor=Noisy, state_dependent_std=True, init_std=0.37, std_type=std_type)
    output, _ = policy.actor({("policy",): torch.randn(5, 2)}, {})
    torch.testing.assert_close(output[:, 2:], torch.full((5, 2), raw))


@pytest.mark.parametrize("state_dependent", [False, True])
def test_a_deviation_at_its_floor_rises_again(state_dependent):
    task = Walk(32)
    policy = small_policy(task, init_std=0.1, std_range=(0.3, 2.0), state_dependent_std=state_dependent)
    stats = train(task, policy, 10, learning_rate=2e-2, schedule="fixed", entropy_coef=1.0)[2]
    assert stats[-1]["entropy"] > stats[0]["entropy"] + 1


@pytest.mark.parametrize("reading", [1e3, 1e4, -1e6])
def test_one_outlier_does_not_flatten_an_input(reading, caplog):
    env = ScriptedEnv.random(64)
    env.tamper = lambda env: env.obs["policy"][5, 1].fill_(reading) if env.time == 13 else None
    policy = small_policy(env, normalize_obs=True)
    train(env, policy, 2)
    assert policy.actor.normalizer.var[1] < 3 and "entry 1 of the observation group 'policy'" in caplog.text


def test_a_change_of_scale_in_all_envs_is_no_outlier():
    env = ScriptedEnv.random(64)
    env.tamper = lambda env: env.obs["policy"].mul_(1e3) if env.time >= 10 else None
    policy = small_policy(env, normalize_obs=True)
    train(env, policy, 2)
    assert (policy.actor.normalizer.var / 5e5 - 1).abs().max() < 0.2


made = []


def normalised_pendulums(num_envs, device):
    made.append(gym.wrappers.vector.NormalizeObservation(gym.make_vec("Pendulum-v1", num_envs, "sync")))
    return made[-1]


@pytest.mark.slow
def test_a_factorys_env_is_seeded_and_its_wrappers_statistics_go_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, seed in zip("abc", (3, 3, 4)):
        run(
            "train",
            "task=test_meaning:normalised_pendulums",
            "num_envs=4",
            "iterations=2",
            f"seed={seed}",
            f"run_dir={name}",
        )
    a, b, c = (metrics(Path(name))[0]["value_loss"] for name in "abc")
    assert a == b != c
    run("train", "resume=a", "iterations=3")
    trained = made[-1].obs_rms.count
    assert trained > 3 * 4 * 24
    run("play", "run=a", "num_envs=1", "episodes=1")
    assert made[-1].num_envs == 1
    assert made[-1].obs_rms.count == trained


class Levels(Walk):
    capturable, level = False, 0

    def step(self, action):
        self.level += 1
        return torch.full((self.num_envs,), float(self.level)), super().step(action)[1]


def test_collect_goes_on_from_the_runs_curriculum(tmp_path):
    run("train", "task=test_meaning:Levels", "num_envs=4", "num_steps_per_env=5", "iterations=2", f"run_dir={tmp_path}")
    run("collect", f"run={tmp_path}", "iterations=1")
    assert TensorDict.load_memmap(tmp_path / "data/window_000000")["steps", "reward"][0].tolist() == [
        11,
        12,
        13,
        14,
        15,
    ]


@pytest.mark.filterwarnings("error:.*not restored")
@pytest.mark.parametrize("count", [2, 7])
def test_each_envs_own_wrapper_gets_statistics_at_any_env_count(count):
    wrappers = [gym.wrappers.NormalizeObservation]
    old, new = (ic.wrap(gym.make_vec("Pendulum-v1", n, "sync", wrappers=wrappers)) for n in (3, count))
    ic.Collector(old, small_policy(old), 9).collect()
    new.load_state_dict(old.state_dict())
    for index, env in enumerate(new.unwrapped.envs):
        assert np.array_equal(env.obs_rms.mean, old.unwrapped.envs[index % 3].obs_rms.mean)
