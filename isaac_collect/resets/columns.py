"""Reads Python objects and JSON into a `Table`, and reads lazy datasets row by row."""

import json
import re
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor
from torch.utils.data import IterableDataset

from isaac_collect.resets.fields import Names, as_key, is_position, normalize_name, select_fields, used_columns
from isaac_collect.resets.table import Table, columns_of_records, unnest
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Key, dotted, flatten

# Entries that describe a whole motion clip: its frames per second, its seconds per frame, and its parts' names.
RATES = ("fps", "frame_rate", "framerate", "frequency", "mocap_framerate")
PERIODS = ("dt", "frame_duration", "frameduration")
NAME_LISTS = ("dof_names", "joint_names", "body_names")
_CLIP_METADATA = {"FrameDuration": "frame_duration", "MotionWeight": "weight"}  # a JSON clip's keys, and our names


def from_memory(source: Any, origin: str, names: Names, array_name: str | None = None) -> Table:
    """Returns the `Table` of a dict of columns, a list of rows, a DataFrame or an array.

    `origin` names the source in messages, and `names` are the columns that the user has picked, or None for all.
    A column that is a `partial` is called only if it is used. A bare array is the field `array_name`.
    """
    table = Table(origin, {}, {})
    if isinstance(source, TensorDictBase) and source.batch_dims > 1:
        raise UsageError(f"{origin} has batch size {list(source.batch_size)}. Flatten it to one dimension of rows.")
    if isinstance(source, Mapping | TensorDictBase):
        columns = list(flatten(source).items())
        columns = _without_metadata(columns, table, names)
    elif isinstance(source, list | tuple):
        columns = list(columns_of_records(source, origin).items())
    else:
        columns = _ordered_columns(source, origin, names, array_name)
        table.positions = [key for key, _ in columns]
    columns = [pair for key, values in columns for pair in unnest(key, values).items()]
    used = set(used_columns(table, [key for key, _ in columns], names)) if columns else set()
    table.add_all({key: x() if isinstance(x, partial) else x for key, x in columns if key in used})
    return table


def _without_metadata(columns: list[tuple[Key, Any]], table: Table, names: Names) -> list[tuple[Key, Any]]:
    """Moves a clip's frame rate and joint names to `table.metadata`, unless they are asked for as fields."""
    rest = []
    for key, values in columns:
        name = normalize_name(dotted(key))
        if name in (*RATES, *PERIODS, *NAME_LISTS) and dotted(key) not in (names or ()):
            value = _as_metadata(values() if isinstance(values, partial) else values, name in NAME_LISTS)
            if value is not None:
                table.metadata[name] = value
                continue
        rest.append((key, values))
    return rest


def _as_metadata(value: Any, is_list: bool) -> Any:
    """Returns a list of names with `is_list`, or else a single number. None if `value` is not that."""
    array = np.asarray(value.cpu() if isinstance(value, Tensor) else value)
    if is_list:
        return array.tolist() if array.ndim == 1 and array.dtype.kind in "US" else None
    if array.size == 1 and array.dtype.kind in "iuf":
        return float(array.item())
    return None


def _ordered_columns(source: Any, origin: str, names: Names, array_name: str | None) -> list[tuple[Key, Any]]:
    """Returns the columns of a DataFrame or an array, which can also be picked by number."""
    if hasattr(source, "columns") and hasattr(source, "iloc"):
        return [(as_key(name), column.to_numpy()) for name, column in source.items()]
    if isinstance(source, np.ndarray) and source.dtype.names:
        return [(as_key(name), source[name]) for name in source.dtype.names]
    if isinstance(source, np.ndarray | Tensor) and source.ndim:
        if any(map(is_position, names or ())):
            return [((str(i),), column) for i, column in enumerate(source.reshape(len(source), -1).T)]
        if array_name:
            return [((array_name,), source)]
    raise UsageError(
        f"{origin} has no named fields. Give a dict of arrays, a list of dicts, a TensorDict or a DataFrame, or pick "
        "an array's columns by number, as in fields={'state': [0, 1]}."
    )


def is_json(text: str) -> bool:
    return bool(re.match(r'\s*(\{\s*"|\[\s*[\[{])', text))


def read_frames(path: Path, text: str, names: Names) -> Table:
    """Reads a clip as legged_gym's forks save it: JSON, with one list of numbers for each frame under "Frames"."""
    clip = json.loads(text)
    if not isinstance(clip, dict) or "Frames" not in clip:
        raise UsageError(f'{path} holds JSON without "Frames". Load it yourself and pass its arrays, or save as .npz.')
    rows = Table.from_columns({"frames": clip["Frames"]}, str(path))  # It names a row that is ragged, or is text.
    table = from_memory(np.asarray(rows.columns["frames",]), str(path), names, array_name="frames")
    table.metadata = {name: clip[json_key] for json_key, name in _CLIP_METADATA.items() if json_key in clip}
    return table


def read_json_lines(path: Path, text: str, names: Names) -> Table:
    records = []
    lines = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), start=1):
        if line.strip():
            try:
                records.append(json.loads(line))
            except ValueError as error:
                raise UsageError(f"{path}: line {number} is not JSON ({error}). Put one object on each.") from error
            lines.append(number)
    table = from_memory(records, str(path), names)
    table.lines = lines
    return table


class LazyRows:
    """A map-style dataset of torch's. A row is read when it is needed, or in the background just before that."""

    def __init__(self, source: Any, fields: Any) -> None:
        self.origin = f"The {type(source).__name__}"
        if not hasattr(source, "__len__") or isinstance(source, IterableDataset):
            raise UsageError(f"{self.origin} has no numbered rows. Give it __len__ and __getitem__.")
        self._source = source
        self._fields = fields
        self._length = len(source)
        self._reader = ThreadPoolExecutor(1)
        self._ahead: Future[dict[int, Any]] | None = None
        # Row 0, which sets the fields and dtypes of all rows.
        self.first = self._as_table([source[0]], [0]) if self._length else Table(self.origin, {}, {})

    def __len__(self) -> int:
        return self._length

    def read_ahead(self, rows: Tensor) -> None:
        """Starts reading these rows in a thread, for the next `take`."""
        numbers = rows.tolist()
        self._ahead = self._reader.submit(lambda: {number: self._source[number] for number in numbers})

    def take(self, rows: Tensor) -> Table:
        if not len(rows):
            return self.first.take(rows)
        ahead, self._ahead = self._ahead, None
        known = ahead.result() if ahead else {}
        distinct, places = rows.unique(return_inverse=True)
        numbers = distinct.tolist()
        records = [known[number] if number in known else self._source[number] for number in numbers]
        return self._as_table(records, numbers).cast_like(self.first).take(places)

    def _as_table(self, records: list, numbers: list[int]) -> Table:
        """Returns the checked fields of these rows. The entries of a plain tuple, as from a TensorDataset, are
        numbered.
        """
        records = [dict(enumerate(record)) if type(record) in (tuple, list) else record for record in records]
        table = Table(self.origin, {}, {}, row_numbers=numbers)
        table.add_all(columns_of_records(records, self.origin))
        table.positions = list(table.columns) if ("0",) in table.columns else []
        table = select_fields(table, self._fields)
        table.check()
        return table
