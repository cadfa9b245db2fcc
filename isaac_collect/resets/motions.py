"""Reference motions: rows of a file, or of the env, in the layout of the observation group that they belong to."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isaac_collect.devices import forked_rng
from isaac_collect.envs.spec import Field
from isaac_collect.errors import UsageError
from isaac_collect.resets.fields import find_columns, names_in, select_fields
from isaac_collect.resets.readers.sources import load
from isaac_collect.resets.table import Table
from isaac_collect.tensors import Key, dotted


def from_env(env: Any, rows: int, width: int) -> Tensor:
    task: Any = getattr(env, "unwrapped", None)
    if not hasattr(task := getattr(task, "unwrapped", task), "collect_reference_motions"):
        raise UsageError("The env has no collect_reference_motions(n). Give a file of frames, with motions=<path>.")
    state = np.random.get_state()  # Isaac Lab draws the times with numpy, and its resets do too.
    with forked_rng(env.device):
        motions = torch.as_tensor(task.collect_reference_motions(rows)).float().clone()
    np.random.set_state(state)
    if motions.shape != (rows, width) or not motions.isfinite().all():
        raise UsageError(
            f"collect_reference_motions({rows}) must return finite numbers [{rows}, {width}], like the AMP "
            f"observation. It returned {list(motions.shape)}."
        )
    return motions


def read_clips(sources: Any, fields: Any, clips: str | None) -> list[tuple[Table, Tensor]]:
    """For each source its frames, and the clip of each. A list of paths is several sources."""
    are_paths = isinstance(sources, list | tuple) and all(isinstance(x, str | os.PathLike) for x in sources)
    return [_read(source, fields, clips) for source in (sources if are_paths and sources else [sources])]


def _read(source: Any, fields: Any, clips: str | None) -> tuple[Table, Tensor]:
    table, _ = load(source, "all", None, names_in(fields, clips))
    table.check()
    frames, labels = select_fields(table, fields), np.zeros(len(table))
    if clips:
        labels = np.asarray(table.columns[key := find_columns(table, clips)[0]]).reshape(len(table), -1)[:, 0]
        for columns in (frames.numbers, frames.objects) if fields is None else ():
            columns.pop(key, None)
    return frames, torch.as_tensor(np.unique(labels, return_inverse=True)[1])


def from_clips(clips: Sequence[tuple[Table, Tensor]], terms: Mapping[Key, Field], stride: int | None) -> Tensor:
    """Frames [rows, width], or with a `stride` pairs of frames that far apart, which never span two clips."""
    parts = []
    for table, labels in clips:
        frames = _as_observations(table, terms)
        parts.append(_pairs(frames, labels, stride, table.origin) if stride else frames)
    return torch.cat(parts)


def _pairs(frames: Tensor, labels: Tensor, stride: int, origin: str) -> Tensor:
    _, clip, lengths = labels.unique_consecutive(return_inverse=True, return_counts=True)
    if (is_short := lengths[clip] <= stride).all():
        raise UsageError(f"{origin} has no clip of more than {stride} frames. Give longer ones.")
    if is_short.any():
        warnings.warn(
            f"{origin}: the clip that starts in row {int(is_short.nonzero()[0])} is too short for a transition, and is "
            "left out. Check the spelling of its name.",
            stacklevel=2,
        )
    return torch.cat([frames[:-stride], frames[stride:]], 1)[clip[:-stride] == clip[stride:]]


def _as_observations(table: Table, terms: Mapping[Key, Field]) -> Tensor:
    """Named terms are matched by name. For one vector, the fields are joined in their order."""
    for key in table.objects:
        raise table.error(key, 0, "is not a number. Name the motion's fields, with fields=[...]")
    columns = {key: x.reshape(len(table), -1).float() for key, x in table.numbers.items()}
    widths = {key: torch.Size(field.shape).numel() for key, field in terms.items()}
    if len(terms) == 1:
        ((term, width),) = widths.items()
        if (total := sum(x.shape[1] for x in columns.values())) != width:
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
