"""Plays episodes so that episode i is the same test for every policy.

They run in waves of one episode for each env. A wave begins with a seed of its own and a reset of all envs, so nothing
that happened before it counts. Whether two policies really met the same draws is not assumed: `Played.draws` tells.
"""

import zlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from tensordict import TensorDict
from torch import Tensor

from isaac_collect.collect.episodes import Episodes, joined
from isaac_collect.envs.base import Env
from isaac_collect.policy.actor_critic import Policy
from isaac_collect.utils.patching import hooked
from isaac_collect.utils.rng import mix_seed


class Played(NamedTuple):
    records: TensorDict  # of the episodes in their order, on the host
    draws: list[list[int]]  # for each wave, checksums of its start states and of the random streams after each step


def play_waves(
    env: Env,
    policy: Policy,
    count: int,
    inputs_of: Callable[[Tensor], TensorDict] | None,
    seed: int,
    nonfinite: str = "skip",
    keeps_obs: bool = False,
    steps_before: range = range(0),
) -> Played:
    """Plays `count` episodes. `inputs_of` gives the start states for their numbers, or is None for the task's own."""
    records = []
    draws: list[list[int]] = []
    for first in range(0, count, env.num_envs):
        inputs = inputs_of and partial(_from_episode, inputs_of, first)
        size = min(env.num_envs, count - first)
        wave = Episodes(
            env,
            policy,
            size,
            inputs,
            nonfinite=nonfinite,
            keeps_obs=keeps_obs,
            resets_apart=True,
            steps_before=steps_before,
        )
        checksums: list[int] = []
        with hooked(env, "reset", partial(_seeded_reset, env, mix_seed(f"episode {first}", seed), checksums)):
            for _ in wave.steps():
                checksums.append(_checksum(env.random_streams()))
        records.append(wave.records().cpu())
        draws.append(checksums)
    return Played(joined(records), draws)


def _from_episode(inputs_of: Callable[[Tensor], TensorDict], first: int, numbers: Tensor) -> TensorDict:
    return inputs_of(first + numbers)


def _seeded_reset(env: Env, seed: int, checksums: list[int], reset: Callable[..., Any], inputs: Any) -> Any:
    env.seed_episodes(seed)
    obs = reset(inputs)
    checksums.append(_checksum(env.start_states(obs)))
    return obs


def _checksum(tensors: Iterable[Tensor]) -> int:
    return zlib.crc32(b"".join(x.cpu().numpy().tobytes() for x in tensors))


def are_paired(a: Played, b: Played) -> bool:
    """True if both had the same starts, and the same draws for as long as both played each wave."""
    return all(x == y for waves in zip(a.draws, b.draws) for x, y in zip(*waves))
