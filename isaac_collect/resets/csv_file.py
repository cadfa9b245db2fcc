"""Reads CSV and other text tables as people and programs save them: finds the delimiter, header and rows."""

import csv
import re
import warnings
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from isaac_collect.resets.columns import is_json, read_frames, read_json_lines
from isaac_collect.resets.csv_cells import add_columns, is_number
from isaac_collect.resets.fields import Names, as_key, is_position, normalize_name, used_columns
from isaac_collect.resets.table import Table
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Key, dotted

MAX_BYTES = 1 << 30
JSON_LINES = (".jsonl", ".ndjson")
_ROWS_PER_BLOCK = 4096
_BETWEEN_CELLS = "\r"  # No cell holds one, since lines are split at it.
_SUMMARY = re.compile(r"((grand|sub) ?)?(totals?|sums?|summe|gesamt|mean|average|avg)[:.]?", re.IGNORECASE)
_DELIMITERS = "\t;|,"  # in order of preference: a comma may also be a decimal mark
_SNIFFED_ROWS = 200  # how many rows the layout is inferred from
_LINE = re.compile(r"([^\r\n]*)(?:\r\n|\r|\n|$)")
_COMMENT = re.compile(r'\s*"?(?:#+|%+|//)(?:\s|$)')  # a mark and then a space or the line's end: always a comment
_FRACTION = re.compile(r"[.,]\d|\d[eE]-")
_COMMENT_MARKS = ("#", "%", "//")  # With no space after it, a mark may also start data. See `Layout.body`.
_FORMULA_ERROR = re.compile(r"#N/?[AV]|#[A-Z/0]+[!?]")  # a spreadsheet's #N/A or #DIV/0!, which is no comment
Row = tuple[int, list[str]]  # the line, and its cells


@dataclass
class Layout:
    """A text table, with its delimiter, its header and the line where its data starts."""

    path: Path
    text: str
    delimiter: str
    header: list[str] | None
    first_line: int  # of the data
    width: int
    starts_with_text: bool  # The first column has no numbers, so a cell such as #1 in it may be data.

    def body(self) -> Iterator[Row]:
        """Yields the rows of data, without comments and repeated headers."""
        for line, cells in _rows(self.path, self.text, self.delimiter):
            is_label = self.starts_with_text and len(cells) >= self.width > 1  # such as #1, or a colour
            is_comment = cells[0].startswith(_COMMENT_MARKS) and not is_label and not _FORMULA_ERROR.fullmatch(cells[0])
            if line < self.first_line or cells == self.header or is_comment:
                continue
            if self.width == 1:  # One column has no delimiter, so a comma in it is a decimal mark or text.
                yield line, [self.delimiter.join(cells[: _filled_width(cells)])]
            else:
                yield line, cells


def read_csv(path: Path, decimal: str | None, names: Names) -> Table:
    """Reads a text file, which may also hold JSON or JSON lines."""
    text = _read_text(path)
    if path.suffix.lower() in JSON_LINES:
        return read_json_lines(path, text, names)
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
    keys = [as_key(normalize_name(label) or position) for position, label in enumerate(labels[: layout.width])]
    table = Table(str(path), {}, {}, positions=keys)
    # Without fields, a column with no name is empty, or is the index that pandas writes.
    offered = [key for key, label in zip(keys, labels) if label or names is not None]
    used = {key: keys.index(key) for key in used_columns(table, offered, names)}
    blocks, table.lines = _read_columns(layout, keys, used, all_columns=names is None)
    columns = {key: partial(_unpacked, packed) for key, packed in blocks.items()}
    delimiter = layout.delimiter
    del layout  # and with it the text
    add_columns(table, dict(columns), delimiter, decimal, picked=names is not None)
    _refuse_unlabelled_totals(table)
    return table


def _read_text(path: Path) -> str:
    from ftfy import guess_bytes  # slow to import

    if path.stat().st_size > MAX_BYTES:
        raise UsageError(
            f"{path} is larger than {MAX_BYTES >> 30} GiB, the limit for CSV. Save it as .parquet or .npz."
        )
    text, _ = guess_bytes(path.read_bytes())
    return text.removeprefix("\ufeff").rstrip("\x1a")  # the byte order mark, and DOS's end-of-file mark


def _read_columns(
    layout: Layout, keys: list[Key], used: dict[Key, int], all_columns: bool
) -> tuple[dict[Key, list[str]], array]:
    """Returns the used columns, and each row's line.

    A column is a few long strings, since a string per cell would take ten times the file's size.
    """
    blocks: dict[Key, list[str]] = {key: [] for key in used}
    lines = array("q")
    rows = _without_summary(layout)
    unnamed = [p for p in range(1, layout.width) if all_columns and p not in used.values()]
    # Spreadsheets leave out the empty cells at a row's end. Between spaces, any cell may be the one that is missing.
    needed = layout.width
    if layout.header and not all_columns and layout.delimiter != " ":
        needed = max(used.values()) + 1
    while block := list(islice(rows, _ROWS_PER_BLOCK)):
        for line, cells in block:
            if len(cells) < needed or _filled_width(cells) > layout.width:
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
    """Yields the rows, except those at the end that are labelled as totals or means."""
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
    """Raises if the last row is the sum of the others, as a spreadsheet's totals are."""
    columns = [x for x in table.numbers.values() if x.dtype != torch.bool]
    if len(table) < 4 or not columns:
        return
    adds_up = all(torch.allclose(x[:-1].sum(0, dtype=torch.float64), x[-1].double(), 1e-5, 1e-6) for x in columns)
    # A sum of fewer than three nonzero rows (as in 0, 1, 2, 3), or a sum of zero, may be chance.
    is_chance = all(((x[:-1] != 0).sum(0) < 3).all() or not x[-1].any() for x in columns)
    if adds_up and not is_chance:
        problem = "is the sum of the rows above, in every column. Remove that row, or move it up if it is no total"
        raise table.error(next(iter(table.numbers)), len(table) - 1, problem)


def find_layout(path: Path, text: str, by_number: bool) -> Layout:
    """Infers a file's layout from its first rows.

    With `by_number`, the user expects no names, so a line that is narrower than the data is a title.
    """
    hint = re.match(r"sep=(.)[\r\n]", text)
    if hint:  # Excel's way to state the delimiter, in the first line
        text = text[len("sep=;") :]
        delimiter = hint[1]
        head = list(islice(_rows(path, text, delimiter), _SNIFFED_ROWS))
    else:
        heads = {d: list(islice(_rows(path, text, d), _SNIFFED_ROWS)) for d in _DELIMITERS + " "}
        delimiter = _best_delimiter(heads, by_number)
        head = heads[delimiter]
    index = _header_index(head, by_number) if head else None
    data = [row for row in head if _has_number(row[1])] if index is None else head[index + 1 :]
    if not data:
        raise UsageError(f"{path} is empty, or has only a header. Give it a header and at least one row.")
    if not any(_has_number(cells) for _, cells in head):
        first_line, first_cells = head[0]
        names = _names_in_a_comment(path, text, delimiter, first_line, _filled_width(first_cells))
        if names:
            return Layout(path, text, delimiter, names, first_line, len(names), starts_with_text=True)
    if index is None:
        width = _usual_width(data)
        data = data[next(i for i, (_, cells) in enumerate(data) if _filled_width(cells) >= width) :]
        header = _names_in_a_comment(path, text, delimiter, data[0][0], width)
        if header is None:
            _refuse_doubtful_header(path, *data[0])
    else:
        line, header = head[index]
        for above, cells in head[:index]:
            if sum(map(bool, cells)) >= sum(map(bool, header)) > 1 and not cells[0].startswith(_COMMENT_MARKS):
                raise UsageError(f"{path}: both line {above} and line {line} could be the header. Remove one of them.")
        width = _filled_width(header)
    starts_with_text = not any(is_number(cells[0]) for _, cells in data)
    return Layout(path, text, delimiter, header, data[0][0], width, starts_with_text)


def _filled_width(cells: list[str]) -> int:
    """Returns the number of cells, without the empty ones at the row's end."""
    if cells[-1]:
        return len(cells)
    return max(i for i, cell in enumerate(cells) if cell) + 1


def _rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    lines = ("" if _COMMENT.match(line[1]) else line[1] for line in _LINE.finditer(text))
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    try:
        for cells in reader:
            cells = list(map(str.strip, cells))
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        if delimiter != " ":  # A quote that opens only when split at spaces shows that it is not the delimiter.
            raise UsageError(f"{path}: line {reader.line_num} is not valid CSV ({error}). Check its quotes.") from error


def _has_number(cells: list[str]) -> bool:
    return any(map(is_number, cells))


def _usual_width(rows: list[Row]) -> int:
    """Returns the most common filled width. In a tie the later rows win, since titles come first."""
    return Counter(_filled_width(cells) for _, cells in rows[::-1]).most_common(1)[0][0]


def _best_delimiter(heads: dict[str, list[Row]], by_number: bool) -> str:
    """Picks the delimiter, from the first rows as each one splits them. A space wins only in a table of numbers."""
    best = max(_DELIMITERS, key=lambda d: _delimiter_score(heads[d], by_number))
    spaced = heads[" "]
    cells = [cell for _, row in spaced[len(spaced) // 2 :] for cell in row]
    mostly_numbers = 2 * sum(map(is_number, cells)) > len(cells)
    others = (cell for cell in cells if not is_number(cell) or cell.endswith(","))
    is_delimited = any(d in cell for cell in others for d in _DELIMITERS)
    wins = _delimiter_score(spaced, by_number) > max(0.5, _delimiter_score(heads["\t"], by_number))
    if mostly_numbers and not is_delimited and wins:
        return " "
    return best


def _delimiter_score(rows: list[Row], by_number: bool) -> float:
    """Returns how well a delimiter splits the file: it must split the header, and give many rows of that width."""
    if not rows:
        return 0.0
    index = _header_index(rows, by_number)
    width = _usual_width(rows) if index is None else _filled_width(rows[index][1])
    rows = rows[index or 0 :]
    if width == 1:  # A single column scores low, so that a delimiter that splits the rows wins.
        return sum(len(cells) == 1 for _, cells in rows) / len(rows) / 1e3
    return sum(_filled_width(cells) <= width <= len(cells) for _, cells in rows) / len(rows)


def _header_index(rows: list[Row], by_number: bool) -> int | None:
    """Returns the header's index, or None. It is the row just above the numbers, or with none the first full row."""
    width = _usual_width(rows)
    cells = [row for _, row in rows]
    if not any(map(_has_number, cells)):
        return next(index for index, row in enumerate(cells) if _filled_width(row) == width)
    above_numbers = [i for i in range(len(cells) - 1) if not _has_number(cells[i]) and _has_number(cells[i + 1])]
    for index in above_numbers:
        if min(_filled_width(cells[index]), len(cells[index + 1])) >= width:
            return index
    first = next(index for index, row in enumerate(cells) if _filled_width(row) >= width)
    if _are_numeric_names(cells[first], cells[first + 1 :]):
        return first
    if above_numbers and above_numbers[0] <= first and not by_number:
        return above_numbers[0]
    return None


def _are_numeric_names(first: list[str], below: list[list[str]]) -> bool:
    """True for a header such as `time,0,1`, or the `0,1,2` that pandas writes above an array's fractions."""
    counted = [int(name) for name in first if name.isdecimal()]
    words = [(name, cell) for name, cell in zip(first, below[0] if below else ()) if not name.isdecimal()]
    if not below or not counted or counted != list(range(counted[0], counted[0] + len(counted))) or counted[0] > 1:
        return False
    if any(name.isidentifier() and is_number(cell) for name, cell in words):
        return not any(is_number(name) for name, _ in words)
    if counted[0] or any(name for name, _ in words):
        return False
    has_index = not first[0]
    return has_index or (len(counted) > 1 and any(_FRACTION.search(cell) for row in below for cell in row))


def _refuse_doubtful_header(path: Path, line: int, cells: list[str]) -> None:
    if cells[: _filled_width(cells)] == [str(number) for number in range(_filled_width(cells))]:
        raise UsageError(
            f"{path}: line {line} counts the columns, so it could be a header or a row. If it is a header, replace it "
            "with names. If it is a row, put a header of names above it."
        )


def _names_in_a_comment(path: Path, text: str, delimiter: str, first_line: int, width: int) -> list[str] | None:
    """Returns the column names from a comment above the data, which is how numpy.savetxt writes its header."""
    above = [line[1] for line in islice(_LINE.finditer(text), first_line - 1) if _COMMENT.match(line[1])]
    for comment in reversed(above):
        for separator in (delimiter, ","):
            for _, names in _rows(path, _COMMENT.sub("", comment, count=1), separator):
                if _filled_width(names) == width and not _has_number(names):
                    return [name.rstrip(",") for name in names]
    return None
