"""Read numbers as people and programs spell them in a cell."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence

from stability_gap.errors import InputError

Cell = str | float  # An empty cell is "".

_PADDING = " \t\n\xa0\ufeff\x1a"
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "--", "–", "—"}
# A spreadsheet marks text with an apostrophe.
_DECORATION = re.compile(r"[\s\ufffd\ufeff\x1a]|^'|%\s*$")
_WRAPPED = re.compile(r"(?:tensor|np\.float\d+)\(([^,]*)(,.*)?\)")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'\u2019])\d{3}(?:\1\d{3})*")


def number(cell: Cell) -> float | None:
    """Return a cell's number, or None. It may have a decimal comma or a % sign, or be `nan`."""
    if not isinstance(cell, str):
        return cell
    if not cell or ("_" in cell and "(" not in cell):  # Python would read the label 1_2 as 12.
        return None
    try:
        return float(cell)
    except ValueError:
        text = _DECORATION.sub("", unicodedata.normalize("NFKC", cell))
    if wrapped := _WRAPPED.fullmatch(text):
        text = wrapped[1]
    try:
        return float(text.replace(",", ".").replace("−", "-"))
    except ValueError:
        return None


def finite_number(cell: Cell) -> float | None:
    value = number(cell)
    return value if value is not None and math.isfinite(value) else None


def as_text(cell: Cell) -> str:
    return cell.strip(_PADDING) if isinstance(cell, str) else f"{cell:.15g}"


def is_missing(cell: Cell) -> bool:
    return isinstance(cell, str) and as_text(cell).lower() in _MISSING


def is_text(cells: Iterable[Cell]) -> bool:
    """Whether none of the cells holds a finite number."""
    return all(finite_number(cell) is None for cell in cells)


def maybe_thousands(cells: Sequence[Cell]) -> str | None:
    """Return a cell such as 1,234 if its column has values like 987, and no decimal comma."""
    texts = [cell.strip() for cell in cells if isinstance(cell, str)]
    for mark in ",.":
        marked = [text for text in texts if mark in text]
        if marked and all(_GROUPED.fullmatch(text.lstrip("+-−")) for text in marked):
            unmarked = (finite_number(text) or 0 for text in texts if mark not in text)
            if any(abs(value) > 100 for value in unmarked):
                return marked[0]
    return None


def step_numbers(cells: Sequence[Cell]) -> list[float | None]:
    """Parse a column of steps. They are whole, which shows whether 1.000 is one or a thousand."""
    texts = {cell for cell in cells if isinstance(cell, str) and not cell.isdigit()}
    grouped = {text for text in texts if _GROUPED.fullmatch(text)}
    round_ones = {text for text in texts if re.fullmatch(r"\d+[.,]000", text)}
    if round_ones - grouped:  # 0.000 and 1000.000 can only have decimals.
        grouped = set()
    if grouped and grouped == round_ones and is_text(set(cells) - grouped):
        raise InputError(
            f"the step '{min(grouped)}' may have decimals or a thousands separator. "
            "Save the steps as plain whole numbers."
        )
    without_separators: dict[Cell, str] = {text: re.sub(r"\D", "", text) for text in grouped}
    return [finite_number(without_separators.get(cell, cell)) for cell in cells]
