"""Means with 95% intervals, from Student's t.

With several seeds an interval is over the seeds, since two trainings differ by far more than two sets of episodes do.
With one seed it can only be over the episodes, and then says nothing about another training.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDict

LEVEL = 0.95


class Interval(NamedTuple):
    mean: float
    low: float  # NaN if there is only one value
    high: float

    def __str__(self) -> str:
        if np.isnan(self.low):
            return f"{self.mean:.4g}"
        return f"{self.mean:.4g} [{self.low:.4g}, {self.high:.4g}]"


def _scipy() -> Any:
    from scipy import stats  # slow to import, and needed by two commands

    return stats


def interval(values: np.ndarray) -> Interval:
    """Returns the mean of the finite values, with its interval."""
    values = values[np.isfinite(values)]
    if len(values) < 2:
        return Interval(float(values[0]) if len(values) else np.nan, np.nan, np.nan)
    reach = _scipy().t.ppf((1 + LEVEL) / 2, len(values) - 1) * _scipy().sem(values)
    return Interval(float(values.mean()), float(values.mean() - reach), float(values.mean() + reach))


def independent(records: TensorDict, key: str = "episode_return") -> np.ndarray:
    """Returns each episode's result. The repeats of a row are not independent, so they count as one, by their mean."""
    results = records[key].double().numpy()
    if "repeat" not in records or not records["repeat"].any():
        return results
    _, rows = np.unique(records["reset_row"].numpy(), return_inverse=True)
    is_finite = np.isfinite(results)
    with np.errstate(invalid="ignore"):
        return np.bincount(rows, np.where(is_finite, results, 0.0)) / np.bincount(rows, is_finite)


def interval_over_episodes(records: TensorDict) -> Interval:
    return interval(independent(records))


def _seed_means(returns: np.ndarray) -> np.ndarray:
    return np.array([interval(row).mean for row in returns])


def score(returns: np.ndarray) -> Interval:
    """`returns` are a group's, [seeds, episodes]."""
    return interval(_seed_means(returns) if len(returns) > 1 else returns[0])


def share(flags: np.ndarray) -> Interval:
    """As `score`, for flags. Student's t knows nothing of their bounds."""
    mean, low, high = score(flags)
    return Interval(mean, *np.clip([low, high], 0.0, 1.0).tolist())


def difference(returns: np.ndarray, baseline: np.ndarray, is_paired: bool) -> Interval:
    """Returns by how much a group scores above the baseline. Both are [seeds, episodes]."""
    if len(returns) > 1 or len(baseline) > 1:
        return _between(_seed_means(returns), _seed_means(baseline))
    if is_paired:
        return interval(returns[0] - baseline[0])
    return _between(returns[0], baseline[0])


def _between(a: np.ndarray, b: np.ndarray) -> Interval:
    """Uses Welch's interval. A single value is taken to spread as the other side does."""
    a, b = (x[np.isfinite(x)] for x in (a, b))
    gap = interval(a).mean - interval(b).mean
    if not len(a) or not len(b) or len(a) + len(b) < 3:
        return Interval(gap, np.nan, np.nan)
    if np.ptp(a) == np.ptp(b) == 0:
        return Interval(gap, gap, gap)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # about a side whose values are all equal
        test = _scipy().ttest_ind(a, b, equal_var=min(len(a), len(b)) == 1)
        return Interval(gap, *map(float, test.confidence_interval(LEVEL)))


def verdict(gap: Interval) -> str:
    if np.isnan(gap.low):
        return "too few to tell"
    if gap.low > 0:
        return "better"
    return "worse" if gap.high < 0 else "within the noise"
