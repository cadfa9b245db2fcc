"""What `evaluate` and `play` print about their episodes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from tensordict import TensorDict

from isaac_collect.score.table import Columns

MAX_VALUES = 12  # A label with more values gets no table, unless the user names it.
_MAX_LINES = 50
_WORST = 5


def summary(records: TensorDict) -> str:
    """Returns a line of statistics for the episodes. Those that blew up are counted apart."""
    num_nonfinite = int(records["nonfinite"].sum())
    if num_nonfinite:
        blown_up = f"{num_nonfinite} of {len(records)} episodes blew up with NaN or infinity, and have no return."
        if num_nonfinite == len(records):
            return blown_up
        return f"{blown_up} The other {summary(records[~records['nonfinite']])}"
    returns = records["episode_return"]
    return (
        f"{len(records)} episodes: mean return {returns.mean():.3f} (std {returns.std(correction=0):.3f}, "
        f"min {returns.min():.3f}, max {returns.max():.3f}), "
        f"mean length {records['episode_length'].float().mean():.1f}, "
        f"{records['terminated'].float().mean():.1%} terminated"
    )


def text_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    cells = [
        list(header),
        *([f"{x:.4g}" if isinstance(x, float | np.floating) else str(x) for x in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def mean_of(column: Any) -> float:
    """Returns the mean of the finite values."""
    values = np.asarray(column, float)
    return float(values[np.isfinite(values)].mean()) if np.isfinite(values).any() else np.nan


def details(columns: Columns, groupings: list[str]) -> list[str]:
    """Returns tables of the terms, of why episodes ended, of the results by each of `groupings`, and of the worst."""
    count = len(columns["termination"])
    terms = [[name, mean_of(x)] for name, x in columns.items() if name.startswith(("reward.", "metric."))]
    causes = [[cause, f"{n / count:.1%}"] for cause, n in Counter[str](columns["termination"]).most_common()]
    tables = [text_table(["term", "mean for an episode"], terms)] if terms else []
    tables.append(text_table(["ended by", "share"], causes))
    return [*tables, *(_table_by(columns, name) for name in groupings), _worst(columns, groupings)]


def tells_groups_apart(column: Sequence) -> bool:
    return 1 < len(set(map(str, column))) <= min(MAX_VALUES, len(column) // 2)


def _table_by(columns: Columns, name: str) -> str:
    members = defaultdict(list)
    for row, value in enumerate(columns[name]):
        members[str(value)].append(row)
    returns, lengths, fell = (np.asarray(columns[x]) for x in ("episode_return", "episode_length", "terminated"))
    rows: list[Any] = [
        [x, len(i), mean_of(returns[i]), mean_of(lengths[i]), f"{fell[i].mean():.1%}"] for x, i in members.items()
    ]
    note = ""
    if len(rows) > _MAX_LINES:
        note = f"\n  These are the worst {_MAX_LINES} of {len(rows)}."
        rows = sorted(rows, key=lambda row: np.nan_to_num(row[2], nan=-np.inf))[:_MAX_LINES]
    return text_table([name, "episodes", "return", "length", "terminated"], rows) + note


def _worst(columns: Columns, groupings: list[str]) -> str:
    order = np.argsort(np.nan_to_num(columns["episode_return"], nan=-np.inf), kind="stable")[:_WORST]
    number = "episode" if columns["reset_row"][0] == "" else "reset_row"
    names = [number, *["split"] * ("split" in columns), "episode_return", "episode_length", "termination", *groupings]
    return "  The worst episodes:\n" + text_table(names, [[columns[name][row] for name in names] for row in order])
