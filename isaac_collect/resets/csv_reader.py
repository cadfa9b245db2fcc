"""CSV as people save it: any usual delimiter, encoding and decimal mark, with titles and blank rows."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from isaac_collect.errors import UsageError
from isaac_collect.resets.fields import as_key, names_column, tidy
from isaac_collect.resets.table import Table
from isaac_collect.tensors import Key, dotted

MAX_BYTES = 1 << 30  # Parsing takes about twenty times the file's size in memory.
_DELIMITERS = "\t;|,"  # in order of preference: a comma may also be a decimal mark
_SNIFFED_ROWS = 200
_GAPS = {"", "na", "n/a", "#n/a", "null", "none", "-"}
_FLAGS = {"true": True, "false": False}
_NUMBER = re.compile(r"[+-]?(\d[\d.,' ]*|[.,]\d+)(e[+-]?\d+)?|[+-]?(nan|inf|infinity)", re.IGNORECASE)
_GROUPED = r"[+-]?[1-9]\d{0,2}(%s\d{3})+"
_SPELLINGS = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2019": "'"})

Row = tuple[int, list[str]]  # the line, and its cells


def read_csv(path: Path, decimal: str | None, used: list[str] | None) -> Table:
    if path.stat().st_size > MAX_BYTES:
        raise UsageError(
            f"{path} is larger than {MAX_BYTES >> 30} GiB, the limit for CSV. Save it as .parquet or .npz."
        )
    text = _decode(path.read_bytes())
    if hint := re.match(r"sep=(.)[\r\n]", text):  # Excel's
        text = text[len("sep=;") :]
    delimiter = (
        hint[1] if hint else max(_DELIMITERS, key=lambda d: _fit(list(islice(_rows(path, text, d), _SNIFFED_ROWS))))
    )
    header, rows = _split_header(path, list(_rows(path, text, delimiter)), delimiter)
    table = Table(str(path), {}, {}, [line for line, _ in rows])
    columns = _columns(path, header, rows)
    if used is not None:  # Unused columns stay as text, whatever is in them.
        table.objects |= {key: cells for key, cells in columns.items() if not any(names_column(n, key) for n in used)}
    numeric = {}
    for key, cells in columns.items():
        if key in table.objects:
            continue
        plain = [cell.translate(_SPELLINGS) for cell in cells] if not "".join(cells).isascii() else cells
        is_number = [bool(_NUMBER.fullmatch(cell)) for cell in plain]
        filled = sum(cell.casefold() not in _GAPS for cell in cells)
        if all(is_number):
            numeric[key] = plain
        elif 2 * sum(is_number) >= filled and (filled or used is not None):
            row = is_number.index(False)
            raise table.error(
                key, row, f"is {cells[row]!r}, not a number. Mend it, or leave the column out with fields="
            )
        elif all(cell.casefold() in _FLAGS for cell in cells):
            table.add(key, np.array([_FLAGS[cell.casefold()] for cell in cells]))
        else:
            table.objects[key] = cells
    mark = decimal or _decimal_mark(table, numeric, delimiter)
    for key, cells in numeric.items():
        table.add(key, _parse(table, key, cells, mark))
    return table


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return data.decode("utf-8-sig").rstrip("\x1a")
    except UnicodeDecodeError:
        return data.decode("cp1252")  # what Excel on Windows calls CSV


def _rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UsageError(f"{path}: line {reader.line_num} is not valid CSV ({error}). Check its quotes.") from error


def _has_number(cells: list[str]) -> bool:
    return any(_NUMBER.fullmatch(cell.translate(_SPELLINGS)) for cell in cells)


def _filled(cells: list[str]) -> int:
    return max(i for i, cell in enumerate(cells) if cell) + 1


def _fit(rows: list[Row]) -> float:
    """How well a delimiter splits the file: it must split the header, and give many rows of that width."""
    if not rows:
        return 0.0
    header = rows[_header_index(rows)][1]
    width = _filled(header)
    if width == 1:
        return sum(len(cells) == 1 for _, cells in rows) / len(rows) / 1e3
    return sum(_filled(cells) <= width <= len(cells) for _, cells in rows) / len(rows)


def _header_index(rows: list[Row]) -> int:
    """The last row of names above the numbers; in a table without numbers, the first row of full width."""
    width = Counter(_filled(cells) for _, cells in rows[:_SNIFFED_ROWS][::-1]).most_common(1)[0][0]
    for index in range(1, min(len(rows), _SNIFFED_ROWS)):
        above, cells = rows[index - 1][1], rows[index][1]
        if _has_number(cells) and not _has_number(above) and min(_filled(above), len(cells)) >= width:
            return index - 1
    for index, (_, cells) in enumerate(rows[:_SNIFFED_ROWS][:-1]):
        if not _has_number(cells) and _has_number(rows[index + 1][1]):
            return index
    return next(index for index, (_, cells) in enumerate(rows) if _filled(cells) == width)


def _split_header(path: Path, rows: list[Row], delimiter: str) -> tuple[list[str], list[Row]]:
    if len(rows) < 2:
        raise UsageError(f"{path} is empty, or has only a header. Give it a header and at least one row.")
    index = _header_index(rows)
    line, header = rows[index]
    if _has_number(header):
        raise UsageError(f"{path}: line {line} has numbers where the column names should be. Add a header.")
    for above, cells in rows[:index]:
        if sum(map(bool, cells)) >= sum(map(bool, header)) > 1:
            raise UsageError(f"{path}: both line {above} and line {line} could be the header. Remove one of them.")
    header[0] = header[0].lstrip("# ")  # numpy.savetxt's
    body = [row for row in rows[index + 1 :] if row[1] != header and not (len(row[1]) == 1 and row[1][0][0] == "#")]
    if len(header) == 1:  # One column has no delimiter, so a comma in it is a decimal mark or text.
        body = [(line, [delimiter.join(cells)]) for line, cells in body]
    return header, body


def _columns(path: Path, header: list[str], rows: list[Row]) -> dict[Key, list[str]]:
    width = _filled(header)
    for row, (line, cells) in enumerate(rows):
        if not _filled(cells) <= width <= len(cells):
            lacking = f" It lacks the field {header[len(cells)]!r}." if len(cells) < width else ""
            raise UsageError(
                f"{path}: row {row} (line {line}) has {len(cells)} cells, and the header {width}.{lacking} "
                "Mend the row. With decimal commas, separate cells by ; or tabs."
            )
    columns: dict[Key, list[str]] = {}
    for position, name in enumerate(header[:width]):
        cells, key = [cells[position] for _, cells in rows], as_key(tidy(name))
        if not name:  # an empty column, or the index that pandas writes
            if any(cells) and position:
                raise UsageError(f"{path}: column {position + 1} has values and no name. Name it in the header.")
        elif columns.setdefault(key, cells) is not cells:
            raise UsageError(
                f"{path}: two columns are named {dotted(key)!r}, letter case and spaces aside. Rename one."
            )
    return columns


def _decimal_mark(table: Table, numeric: dict[Key, list[str]], delimiter: str) -> str:
    """One mark for the whole file, from the numbers that can be read only one way."""
    proof: dict[str, tuple[Key, int]] = {}
    doubt = None
    for key, cells in numeric.items():
        for row, cell in enumerate(cells):
            mark = "," if cell.rfind(",") > cell.rfind(".") else "."
            if mark in proof or mark not in cell:
                continue
            if not re.fullmatch(_GROUPED % re.escape(mark), cell):
                proof[mark] = (key, row)
            elif mark == "," or delimiter == ";":
                doubt = doubt or (key, row)
    if len(proof) == 2:
        key, row = proof[","]
        raise table.error(key, row, f"is {numeric[key][row]!r}, and other numbers have a decimal point. Use one mark")
    if not proof and doubt:
        key, row = doubt
        problem = f"is {numeric[key][row]!r}, which is ambiguous: a decimal mark, or thousands? Set decimal=',' or '.'"
        raise table.error(key, row, problem)
    return next(iter(proof), ".")


def _parse(table: Table, key: Key, cells: list[str], mark: str) -> np.ndarray:
    separators = "[ '" + ("," if mark == "." else ".") + "]"
    if re.search(separators, "".join(cells)):
        for row, cell in enumerate(cells):
            if re.search(separators, cell) and not re.fullmatch(_GROUPED % separators + rf"(\{mark}\d*)?", cell):
                raise table.error(key, row, f"is {cell!r}, not a number with the decimal mark {mark!r}. Mend it")
        cells = [re.sub(separators, "", cell) for cell in cells]
    if all(cell.lstrip("+-").isdigit() and len(cell) < 19 for cell in cells):
        return np.array([int(cell) for cell in cells], np.int64)
    for row, cell in enumerate(cells):
        if cell.count(mark) > 1:
            raise table.error(key, row, f"is {cell!r}, not a number. Mend it, or leave the column out with fields=")
    return np.array([float(cell.replace(",", ".")) for cell in cells])
