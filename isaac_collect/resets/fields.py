"""`fields=`: picking columns by name, and joining them into vectors."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from isaac_collect.errors import UsageError, unknown
from isaac_collect.resets.table import Table
from isaac_collect.tensors import Key, dotted, flatten


def as_key(name: str | Sequence[str]) -> Key:
    """Dots and slashes nest: "robot.root_pose" -> ("robot", "root_pose")."""
    parts = [name] if isinstance(name, str) else name
    return tuple(piece for part in parts for piece in re.split(r"[./]", str(part)))


def tidy(name: str) -> str:
    """A name as people type it, in one spelling: " Joint Position " -> "joint_position"."""
    return re.sub(r"[\s_-]+", "_", re.sub(r"\s*([./])\s*", r"\1", name.strip())).casefold()


def names_column(name: str | Sequence[str], key: Key) -> bool:
    wanted = tuple(map(tidy, as_key(name)))
    return tuple(map(tidy, as_key(key)))[: len(wanted)] == wanted


def find_columns(table: Table, name: Any) -> list[Key]:
    """The column of that name, or all below it. An exact match wins over one in another spelling."""
    wanted = as_key(name if isinstance(name, str | tuple) else str(name))
    exact = [key for key in table.columns if as_key(key)[: len(wanted)] == wanted]
    found = exact or [key for key in table.columns if names_column(wanted, key)]
    if not found:
        raise UsageError(f"{table.origin}: {unknown('field', name, map(dotted, table.columns))}")
    if len({as_key(key)[: len(wanted)] for key in found}) > 1:
        raise UsageError(f"{table.origin}: {name!r} could be any of {[dotted(k) for k in found]}. Spell it exactly.")
    return found


def select_fields(table: Table, fields: Sequence[str] | Mapping[str, Any] | str | None) -> Table:
    if fields is None:
        return table
    if isinstance(fields, Mapping):
        wanted = {as_key(name): columns for name, columns in flatten(fields).items()}
    else:
        wanted = {as_key(name): name for name in ([fields] if isinstance(fields, str) else fields)}
    chosen = replace(table, numbers={}, objects={})
    for field, columns in wanted.items():
        if isinstance(columns, list) or (isinstance(columns, tuple) and isinstance(fields, Mapping)):
            chosen.numbers[field] = _join(table, field, [key for name in columns for key in find_columns(table, name)])
            continue
        for key in find_columns(table, columns):
            target: Any = chosen.numbers if key in table.numbers else chosen.objects
            target[field + as_key(key)[len(as_key(columns)) :]] = table.columns[key]
    return chosen


def _join(table: Table, field: Key, keys: list[Key]) -> torch.Tensor:
    if not keys:
        raise UsageError(f"{table.origin}: fields gives {dotted(field)!r} no columns. List at least one.")
    for key in keys:
        if key in table.objects:
            raise table.error(key, 0, f"is {table.objects[key][0]!r:.60}, but {dotted(field)!r} joins numbers only")
    return torch.cat([table.numbers[key].reshape(len(table), -1) for key in keys], 1)
