"""What `evaluate` and `compare` share: which episodes they play."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

from torch import Tensor

from isaac_collect.envs.base import Env
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.run.assembly import read_rows
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.config.schema import TrainConfig
from isaac_collect.score.table import Columns, label_columns
from isaac_collect.score.trial import Condition, conditions_of
from isaac_collect.utils.errors import UsageError, check_count
from isaac_collect.utils.ranks import Ranks

SEED = 0  # and not a run's own, so that all runs meet the same episodes
USUAL_EPISODES = 256
MAX_EPISODES = 10_000_000
EPISODES_HELP = f"""\
  validation.path=<file>  # or validation.fraction=. Only those rows are played then
  repeats=1  # episodes from each row
  episodes={USUAL_EPISODES}  # with a dataset, by default one for each row and repeat. Fewer are a random sample
  seed={SEED}
  vary.<env key>=[values]  # play the same episodes under each value
"""


class Job(NamedTuple):
    episodes: int | None
    repeats: int
    conditions: list[Condition]

    @classmethod
    def taken_from(cls, overrides: Overrides) -> Self:
        job = cls(overrides.take("episodes"), overrides.take("repeats", 1), conditions_of(overrides.take("vary", {})))
        check_count("repeats", job.repeats)
        if job.episodes is not None:
            check_count("episodes", job.episodes)
        return job


class Source(NamedTuple):
    """Where episodes start, and how many of them this rank plays. Without `rows`, they start as the task has them."""

    path: Any
    rows: ResetDataset | None
    count: int  # type: ignore[assignment]

    def labels(self, config: TrainConfig, numbers: Tensor) -> Columns:
        if self.rows is None:
            return {}
        return label_columns(replace(config.resets, path=self.path), self.rows, numbers)


def starts_note(config: TrainConfig, env: Env) -> str:
    """Returns a line on how the episodes begin and end, since a run brings along its own start states and limit."""
    paths = [path for path in (config.resets.path, config.validation.path) if path is not None]
    limit = f", and last at most {env.time_limit} steps" if env.time_limit else ""
    if not paths:
        return f"Episodes start as the task has them start{limit}."
    fix = " Add resets.path=null for the task's own starts." if config.validation.path is None else ""
    return f"Episodes start from {' and '.join(map(str, paths))}{limit}.{fix}"


def open_sources(config: TrainConfig, ranks: Ranks, job: Job, only_held_out: bool) -> list[Source]:
    paths = [config.resets.path, config.validation.path]
    if only_held_out and config.validation.is_on:
        paths = [config.validation.path or config.resets.path]
    paths = [path for path in paths if path is not None]
    if not paths and job.repeats > 1:
        raise UsageError("repeats= repeats the rows of a dataset. Add resets.path=<file>, or use episodes=.")
    if len(paths) > 1 and job.episodes:
        raise UsageError("episodes= cannot be shared between two files of start states. Use repeats=, or name one.")
    datasets = [read_rows(path, config, ranks, held_out=True) for path in paths]
    if only_held_out and config.validation.fraction is not None:
        datasets = [datasets[0].split(1 - config.validation.fraction, by=config.validation.by)[1]]
    episodes = job.episodes or USUAL_EPISODES
    if episodes < ranks.world_size:
        raise UsageError(f"episodes={episodes} leaves some of the {ranks.world_size} ranks without one. Raise it.")
    own_share = len(range(ranks.rank, episodes, ranks.world_size))
    sources = [
        Source(path, rows, own_share if job.episodes else len(rows.shard_row_numbers()) * job.repeats)
        for path, rows in zip(paths, datasets)
    ]
    sources = sources or [Source(None, None, own_share)]
    if sum(source.count for source in sources) > MAX_EPISODES:
        raise UsageError(f"That is more than {MAX_EPISODES:,} episodes. Lower episodes= or repeats=.")
    return sources
