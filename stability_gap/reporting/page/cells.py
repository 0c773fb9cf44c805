"""Turn a table into what assets/table.js shows, sorts and copies."""

import math
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from stability_gap.errors import printable
from stability_gap.reporting.page.headings import Heading
from stability_gap.reporting.tables import UNDEFINED, Cell, Number, Table, to_csv, to_latex

_NUMBER = re.compile(r"((?:(?<!\w)-)?\d+(?:\.\d+)?(?:e[-+]?\d+)?)")
_SHARE = re.compile(r"(\d+) of ([1-9]\d*)")
_PAGE_WIDTH = 70  # Characters of a line of LaTeX's article class.
_WITHOUT_VALUE = {"", UNDEFINED}


def table_data(
    table: Table,
    headings: Mapping[str, Heading],
    caption: Sequence[str],
    about: Sequence[Sequence[int]] | None = None,
) -> dict[str, Any]:
    """Return the columns and rows of a table that has any.

    Each row comes with its CSV and LaTeX, so that text is escaped in one place only. `about` lists
    for each row the configurations that it concerns.
    """
    csv_head, *csv_rows = to_csv(_records(table)).removesuffix("\n").split("\n")
    latex = _fitted(replace(table, caption=caption))
    first, last = latex.index(r"\midrule") + 1, latex.index(r"\bottomrule")
    keys = [_sort_keys(column) for column in zip(*table.rows, strict=True)]
    rows = [
        {
            "cells": [_text(cell) for cell in row],
            "keys": [column[i] for column in keys],
            "bold": [j for j, cell in enumerate(row) if isinstance(cell, Number) and cell.bold],
            "csv": csv_rows[i],
            "latex": latex[first + i],
            "about": about[i] if about else [],
        }
        for i, row in enumerate(table.rows)
    ]
    left = table.left
    return {
        "columns": [_column(name, headings, i not in left) for i, name in enumerate(table.header)],
        "rows": rows,
        "csv": {"before": [csv_head], "after": [""]},
        "latex": {"before": latex[:first], "after": latex[last:]},
    }


def _fitted(table: Table) -> list[str]:
    """Return the lines of a table in LaTeX, scaled down if it is wider than a page."""
    needs, *tabular, _ = to_latex(table).split("\n")
    columns = zip(table.header, *table.rows, strict=True)
    if sum(max(len(_text(cell)) for cell in column) + 3 for column in columns) <= _PAGE_WIDTH:
        return [needs, *tabular, ""]
    needs = r"% Needs \usepackage{booktabs,graphicx}."
    return [needs, r"\noindent\resizebox{\linewidth}{!}{%", *tabular[:-1], tabular[-1] + "}", ""]


def _column(short: str, headings: Mapping[str, Heading], is_numeric: bool) -> dict[str, Any]:
    heading = headings.get(short, Heading(printable(short)))
    abbreviation = "" if heading.name.lower() == short.lower() else short
    return {
        "short": short,
        "name": heading.name,
        "detail": ", ".join(part for part in (abbreviation, heading.unit) if part),
        "remark": heading.remark,
        "isNumeric": is_numeric,
    }


def _text(cell: Cell) -> str:
    return cell.text() if isinstance(cell, Number) else printable(cell)


def _records(table: Table) -> list[dict[str, Any]]:
    """Return the rows unrounded, with columns of their own for errors and interval ends."""
    columns: dict[str, list[Any]] = {}
    for name, cells in zip(table.header, zip(*table.rows, strict=True), strict=True):
        columns[name] = [cell.mean if isinstance(cell, Number) else cell for cell in cells]
        numbers = [cell if isinstance(cell, Number) else Number(math.nan) for cell in cells]
        extras = {
            f"{name}_se": [number.se for number in numbers],
            f"{name}_low": [number.ends[0] for number in numbers],
            f"{name}_high": [number.ends[1] for number in numbers],
        }
        columns |= {
            key: values for key, values in extras.items() if not all(map(math.isnan, values))
        }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _sort_keys(cells: Sequence[Cell]) -> list[float]:
    """Return a number to sort each cell of a column by. NaN goes last in both directions."""
    texts = {cell for cell in cells if isinstance(cell, str)} - _WITHOUT_VALUE
    if any(isinstance(cell, Number) for cell in cells):
        places = dict.fromkeys(texts, sys.float_info.max)  # Such as "not reached".
    else:
        places = {text: place for place, text in enumerate(sorted(texts, key=_natural_order))}
    return [c.mean if isinstance(c, Number) else places.get(c, math.nan) for c in cells]


def _natural_order(text: str) -> list[Any]:
    """Make a sort key that reads numbers by size, and "3 of 60" as a share."""
    if share := _SHARE.fullmatch(text):
        return ["", int(share[1]) / int(share[2])]
    parts = _NUMBER.split(text)  # Text and numbers take turns, starting with text.
    return [float(part) if i % 2 else part.casefold() for i, part in enumerate(parts)]
