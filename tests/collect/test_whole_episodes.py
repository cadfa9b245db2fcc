from itertools import islice

import pytest
import torch
from support import MODES, device_of, small_policy

import isaac_collect as ic


def collector_for(mode, num_steps):
    env = ic.make("cartpole", 3, device_of(mode), max_episode_length=17)
    rows = ic.ResetDataset({"state": [[0, 0, angle, 0] for angle in (0.3, 0.0, 0.19, 0.15, -0.1)]}, "sequential")
    return ic.Collector(env, small_policy(env, "gru"), num_steps, rows, "all", execution=mode, deterministic=True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("num_steps", [1, 5, 40])
def test_the_episodes_are_those_of_one_long_rollout(mode, num_steps):
    steps = collector_for(mode, 70).collect()["steps"]
    starts, expected = [0, 0, 0], []
    for t, env in (steps["terminated"] | steps["truncated"]).T.nonzero().tolist():
        expected.append(steps[env, starts[env] : t + 1])
        starts[env] = t + 1
    batches = list(islice(ic.whole_episodes(collector_for(mode, num_steps), 4), 3))
    assert len({len(x) for x in expected[:12]}) > 3
    for padded, episode in zip((row for batch in batches for row in batch), expected):
        assert padded["mask"].tolist() == [t < len(episode) for t in range(len(padded))]
        for key in (("obs", "policy"), ("next_obs", "policy"), "action", "reward", "reset_row"):
            torch.testing.assert_close(padded[key][: len(episode)], episode[key])
            assert not padded[key][len(episode) :].any()


def test_in_torchrls_layout_and_after_other_code_has_used_the_env():
    collector = collector_for("eager", 4)
    for batch in islice(ic.whole_episodes(collector, 2, ic.to_torchrl), 5):
        last = batch["mask"].sum(1) - 1
        assert batch["is_init"][:, 0].all() and batch["is_init"].sum() == 2
        assert batch["next", "done"][[0, 1], last].all() and batch["next", "done"].sum() == 2
        collector.env.reset()


def test_no_episode_lacks_the_steps_that_other_code_has_collected():
    collector = collector_for("eager", 3)
    for batch in islice(ic.whole_episodes(collector, 2), 6):
        goes_on = batch["mask"][:, 1:]
        assert torch.equal(batch["next_obs", "policy"][:, :-1][goes_on], batch["obs", "policy"][:, 1:][goes_on])
        collector.collect()
