"""Opens the task in which policies are scored, once for each value of `vary.*`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.envs.attributes import WRAPPER
from isaac_collect.envs.base import Env
from isaac_collect.learn.algorithm import Settings
from isaac_collect.policy.actor_critic import Policy
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.resets.inputs import read_for_env
from isaac_collect.resets.table import Table
from isaac_collect.run.assembly import open_task, rank_seed
from isaac_collect.run.config.merging import add_layer
from isaac_collect.run.config.schema import TrainConfig
from isaac_collect.run.config.sections import ResetsConfig, ValidationConfig
from isaac_collect.score.waves import Played, play_waves
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.ranks import Ranks
from isaac_collect.utils.tensors import Key, dotted, flatten, nest

Condition = dict[Key, Any]  # one value for each key of `vary.*`
MAX_CONDITIONS = 100


def conditions_of(vary: Any) -> list[Condition]:
    """Returns every combination of the values. Without `vary.*`, that is one empty condition."""
    if not isinstance(vary, dict):
        raise UsageError("vary names a setting of the env, as in vary.commands.twist.ranges.lin_vel_x=[0.5,1].")
    lists = {key[1:] if key[0] == "env" and key[1:] else key: values for key, values in flatten(vary).items()}
    for key, values in lists.items():
        if not isinstance(values, list) or not values or len(set(map(repr, values))) < len(values):
            raise UsageError(f"vary.{dotted(key)} needs a list of different values, as in [0.5,1], and got {values!r}.")
    conditions = [dict(zip(lists, values)) for values in product(*lists.values())]
    if len(conditions) > MAX_CONDITIONS:
        raise UsageError(f"vary gives {len(conditions)} combinations. List fewer values, for at most {MAX_CONDITIONS}.")
    return conditions


def columns_of(condition: Condition, length: int) -> dict[str, list]:
    return {f"vary.{dotted(key)}": [as_label(value)] * length for key, value in condition.items()}


def as_label(value: Any) -> Any:
    return value if isinstance(value, int | float | str) else str(value)


class Trial:
    """An open task, at one stage of its curriculum. The settings in `typed` win over that curriculum."""

    def __init__(self, env: Env, config: TrainConfig, ranks: Ranks, state: Settings, typed: list[Key]) -> None:
        self.env = env
        self._config = config
        self._ranks = ranks
        self._state = state
        self._put_back_typed = env.keeping_settings(typed)

    def play(
        self,
        policy: Policy,
        own_state: Settings,
        rows: ResetDataset | None,
        count: int,
        repeats: int,
        keeps_obs: bool = False,
        steps_before: range = range(0),
    ) -> Played:
        """Plays this rank's share of `count` episodes, or else `count` from its `rows`, each `repeats` times in turn.

        `own_state` is the env's state from the policy's checkpoint, of which its wrappers' statistics are used.
        """
        env = self.env
        seed = rank_seed(self._config, self._ranks)
        inputs_of = None
        if rows is not None:
            numbers = _sample(rows.shard_row_numbers(), math.ceil(count / repeats))
            inputs_of = partial(_rows_in_turn, read_for_env(rows, numbers, env), repeats)
        env.load_curriculum(_with_wrappers_of(self._state, own_state))
        with env.holding_curriculum():
            env.seed_episodes(seed)
            env.reset(inputs_of(torch.arange(env.num_envs, device=env.device)) if inputs_of else None)
            self._put_back_typed()  # That reset has run the curriculum, which stands still from now on.
            played = play_waves(env, policy, count, inputs_of, seed, self._config.nonfinite, keeps_obs, steps_before)
        episodes = torch.arange(count)
        played.records["episode"] = episodes * self._ranks.world_size + self._ranks.rank
        if rows is not None:
            played.records["reset_row"] = numbers.cpu()[episodes // repeats % len(numbers)]
            played.records["repeat"] = episodes % repeats + episodes // (repeats * len(numbers)) * repeats
        return played


def _sample(numbers: Tensor, count: int) -> Tensor:
    """Returns at most `count` rows, the same for every policy. A file's first rows may all be from one episode."""
    if count >= len(numbers):
        return numbers
    chosen = torch.randperm(len(numbers), generator=torch.Generator().manual_seed(0))[:count]
    return numbers[chosen.sort().values]


def _rows_in_turn(table: Table, repeats: int, episodes: Tensor) -> TensorDict:
    return table.rows(episodes // repeats % len(table))


def _with_wrappers_of(state: Settings, other: Settings) -> Settings:
    outside = {path: x for path, x in state.get("outside", {}).items() if not path.startswith(WRAPPER)}
    outside |= {path: x for path, x in other.get("outside", {}).items() if path.startswith(WRAPPER)}
    return state | {"outside": outside}


@contextmanager
def open_trial(
    config: TrainConfig, ranks: Ranks, state: Settings | None, typed_env: Settings, condition: Condition
) -> Iterator[Trial]:
    """`state` is the env's state from a checkpoint, or None for the curriculum's first stage."""
    # The task opens without start states, since `Trial.play` is given the rows itself.
    config = replace(config, resets=ResetsConfig(apply=config.resets.apply), validation=ValidationConfig())
    config = replace(config, env=add_layer(config.env, nest(condition)), reward_groups={})
    with open_task(config, ranks) as (env, _):
        yield Trial(env, config, ranks, state or env.state_dict(), [*flatten(typed_env), *condition])
