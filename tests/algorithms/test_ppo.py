import copy

import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from support import KINDS, MODES, ScriptedEnv, Walk, assert_same, device_of, slow_gae, small_policy, train
from support.slow_ppo import slow_distribution, slow_outputs
from torch import distributions, nn

import isaac_collect as ic


def slow_update(policy, batch, optimizer, epochs):
    """PPO as textbooks and rsl_rl have it, on one minibatch, with torch's distributions, clipping and optimizers."""
    steps, kls = batch["steps"], []
    advantage = slow_gae(steps, 0.99, 0.95)
    target, advantage = advantage + steps["value"], (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    with torch.no_grad():
        old = slow_distribution(policy, slow_outputs(policy.actor, steps, batch["memory", "actor"]))
    for epoch in range(epochs):
        new = slow_distribution(policy, slow_outputs(policy.actor, steps, batch["memory", "actor"]))
        value = slow_outputs(policy.critic, steps, batch["memory", "critic"])[..., 0]
        kls.append(distributions.kl_divergence(old, new).mean().item())
        group = optimizer.param_groups[0]
        if kls[-1] > 0.02:
            group["lr"] = max(1e-5, group["lr"] / 1.5)
        elif epoch and kls[-1] < 0.005:
            group["lr"] = min(1e-2, group["lr"] * 1.5)
        ratio = (new.log_prob(steps["action"]) - steps["log_prob"]).exp()
        surrogate = torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2)).mean()
        clipped = steps["value"] + (value - steps["value"]).clamp(-0.2, 0.2)
        loss = (
            surrogate + torch.max((value - target) ** 2, (clipped - target) ** 2).mean() - 0.01 * new.entropy().mean()
        )
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(policy.actor.parameters(), 0.3)
        nn.utils.clip_grad_norm_(policy.critic.parameters(), 0.3)
        optimizer.step()
    return sum(kls) / epochs


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("rnn", "space", "optimizer", "options"),
    [
        (None, Box(-1, 1, (2,)), "adam", {}),
        (None, Discrete(3), "adamw", {}),
        ("lstm", Box(-1, 1, (2,)), "adam", {"rnn_num_layers": 2, "std_type": "log"}),
        ("lstm", Box(-1, 1, (2,)), "sgd", {"rnn_num_layers": 2, "critic": {"rnn": None}}),
        ("gru", Box(-1, 1, (2,)), "sgd", {"rnn_num_layers": 2, "state_dependent_std": True}),
        ("gru", Discrete(3), "rmsprop", {"critic": {"rnn": "lstm", "rnn_hidden_dim": 4}}),
    ],
)
def test_an_update_matches_a_textbook_ppo(mode, rnn, space, optimizer, options, monkeypatch):
    monkeypatch.setattr("isaac_collect.policy.rnn.scan.rows_per_pass", lambda *_: 1)  # so that the scan has two blocks
    env = ScriptedEnv.random(action_space=space, device=device_of(mode))
    policy = small_policy(env, rnn, **options)
    collector = ic.Collector(env, policy, 11, execution=mode)
    collector.collect()
    batch, twin = collector.collect(), copy.deepcopy(policy)
    untouched = batch.clone()
    settings = {"num_mini_batches": 1, "num_learning_epochs": 6, "learning_rate": 4e-3, "max_grad_norm": 0.3}
    stats = ic.PPO(policy, collector.fake_tensordict(), execution=mode, optimizer=optimizer, **settings).update(batch)
    kind = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD", "rmsprop": "RMSprop"}[optimizer]
    reference = getattr(torch.optim, kind)(twin.parameters(), lr=4e-3)
    kl = slow_update(twin, batch, reference, 6)
    for ours, theirs in zip(policy.parameters(), twin.parameters()):
        torch.testing.assert_close(ours, theirs, atol=1e-6 if optimizer == "sgd" else 1e-4, rtol=0)
    assert stats["kl"] == pytest.approx(kl, rel=1e-2, abs=1e-6)
    assert stats["learning_rate"] == pytest.approx(reference.param_groups[0]["lr"])
    assert policy.version == 1
    assert_same(batch, untouched)


@pytest.mark.parametrize("rnn", KINDS)
def test_a_minibatch_in_several_passes_gives_the_same_step(rnn, monkeypatch):
    policies = []
    for rows in (4096, 2):
        monkeypatch.setattr("isaac_collect.learn.minibatches.rows_per_pass", lambda *_, rows=rows: rows)
        env = ScriptedEnv.random(7)
        policies.append(small_policy(env, rnn))
        _, ppo, _ = train(env, policies[-1], 1, num_steps=3, optimizer="sgd", learning_rate=0.1, schedule="fixed")
    assert ppo._minibatches.passes > 1
    torch.testing.assert_close(policies[0].state_dict(), policies[1].state_dict())


@pytest.mark.parametrize("rnn", [None, "gru"])
@pytest.mark.parametrize("per_minibatch", [False, True])
def test_uneven_minibatches_use_each_sample_once_per_epoch(rnn, per_minibatch):
    seen = []

    def spy(policy, minibatch):
        seen.append(minibatch[minibatch["valid"]].select("reward", "advantage"))
        return minibatch["new_value"].sum() * 0

    env = ScriptedEnv.random(7)
    options = {"num_mini_batches": 4, "num_learning_epochs": 1, "normalize_advantage_per_mini_batch": per_minibatch}
    collector, _, _ = train(env, small_policy(env, rnn), 1, num_steps=5, extra_loss=spy, **options)
    assert torch.equal(torch.cat(seen)["reward"].sort()[0], collector._batch["steps", "reward"].flatten().sort()[0])
    for part in seen if per_minibatch else [torch.cat(seen)]:
        assert abs(part["advantage"].mean()) < 1e-5 and part["advantage"].std().item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_an_extra_loss_is_learned(mode):
    def imitate(policy, minibatch):
        return 50 * (minibatch["new_action"] - 0.7).square().mean()

    task = Walk(32, device_of(mode))
    stats = train(task, small_policy(task, "gru"), 12, mode, extra_loss=imitate, learning_rate=0.01, schedule="fixed")[
        2
    ]
    assert stats[-1]["extra_loss"] < 0.05 * stats[0]["extra_loss"]


@pytest.mark.parametrize("space", [Box(-1, 1, (2,)), MultiDiscrete([3, 4], start=[1, -1])])
def test_acting_and_learning_agree_while_the_normaliser_moves(space):
    env = ScriptedEnv.random(action_space=space)
    policy = small_policy(env, "lstm", normalize_obs=True)
    stats = train(env, policy, 15)[2]
    assert max(s["first_ratio_error"] for s in stats) < 1e-4 < stats[0]["kl"] * 100
    assert policy.critic.normalizer.count == 15 * 6 * 10


def test_first_ratio_error_shows_a_disagreement(caplog):
    env = ScriptedEnv.random()
    collector, ppo, _ = train(env, small_policy(env, "lstm"), 1)
    batch = collector.collect().clone()
    batch["memory", "actor", "c"].add_(1)
    assert ppo.update(batch)["first_ratio_error"] > 1e-3
    batch["steps", "log_prob"].add_(1)
    for _ in range(3):
        ppo.update(batch)
    assert caplog.text.count("disagree") == 2  # on the first and the second time, and next on the fourth
    with pytest.raises(ic.UsageError, match="collector's policy"):
        ic.PPO(small_policy(env, "gru"), batch)


def test_the_normaliser_holds_the_statistics_of_all_valid_steps():
    env = ScriptedEnv.random()
    policy = small_policy(env, normalize_obs=True)
    collector, seen = ic.Collector(env, policy, 7), []
    for _ in range(3):
        batch = collector.collect().clone()
        batch["steps", "valid"][0] = False
        batch["steps", "obs", "critic"][0] = float("nan")
        policy.update_normalizer(batch)
        seen.append(batch["steps", "obs", "critic"][1:].flatten(0, 1))
    torch.testing.assert_close(policy.critic.normalizer.mean, torch.cat(seen).mean(0))
    torch.testing.assert_close(policy.critic.normalizer.var, torch.cat(seen).var(0, correction=0))


def test_sampled_choices_follow_their_probabilities():
    task = Walk(4000, action_space=MultiDiscrete([2, 3], start=[0, 5]))
    policy = small_policy(task, hidden_dims=())
    chances = torch.tensor([0.8, 0.2, 0.1, 0.3, 0.6])
    policy.actor.mlp[0].weight.data.zero_()
    policy.actor.mlp[0].bias.data.copy_(chances.log())
    steps = ic.Collector(task, policy, 5).collect()["steps"]
    first, second = steps["action"].flatten(0, 1).unbind(1)
    torch.testing.assert_close(
        torch.cat([first.bincount(), (second - 5).bincount()]) / 20000, chances, atol=0.015, rtol=0
    )
    torch.testing.assert_close(steps["log_prob"].flatten().exp(), chances[first] * chances[second - 3])


@pytest.mark.parametrize(("rnn", "low", "high"), [("lstm", 0.95, 1), ("gru", 0.95, 1), (None, 0.4, 0.6)])
@pytest.mark.slow
def test_recall_needs_memory(rnn, low, high):
    env = ic.make("recall", num_envs=128)
    policy = small_policy(env, rnn, hidden_dims=(32,), rnn_hidden_dim=32)
    collector, _, _ = train(env, policy, 40, num_steps=24, num_learning_epochs=4)
    assert low <= collector.episodes()["episode_return"].mean() <= high


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_bf16_still_learns(mode):
    env = ic.make("recall", num_envs=64, delay=2, device=device_of(mode))
    policy = small_policy(env, "lstm", hidden_dims=(16,), rnn_hidden_dim=16)
    collector, _, stats = train(env, policy, 40, mode, num_steps=9, use_mixed_precision=True, learning_rate=5e-3)
    assert collector.episodes()["episode_return"].mean() > 0.9 and stats[-1]["first_ratio_error"] > 1e-5


def test_bad_settings_and_batches_are_refused():
    task = Walk(3)
    policy = small_policy(task, "gru")
    fake = ic.Collector(task, policy, 4).fake_tensordict()
    for settings, message in [({"lr": 1}, "PPO setting 'lr'"), ({"gamma": 2}, "gamma=2"), ({}, "only 3 envs")]:
        with pytest.raises(ic.UsageError, match=message):
            ic.PPO(policy, fake, **settings)
    ppo = ic.PPO(policy, fake, num_mini_batches=1, entropy_coef=0)
    ppo.entropy_coef = 0.5
    assert ppo.entropy_coef == 0.5
    with pytest.raises(ic.UsageError, match="was built for"):
        ppo.update(ic.Collector(task, policy, 5).collect())
    with pytest.raises(ic.UsageError, match="clip_param is fixed"):
        ppo.clip_param = 0.1
