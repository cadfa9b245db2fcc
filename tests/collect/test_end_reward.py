"""The default leaves a time-out's step out only while its reward is an ordinary one."""

import pytest
import torch
from support import MODES, Meter, device_of, small_policy
from support.sims import run
from tensordict import TensorDict

import isaac_collect as ic
from isaac_collect.collect.final_obs import EndRewardWatch

BEST = torch.tensor([1.0, -1.0, 0.0])


class Scored:
    """An rsl_rl VecEnv without final observations, which pays `bonus` times a score on the step that times out."""

    num_actions, max_episode_length = 3, 100

    def __init__(self, num_envs, device="cpu", bonus=1.0, noise=0.0):
        self.num_envs, self.device, self.bonus, self.noise = num_envs, device, bonus, noise
        self.episode_length_buf = torch.arange(num_envs, device=device) % 100

    def get_observations(self):
        return TensorDict(policy=(self.episode_length_buf == 99).float()[:, None], batch_size=[self.num_envs])

    def step(self, action):
        self.episode_length_buf += 1
        done = self.episode_length_buf >= self.max_episode_length
        self.episode_length_buf.masked_fill_(done, 0)
        score = 6 - (action - BEST.to(self.device)).square().sum(1)
        reward = self.bonus * done * score + self.noise * torch.randn_like(score)
        return self.get_observations(), reward, done, {"time_outs": done}


def collector_on(env, mode="eager", final_obs="auto"):
    return ic.Collector(env, small_policy(env), 10, final_obs=final_obs, execution=mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("bonus", "final_obs", "is_kept"), [(9, "auto", True), (0, "auto", False), (9, "early", False)]
)
def test_a_time_outs_step_is_kept_from_the_first_rollout_if_it_pays(mode, bonus, final_obs, is_kept):
    steps = collector_on(Scored(100, device_of(mode), bonus, noise=0.1), mode, final_obs).collect()["steps"]
    timed_out = steps[steps["truncated"]]
    assert timed_out["valid"].tolist() == [is_kept] * 10
    if is_kept:  # as rsl_rl bootstraps
        torch.testing.assert_close(timed_out["next_value"], timed_out["value"])


def test_what_the_watch_has_seen_outlives_a_checkpoint_and_costs_no_host_read():
    first = collector_on(Scored(100))
    first.collect()
    second = collector_on(Scored(50, bonus=0.0))
    second.load_state_dict(first.state_dict())
    second.collect()
    with Meter() as meter:
        steps = second.collect()["steps"]
    assert meter.reads == 1
    assert steps["valid"].all()


def test_the_default_learns_a_score_that_is_paid_at_the_time_limit(tmp_path):
    words = "task=test_end_reward:Scored num_envs=2048 iterations=20 policy.hidden_dims=[16] ppo.gamma=0.5"
    run("train", *words.split(), "ppo.num_learning_epochs=3", f"run_dir={tmp_path}/a")
    action, _ = ic.load_policy(tmp_path / "a").actor.step({"policy": torch.ones(1, 1)}, None)
    assert (action - BEST).abs().max() < 0.6


def rollouts_until_seen(ordinary, bonus, seed, most=60):
    """`ordinary(age)` is the reward that knows nothing of the time limit of 200."""
    torch.manual_seed(seed)
    watch = EndRewardWatch(1024, torch.device("cpu"))
    start = torch.randint(200, (1024, 1))
    for rollout in range(most):
        age = (start + 24 * rollout + torch.arange(24)) % 200
        timed_out = age == 199
        watch.look(ordinary(age) + timed_out * bonus(age), timed_out, timed_out)
        if watch.is_seen:
            return rollout
    return None


def noise(age):
    return torch.randn(age.shape)


ORDINARY = {
    "noise": noise,
    "heavy tails": lambda age: noise(age) ** 3,
    "a trend": lambda age: age / 200 + 0.01 * noise(age),
    "rare events": lambda age: (torch.rand(age.shape) < 0.01).float(),
    "a constant": lambda age: torch.ones(age.shape),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ORDINARY)
def test_an_ordinary_reward_is_never_taken_for_a_special_one(kind, seed):
    assert rollouts_until_seen(ORDINARY[kind], lambda age: 0.0, seed) is None


@pytest.mark.parametrize(
    "bonus",
    [lambda age: 0.5, lambda age: -0.5, lambda age: 1.5 * noise(age), lambda age: 30 * (torch.rand(age.shape) < 0.002)],
    ids=["below the noise", "a penalty", "with mean zero", "a rare success"],
)
def test_a_special_reward_is_found_among_noise(bonus):
    assert rollouts_until_seen(noise, bonus, seed=0) < 20


class WithFinalObs(Scored):
    def step(self, action):
        obs, reward, done, extras = super().step(action)
        return obs, reward, done, extras | {"final_obs": TensorDict(policy=torch.full_like(obs["policy"], -3.0))}


@pytest.mark.parametrize("mode", MODES)
def test_where_the_env_gives_final_observations_each_step_that_counts_is_exact(mode):
    collector = collector_on(WithFinalObs(100, device_of(mode), 9, noise=0.1), mode)
    wanted = collector.policy.critic({("policy",): torch.full((1, 1), -3.0, device=device_of(mode))}, {})[0].item()
    for _ in range(3):
        steps = collector.collect()["steps"]
        kept = steps["next_value"][steps["truncated"] & steps["valid"]]
        assert kept.tolist() == pytest.approx([wanted] * len(kept), abs=1e-6)
    assert len(kept) == 10
