"""AMP's reference motions: rows of a file, or of the env, in the layout of the observation group that they match."""

import glob
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from isaac_collect.envs.spec import Field
from isaac_collect.resets.columns import NAME_LISTS, PERIODS, RATES
from isaac_collect.resets.fields import find_columns, names_in, normalize_name, select_fields
from isaac_collect.resets.sources import SUFFIXES, load
from isaac_collect.resets.table import Table
from isaac_collect.utils.errors import UsageError, check_number
from isaac_collect.utils.rng import forked_rng
from isaac_collect.utils.tensors import Key, dotted

_MAX_REPEATS = 10  # Weighting the files multiplies the total count of rows by at most this.


def from_env(env: Any, rows: int, width: int) -> Tensor:
    """Returns motions [rows, width] from the task's `collect_reference_motions`. Random streams stay as they were."""
    task: Any = getattr(env, "unwrapped", None)
    task = getattr(task, "unwrapped", task)
    if not hasattr(task, "collect_reference_motions"):
        raise UsageError("The env has no collect_reference_motions(n). Give a file of frames, with motions=<path>.")
    state = np.random.get_state()  # Isaac Lab draws the times with numpy, and its resets do too.
    with forked_rng(env.device):
        motions = torch.as_tensor(task.collect_reference_motions(rows)).float().clone()
    np.random.set_state(state)
    if motions.shape != (rows, width) or not motions.isfinite().all():
        raise UsageError(
            f"collect_reference_motions({rows}) must return finite numbers [{rows}, {width}], like the "
            f"observation. It returned {list(motions.shape)}."
        )
    return motions


class Clips(NamedTuple):
    """The frames of one source, and the clip that each belongs to."""

    frames: Table
    labels: Tensor  # the clip of each frame


def read_clips(sources: Any, fields: Any, clips: str | None) -> list[Clips]:
    """Reads each source's clips, with the fields in the first one's order.

    A list of paths, a folder or a glob is several sources. `clips` names the column that tells a file's clips apart.
    """
    are_paths = isinstance(sources, list | tuple) and all(isinstance(x, str | os.PathLike) for x in sources)
    listed = sources if are_paths and sources else [sources]
    read = [_read(file, fields, clips) for source in listed for file in _files_in(source)]
    first = next((frames for frames, _ in read if len(frames.numbers) > 1), read[0].frames)
    return [Clips(_match_fields(frames, first), labels) for frames, labels in read]


def _files_in(source: Any) -> list[Any]:
    """Returns the files of a folder or a glob, and any other source as a list of one."""
    if not isinstance(source, str | os.PathLike):
        return [source]
    path = Path(source).expanduser()
    # A folder with a meta.json is one source: a memory-mapped TensorDict.
    if path.is_file() or (path / "meta.json").is_file() or not (path.is_dir() or glob.has_magic(str(path))):
        return [source]
    root = next(folder for folder in (path, *path.parents) if folder.is_dir())  # Its own name is no pattern.
    found = root.iterdir() if root == path else root.glob(str(path.relative_to(root)))
    files = sorted(x for x in found if x.is_file() and x.suffix.lower() in SUFFIXES and not x.name.startswith("."))
    if not files:
        raise UsageError(f"{source} leads to no clip. Check the path; clips end in {', '.join(SUFFIXES)}.")
    return files


def _read(source: Any, fields: Any, clips: str | None) -> Clips:
    table, _ = load(source, "all", None, names_in(fields, clips))
    table.check()
    frames = select_fields(table, fields)
    labels = np.zeros(len(table))
    if clips:
        key = find_columns(table, clips)[0]
        labels = np.asarray(table.columns[key]).reshape(len(table), -1)[:, 0]
        if fields is None:
            for columns in (frames.numbers, frames.objects):
                columns.pop(key, None)
    return Clips(frames, torch.as_tensor(np.unique(labels, return_inverse=True)[1]))


def _match_fields(table: Table, first: Table) -> Table:
    """Returns `table` with its fields in the order of `first`. Raises if their fields or joints differ."""
    for name in NAME_LISTS:
        if name in table.metadata and table.metadata[name] != first.metadata.get(name, table.metadata[name]):
            raise UsageError(
                f"{table.origin} has the {name} {table.metadata[name]}, and {first.origin} {first.metadata[name]}. "
                "Save both in one order."
            )
    if len(table.numbers) == 1:  # One array has no order of fields, and may be named after its file.
        return table
    found = {normalize_name(dotted(key)): key for key in table.numbers}
    expected = {normalize_name(dotted(key)): key for key in first.numbers}
    if found.keys() != expected.keys():
        raise UsageError(
            f"{table.origin} has the fields {list(found)}, and {first.origin} {list(expected)}. Give both the same "
            "names, or pick those that they share with fields=[...]."
        )
    return replace(table, numbers={found[name]: table.numbers[found[name]] for name in expected})


def frames_of(sources: Sequence[Clips], terms: Mapping[Key, Field]) -> Tensor:
    """Returns the frames of all sources as observations [rows, width]. `terms` are the observation group's entries."""
    return _concat_weighted([_as_observations(source.frames, terms) for source in sources], sources)


def transitions_of(
    sources: Sequence[Clips], terms: Mapping[Key, Field], stride: int | None, step_dt: float | None
) -> Tensor:
    """Returns pairs of frames [rows, 2 * width] that lie one env step apart, and never span two clips.

    `stride` is the frames per env step. Without it, that is each file's frame rate times `step_dt`, or else 1.
    """
    rates = [None if stride else _frame_rate(source.frames) for source in sources]
    if step_dt is None and len({*rates} - {None}) > 1:
        raise UsageError(
            f"The clips have the frame rates {sorted(filter(None, {*rates}))}, and the env does not say how long its "
            "step is. Give those seconds as step_dt."
        )
    parts = []
    for (table, labels), rate in zip(sources, rates):
        gap: float = stride or 1
        if rate and step_dt:
            gap = rate * step_dt
        parts.append(_pairs(_as_observations(table, terms), labels, gap, table.origin))
    return _concat_weighted(parts, sources)


def _frame_rate(table: Table) -> float | None:
    for name in (*RATES, *PERIODS):
        if name in table.metadata:
            value = table.metadata[name]
            check_number(f"{table.origin}: {name}", value, above=True)
            return round(value if name in RATES else 1 / value, 3)
    return None


def _pairs(frames: Tensor, labels: Tensor, gap: float, origin: str) -> Tensor:
    """Pairs each frame with the one `gap` rows later, which is interpolated if it lies between two rows."""
    if math.isclose(gap, round(gap), rel_tol=1e-3):
        gap = round(gap)
    before = math.floor(gap)
    after = math.ceil(gap)
    _, clip, lengths = labels.unique_consecutive(return_inverse=True, return_counts=True)
    is_short = lengths[clip] <= after
    if is_short.all():
        raise UsageError(f"{origin} has no clip of more than {after} frames. Give longer ones.")
    if is_short.any():
        warnings.warn(
            f"{origin}: the clip that starts in row {int(is_short.nonzero()[0])} is too short for a transition, and is "
            "left out. Check the spelling of its name.",
            stacklevel=2,
        )
    count = len(frames) - after
    later = frames[before : before + count].lerp(frames[after:], float(gap - before))
    return torch.cat([frames[:count], later], 1)[clip[:count] == clip[after:]]


def _concat_weighted(parts: list[Tensor], sources: Sequence[Clips]) -> Tensor:
    """Concatenates the sources' rows. A file that states a `MotionWeight` is resampled to have that share of them."""
    if len(parts) == 1 or not any("weight" in source.frames.metadata for source in sources):
        return torch.cat(parts)
    weights = [source.frames.metadata.get("weight", 1.0) for source in sources]
    for source, weight in zip(sources, weights):
        check_number(f"{source.frames.origin}: MotionWeight", weight, high=1e9, above=max(weights) <= 0)
    rows_per_weight = max(len(rows) / weight for rows, weight in zip(parts, weights) if weight)
    rows_per_weight = min(rows_per_weight, _MAX_REPEATS * sum(map(len, parts)) / sum(weights))
    counts = [round(weight * rows_per_weight) for weight in weights]
    return torch.cat([rows[torch.arange(count) * len(rows) // max(count, 1)] for rows, count in zip(parts, counts)])


def _as_observations(table: Table, terms: Mapping[Key, Field]) -> Tensor:
    """Returns frames [rows, width]. Several terms are matched by name, and for one the fields are joined in order."""
    if table.objects:
        key = next(iter(table.objects))
        raise table.error(key, 0, "is not a number. Name the motion's fields, with fields=[...]")
    columns = {key: x.reshape(len(table), -1).float() for key, x in table.numbers.items()}
    widths = {key: torch.Size(field.shape).numel() for key, field in terms.items()}
    if len(terms) == 1:
        ((term, width),) = widths.items()
        total = sum(x.shape[1] for x in columns.values())
        if total != width:
            listing = ", ".join(f"{dotted(key)} ({x.shape[1]})" for key, x in columns.items())
            raise UsageError(
                f"{table.origin}: the fields {listing} are {total} wide, and the observation {dotted(term)!r} is "
                f"{width} wide. List the fields that make it up, in its order, with fields=[...]."
            )
        return torch.cat(list(columns.values()), 1)
    parts = []
    for term, width in widths.items():
        parts.append(torch.cat([columns[key] for key in find_columns(table, term[-1])], 1))
        if parts[-1].shape[1] != width:
            raise UsageError(
                f"{table.origin}: the field {term[-1]!r} is {parts[-1].shape[1]} wide, and the observation "
                f"{dotted(term)!r} is {width} wide. Use motions of this robot, or pick columns with fields=."
            )
    return torch.cat(parts, 1)
