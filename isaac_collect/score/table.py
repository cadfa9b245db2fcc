"""Turns records of episodes into columns, and writes those as CSV."""

import csv
import io
import logging
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.envs.spec import EnvSpec
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.resets.fields import names_in, used_columns
from isaac_collect.resets.sources import SOURCE_EPISODE, load
from isaac_collect.run.checkpoints import Checkpoint
from isaac_collect.run.config.sections import ResetsConfig
from isaac_collect.run.folder import write_atomically
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import dotted, flatten

Columns = dict[str, Any]  # Each is a list, or an array.
FIRST_COLUMNS = ("reset_row", "episode_return", "episode_length", "terminated")
_FORMULA_STARTS = ("=", "+", "-", "@")

log = logging.getLogger("isaac_collect")


def result_columns(records: TensorDict, spec: EnvSpec) -> Columns:
    """Returns the episodes' results. Without a dataset, `reset_row` is empty."""
    columns: Columns = {
        name: records[name].numpy() if name in records else [""] * len(records) for name in FIRST_COLUMNS
    }
    columns |= {name: records[name].numpy() for name in ("episode", "repeat") if name in records}
    columns["termination"] = _causes(records)
    for kind in ("reward", "metric"):
        columns |= {f"{kind}.{name}": x.numpy() for name, x in records.get(kind, {}).items()}
    for key, x in flatten(records.get("obs", {})).items():
        if x.dim() <= 2:  # no images
            numbers = x.reshape(len(x), -1)
            terms = [(f".{name}", width) for name, width in spec.obs[key].terms] or [("", numbers.shape[1])]
            names = [f"obs.{dotted(key)}{term}.{i}" for term, width in terms for i in range(width)]
            columns |= dict(zip(names, numbers.T.numpy()))
    return columns


def _causes(records: TensorDict) -> list[str]:
    """Returns why each episode has ended."""
    terms = {name: fired.tolist() for name, fired in records.get("termination", {}).items()}
    terms["nonfinite"] = records["nonfinite"].tolist()
    causes = []
    for row, terminated in enumerate(records["terminated"].tolist()):
        cause = " and ".join(name for name, fired in terms.items() if fired[row])
        causes.append(cause or ("terminated" if terminated else "time_out"))
    return causes


def label_columns(resets: ResetsConfig, dataset: ResetDataset, rows: Tensor) -> dict[str, Any]:
    """Returns the rows' columns that are no part of a start state: text, and single numbers that `fields` omits."""
    table = dataset.table
    used = set(dataset.table.numbers)
    has_header = table.positions[:1] != [("0",)]  # Without a header, a CSV file's columns are named by number.
    # The dataset may have read only the columns in `fields`, so the file is read again for the others.
    if resets.fields is not None and has_header:
        try:
            table = load(resets.path, resets.states, resets.decimal, None)[0]
            used = set(used_columns(table, list(table.columns), names_in(resets.fields, None)))
        except UsageError as error:
            log.warning("The columns outside resets.fields cannot be read, so they are left out. %s", error)
    numbers = {key: x[rows].numpy() for key, x in table.numbers.items() if key not in used and x.dim() == 1}
    if (SOURCE_EPISODE,) in dataset.table.offered:  # It is read only when it is named.
        sources = load(resets.path, resets.states, resets.decimal, [SOURCE_EPISODE])[0]
        numbers |= {key: x[rows].numpy() for key, x in sources.numbers.items() if key == (SOURCE_EPISODE,)}
    texts = {
        key: [column[row] for row in rows.tolist()]
        for key, column in table.objects.items()
        if all(isinstance(cell, str | int | float | None) for cell in column)
    }
    return {dotted(key): column for key, column in (texts | numbers).items()}


def join_columns(tables: list[dict[str, Any]], lengths: list[int]) -> dict[str, list]:
    """Returns the columns of several tables, one below the other. A table that lacks a column gets empty cells."""
    labels: dict[str, list] = {name: [] for name in chain(*tables)}
    for table, length in zip(tables, lengths):
        for name, column in labels.items():
            column.extend(table.get(name, [""] * length))
    return labels


def with_labels(results: Columns, labels: Columns) -> Columns:
    """Returns both as one table. A label that has a result's name gets `label.` in front."""
    return results | {f"label.{name}" if name in results else name: column for name, column in labels.items()}


def refuse_other_files(path: Path, first_columns: Sequence[str], what: str) -> None:
    """Refuses to overwrite any file but an earlier table of this kind, which is known by its first columns."""
    if not path.exists():
        return
    header = ",".join(first_columns).encode()
    with open(path, "rb") as file:
        if not header.startswith(file.read(len(header))):
            raise UsageError(f"{path} exists, and is not {what}. Remove it, or pick another out=.")


def write_table(path: Path, columns: Mapping[str, Sequence]) -> None:
    def write(file: BinaryIO) -> None:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        csv.writer(text).writerows(map(_as_text, row) for row in chain([list(columns)], zip(*columns.values())))
        text.detach()

    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, write)


def _as_text(cell: Any) -> Any:
    """Returns the cell, with an apostrophe in front if a spreadsheet would take it for a formula."""
    is_formula = isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA_STARTS) or cell[:1] in ("\t", "\r"))
    return f"'{cell}" if is_formula else cell


def write_failure_rates(path: Path, resets: ResetsConfig, dataset: ResetDataset, checkpoint: Checkpoint) -> None:
    """Writes each row's failure rate as CSV. Rows that were added to the file's are left out."""
    rates = torch.ones(len(dataset) - len(dataset.added or ()))  # A row's rate starts at 1.
    for rank_state in checkpoint["ranks"]:
        sampler = rank_state["collector"]["sampler"]
        shard = rates[sampler["shard"][0] :: sampler["shard"][1]]  # A shard is (rank, world_size).
        shard.copy_(sampler["order"]["failure_rate"][: len(shard)])
    rows = dataset.numbers_at(torch.arange(len(rates)))
    results = {"reset_row": rows.numpy(), "failure_rate": rates.round(decimals=6).numpy()}
    write_table(path, with_labels(results, label_columns(resets, dataset, rows)))
