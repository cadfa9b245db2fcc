"""Every kind of source, as a Table. No reader here runs code from a file."""

import json
import os
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from isaac_collect.errors import UsageError, require
from isaac_collect.resets.csv_reader import read_csv
from isaac_collect.resets.fields import as_key
from isaac_collect.resets.recorder import read_recording
from isaac_collect.resets.table import Table

_TEXT, _HDF5 = (".csv", ".tsv", ".txt"), (".hdf5", ".h5")
_SUFFIXES = (".pt", ".pth", ".npz", ".parquet", *_TEXT, *_HDF5)


def load(source: Any, states: str, decimal: str | None, used: list[str] | None) -> tuple[Table, str | None]:
    """The table, and the order of its quaternions if the source states it."""
    if not isinstance(source, str | os.PathLike):
        return _from_memory(source, f"The {type(source).__name__}"), None
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if not path.exists():
        raise UsageError(f"{path} does not exist. Check the path; a relative one starts at {Path.cwd()}.")
    if not path.is_dir() and suffix not in _SUFFIXES:
        raise UsageError(f"{path}: cannot read this kind of file. Use one of {', '.join(_SUFFIXES)}.")
    try:
        if path.is_dir():
            return Table.from_columns(_read_memmap(path), str(path)), None
        if suffix in _HDF5:
            return read_recording(path, states)
        if suffix in _TEXT:
            return read_csv(path, decimal, used), None
        return _from_memory(_read_binary(path, suffix), str(path)), None
    except UsageError:
        raise
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{path} is damaged, or holds objects that would run code when loaded. Save tensors, numbers and text in "
            "dicts and lists (for a TensorDict: td.to_dict()), or load it yourself and pass the result."
        ) from error
    except (OSError, ValueError, KeyError, EOFError, IndexError, RuntimeError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} cannot be read: {str(error)[:200]} Check the file, or save it again.") from error


def _from_memory(source: Any, origin: str) -> Table:
    if isinstance(source, TensorDictBase):
        if source.batch_dims > 1:
            raise UsageError(f"{origin} has batch size {list(source.batch_size)}. Flatten it to one dimension of rows.")
        return Table.from_columns(source, origin)
    if hasattr(source, "columns") and hasattr(source, "iloc"):
        if not source.columns.is_unique:
            raise UsageError(
                f"{origin} has the column {source.columns[source.columns.duplicated()][0]!r} twice. Rename one."
            )
        return Table.from_columns({_column_key(name): source[name].to_numpy() for name in source.columns}, origin)
    if isinstance(source, Mapping):
        return Table.from_columns(source, origin)
    if isinstance(source, list | tuple):
        return Table.from_records(source, origin)
    raise UsageError(
        f"{origin} has no named fields. Give a dict of arrays, a list of dicts, a TensorDict or a DataFrame."
    )


def _column_key(name: Any) -> tuple[str, ...]:
    return as_key(name if isinstance(name, tuple) else str(name))


def _read_binary(path: Path, suffix: str) -> Any:
    if suffix == ".parquet":
        require("pyarrow", "data")
        return require("pandas", "data").read_parquet(path)
    if suffix == ".npz":
        with np.load(path, allow_pickle=False) as arrays:
            return {as_key(name): arrays[name] for name in arrays.files}
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def _read_memmap(folder: Path) -> Any:
    """The layout of `TensorDict.memmap`. tensordict's own loader would unpickle non-tensor entries."""
    if not (folder / "meta.json").is_file():
        raise UsageError(f"{folder} is a folder, but not a memory-mapped TensorDict. Name a file in it.")
    meta = json.loads((folder / "meta.json").read_text())
    if "NonTensor" in meta.get("_type", ""):
        if not isinstance(meta.get("data"), list) and not (isinstance(meta.get("data"), str) and "batch_size" in meta):
            raise pickle.UnpicklingError
        return meta["data"] if isinstance(meta["data"], list) else [meta["data"]] * meta["batch_size"][0]
    columns = {}
    for name, entry in meta.items():
        if not isinstance(entry, dict):
            continue
        if Path(name).name != name or name == "..":
            raise ValueError(f"the key {name!r} is not a plain name.")
        if "dtype" not in entry:
            columns[name] = _read_memmap(folder / name)
            continue
        dtype, shape = getattr(torch, entry["dtype"].removeprefix("torch.")), torch.Size(entry["shape"])
        data = torch.from_file(str(folder / f"{name}.memmap"), shared=False, size=shape.numel(), dtype=dtype)
        columns[name] = data.view(shape)
    return columns
