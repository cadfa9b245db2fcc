"""Picks the reader for a source, and reads the files that hold named arrays."""

import json
import os
import pickle
import zipfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isaac_collect.resets.columns import PERIODS, RATES, from_memory
from isaac_collect.resets.csv_file import JSON_LINES, read_csv
from isaac_collect.resets.fields import Names, as_key, normalize_name, used_columns
from isaac_collect.resets.table import Table
from isaac_collect.utils.devices import is_out_of_memory, reading
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.imports import require
from isaac_collect.utils.tensors import Key, dotted, flatten

_TEXT = (".csv", ".tsv", ".txt", ".json", *JSON_LINES)
RECORDING_FORMAT = 2  # of our own recordings. Format 1 had no such attribute, no next_obs and no final state.
RECORDING_FORMAT_KEY = "isaac_collect_format"
_HDF5 = (".hdf5", ".h5")
SUFFIXES = (".pt", ".pth", ".npz", ".npy", ".parquet", *_TEXT, *_HDF5)
_NEWEST_FORMAT = 1  # the highest known `format_version` of Isaac Lab's recorder files
SOURCE_EPISODE = "source_episode"  # a column in the files of states that we write. It is no field of the rows.
# Names of a column that says which episode a row is from. A split keeps an episode's rows together.
_EPISODE_COLUMNS = {
    SOURCE_EPISODE,
    *(name + end for name in ("episode", "clip", "demo", "traj", "trajectory") for end in ("", "_id", "_index")),
}
_MIN_FILES_AS_CLIPS = 4  # Fewer files without a frame rate are more likely kinds of start than clips.


def load(source: Any, states: str, decimal: str | None, names: Names) -> tuple[Table, str | None]:
    """Returns the source's table, and the order of its quaternions if the source states it.

    `states` and `decimal` are as in `ResetDataset`. `names` are the columns to read, or None for all.
    """
    if isinstance(source, list | tuple) and source and all(isinstance(x, str | os.PathLike) for x in source):
        return _load_each(source, states, decimal, names)
    table, quaternions = _load_one(source, states, decimal, names)
    label = next((key for key in table.offered if normalize_name(dotted(key)) in _EPISODE_COLUMNS), None)
    if label is not None:
        with_label = table
        if label not in table.columns:
            with_label, _ = _load_one(source, states, decimal, [dotted(label)])
        table.episodes = _label_indices(with_label.columns.get(label))
    if names is None:
        table.numbers.pop((SOURCE_EPISODE,), None)
    return table, quaternions


def _label_indices(labels: Any) -> torch.Tensor | None:
    """Returns each row's index among the distinct labels. None unless those are whole numbers or text."""
    if isinstance(labels, list) and all(isinstance(label, str | int) for label in labels):
        return torch.from_numpy(np.unique(list(map(str, labels)), return_inverse=True)[1])
    if isinstance(labels, torch.Tensor) and labels.numel() == len(labels) and (labels == labels.long()).all():
        return labels.cpu().flatten().unique(return_inverse=True)[1]
    return None


def _load_one(source: Any, states: str, decimal: str | None, names: Names) -> tuple[Table, str | None]:
    if not isinstance(source, str | os.PathLike):
        return from_memory(source, f"The {type(source).__name__}", names), None
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if not path.exists():
        raise UsageError(f"{path} does not exist. Check the path; a relative one starts at {Path.cwd()}.")
    if not path.is_dir() and suffix not in SUFFIXES:
        raise UsageError(f"{path}: cannot read this kind of file. Use one of {', '.join(SUFFIXES)}.")
    try:
        with reading(path):
            return _read(path, states, decimal, names)
    except UsageError:
        raise
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{path} is damaged, or holds objects that would run code when loaded. Save tensors, numbers and text in "
            "dicts and lists (for a TensorDict: td.to_dict()), or load it yourself and pass the result."
        ) from error
    except (OSError, ValueError, KeyError, EOFError, IndexError, RuntimeError, zipfile.BadZipFile) as error:
        if is_out_of_memory(error):
            raise
        raise UsageError(f"{path} cannot be read: {str(error)[:200]} Check the file, or save it again.") from error


def _load_each(paths: Sequence, states: str, decimal: str | None, names: Names) -> tuple[Table, str | None]:
    """Loads several files as one table, whose rows are numbered on from one file to the next."""
    tables, orders = zip(*(load(path, states, decimal, names) for path in paths))
    if len(set(orders)) > 1 and any(key[-1] == "root_pose" for key in tables[0].numbers):
        raise UsageError(f"The files {list(map(str, paths))} may order their quaternions differently. Save them alike.")
    whole = tables[0]
    for table in tables:
        table.check()
    for table in tables[1:]:
        # One file may happen to hold only whole numbers.
        floats = {key for key, x in table.numbers.items() if x.is_floating_point()}
        whole = replace(whole, numbers={key: x.float() if key in floats else x for key, x in whole.numbers.items()})
        whole = whole.concat(table.cast_like(whole))
    origin = " + ".join(table.origin for table in tables)
    return replace(whole, origin=origin, episodes=_episodes_of_files(tables)), orders[0]


def _episodes_of_files(tables: Sequence[Table]) -> torch.Tensor:
    """Returns each row's episode. A file that names none is one clip, or else each of its rows stands alone."""
    parts = []
    count = 0
    for table in tables:
        episodes = table.episodes
        if episodes is None:
            is_clip = len(tables) >= _MIN_FILES_AS_CLIPS or not table.metadata.keys().isdisjoint((*RATES, *PERIODS))
            episodes = torch.zeros(len(table), dtype=torch.int64) if is_clip else torch.arange(len(table))
        parts.append(count + episodes)
        count += int(episodes.max()) + 1
    return torch.cat(parts)


def _read(path: Path, states: str, decimal: str | None, names: Names) -> tuple[Table, str | None]:
    suffix = path.suffix.lower()
    if path.is_dir():
        return from_memory(_read_memmap(path), str(path), names), None
    if suffix in _HDF5:
        return _read_hdf5(path, states, names)
    if suffix in _TEXT:
        return read_csv(path, decimal, names), None
    return _read_binary(path, suffix, names), None


def _read_binary(path: Path, suffix: str, names: Names) -> Table:
    source: Any
    if suffix == ".parquet":
        require("pyarrow", "data")
        source = require("pandas", "data").read_parquet(path)
    elif suffix in (".npz", ".npy"):
        source = np.load(path, allow_pickle=False)
    else:
        source = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    if not isinstance(source, np.lib.npyio.NpzFile):
        return from_memory(source, str(path), names, array_name=path.stem)
    with source:
        return from_memory({as_key(name): partial(source.get, name) for name in source.files}, str(path), names)


def _read_hdf5(path: Path, states: str, names: Names) -> tuple[Table, str | None]:
    h5py = require("h5py", "data")
    # Each is a `partial`, which `from_memory` calls only if the column is used.
    columns = {}

    def add_dataset(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset):
            for member in node.dtype.names or ():
                columns[*as_key(name), member] = partial(node.__getitem__, member)
            if not node.dtype.names:
                values = node.asstr() if h5py.check_string_dtype(node.dtype) else node
                columns[as_key(name)] = partial(values.__getitem__, ())

    with h5py.File(path, "r") as file:
        if is_recording(file):
            return read_recording(file, path, states, names)
        file.visititems(add_dataset)
        rates = {(name,): value for name, value in file.attrs.items() if name in (*RATES, *PERIODS)}
        return from_memory(rates | columns, str(path), names), None


def _read_memmap(folder: Path) -> Any:
    """Reads a folder that `TensorDict.memmap` wrote. tensordict's loader would unpickle non-tensor entries."""
    if not (folder / "meta.json").is_file():
        raise UsageError(f"{folder} is a folder, but not a memory-mapped TensorDict. Name a file in it.")
    meta = json.loads((folder / "meta.json").read_text())
    if "NonTensor" in meta.get("_type", ""):
        return partial(_plain_objects, meta)
    columns: dict[str, Any] = {}
    for name, entry in meta.items():
        if not isinstance(entry, dict):
            continue
        if Path(name).name != name or name == "..":
            raise ValueError(f"the key {name!r} is not a plain name.")
        if "dtype" in entry:
            columns[name] = partial(_map_tensor, folder / f"{name}.memmap", entry)
        else:
            columns[name] = _read_memmap(folder / name)
    return columns


def _plain_objects(meta: dict[str, Any]) -> list:
    """Returns a non-tensor column that is stored as JSON, and refuses a pickled one."""
    data = meta.get("data")
    if isinstance(data, list):
        return data
    if isinstance(data, str) and "batch_size" in meta:
        return [data] * meta["batch_size"][0]
    raise pickle.UnpicklingError


def _map_tensor(path: Path, entry: dict[str, Any]) -> torch.Tensor:
    dtype = getattr(torch, entry["dtype"].removeprefix("torch."))
    shape = torch.Size(entry["shape"])
    return torch.from_file(str(path), shared=False, size=shape.numel(), dtype=dtype).view(shape)


def _demos(file: Any) -> list[str]:
    """Returns the names of a recorder file's episodes, `demo_0` and so on, in order."""
    group = file.get("data")
    if not isinstance(group, Mapping):
        return []
    names = [name for name in group if name.removeprefix("demo_").isdigit()]
    return sorted(names, key=lambda name: int(name.removeprefix("demo_")))


def is_recording(file: Any) -> bool:
    """True for an open HDF5 file in the layout of Isaac Lab's recorder."""
    return any(isinstance(file["data"][demo], Mapping) for demo in _demos(file))


def read_recording(file: Any, path: Path, states: str, names: Names) -> tuple[Table, str]:
    """Reads a file of Isaac Lab's recorder, and returns its table and the order of its quaternions.

    One row per episode, or with states="all" one per recorded state. Fields are <kind>.<asset>.<quantity>.
    """
    version = int(file.attrs.get("format_version", 0))
    if version > _NEWEST_FORMAT:
        raise UsageError(f"{path} has recorder format {version}, newer than {_NEWEST_FORMAT}. Upgrade isaac_collect.")
    ours = int(file.attrs.get(RECORDING_FORMAT_KEY, 0))
    if ours > RECORDING_FORMAT:
        raise UsageError(f"{path} has format {ours}, newer than {RECORDING_FORMAT}. Upgrade isaac_collect.")
    usable = slice(-1 if ours else None)  # No episode can start from the state in which one has ended.
    table = Table(str(path), {}, {})
    columns = defaultdict[Key, list[np.ndarray]](list)
    rows_by_demo = []
    groups = ("initial_state", "states") if states == "all" else ("initial_state",)
    for demo in _demos(file):
        for part in groups:
            if part not in file["data"][demo]:
                raise UsageError(f"{path}: {demo} has no {part!r}. Record with ActionStateRecorderManagerCfg.")
            arrays: dict[Key, Any] = flatten(file["data"][demo][part])
            used = used_columns(table, list(arrays), names)
            differing = columns.keys() ^ used
            if columns and differing:
                key = next(iter(differing))
                raise UsageError(
                    f"{path}: {demo} and earlier ones differ in {dotted(key)!r}. Record one scene per file."
                )
            for key in used:
                if columns[key] and arrays[key].shape[1:] != columns[key][0].shape[1:]:
                    raise UsageError(f"{path}: {dotted(key)!r} changes width in {demo}. Record one scene per file.")
                columns[key].append(arrays[key][usable] if part == "states" else arrays[key][:1])
        num_rows = 1  # the initial state
        if used and states == "all":
            num_rows += len(columns[used[0]][-1])
        rows_by_demo.append(num_rows)
    table.episodes = torch.repeat_interleave(torch.tensor(rows_by_demo))
    table.add_all({key: np.concatenate(parts) for key, parts in columns.items()})
    return table, "xyzw" if version >= 1 else "wxyz"
