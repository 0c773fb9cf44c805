"""Tables for the terminal, Markdown, LaTeX and spreadsheets, and pages that are made of them.

A user's text in a cell is escaped in every format.
"""

import csv
import io
import json
import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from string import Template
from typing import Any

from stability_gap.config.identity import show
from stability_gap.errors import printable
from stability_gap.runs.store import without_nan

UNDEFINED = "n/a"
_LATEX = str.maketrans(
    {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}
    | {symbol: f"{{{symbol}}}" for symbol in "[]*`"}  # `\\` would read [ and * as its options.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"×": r"$\times$", "→": r"$\to$", "μ": r"$\mu$", "α": r"$\alpha$", "β": r"$\beta$"}
)

_LATEX_MATH = {
    " (censored)": r"\;\mathrm{(censored)}",
    " [": r"\;[",
    " (": r"\;(",
    "±": r"\pm",
    "≤": r"\leq",
    "≥": r"\geq",
    "∞": r"\infty",
}
_CAPTION_WIDTH = 52  # Characters that fit into a paper's column. A tabular breaks no line itself.


@dataclass(frozen=True)
class Number:
    """A numeric cell: a mean, with its standard error or its interval."""

    mean: float
    se: float = math.nan
    decimals: int = 2
    bold: bool = False
    ends: tuple[float, float] = (math.nan, math.nan)  # Of an interval. An infinite end is open.
    least: float = -math.inf  # What lies below this is shown as "< least".

    def as_bound(self) -> "Number":
        """Make it a lower bound. The true mean may lie far above, so it cannot be the best."""
        return replace(self, se=self.se or math.nan, bold=False, ends=(math.nan, math.inf))

    def text(self) -> str:
        """Spell the number. A mean whose interval is open on one side is marked as a bound."""
        if math.isnan(self.mean):
            return UNDEFINED
        if self.mean < self.least:
            return f"< {self.least:.{self.decimals}f}"
        mean, se, low, high = (f"{x:z.{self.decimals}f}" for x in (self.mean, self.se, *self.ends))
        text = mean if math.isnan(self.se) else f"{mean} ± {se}"
        open_below, open_above = map(math.isinf, self.ends)
        if open_below and open_above:
            return f"{text} (censored)"
        if open_below or open_above:
            text = f"{'≤' if open_below else '≥'} {text}"
        if any(map(math.isnan, self.ends)):
            return text
        start = "(-∞" if open_below else f"[{low}"
        stop = "∞)" if open_above else f"{high}]"
        return f"{text} {start}, {stop}"


Cell = str | Number


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    caption: Sequence[str] = ()  # Its lines.
    footnote: str = ""  # In LaTeX a comment, since a paper's own caption says such things.

    @property
    def left(self) -> list[int]:
        """The indices of the columns without numbers, which are aligned left."""
        columns = range(len(self.header))
        return [i for i in columns if not any(isinstance(row[i], Number) for row in self.rows)]

    def with_remarks(self, title: str, remarks: Sequence[str]) -> "Table":
        """Append a column of text, unless it is empty."""
        if not any(remarks):
            return self
        rows = [[*row, remark] for row, remark in zip(self.rows, remarks, strict=True)]
        return replace(self, header=[*self.header, title], rows=rows)


def align(rows: Sequence[Sequence[str]], left: Sequence[int]) -> str:
    """Lay out rows of text. Columns are aligned right, except for the indices in `left`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(
            cell.ljust(width) if i in left else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def to_text(table: Table) -> str:
    rows = [table.header, *table.rows]
    cells = [[c.text() if isinstance(c, Number) else printable(c) for c in row] for row in rows]
    caption = "".join(f"{printable(line)}\n" for line in table.caption)
    footnote = f"\n{printable(table.footnote)}\n" if table.footnote else ""
    return f"{caption}{align(cells, table.left)}\n{footnote}"


def to_json(content: object) -> str:
    return json.dumps(without_nan(content), indent=1) + "\n"


def markdown_text(text: str) -> str:
    """Escape whatever Markdown would read as markup."""
    text = re.sub(r"([\\`*_\[\]|~$])", r"\\\1", printable(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def to_markdown(table: Table) -> str:
    def cell(value: Cell) -> str:
        if isinstance(value, Number):
            return f"**{value.text()}**" if value.bold else value.text()
        return markdown_text(value)

    left = table.left
    rule = ["---" if i in left else "--:" for i in range(len(table.header))]
    rows = [map(cell, table.header), rule, *(map(cell, row) for row in table.rows)]
    caption = "".join(f"{cell(line)}\n\n" for line in table.caption)
    footnote = f"\n{cell(table.footnote)}\n" if table.footnote else ""
    return caption + "".join(f"| {' | '.join(row)} |\n" for row in rows) + footnote


def to_latex(table: Table) -> str:
    def cell(value: Cell) -> str:
        if isinstance(value, str):
            return printable(value).translate(_LATEX).replace("--", "-{}-")
        if math.isnan(value.mean):
            return UNDEFINED
        text = value.text()
        for symbol, command in _LATEX_MATH.items():
            text = text.replace(symbol, command)
        return rf"$\mathbf{{{text}}}$" if value.bold else f"${text}$"

    left = table.left
    columns = "".join("l" if i in left else "r" for i in range(len(table.header)))
    head, *body = (" & ".join(map(cell, row)) + r" \\" for row in [table.header, *table.rows])
    comment = rf"% Needs \usepackage{{booktabs}}. {printable(table.footnote)}".rstrip()
    lines = [comment, rf"\begin{{tabular}}{{{columns}}}"]
    for sentence in table.caption:
        for line in textwrap.wrap(printable(sentence), _CAPTION_WIDTH, break_on_hyphens=False):
            lines.append(rf"\multicolumn{{{len(columns)}}}{{l}}{{{cell(line)}}} \\")
    lines += [r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""]
    return "\n".join(lines)


def to_csv(records: Sequence[Mapping[str, Any]]) -> str:
    """Write numbers unrounded, and quote text that a spreadsheet would run as a formula."""

    def cell(value: Any) -> str:
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        if isinstance(value, str):
            text = printable(value)
            return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
        return show(value)

    out = io.StringIO()
    rows = [list(records[0]), *(list(record.values()) for record in records)]
    csv.writer(out, lineterminator="\n").writerows(map(cell, row) for row in rows)
    return out.getvalue()


TABLE_FORMATS = {"text": to_text, "markdown": to_markdown, "latex": to_latex}
FORMATS = (*TABLE_FORMATS, "csv", "json")
Parts = Mapping[str, Table | str]


def fill(template: Path, parts: Parts) -> str:
    """Fill in each `$name` of a Markdown template with its text or table."""
    texts = {
        name: (part if isinstance(part, str) else to_markdown(part)).rstrip()
        for name, part in parts.items()
    }
    return Template(template.read_text(encoding="utf-8")).substitute(texts)
