"""A table of configurations with the user's columns, headings and row names."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from stability_gap.analysis.collect import Problem, note
from stability_gap.analysis.default_metrics import leading
from stability_gap.analysis.pooling import Group
from stability_gap.analysis.summary import Summary
from stability_gap.errors import InputError
from stability_gap.metrics.definitions import Metrics
from stability_gap.reporting.formats import FOR_READING, captioned
from stability_gap.reporting.names import Names, name_groups
from stability_gap.reporting.table_columns import (
    NAME,
    check_column,
    column,
    result_columns,
)
from stability_gap.reporting.tables import Table

Columns = Mapping[str, str | None]  # Each with its heading, or None for its usual one.


def render_chosen(
    summary: Summary,
    form: str,
    columns: Columns | None = None,
    names: Names | None = None,
    metrics: Sequence[str] | None = None,
    floors: bool = False,
) -> tuple[str, list[Problem]]:
    """Return a table per score, and notes on what the choice of `columns` hides.

    Without `columns`, the rows' names stand before the usual columns of `metrics` and `floors`.
    """
    if form not in FOR_READING:
        raise InputError(
            f"Chosen columns and names need one of the formats {', '.join(FOR_READING)}, "
            f"not '{form}'."
        )
    for key in columns or ():
        check_column(summary, key)
    if names and columns and NAME not in columns:
        columns = {NAME: None, **columns}
    named = name_groups(summary.groups, names)
    texts, notes = [], []
    for score, part in replace(summary, groups=list(named)).parts.items():
        chosen = columns or dict.fromkeys([NAME, *result_columns(part, metrics, floors)])
        table = _table(part, chosen, named)
        texts.append(FOR_READING[form](captioned(table, summary, score)))
        notes += _hidden(part, chosen, named, table)
    return "\n".join(texts), notes


def short_columns(summary: Summary, metrics: Sequence[str] | None = None) -> Columns:
    """Return few enough columns for a column of text: the leading metrics, with any flags."""
    metrics = metrics or leading(summary.groups)
    flags = ["flags"] if any(group.faults for group in summary.groups) else []
    return dict.fromkeys([NAME, *summary.conditions, "n", *metrics, *flags])


def _table(summary: Summary, columns: Columns, named: Mapping[Group[Metrics], str]) -> Table:
    header, body = [], []
    for key, own in columns.items():
        names = [named[group] for group in summary.groups]
        usual, cells = (NAME, names) if key == NAME else column(summary, key)
        header.append(usual if own is None else own)
        body.append(cells)
    return Table(header, list(zip(*body, strict=True)))


def _hidden(
    summary: Summary, columns: Columns, named: Mapping[Group[Metrics], str], table: Table
) -> list[Problem]:
    notes = []
    naming = [i for i in table.left if list(columns)[i] not in ("never recovered", "flags")]
    if len({tuple(row[i] for i in naming) for row in table.rows}) < len(table.rows):
        notes.append(f"these columns do not tell all rows apart; add '{NAME}', or more settings")
    if "flags" not in columns:
        notes += [
            f"without the column 'flags', the table does not show that {named[group]} has: "
            + ", ".join(group.faults)
            for group in summary.groups
            if group.faults
        ]
    return [note(text) for text in notes]
