"""The HDF5 files of Isaac Lab's recorder."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from isaac_collect.errors import UsageError, require
from isaac_collect.resets.table import Table
from isaac_collect.tensors import Key, dotted, flatten

_NEWEST_FORMAT = 1


def read_recording(path: Path, states: str) -> tuple[Table, str]:
    """One row per episode, or with states="all" one per recorded state. Fields are <kind>.<asset>.<quantity>."""
    columns: defaultdict[Key, list[np.ndarray]] = defaultdict(list)
    with require("h5py", "data").File(path, "r") as file:
        version = int(file.attrs.get("format_version", 0))
        if version > _NEWEST_FORMAT:
            raise UsageError(
                f"{path} has recorder format {version}, newer than {_NEWEST_FORMAT}. Upgrade isaac_collect."
            )
        if "data" not in file:
            raise UsageError(f"{path} has no group 'data', so Isaac Lab's recorder did not write it. Save it as .npz.")
        demos = [name for name in file["data"] if name.removeprefix("demo_").isdigit()]
        for demo in sorted(demos, key=lambda name: int(name.removeprefix("demo_"))):
            for part in ("initial_state", "states") if states == "all" else ("initial_state",):
                if part not in file["data"][demo]:
                    raise UsageError(f"{path}: {demo} has no {part!r}. Record with ActionStateRecorderManagerCfg.")
                arrays: dict[Key, Any] = flatten(file["data"][demo][part])
                for key in columns.keys() ^ arrays.keys() if columns else ():
                    raise UsageError(
                        f"{path}: {demo} and earlier ones differ in {dotted(key)!r}. Record one scene per file."
                    )
                for key, array in arrays.items():
                    if columns[key] and array.shape[1:] != columns[key][0].shape[1:]:
                        raise UsageError(f"{path}: {dotted(key)!r} changes width in {demo}. Record one scene per file.")
                    columns[key].append(array[()] if part == "states" else array[:1])
    table = Table.from_columns({key: np.concatenate(parts) for key, parts in columns.items()}, str(path))
    return table, "xyzw" if version >= 1 else "wxyz"
