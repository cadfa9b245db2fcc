"""Results by row of a dataset, as CSV files that are safe to open in a spreadsheet."""

import csv
import io
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isaac_collect.errors import UsageError
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.resets.sources import load
from isaac_collect.resets.table import names_in, used_columns
from isaac_collect.run.checkpoints import Checkpoint
from isaac_collect.run.config import ResetsConfig
from isaac_collect.run.folder import write_atomically
from isaac_collect.tensors import dotted

_FORMULA_STARTS = ("=", "+", "-", "@")

log = logging.getLogger("isaac_collect")


def label_columns(resets: ResetsConfig, dataset: ResetDataset, rows: Tensor) -> dict[str, Any]:
    """What the file says about these rows beside their start states: text, and single numbers that `fields` omits."""
    table = dataset.table
    used = set(dataset.table.numbers)
    has_header = table.positions[:1] != [("0",)]
    if resets.fields is not None and has_header:
        try:
            table = load(resets.path, resets.states, resets.decimal, None)[0]
            used = set(used_columns(table, list(table.columns), names_in(resets.fields, None)))
        except UsageError as error:
            log.warning("The columns outside resets.fields cannot be read, so they are left out. %s", error)
    numbers = {key: x[rows].numpy() for key, x in table.numbers.items() if key not in used and x.dim() == 1}
    texts = {
        key: [column[row] for row in rows.tolist()]
        for key, column in table.objects.items()
        if all(isinstance(cell, str | int | float | None) for cell in column)
    }
    return {dotted(key): column for key, column in (texts | numbers).items()}


def write_table(path: Path, results: Mapping[str, Any], labels: Mapping[str, Sequence]) -> None:
    columns = {name: x.numpy() if isinstance(x, Tensor) else x for name, x in results.items()}
    columns |= {f"label.{name}" if name in results else name: column for name, column in labels.items()}
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_text, row) for row in (list(columns), *zip(*columns.values())))
    write_atomically(path, lambda file: file.write(text.getvalue().encode()))


def _as_text(cell: Any) -> Any:
    """A spreadsheet takes a leading apostrophe to mean text."""
    is_formula = isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA_STARTS) or cell[:1] in ("\t", "\r"))
    return f"'{cell}" if is_formula else cell


def write_failure_rates(path: Path, resets: ResetsConfig, dataset: ResetDataset, checkpoint: Checkpoint) -> None:
    rates = torch.ones(len(dataset))
    for own in checkpoint["ranks"]:
        sampler = own["collector"]["sampler"]
        rank, world_size = sampler["shard"]
        rates[rank::world_size] = sampler["order"]["failure_rate"]
    rows = torch.arange(len(dataset))
    results = {"reset_row": rows, "failure_rate": rates.round(decimals=6)}
    write_table(path, results, label_columns(resets, dataset, rows))
