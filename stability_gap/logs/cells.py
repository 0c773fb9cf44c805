"""Text files and workbooks as rows of cells, and the numbers in those cells."""

import csv
import io
import math
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from stability_gap.errors import InputError
from stability_gap.logs.series import MAX_CELLS, Choices, check_size
from stability_gap.metrics.scores import ACCURACY

Row = tuple[int, list[str]]  # Its line in the file, and its cells without the empty last ones.

_MISSING = {"", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "--", "–", "—"}
_NUMBER = re.compile(
    r"(?:tensor\(|np\.float\d+\()?([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?)\)?%?"
)
_NOT_FINITE = re.compile(r"(?:tensor\(|np\.float\d+\()?([-+]?(?:nan|inf|infinity))\)?", re.I)
_SPACES = re.compile(r"[\s\ufffd]")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:([.,'\u2019])\d{3})(?:\1\d{3})*")
_SAMPLE = 300
_SHEET_ROWS = 2**20  # The most that the format allows.


class NoTable(InputError):
    """The rows hold nothing that looks like a log."""


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def number(cell: str) -> float | None:
    """Parse a number with a decimal point or comma and perhaps a % sign, or return None."""
    text = _SPACES.sub("", cell).lower().lstrip("'").replace(",", ".").replace("−", "-")
    found = _NUMBER.fullmatch(text)
    return float(found[1]) if found and math.isfinite(float(found[1])) else None


def is_text(cells: Sequence[str]) -> bool:
    return all(number(cell) is None for cell in cells)


def logged_value(cell: str) -> float | None:
    """Parse a `number`, or a NaN or an infinity that is spelled out, or return None."""
    found = _NOT_FINITE.fullmatch(cell)
    return float(found[1]) if found else number(cell)


def is_evaluation(cells: Sequence[str], choices: Choices) -> bool:
    """Whether a row without a step holds values. Those of a diverged loss may all be NaN."""
    if not is_text(cells):
        return True
    return choices.measured != ACCURACY and any(map(_NOT_FINITE.fullmatch, cells))


def maybe_thousands(cells: Sequence[str]) -> str | None:
    """Return a cell such as 1,234 if its column has values like 987, and no decimal comma."""
    for mark in ",.":
        marked = [cell for cell in cells if mark in cell]
        if marked and all(_GROUPED.fullmatch(cell.lstrip("+-−")) for cell in marked):
            plain = (abs(number(cell) or 0) for cell in cells if mark not in cell)
            if max(plain, default=0) > 100:
                return marked[0]
    return None


def step_numbers(cells: Sequence[str]) -> list[float | None]:
    """Parse a column of steps. They are whole, which shows whether 1.000 is one or a thousand."""
    bare = [_SPACES.sub("", cell) for cell in cells]
    grouped = {cell for cell in bare if _GROUPED.fullmatch(cell)}
    others = [cell for cell in bare if cell not in grouped and number(cell) is not None]
    if grouped and any(re.fullmatch(r"\d+[.,]000", cell) for cell in others):
        grouped = set()
    elif grouped and not others and all(re.fullmatch(r"\d+[.,]000", cell) for cell in grouped):
        raise InputError(
            f"the step '{min(grouped)}' may have decimals or a thousands separator. "
            "Save the steps as plain whole numbers."
        )
    return [number(re.sub(r"\D", "", cell)) if cell in grouped else number(cell) for cell in bare]


def _rows(numbered: Iterable[tuple[int, Iterable[str]]]) -> Iterator[Row]:
    total = 0
    for line, raw in numbered:
        cells = [cell.strip(" \t\r\n\xa0\ufeff\x1a") for cell in raw]
        total += len(cells) + 1
        check_size(total, MAX_CELLS, "cells")
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield line, cells


def _split(text: str, separator: str) -> Iterator[Row]:
    lines = io.StringIO(text, newline=None)
    source = (line.strip() + "\n" for line in lines) if separator == " " else lines
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True)
    try:
        yield from _rows((reader.line_num, cells) for cells in reader)
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} is not CSV: {error}.") from error


def text_rows(text: str, choices: Choices) -> list[Row]:
    """Split the text into cells, at the separator that leaves most numbers whole."""

    def merit(separator: str) -> int:
        try:
            rows = list(islice(_split(text[:1_000_000], separator), _SAMPLE))
        except InputError:
            return -(10**9)
        cells = [cell for _, row in rows for cell in row if not is_missing(cell)]
        numbers = sum(number(cell) is not None and "  " not in cell for cell in cells)
        widths = [len(row) for _, row in rows]
        # Decimal commas would pass for separators, but for the header, which they outgrow.
        header = max((len(r) for _, r in rows if is_text(r)), default=0)
        return numbers - (numbers // 2 if header and max(widths) > header else 0)

    separator = max("\t;,| ", key=merit)
    rows = list(_split(text, separator))
    widths = [len(row) for _, row in rows if number(row[0]) is not None]
    if separator == " " and widths != sorted(widths):
        raise NoTable("spaces do not show which of its cells are empty. Write nan in them.")
    if len(rows) > 2 and not text.endswith(("\n", "\r")) and number(rows[-1][1][0]) is not None:
        _check_last_line(text, separator, rows[-1][0], choices)
    return rows


def _check_last_line(text: str, separator: str, line: int, choices: Choices) -> None:
    """Compare a last line that has no line end with the line before it."""
    *_, before, last = ["", *text[-100_000:].splitlines()]
    if separator != " " and last.count(separator) < before.count(separator):
        raise InputError(f"it is cut off in line {line}. Remove that line.")
    if len(last.rpartition(separator)[2]) < len(before.rpartition(separator)[2]):
        choices.notes.append(f"line {line} has no line end; check that its last value is whole")


def exact_cell(value: float) -> str:
    """Spell a number with an exponent, so that 1.234 cannot be taken for 1234."""
    return f"{value:.17e}"


def _cell(cell: Any) -> str:
    value = cell.value
    if type(value) in (int, float):
        percent = re.search(r'(?<![\\"])%(?!")', cell.number_format or "")
        return f"{exact_cell(100 * value)}%" if percent else exact_cell(value)
    return "" if value is None else str(value)


def _sheet_lines(sheet: Any) -> Iterator[tuple[int, Iterable[str]]]:
    for line, row in enumerate(sheet.iter_rows(), 1):
        check_size(line, _SHEET_ROWS, "rows")  # A false row number is filled up with empty rows.
        yield line, map(_cell, row)


def workbook_rows(content: bytes) -> dict[str, list[Row]]:
    """Return each sheet's rows. A formula counts by its stored result."""
    import openpyxl  # Slow to import.

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive, warnings.catch_warnings():
            check_size(sum(part.file_size for part in archive.infolist()))
            warnings.simplefilter("ignore")  # About styles and extensions.
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            sheets = {}
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some writers state a wrong size.
                sheets[sheet.title] = list(_rows(_sheet_lines(sheet)))
            return sheets
    except InputError:
        raise
    except Exception as error:  # A damaged archive can raise anything.
        raise InputError(f"it is not a readable .xlsx workbook ({error}).") from error
