"""Finds a table's columns by name or number, and applies `fields=`, which joins them into vectors."""

import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from isaac_collect.resets.table import Table
from isaac_collect.utils.errors import UsageError, unknown
from isaac_collect.utils.tensors import Key, dotted, flatten

Names = list[Any] | None  # the columns that will be used, if the user has said
_SPAN = re.compile(r"(\d+):(\d*)")  # columns by number, as in "7:36" or "7:"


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
        if _is_pattern(columns):
            find_columns(table, columns)  # raises if it matches nothing
            chosen.numbers |= {
                (*joined, name): table.numbers[key] for name, key in _matches(table.numbers, columns).items()
            }
            continue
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


def as_key(name: Any) -> Key:
    """Splits a name at its dots and slashes: "robot.root_pose" -> ("robot", "root_pose")."""
    parts = name if isinstance(name, tuple) else [name]
    return tuple(piece for part in parts for piece in re.split(r"[./]", str(part)))


def normalize_name(name: str) -> str:
    """Returns one spelling for a name as people type it: " Joint Position " -> "joint_position"."""
    return re.sub(r"[\s_-]+", "_", re.sub(r"\s*([./])\s*", r"\1", name.strip())).casefold()


def is_position(name: Any) -> bool:
    """True for a column's number, or a span of them such as "7:36"."""
    return isinstance(name, numbers.Integral) or (isinstance(name, str) and bool(_SPAN.fullmatch(name)))


def names_in(fields: Any, weights: Any) -> Names:
    """Returns the columns that `fields=` and `weights=` name, or None if all columns are used."""
    if fields is None:
        return None
    groups = flatten(fields).values() if isinstance(fields, Mapping) else [fields]
    names: list[Any] = []
    for group in groups:
        if isinstance(group, list | tuple | range):
            names.extend(group)
        else:
            names.append(group)
    if isinstance(weights, str):
        names.append(weights)
    return names


def used_columns(table: Table, keys: Sequence[Key], names: Names) -> list[Key]:
    """Returns which of a source's `keys` to read into `table`, in the source's order."""
    table.offered = keys
    used = set(keys)
    if names is not None:
        used = {key for name in names for key in find_columns(table, name, keys)}
    found = [key for key in keys if key in used]
    if len(found) > len(used):
        for key in found:
            if found.count(key) > 1:
                raise UsageError(
                    f"{table.origin}: two columns are named {dotted(key)!r}, letter case and spaces aside. Rename one."
                )
    return found


def find_columns(table: Table, name: Any, keys: Sequence[Key] | None = None) -> list[Key]:
    """Returns the column of that name, or else all nested in it. An exact match wins over another spelling."""
    if keys is None:
        keys = list(table.columns)
    if _is_pattern(name) and _matches(keys, name):
        return list(_matches(keys, name).values())
    wanted = as_key(name)
    for spelling in (str, normalize_name):
        target = tuple(map(spelling, wanted))
        below = [key for key in keys if tuple(map(spelling, as_key(key)[: len(wanted)])) == target]
        found = [key for key in below if len(as_key(key)) == len(wanted)] or below
        if len({as_key(key)[: len(wanted)] for key in found}) > 1:
            raise UsageError(f"{table.origin}: {name!r} could be any of {list(map(dotted, found))}. Spell it exactly.")
        if found:
            return found
    if is_position(name) and table.positions:
        return _columns_at(table, name)
    hint = " Its columns have no names, so pick them by number." if table.positions[:1] == [("0",)] else ""
    raise UsageError(f"{table.origin}: {unknown('field', name, map(dotted, keys))}{hint}")


def _is_pattern(name: Any) -> bool:
    return isinstance(name, str) and name.count("*") == 1


def _matches(keys: Iterable[Key], pattern: str) -> dict[str, Key]:
    """Returns the columns that a pattern such as "q_*" matches, by the text that stands for its star."""
    before, after = (re.escape(part.replace("/", ".").replace(" ", "_")) for part in pattern.split("*"))
    found = (
        (re.fullmatch(f"{before}([^.]+){after}", dotted(key).replace(" ", "_"), re.IGNORECASE), key) for key in keys
    )
    return {match[1]: key for match, key in found if match}


def _columns_at(table: Table, position: Any) -> list[Key]:
    count = len(table.positions)
    span = _SPAN.fullmatch(str(position))
    if span:
        start, stop = int(span[1]), int(span[2] or count)
    else:
        start, stop = position, position + 1
    if not 0 <= start < stop <= count:
        raise UsageError(f"{table.origin} has no column {position}. Its {count} columns are numbered from 0.")
    return table.positions[start:stop]
