"""Turns a text table's cells into numbers, vectors, flags or text, and refuses to guess between two readings."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from isaac_collect.resets.table import Table
from isaac_collect.utils.tensors import Key

_GAPS = {"", "na", "n/a", "#n/a", "null", "none", "-"}  # ways to write a missing value
_FLAGS = {"true": True, "false": False}
# Loose: digits with any separators. `_parse_numbers` checks them once the decimal mark is known.
_NUMBER = re.compile(r"[+-]?(\d[\d.,' ]*|[.,]\d+)(e[+-]?\d+)?|[+-]?(nan|inf|infinity)", re.IGNORECASE)
# Strict: an entry of a list has no separators and no leading zero, so 1,000 is no list.
_IN_A_LIST = re.compile(r"[+-]?(((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[+-]?\d+)?|nan|inf)", re.IGNORECASE)
_BRACKETS = re.compile(r"(?:tensor\(|array\()?[\[(](.*?),?\s*[\])]\)?", re.DOTALL)
_GROUPED = r"[+-]?[1-9]\d{0,2}(%s\d{3})+"  # digits in groups of three, with %s as the thousands separator
# A well-formed single number in some locale, such as 1,5 or 1 234.5.
_ONE_NUMBER = re.compile(rf"""[+-]?\d*[.,]?\d*(e[+-]?\d+)?|{_GROUPED % "[ ',.]"}([.,]\d*)?""", re.IGNORECASE)
# The typographic minus, and what separates thousands: two no-break spaces and the curly apostrophe.
_SPELLINGS = str.maketrans({"\u2212": "-", "\u00a0": "'", "\u202f": "'", "\u2019": "'"})
_AMBIGUITY_HINT = "If it is one number, set decimal=',' or '.'. If it is a list, put it in brackets"
Cells = Callable[[], list[str]]  # Only one column at a time is held as a list of strings.


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell if cell.isascii() else cell.translate(_SPELLINGS)))


def is_gap(cell: str) -> bool:
    return cell.casefold() in _GAPS


def add_columns(table: Table, columns: dict[Key, Cells], delimiter: str, decimal: str | None, picked: bool) -> None:
    """Parses the columns into `table`. With `picked`, the user has named them, so an empty one is an error."""
    numeric = {}
    for key, cells in columns.items():
        values = _parse_non_scalar(table, key, cells(), picked)
        if values is None:
            numeric[key] = lambda cells=cells: _respelled(cells())
        elif isinstance(values, list):
            table.objects[key] = values
        else:
            table.add(key, values)
    mark = decimal or _decimal_mark(table, numeric, delimiter)
    for key, cells in numeric.items():
        parsed = _parse_numbers(table, key, cells(), mark, is_mark_certain=decimal is not None or mark == ",")
        if isinstance(parsed, list):
            table.objects[key] = parsed
        else:
            table.add(key, parsed)
    table.numbers = {key: table.numbers[key] for key in columns if key in table.numbers}


def _respelled(cells: list[str]) -> list[str]:
    """Replaces typographic minus signs and thousands separators with ASCII ones."""
    if all(map(str.isascii, cells)):
        return cells
    return [cell.translate(_SPELLINGS) for cell in cells]


def _parse_non_scalar(table: Table, key: Key, cells: list[str], picked: bool) -> np.ndarray | list[str] | None:
    """Returns a column of vectors, flags or text. None for single numbers, which need the file's decimal mark."""
    plain = _respelled(cells)
    if _as_list(plain[0]) and not all(map(_ONE_NUMBER.fullmatch, plain)) and all(map(_as_list, plain)):
        return _vectors(table, key, plain)
    numbers = [bool(_NUMBER.fullmatch(cell)) for cell in plain]
    if all(numbers):
        return None
    filled = sum(not is_gap(cell) for cell in cells)
    lists = [bool(_as_list(cell)) for cell in plain]
    for expected, fits in (("a number", numbers), ("a list of numbers", lists)):
        if 2 * sum(fits) >= filled and (filled or picked):  # At least half fit, so the rest are mistakes.
            row = fits.index(False)
            raise table.error(
                key, row, f"is {cells[row]!r}, not {expected}. Mend it, or leave the column out with fields="
            )
    if all(cell.casefold() in _FLAGS for cell in cells):
        return np.array([_FLAGS[cell.casefold()] for cell in cells])
    return cells


def _as_list(cell: str) -> list[str] | None:
    """Returns the numbers of `[1, 2]`, `(1 2)` or `1;2`, as Python, numpy and people write them."""
    bracketed = _BRACKETS.fullmatch(cell)
    if bracketed:
        text, min_length = bracketed[1], 1
    else:
        text, min_length = cell, 2
    for separator in (",", ";", "|", None):
        parts = [part.strip() for part in text.split(separator)]
        if len(parts) >= min_length and all(map(_IN_A_LIST.fullmatch, parts)):
            return parts
    return None


def _vectors(table: Table, key: Key, cells: list[str]) -> np.ndarray:
    width = len(_as_list(cells[0]) or ())
    numbers = []
    for row, cell in enumerate(cells):
        parts = _as_list(cell) or []
        if len(parts) != width:
            raise table.error(key, row, f"has {len(parts)} numbers, and row 0 has {width}. Make them equal")
        numbers += parts
    return np.asarray(_plain_numbers(numbers)).reshape(len(cells), width)


def _could_be_lists(cells: list[str], separator: str) -> bool:
    """True if all cells also read as lists of one length, as 1,5 does."""
    count = cells[0].count(separator)
    return count > 0 and all(cell.count(separator) == count and _as_list(cell) for cell in cells)


def _decimal_mark(table: Table, numeric: dict[Key, Any], delimiter: str) -> str:
    """Returns one decimal mark for the whole file, from the numbers that can be read only one way."""
    proof: dict[str, tuple[Key, int, str]] = {}  # for each mark, a cell in which it must be the decimal mark
    ambiguous = None
    with_commas = 0
    lists = []
    for key, read in numeric.items():
        cells = read()
        with_commas += any("," in cell for cell in cells)
        if delimiter == "," and len(table.positions) > 1 and _could_be_lists(cells, ","):
            lists.append((key, cells[0]))
        for row, cell in enumerate(cells):
            mark = "," if cell.rfind(",") > cell.rfind(".") else "."
            if mark in proof or mark not in cell:
                continue
            if not re.fullmatch(_GROUPED % re.escape(mark), cell):
                proof[mark] = (key, row, cell)
            elif mark == "," or delimiter == ";":
                ambiguous = ambiguous or (key, row, cell)
    if len(proof) == 2:
        key, row, cell = proof[","]
        problem = "and other numbers have a decimal point. Use one mark, and put lists in brackets"
        raise table.error(key, row, f"is {cell!r}, {problem}")
    if not proof and ambiguous:
        key, row, cell = ambiguous
        problem = "which is ambiguous: a decimal mark, or thousands? Set decimal=',' or '.'"
        raise table.error(key, row, f"is {cell!r}, {problem}")
    if lists and len(lists) == with_commas:  # Nothing else in the file shows that its numbers have commas.
        raise table.error(lists[0][0], 0, f"is {lists[0][1]!r}, which is ambiguous. {_AMBIGUITY_HINT}")
    return next(iter(proof), ".")


def _parse_numbers(
    table: Table, key: Key, cells: list[str], mark: str, is_mark_certain: bool
) -> np.ndarray | list[int]:
    """Parses a column of single numbers that have the decimal mark `mark`, and perhaps thousands separators."""
    if not is_mark_certain and _could_be_lists(cells, " "):
        raise table.error(key, 0, f"is {cells[0]!r}, which is ambiguous. {_AMBIGUITY_HINT}")
    separators = "[ '" + ("," if mark == "." else ".") + "]"
    if re.search(separators, "".join(cells)):
        for row, cell in enumerate(cells):
            if re.search(separators, cell) and not re.fullmatch(_GROUPED % separators + rf"(\{mark}\d*)?", cell):
                raise table.error(key, row, f"is {cell!r}, not a number with the decimal mark {mark!r}. Mend it")
        cells = [re.sub(separators, "", cell) for cell in cells]
    for row, cell in enumerate(cells):
        if cell.count(mark) > 1:
            raise table.error(key, row, f"is {cell!r}, not a number. Mend it, or leave the column out with fields=")
    if mark != ".":
        cells = [cell.replace(",", ".") for cell in cells]
    return _plain_numbers(cells)


def _plain_numbers(cells: list[str]) -> np.ndarray | list[int]:
    """Parses numbers in Python's spelling. Whole numbers too long for int64 are ids, and stay Python ints."""
    if not all(cell.lstrip("+-").isdigit() for cell in cells):
        return np.fromiter(map(float, cells), np.float64, len(cells))
    try:
        return np.fromiter(map(int, cells), np.int64, len(cells))
    except OverflowError:
        return list(map(int, cells))
