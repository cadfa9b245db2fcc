"""CSV and other text tables, as people and programs save them."""

import re
import warnings
from array import array
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from isaac_collect.errors import UsageError
from isaac_collect.resets.fields import Names, as_key, is_position, tidy, used_columns
from isaac_collect.resets.readers.csv_cells import add_columns
from isaac_collect.resets.readers.csv_layout import Layout, Row, filled, find_layout
from isaac_collect.resets.readers.frames import is_json, read_frames
from isaac_collect.resets.table import Table
from isaac_collect.tensors import Key, dotted

MAX_BYTES = 1 << 30
_ROWS_PER_BLOCK = 4096
_BETWEEN_CELLS = "\r"  # No cell holds one, since lines are split at it.
_SUMMARY = re.compile(r"((grand|sub) ?)?(totals?|sums?|summe|gesamt|mean|average|avg)[:.]?", re.IGNORECASE)


def read_csv(path: Path, decimal: str | None, names: Names) -> Table:
    text = _text(path)
    if path.suffix.lower() == ".json" or is_json(text):
        return read_frames(path, text, names)
    layout = find_layout(path, text, any(map(is_position, names or ())))
    del text
    if layout.header is None and names is None:
        raise UsageError(
            f"{path}: line {layout.first_line} has numbers where the column names should be. Add a header, or pick "
            "columns by number, as in fields={root_pose: ['0:7'], joint_position: ['7:']}."
        )
    labels = [label.lstrip("#% ") for label in layout.header or []] or [""] * layout.width
    keys = [as_key(tidy(label) or position) for position, label in enumerate(labels[: layout.width])]
    table = Table(str(path), {}, {}, positions=keys)
    # Without fields, a column with no name is empty, or is the index that pandas writes.
    offered = [key for key, label in zip(keys, labels) if label or names is not None]
    used = {key: keys.index(key) for key in used_columns(table, offered, names)}
    blocks, table.lines = _read_columns(layout, keys, used, whole=names is None)
    columns = {key: partial(_unpacked, packed) for key, packed in blocks.items()}
    delimiter = layout.delimiter
    del layout  # and with it the text
    add_columns(table, dict(columns), delimiter, decimal, picked=names is not None)
    _refuse_unlabelled_totals(table)
    return table


def _text(path: Path) -> str:
    from bs4.dammit import UnicodeDammit

    if path.stat().st_size > MAX_BYTES:
        raise UsageError(
            f"{path} is larger than {MAX_BYTES >> 30} GiB, the limit for CSV. Save it as .parquet or .npz."
        )
    text = UnicodeDammit(path.read_bytes() or b"\n", user_encodings=["utf-8", "cp1252"]).unicode_markup
    return (text or "").rstrip("\x1a")


def _read_columns(
    layout: Layout, keys: list[Key], used: dict[Key, int], whole: bool
) -> tuple[dict[Key, list[str]], array]:
    """Each column as a few long strings, since a string per cell would take ten times the file's size."""
    blocks: dict[Key, list[str]] = {key: [] for key in used}
    lines, rows = array("q"), _without_summary(layout)
    unnamed = [p for p in range(1, layout.width) if whole and p not in used.values()]
    # Spreadsheets leave out the empty cells at a row's end. Between spaces, any cell may be the one that is missing.
    needed = layout.width if whole or not layout.header or layout.delimiter == " " else max(used.values()) + 1
    while block := list(islice(rows, _ROWS_PER_BLOCK)):
        for line, cells in block:
            if len(cells) < needed or filled(cells) > layout.width:
                lacking = f" It lacks the field {dotted(keys[len(cells)])!r}." if len(cells) < needed else ""
                raise UsageError(
                    f"{layout.path}: row {len(lines)} (line {line}) has {len(cells)} cells, and the table "
                    f"{layout.width}.{lacking} Mend the row. With decimal commas, separate cells by ; or tabs."
                )
            for position in unnamed:
                if cells[position]:
                    raise UsageError(f"{layout.path}: column {position + 1} has values and no name. Name it.")
            lines.append(line)
        for key, position in used.items():
            blocks[key].append(_BETWEEN_CELLS.join(cells[position] for _, cells in block))
    if not lines:
        raise UsageError(f"{layout.path} is empty, or has only a header. Give it a header and at least one row.")
    return blocks, lines


def _unpacked(blocks: list[str]) -> list[str]:
    return [cell for block in blocks for cell in block.split(_BETWEEN_CELLS)]


def _without_summary(layout: Layout) -> Iterator[Row]:
    """The rows, but for those at the end that are labelled as totals or means."""
    held: list[Row] = []
    for count, (line, cells) in enumerate(layout.body()):
        if count > 1 and _SUMMARY.fullmatch(cells[0] or next(filter(None, cells))):
            held.append((line, cells))
            continue
        if held:
            warnings.warn(f"{layout.path}: line {held[0][0]} may hold totals, and is read as a row.", stacklevel=2)
        yield from held
        yield line, cells
        held = []
    if held:
        warnings.warn(f"{layout.path}: the totals or means from line {held[0][0]} on are left out.", stacklevel=2)


def _refuse_unlabelled_totals(table: Table) -> None:
    columns = [x for x in table.numbers.values() if x.dtype != torch.bool]
    if len(table) < 4 or not columns:
        return
    adds_up = all(torch.allclose(x[:-1].sum(0, dtype=torch.float64), x[-1].double(), 1e-5, 1e-6) for x in columns)
    # Not so in 0, 1, 2, 3, or where a single row holds the whole sum.
    is_chance = all(((x[:-1] != 0).sum(0) < 3).all() or not x[-1].any() for x in columns)
    if adds_up and not is_chance:
        problem = "is the sum of the rows above, in every column. Remove that row, or move it up if it is no total"
        raise table.error(next(iter(table.numbers)), len(table) - 1, problem)
