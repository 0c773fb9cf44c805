"""Turn a table into what assets/table.js shows, sorts and copies, with every heading spelt out."""

import math
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stability_gap.analysis.summary import Summary
from stability_gap.errors import printable
from stability_gap.metrics.definitions import LEVELS, METRICS, SWING_METRICS, heading
from stability_gap.metrics.noise import FLOORED
from stability_gap.reporting.meanings import meaning, unit
from stability_gap.reporting.page.findings import KINDS
from stability_gap.reporting.tables import UNDEFINED, Cell, Number, Table, to_csv, to_latex

_NUMBER = re.compile(r"((?:(?<!\w)-)?\d+(?:\.\d+)?(?:e[-+]?\d+)?)")
_SHARE = re.compile(r"(\d+) of ([1-9]\d*)")
_PAGE_WIDTH = 70  # Characters of a line of LaTeX's article class.
_WITHOUT_VALUE = {"", UNDEFINED}


@dataclass(frozen=True)
class Heading:
    name: str
    unit: str = ""
    remark: str = ""


_REMARKS = {
    "depth": "From an old task's value just before a switch to its worst while the next task "
    "trains. It includes lasting forgetting.",
    "rel-depth": "The depth divided by the value before the switch.",
    "GD": "The thesis's measure, taken where the smoothed curve is worst. Unlike the depth, it can "
    "miss a plunge of a step or two.",
    "DS": "The mean change per step from the switch to the worst point of the smoothed curve.",
    "RS": "The mean gain per step just after that point.",
    "TBP": "Time below performance: from the switch until the value before it is regained. "
    "A case that never regains it counts until the next switch, and makes the mean a lower bound.",
    "area": "How far the curve is worse than both its earlier and its later level, summed over "
    "the steps.",
    "ACC": "At the end of the run, averaged over the measured tasks, old and new alike.",
    "old-ACC": "At the end of the run, averaged over all tasks but the last.",
    "new-ACC": "At the end of the run, on the task that trained last.",
    "min-ACC": "Each old task's worst value after its own training, averaged over those tasks.",
    "WC-ACC": "The mean of the last task's final value and each old task's worst.",
    **dict.fromkeys(SWING_METRICS, "Anywhere in any task's curve, so it is not the gap."),
    "FORG": "How much worse an old task ends than after its own training.",
    "anytime-ACC": "On the tasks seen so far. Slow learning shrinks any gap, and shows here.",
}
_COUNTS_AND_TESTS = {
    "n": Heading("runs", remark="Those that count: one per seed, without diverged ones."),
    "never recovered": Heading(
        "never recovered", "cases", "Those that never regain the value before the switch."
    ),
    "diverged": Heading(
        "diverged", "runs", "Those whose training broke down. Means leave them out."
    ),
    "caution": Heading("caution", remark="Why the difference may not be due to the settings."),
    "state": Heading(
        "state",
        remark="Whether it diverged, ended near chance, is another seed's copy, or is outdated.",
    ),
    "median recovery": Heading(
        "median recovery",
        "steps",
        "Kaplan and Meier's median, for which a case that never recovers is censored.",
    ),
    "flags": Heading(
        "flags",
        remark="Why a configuration cannot be the best of a table. A low one is less accurate "
        "than the bar, which the most accurate plain configuration sets.",
    ),
    "first - second": Heading(
        "first - second", "95% interval", "The mean difference over the seeds that both have."
    ),
    "metric": Heading("metric", remark="As under the headings of the table of metrics."),
    "p": Heading("plain p", remark="The p-value of this test alone, which the interval matches."),
    "p (Holm)": Heading("corrected p", remark="After Holm's correction for many tests."),
    "tests": Heading("tests", remark="How many tests the p-value is corrected for, listed or not."),
    "differs": Heading(
        "differs", remark='At the 5% level. "Not shown" is no evidence that the two are equal.'
    ),
}
VERDICTS = {
    name: Heading(name, remark=remark)
    for name, remark in {
        "cases": "In each run, one for each old task while each later task trains, and one for "
        "any task that got worse in its own training.",
        KINDS["recovered"]: "The curve got worse than its jitter explains, and came back.",
        KINDS["partly recovered"]: "It came back in part.",
        KINDS["forgetting"]: "It stayed worse.",
        KINDS["no gap"]: "A gap as large as the tolerance would have shown.",
        KINDS["undecided"]: "No gap showed, but one larger than the tolerance may be hidden.",
        KINDS["too few"]: "The curve has too few values to judge.",
        KINDS["broken"]: "Its values end early, as after a divergence.",
    }.items()
}


def headings_of(summary: Summary) -> dict[str, Heading]:
    """Return the headings by the short names that the terminal's tables have."""
    (score,) = summary.scores
    metrics = {heading(metric, score): spelt_out(metric, summary) for metric in METRICS}
    floors = {
        f"{heading(metric, score)} floor": Heading(
            "noise floor",
            unit(metric, score),
            "What a frozen model would show, through the sampling of test images alone.",
        )
        for metric in FLOORED
    }
    return metrics | floors | _COUNTS_AND_TESTS


def spelt_out(metric: str, summary: Summary) -> Heading:
    (score,) = summary.scores
    name = meaning(metric, score, summary.chosen_tasks if metric in LEVELS else ())
    return Heading(name, unit(metric, score), _REMARKS.get(metric, ""))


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
    latex = _latex_lines(replace(table, caption=caption))
    first = latex.index(r"\midrule") + 1
    last = latex.index(r"\bottomrule")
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


def _latex_lines(table: Table) -> list[str]:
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
