"""The mean return and length that a run logs."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from isaac_collect.collect.collector import Collector
from isaac_collect.training.ranks import Ranks

_RECENT_EPISODES = 100


class _Sums(NamedTuple):
    episodes: float
    returns: float
    lengths: float


class RecentEpisodes:
    """Means over the latest rollouts that together hold at least 100 episodes."""

    def __init__(self, state: Iterable[Sequence[float]] = ()) -> None:
        self._rollouts = deque(_Sums(*sums) for sums in state)
        self._unread, self._dropped = list[torch.Tensor](), 0

    def state(self) -> list[list[float]]:
        return list(map(list, self._rollouts))

    def add(self, collector: Collector) -> None:
        """Without a host read."""
        self._unread.append(collector.episode_totals())
        self._dropped += collector.health.dropped_steps

    def read(self, ranks: Ranks) -> dict[str, Any]:
        sums, rollouts = torch.stack(self._unread).sum(0), self._rollouts
        *values, dropped = ranks.sum(torch.cat([sums, sums.new_full((1,), self._dropped)])).tolist()
        self._unread, self._dropped = [], 0
        if (latest := _Sums(*values)).episodes:
            rollouts.append(latest)
        while rollouts and sum(r.episodes for r in rollouts) - rollouts[0].episodes >= _RECENT_EPISODES:
            rollouts.popleft()
        total = _Sums(*map(sum, zip(*rollouts))) if rollouts else None
        return {
            "episode_return": total and total.returns / total.episodes,
            "episode_length": total and total.lengths / total.episodes,
            "episodes": int(latest.episodes),
            "nonfinite_steps": int(dropped),
        }
