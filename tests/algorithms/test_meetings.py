"""Options of the algorithms where they meet another feature."""

import warnings

import pytest
import torch
from gymnasium.spaces import Box
from support import Walk, small_policy
from support.features import Puck, words_for

import isaac_collect as ic


class Cancelling:
    """The terms of one group nearly cancel, and the other group is zero."""

    num_envs, device, single_action_space = 2000, "cpu", Box(-1, 1, (2,))

    def __init__(self, scale, missing=0.0):
        self.scale, self.missing = scale, missing

    def reset(self):
        return torch.zeros(self.num_envs, 2), {}

    def step(self, action):
        large = self.scale * (1 + torch.rand(self.num_envs))
        terms = {"gain": large, "effort": -0.01 * action[:, 0].square(), "cost": -large, "goal": 0 * large}
        never = torch.zeros(self.num_envs, dtype=torch.bool)
        return self.reset()[0], sum(terms.values()) + self.missing, never, never, {"terms": terms}


def learn_with_groups(env):
    env = ic.wrap(env, reward_groups={"dense": ["cost", "gain", "effort"], "sparse": ["goal"]})
    policy = small_policy(env)
    collector = ic.Collector(env, policy, 3)
    return ic.PPO(policy, collector.fake_tensordict(), num_learning_epochs=1).update(collector.collect())


@pytest.mark.parametrize("scale", [1e-3, 1.0, 3e3])
def test_rounding_in_the_sum_of_reward_groups_ends_no_run(scale):
    assert learn_with_groups(Cancelling(scale))["value_loss"] >= 0


def test_a_term_that_is_in_no_group_still_does():
    with pytest.raises(ic.UsageError, match="sum of its groups"):
        learn_with_groups(Cancelling(1.0, missing=0.003))


def test_the_gradient_penalty_follows_the_path_through_the_estimator():
    env = Puck(32, "cpu", 0)
    policy = small_policy(env, estimator={"target": "velocity", "history": 1})
    policy.actor.mlp[0].weight.data[:, :2] = 0.0  # The actor reads only the estimate.
    collector = ic.Collector(env, policy, 5)
    batch = collector.collect()
    obs, action = (batch["steps"][key].flatten(0, 1) for key in (("obs", "policy"), "action"))

    @torch.no_grad()
    def log_prob(x):
        return policy.actor.distribution.log_prob(policy.actor({("policy",): x}, {})[0], action)

    slopes = [(log_prob(obs + step) - log_prob(obs - step)) / 0.1 for step in 0.05 * torch.eye(2)]
    options = {"smoothness": {"form": "gradient"}, "num_learning_epochs": 1, "num_mini_batches": 1}
    found = ic.PPO(policy, collector.fake_tensordict(), **options).update(batch)["smoothness_loss"]
    assert found == pytest.approx(torch.stack(slopes).square().sum(0).mean().item(), rel=0.1)


def test_a_smooth_value_beside_a_separate_critic_is_refused_with_both_names(tmp_path):
    words = *words_for("separate_critic"), "ppo.smoothness.value_coef=0.1", "num_envs=8", f"run_dir={tmp_path}/a"
    with pytest.raises(ic.UsageError, match=r"value_coef.*critic_cfg|critic_cfg.*value_coef"):
        ic.train(*words)


@pytest.mark.parametrize(("value_range", "is_outside"), [([0, 10], True), ([-10, 0], False), ([-5, 5], False)])
def test_sac_says_when_its_targets_leave_the_bins(value_range, is_outside):
    env = Walk(8)  # It has only costs.
    policy = small_policy(env, distribution="squashed", critic=False)
    collector = ic.Collector(env, policy, 4, final_obs="all")
    small = {"replay_buffer_capacity": 999, "num_warmup_transitions": 32, "batch_size": 32, "num_updates": 6}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        options = small | {"value_range": value_range, "tau": 0.5, "critic_learning_rate": 0.02}
        sac = ic.SAC(policy, collector.fake_tensordict(), **options)
        for _ in range(20):
            sac.update(collector.collect())
    assert any("value_range" in str(warning.message) for warning in caught) == is_outside


def test_an_extra_learner_does_not_train_the_estimator_a_second_time(tmp_path):
    def samples_seen(name, *words):
        small = "task=support.features:puck", "num_envs=8", "iterations=2", "policy.hidden_dims=[4]"
        run = ic.train(*small, *words_for("estimator"), *words, f"run_dir={tmp_path / name}")
        return ic.load_policy(run).actor.estimator.normalizer.count

    assert samples_seen("a", "extra_learners=[support.own_parts:Reinforce]") == samples_seen("b") > 0


@pytest.mark.parametrize("execution", ["eager", "emulated"])
@pytest.mark.parametrize(("group", "critic_cfg"), [("velocity", None), ("critic", {"learning_rate": 0.003})])
def test_a_teacher_gets_a_group_that_none_of_ppos_own_networks_reads(group, critic_cfg, execution):
    env = Puck(8, "cpu", 0)
    teacher = small_policy(env, seed=1, obs_groups={"actor": [group]})
    policy = small_policy(env)
    collector = ic.Collector(env, policy, 5, execution=execution)
    options = {"imitation_coef": 0.3, "num_learning_epochs": 1, "num_mini_batches": 1, "execution": execution}
    ppo = ic.PPO(policy, collector.fake_tensordict(), teacher=teacher, critic_cfg=critic_cfg, **options)
    batch = collector.collect()
    obs = batch["steps", "obs"].reshape(-1)
    error = (policy.actor.step(obs, None)[0] - teacher.actor.step(obs, None)[0]).square().mean()
    assert ppo.update(batch)["imitation_loss"] == pytest.approx(error.item(), rel=1e-4)
