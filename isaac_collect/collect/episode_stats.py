"""Returns and lengths of episodes: counted on the device, and averaged over the latest ones."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.utils.ranks import Ranks
from isaac_collect.utils.tensors import Leaves

_RECENT_EPISODES = 100
_RECENT_EPISODES_PER_ENV = 4  # for `RecentEpisodes.score`. With few envs, 100 episodes reach far back.


class EpisodeCounter:
    """Counts each episode's return and length on the device. It has the same N rows as the rollout's buffers."""

    def __init__(self, num_envs: int, num_steps: int, device: torch.device) -> None:
        # Return and length. float64 keeps long sums exact, and lets one buffer hold both.
        self.running = torch.zeros(num_envs, 2, dtype=torch.float64, device=device)
        self.staggered = torch.zeros(num_envs, dtype=torch.bool, device=device)  # still in a shortened first episode
        # Per step: `running` after it, and whether an episode ended, terminated, or was cut short by staggering.
        self._history = torch.zeros(num_steps, num_envs, 2, dtype=torch.float64, device=device)
        self._ended = torch.zeros(num_steps, num_envs, dtype=torch.bool, device=device)
        self._terminated = torch.zeros_like(self._ended)
        self._cut_short = torch.zeros_like(self._ended)

    def restart(self, staggered: bool) -> None:
        self.running.zero_()
        self.staggered.fill_(staggered)

    def totals_after(self, reward: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each episode's return and length [N] with one more step, which has not been counted yet."""
        return (self.running[:, 0] + reward.nan_to_num(0.0, 0.0, 0.0)).float(), self.running[:, 1].long() + 1

    def count(self, t: Tensor, reward: Tensor, is_transition: Tensor, done: Tensor) -> None:
        """Adds step `t` to the running episodes, and starts those that are `done` from zero. All but `t` are [N]."""
        self.running += torch.stack([reward, is_transition], 1)
        self._history.index_put_((t,), self.running)
        self.running.masked_fill_(done.unsqueeze(1), 0.0)

    def finish(self, terminated: Tensor, truncated: Tensor, timed_out: Tensor) -> None:
        """Notes which episodes ended in the rollout, from its flags [T, N]."""
        done = terminated | truncated
        self._ended.copy_(done)
        self._terminated.copy_(terminated)
        self._cut_short.copy_(timed_out & self.staggered & (done.cumsum(0) == 1))
        self.staggered &= ~done.any(0)

    def totals(self, envs: slice) -> Tensor:
        """Returns the count, summed return and summed length [3] of the episodes that ended and were not cut short."""
        whole = (self._ended > self._cut_short)[:, envs].unsqueeze(-1)
        return torch.cat([whole.sum((0, 1)), torch.where(whole, self._history[:, envs], 0.0).sum((0, 1))])

    def records(self, steps: Leaves, envs: slice, env_of_row: Tensor) -> TensorDict:
        """Returns the rollout's finished episodes, by time and then by env. `nonzero` is the one host read."""
        t, row = self._ended[:, envs].nonzero().unbind(1)
        row = row + envs.start
        totals = self._history[t, row]
        records = {
            "env": env_of_row[row],
            "episode_return": totals[:, 0].float(),
            "episode_length": totals[:, 1].long(),
            "terminated": self._terminated[t, row],
            "cut_short": self._cut_short[t, row],
        }
        if ("reset_row",) in steps:
            records["reset_row"] = steps["reset_row",][row, t]
        return TensorDict(records, [len(row)], row.device)


class _Sums(NamedTuple):
    """The count, the summed return and the summed length of some episodes."""

    episodes: float
    returns: float
    lengths: float


def _latest(rollouts: list[_Sums], episodes: int) -> list[_Sums]:
    """Returns the fewest of the last rollouts that hold that many episodes."""
    while sum(sums.episodes for sums in rollouts[1:]) >= episodes:
        rollouts = rollouts[1:]
    return rollouts


def _total(rollouts: list[_Sums]) -> _Sums | None:
    return _Sums(*map(sum, zip(*rollouts))) if rollouts else None


class RecentEpisodes:
    """The mean return and length that a run logs: over the latest rollouts that together hold 100 episodes.

    `score` is the mean return that chooses the best checkpoint. It and the held-out metrics reach back no more than a
    few episodes for each env.

    progress: that entry of a checkpoint, or an empty dict for a new run.
    """

    def __init__(self, device: torch.device, progress: Mapping[str, Any], held_out: bool, num_envs: int) -> None:
        self.score: float | None = None
        self._episodes_in_score = min(_RECENT_EPISODES, _RECENT_EPISODES_PER_ENV * num_envs)
        self.name = "recent_held_out" if held_out else "recent"  # in a checkpoint's progress
        self.held_out = held_out
        self._logged = [_Sums(*sums) for sums in progress.get(self.name, ())]
        self._read = self._logged  # the rollouts as of the last `read`, which `mark_as_logged` keeps
        self._new = torch.zeros(3, dtype=torch.float64, device=device)  # `_Sums` since the last logged line
        self._dropped_steps = 0

    def state(self) -> list[list[float]]:
        """Returns the sums of the logged rollouts, for a checkpoint."""
        return list(map(list, self._logged))

    def add(self, totals: Tensor, dropped_steps: int) -> None:
        """Adds a rollout's `EpisodeCounter.totals`, without a host read."""
        self._new += totals
        self._dropped_steps += dropped_steps

    def read(self, ranks: Ranks) -> dict[str, Any]:
        """Returns the metrics over all ranks, and updates `score`. It costs one host read."""
        local = torch.cat([self._new, self._new.new_full((1,), self._dropped_steps)])
        *sums, dropped_steps = ranks.sum(local).tolist()
        new = _Sums(*sums)
        rollouts = self._logged
        if new.episodes:
            rollouts = [*rollouts, new]
        self._read = _latest(rollouts, _RECENT_EPISODES)

        scored = _total(_latest(self._read, self._episodes_in_score))
        self.score = scored.returns / scored.episodes if scored else None
        total = scored if self.held_out else _total(self._read)
        metrics: dict[str, Any] = {
            "episode_return": None,
            "episode_length": None,
            "episodes": int(new.episodes),
            "nonfinite_steps": int(dropped_steps),
        }
        if total:
            metrics["episode_return"] = total.returns / total.episodes
            metrics["episode_length"] = total.lengths / total.episodes
        if self.held_out:
            return {f"validation/{name}": x for name, x in metrics.items()}
        return metrics

    def mark_as_logged(self) -> None:
        """Stops counting what was last read as new."""
        self._logged = self._read
        self._new.zero_()
        self._dropped_steps = 0
