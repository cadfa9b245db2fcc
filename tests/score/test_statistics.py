"""The intervals cover the truth 95 times in 100, on draws from known distributions."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from isaac_collect.score import statistics

DRAWS = 800
TRUE_GAP = 0.7


def coverage(interval_of, truth):
    rng = np.random.default_rng(0)
    found = np.array([interval_of(rng) for _ in range(DRAWS)])
    return ((found[:, 1] <= truth) & (truth <= found[:, 2])).mean()


def group(rng, seeds, mean, seed_spread):
    return mean + rng.normal(0, seed_spread, (seeds, 1)) + rng.normal(0, 2.0, (seeds, 23))


@pytest.mark.parametrize(("seeds", "seed_spread"), [(1, 0.0), (2, 3.0), (5, 3.0)])
def test_a_score(seeds, seed_spread):
    assert 0.93 < coverage(lambda rng: statistics.score(group(rng, seeds, 4.2, seed_spread)), 4.2) < 0.975


@pytest.mark.parametrize(("seeds", "spreads"), [((5, 4), (3.0, 1.0)), ((1, 4), (3.0, 3.0)), ((1, 1), (0.0, 0.0))])
def test_a_difference(seeds, spreads):
    def gap(rng):
        a, b = (group(rng, n, mean, spread) for n, mean, spread in zip(seeds, (TRUE_GAP, 0.0), spreads))
        return statistics.difference(a, b, is_paired=False)

    assert 0.93 < coverage(gap, TRUE_GAP) < 0.975


def test_pairing_removes_what_the_episodes_share():
    def gap(rng, is_paired=True):
        difficulty = rng.normal(0, 50, 23)
        return statistics.difference(
            group(rng, 1, TRUE_GAP, 0) + difficulty, group(rng, 1, 0, 0) + difficulty, is_paired
        )

    assert 0.93 < coverage(gap, TRUE_GAP) < 0.975
    paired, apart = (gap(np.random.default_rng(1), is_paired) for is_paired in (True, False))
    assert 10 * (paired.high - paired.low) < apart.high - apart.low


def test_the_repeats_of_a_row_count_as_one():
    rows = torch.arange(9).repeat_interleave(7)

    def interval(rng):
        returns = torch.from_numpy(rng.normal(0, 3, 9)[rows] + rng.normal(0, 0.1, 63))
        columns = {"episode_return": returns, "reset_row": rows, "repeat": torch.arange(63) % 7}
        return statistics.interval_over_episodes(TensorDict(columns, [63]))

    assert 0.93 < coverage(interval, 0.0) < 0.975


def test_equal_and_broken_returns_give_a_verdict_and_no_error():
    same = np.full((3, 4), 2.5)
    assert statistics.verdict(statistics.difference(same, same, True)) == "within the noise"
    assert statistics.verdict(statistics.difference(same - 1, same, True)) == "worse"
    assert statistics.verdict(statistics.difference(same * np.nan, same, True)) == "too few to tell"
