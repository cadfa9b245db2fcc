"""The HDF5 files of Isaac Lab's recorder."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from isaac_collect.errors import UsageError
from isaac_collect.resets.fields import Names, used_columns
from isaac_collect.resets.table import Table
from isaac_collect.tensors import Key, dotted, flatten

_NEWEST_FORMAT = 1


def _demos(file: Any) -> list[str]:
    group = file.get("data")
    names = [name for name in group if name.removeprefix("demo_").isdigit()] if isinstance(group, Mapping) else []
    return sorted(names, key=lambda name: int(name.removeprefix("demo_")))


def is_recording(file: Any) -> bool:
    return any(isinstance(file["data"][demo], Mapping) for demo in _demos(file))


def read_recording(file: Any, path: Path, states: str, names: Names) -> tuple[Table, str]:
    """One row per episode, or with states="all" one per recorded state. Fields are <kind>.<asset>.<quantity>."""
    version = int(file.attrs.get("format_version", 0))
    if version > _NEWEST_FORMAT:
        raise UsageError(f"{path} has recorder format {version}, newer than {_NEWEST_FORMAT}. Upgrade isaac_collect.")
    table, columns = Table(str(path), {}, {}), defaultdict[Key, list[np.ndarray]](list)
    for demo in _demos(file):
        for part in ("initial_state", "states") if states == "all" else ("initial_state",):
            if part not in file["data"][demo]:
                raise UsageError(f"{path}: {demo} has no {part!r}. Record with ActionStateRecorderManagerCfg.")
            arrays: dict[Key, Any] = flatten(file["data"][demo][part])
            used = used_columns(table, list(arrays), names)
            for key in columns.keys() ^ used if columns else ():
                raise UsageError(
                    f"{path}: {demo} and earlier ones differ in {dotted(key)!r}. Record one scene per file."
                )
            for key in used:
                if columns[key] and arrays[key].shape[1:] != columns[key][0].shape[1:]:
                    raise UsageError(f"{path}: {dotted(key)!r} changes width in {demo}. Record one scene per file.")
                columns[key].append(arrays[key][()] if part == "states" else arrays[key][:1])
    table.add_all({key: np.concatenate(parts) for key, parts in columns.items()})
    return table, "xyzw" if version >= 1 else "wxyz"
