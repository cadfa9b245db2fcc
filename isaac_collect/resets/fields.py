"""`fields=`: picking columns by name or by number, and joining them into vectors."""

import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from isaac_collect.errors import UsageError, unknown
from isaac_collect.resets.table import Table
from isaac_collect.tensors import Key, dotted, flatten

Names = list[Any] | None  # the columns that will be used, if the user has said
_SPAN = re.compile(r"(\d+):(\d*)")


def as_key(name: Any) -> Key:
    """Dots and slashes nest: "robot.root_pose" -> ("robot", "root_pose")."""
    parts = name if isinstance(name, tuple) else [name]
    return tuple(piece for part in parts for piece in re.split(r"[./]", str(part)))


def tidy(name: str) -> str:
    """A name as people type it, in one spelling: " Joint Position " -> "joint_position"."""
    return re.sub(r"[\s_-]+", "_", re.sub(r"\s*([./])\s*", r"\1", name.strip())).casefold()


def is_position(name: Any) -> bool:
    """A column's number, or a span of them such as "7:36"."""
    return isinstance(name, numbers.Integral) or (isinstance(name, str) and bool(_SPAN.fullmatch(name)))


def names_in(fields: Any, weights: Any) -> Names:
    if fields is None:
        return None
    groups = flatten(fields).values() if isinstance(fields, Mapping) else [fields]
    names = [name for group in groups for name in (group if isinstance(group, list | tuple | range) else [group])]
    return [*names, weights] if isinstance(weights, str) else names


def used_columns(table: Table, keys: Sequence[Key], names: Names) -> list[Key]:
    """Which of a source's `keys` to read into `table`, in the source's order."""
    used = set(keys) if names is None else {key for name in names for key in find_columns(table, name, keys)}
    found = [key for key in keys if key in used]
    for key in found if len(found) > len(used) else ():
        if found.count(key) > 1:
            raise UsageError(
                f"{table.origin}: two columns are named {dotted(key)!r}, letter case and spaces aside. Rename one."
            )
    return found


def find_columns(table: Table, name: Any, keys: Sequence[Key] | None = None) -> list[Key]:
    """The column of that name, or else all below it. An exact match wins over one in another spelling."""
    keys, wanted = list(table.columns) if keys is None else keys, as_key(name)
    for spelling in (str, tidy):
        target = tuple(map(spelling, wanted))
        below = [key for key in keys if tuple(map(spelling, as_key(key)[: len(wanted)])) == target]
        found = [key for key in below if len(as_key(key)) == len(wanted)] or below
        if len({as_key(key)[: len(wanted)] for key in found}) > 1:
            raise UsageError(f"{table.origin}: {name!r} could be any of {list(map(dotted, found))}. Spell it exactly.")
        if found:
            return found
    if is_position(name) and table.positions:
        return _at(table, name)
    hint = " Its columns have no names, so pick them by number." if table.positions[:1] == [("0",)] else ""
    raise UsageError(f"{table.origin}: {unknown('field', name, map(dotted, keys))}{hint}")


def _at(table: Table, position: Any) -> list[Key]:
    count, span = len(table.positions), _SPAN.fullmatch(str(position))
    start, stop = (int(span[1]), int(span[2] or count)) if span else (position, position + 1)
    if not 0 <= start < stop <= count:
        raise UsageError(f"{table.origin} has no column {position}. Its {count} columns are numbered from 0.")
    return table.positions[start:stop]


def select_fields(table: Table, fields: Sequence[str] | Mapping[str, Any] | str | None) -> Table:
    if fields is None:
        return _without_clashes(table)
    if isinstance(fields, Mapping):
        wanted = {as_key(name): columns for name, columns in flatten(fields).items()}
    else:
        wanted = {as_key(name): name for name in ([fields] if isinstance(fields, str) else fields)}
    chosen = replace(table, numbers={}, objects={})
    for field, columns in wanted.items():
        if isinstance(columns, str) and is_position(columns):
            columns = [columns]
        if isinstance(columns, list | range) or (isinstance(columns, tuple) and isinstance(fields, Mapping)):
            chosen.numbers[field] = _join(table, field, [key for name in columns for key in find_columns(table, name)])
            continue
        for key in find_columns(table, columns):
            target: Any = chosen.numbers if key in table.numbers else chosen.objects
            target[field + (() if is_position(columns) else as_key(key)[len(as_key(columns)) :])] = table.columns[key]
    return _without_clashes(chosen)


def _without_clashes(table: Table) -> Table:
    """Beside a column `x`, the column `x.err` cannot nest, so it keeps its dot."""
    taken = table.columns

    def renamed(columns: dict[Key, Any]) -> dict[Key, Any]:
        return {(dotted(k),) if any(k[:n] in taken for n in range(len(k))) else k: x for k, x in columns.items()}

    return replace(table, numbers=renamed(table.numbers), objects=renamed(table.objects))


def _join(table: Table, field: Key, keys: list[Key]) -> torch.Tensor:
    if not keys:
        raise UsageError(f"{table.origin}: fields gives {dotted(field)!r} no columns. List at least one.")
    for key in keys:
        if key in table.objects:
            raise table.error(key, 0, f"is {table.objects[key][0]!r:.60}, but {dotted(field)!r} joins numbers only")
    parts = [table.numbers[key].reshape(len(table), -1) for key in keys]
    for key, part in zip(keys, parts) if any(part.is_floating_point() for part in parts) else ():
        if not part.is_floating_point() and (rounded := (part.float().long() != part).nonzero()).numel():
            problem = f"is {int(part[tuple(rounded[0])])}, which float32 would round. Make it a field of its own"
            raise table.error(key, int(rounded[0, 0]), problem)
    return torch.cat(parts, 1)
