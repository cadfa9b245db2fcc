"""Applies `fields=`, which picks a table's columns and joins them into vectors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from isaac_collect.resets.table import Table, as_key, find_columns, is_position
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Key, dotted, flatten


def select_fields(table: Table, fields: Sequence[str] | Mapping[str, Any] | str | None) -> Table:
    """Applies `fields=`: picks columns, renames them, and joins each list of columns into one vector."""
    if fields is None:
        return _without_clashes(table)
    if isinstance(fields, Mapping):
        wanted = {as_key(name): columns for name, columns in flatten(fields).items()}
    else:
        wanted = {as_key(name): name for name in ([fields] if isinstance(fields, str) else fields)}
    chosen = replace(table, numbers={}, objects={})
    for joined, columns in wanted.items():
        if isinstance(columns, str) and is_position(columns):
            columns = [columns]
        if isinstance(columns, list | range) or (isinstance(columns, tuple) and isinstance(fields, Mapping)):
            keys = [key for name in columns for key in find_columns(table, name)]
            chosen.numbers[joined] = _join(table, joined, keys)
            continue
        for key in find_columns(table, columns):
            target: Any = chosen.numbers if key in table.numbers else chosen.objects
            # A name may stand for all the columns below it, which keep the rest of their keys.
            suffix = () if is_position(columns) else as_key(key)[len(as_key(columns)) :]
            target[joined + suffix] = table.columns[key]
    return _without_clashes(chosen)


def _without_clashes(table: Table) -> Table:
    """Flattens the keys that cannot nest: beside a column `x`, the column `x.err` keeps its dot."""
    taken = table.columns

    def unclashed(key: Key) -> Key:
        if any(key[:length] in taken for length in range(len(key))):
            return (dotted(key),)
        return key

    def renamed(columns: dict[Key, Any]) -> dict[Key, Any]:
        return {unclashed(key): column for key, column in columns.items()}

    return replace(table, numbers=renamed(table.numbers), objects=renamed(table.objects))


def _join(table: Table, field: Key, keys: list[Key]) -> torch.Tensor:
    """Joins columns of numbers into one tensor [rows, width]."""
    if not keys:
        raise UsageError(f"{table.origin}: fields gives {dotted(field)!r} no columns. List at least one.")
    for key in keys:
        if key in table.objects:
            problem = f"{dotted(field)!r} joins numbers only. Name a column of text without brackets"
            raise table.error(key, 0, f"is {table.objects[key][0]!r:.60}, but {problem}")
    parts = [table.numbers[key].reshape(len(table), -1) for key in keys]
    if any(part.is_floating_point() for part in parts):
        for key, part in zip(keys, parts):
            if not part.is_floating_point() and (rounded := (part.float().long() != part).nonzero()).numel():
                problem = f"is {int(part[tuple(rounded[0])])}, which float32 would round. Make it a field of its own"
                raise table.error(key, int(rounded[0, 0]), problem)
    return torch.cat(parts, 1)
