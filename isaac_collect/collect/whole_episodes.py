"""Cuts a collector's rollouts into whole episodes."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import torch
from tensordict import TensorDict

from isaac_collect.collect.collector import Collector
from isaac_collect.utils.errors import UsageError, check_count

Convert = Callable[[TensorDict], TensorDict]  # from a batch to its steps [N, T]
_LONGEST_EPISODE = 100_000  # steps


def whole_episodes(collector: Collector, batch_size: int, convert: Convert | None = None) -> Iterator[TensorDict]:
    """Starts new episodes, and yields them without end, `batch_size` at a time, in the order in which they end.

    Each batch is [batch_size, longest] and yours to keep. It is padded with zeros, and `mask` is true on real steps.
    It has the entries of `batch["steps"]`, or those of `convert(batch)`, such as `ic.to_torchrl`.
    """
    check_count("batch_size", batch_size)
    episodes = each_episode(collector, convert or _steps_of, lambda running: True)
    return iter(lambda: _padded(list(islice(episodes, batch_size))), None)


def _steps_of(batch: TensorDict) -> TensorDict:
    return batch["steps"]


def _padded(episodes: list[TensorDict]) -> TensorDict:
    first = episodes[0]
    if "mask" in first.keys():  # noqa: SIM118
        raise UsageError("The steps have an entry `mask` already. Rename it, or drop it in convert=.")
    longest = max(map(len, episodes))
    size = [len(episodes), longest]
    padded = first.apply(lambda x: x.new_zeros(*size, *x.shape[1:]), batch_size=size, names=[None, "time"])
    padded["mask"] = torch.zeros(size, dtype=torch.bool, device=next(iter(first.values(True, True))).device)
    for row, episode in enumerate(episodes):
        for key, x in episode.items(True, True):
            padded.get(key)[row, : len(episode)] = x
        padded["mask"][row, : len(episode)] = True
    return padded


class _Kept(NamedTuple):
    """A rollout's steps, for those envs whose episodes go on beyond it."""

    start: int  # the time of its first step
    rows: dict[int, int]  # by env
    steps: TensorDict


def each_episode(collector: Collector, convert: Convert, follows: Callable[[int], bool]) -> Iterator[TensorDict]:
    """Starts new episodes, and yields each [length] as it ends.

    `follows` is asked when an episode starts, with the number of those that are running and followed. So an episode's
    length has no say in whether it is wanted.
    """
    starts: dict[int, int] = {}  # by env, the time at which each followed episode has started
    kept: list[_Kept] = []
    gap = int(collector.resets_late)  # steps between two episodes
    now = 0
    restarts = turns = None
    while True:
        if turns != collector.turns:  # Other code has taken steps of the running episodes.
            starts.clear()
        if restarts == collector.env.restarts:
            batch = collector.collect()
        else:  # at first, and after other code has used the env
            with collector.unstaggered():
                batch = collector.collect()
            starts.clear()
            for env in range(collector.num_envs * collector.env.can_restart):  # Otherwise they are in mid-episode.
                if follows(len(starts)):
                    starts[env] = now
        restarts, turns = collector.env.restarts, collector.turns
        done = batch["steps", "terminated"] | batch["steps", "truncated"]
        steps = convert(batch).clone()
        for t, env in done.T.nonzero().tolist():
            if env in starts:
                yield _episode(env, starts.pop(env), [*kept, _Kept(now, {env: env}, steps[:, : t + 1])])
            if follows(len(starts)):
                starts[env] = now + t + 1 + gap
        oldest = min(starts.values(), default=now)
        if now - oldest > _LONGEST_EPISODE:
            raise UsageError(f"An episode is still running after {_LONGEST_EPISODE} steps. Give it a time limit.")
        kept = [x for x in kept if x.start + collector.num_steps > oldest]
        if starts:
            kept.append(_Kept(now, {env: row for row, env in enumerate(starts)}, steps[list(starts)]))
        now += collector.num_steps


def _episode(env: int, start: int, rollouts: list[_Kept]) -> TensorDict:
    own = (x for x in rollouts if x.start + x.steps.shape[1] > start)
    return torch.cat([x.steps[x.rows[env], max(0, start - x.start) :] for x in own])
