import pytest
import torch
from support import MODES, ScriptedEnv, device_of, small_policy, train

import isaac_collect as ic


def env_that_breaks(where, value, device="cpu"):
    """Env 2 breaks on step 3, on which it also times out if the fault is in its final observation."""
    truncated = torch.zeros(40, 4, dtype=torch.bool)
    truncated[3, 2] = where == "final"
    env = ScriptedEnv(torch.zeros_like(truncated), truncated, device)

    def tamper(env):
        env.reward.nan_to_num_(0.0, 0.0, 0.0).clamp_(-9, 9)
        if env.time == 3 and value is not None:
            {"obs": env.obs["policy"], "final": env.final["critic"], "reward": env.reward}[where][2] = value

    env.tamper = tamper
    return env


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("value", [float("nan"), float("-inf"), 1e30])
@pytest.mark.parametrize(
    ("where", "lost", "source"),
    [("obs", [3, 4], "group 'policy'"), ("final", [3], "group 'critic'"), ("reward", [3], "reward")],
)
def test_a_broken_step_is_left_out_and_reaches_nothing_else(mode, value, where, lost, source, caplog):
    batches = []
    for fault in (None, value):
        env = env_that_breaks(where, fault, device_of(mode))
        policy = small_policy(env, "lstm", normalize_obs=True)
        collector = ic.Collector(env, policy, 8, execution=mode)
        batches.append(collector.collect())
    clean, broken = batches
    assert (~broken["steps", "valid"]).nonzero().tolist() == [[2, t] for t in lost]
    assert broken["steps", "is_init"][2, lost[-1] + 1] and (clean[[0, 1, 3]] == broken[[0, 1, 3]]).all()
    assert all(x.isfinite().all() for x in broken.values(True, True)) and all(
        s["action"].isfinite().all() for s in env.history
    )
    assert f"{source} of env 2" in caplog.text
    stats = ic.PPO(policy, collector.fake_tensordict(), execution=mode).update(broken)
    assert stats["first_ratio_error"] < 1e-4 and stats["skipped_updates"] == 0
    assert all(x.abs().max() < 100 for x in policy.state_dict().values())


def test_a_setting_or_a_lasting_failure_makes_it_fatal():
    env = env_that_breaks("obs", float("nan"))
    with pytest.raises(ic.NonFiniteError, match="'policy' of env 2"):
        ic.Collector(env, small_policy(env), 8, nonfinite="raise").collect()
    env.tamper = lambda env: env.obs["critic"].fill_(float("nan"))
    with pytest.raises(ic.NonFiniteError, match="last 10 rollouts"):
        train(env, small_policy(env), 10, num_steps=3)


def test_a_gradient_that_is_not_finite_skips_the_step():
    env = ScriptedEnv.random()
    policy = small_policy(env)
    before = policy.actor.mlp[0].weight.clone()
    stats = train(env, policy, 1, extra_loss=lambda _, minibatch: (minibatch["new_value"] * torch.inf).sum())[2]
    assert stats[0]["skipped_updates"] == 4 and torch.equal(before, policy.actor.mlp[0].weight)


@pytest.mark.slow
def test_cartpole_is_solved_with_nan_in_one_env_in_a_hundred():
    task = ic.make("cartpole", 200).unwrapped
    observe, generator = task.observe, torch.Generator().manual_seed(0)
    task.observe = lambda: observe().masked_fill(torch.rand(200, 1, generator=generator) < 0.01, torch.nan)
    policy = small_policy(task, hidden_dims=(32, 32), normalize_obs=True)
    collector, ppo, _ = train(
        task, policy, 0, num_steps=24, num_learning_epochs=5, entropy_coef=0.0, use_clipped_value_loss=False
    )
    lost = 0
    for _ in range(60):
        ppo.update(collector.collect())
        lost += collector.guard.dropped_steps
    task.observe = observe
    records = ic.evaluate(task, policy, {"state": 0.1 * torch.rand(200, 4, generator=generator) - 0.05})
    assert records["episode_return"].mean() > 190 and lost > 60 * 48


@pytest.mark.parametrize("where", ["observation", "reward"])
def test_evaluate_gives_an_episode_that_blew_up_no_return(where):
    task = ic.make("cartpole", 3, max_episode_length=4).unwrapped
    policy, rows = small_policy(task, "lstm"), {"state": torch.zeros(3, 4)}
    observe, step, second = task.observe, task.step, torch.arange(3) == 1
    if where == "reward":
        task.step = lambda action: (torch.where(second, torch.nan, 1.0), step(action)[1])
    else:
        task.observe = lambda: observe().masked_fill(second[:, None], torch.inf)
    with pytest.warns(UserWarning, match=f"{where}.* of env 1"):
        records = ic.evaluate(task, policy, rows)
    torch.testing.assert_close(records["episode_return"], torch.tensor([4, torch.nan, 4]), equal_nan=True)
    assert records["nonfinite"].tolist() == records["terminated"].tolist() == [False, True, False]
    with pytest.raises(ic.NonFiniteError, match="env 1"):
        ic.evaluate(task, policy, rows, nonfinite="raise")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int32])
def test_groups_of_other_dtypes_are_stored_as_they_came(dtype):
    task = ic.make("cartpole", 3).unwrapped
    policy = small_policy(task)
    other = type(task)(3)
    other.observe = lambda: torch.full((3, 4), 7, dtype=dtype)
    stored = ic.Collector(other, policy, 2).collect()["steps", "obs", "policy"]
    assert stored.dtype == dtype and (stored == 7).all()
