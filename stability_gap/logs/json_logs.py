"""Read JSON and JSON Lines, by turning their records into the rows of a table."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from stability_gap.errors import InputError
from stability_gap.logs.cells import Row, exact_cell
from stability_gap.logs.layouts import matrix_logs, table_logs
from stability_gap.logs.series import (
    MAX_CELLS,
    MAX_NAME,
    MAX_SERIES,
    Choices,
    Layout,
    Log,
    check_size,
)

Records = list[tuple[int, Any]]  # Each with its line, or its place in the list.

MAX_VALUES = 5_000_000  # Each takes far more memory than a cell of a table.
_SHAPES = (
    "JSON is read as a list of records, a record per line, an object of equally long lists, a "
    "list of lists, or Hugging Face's trainer_state.json."
)


def is_json(text: str) -> bool:
    """Whether the text starts like JSON, and goes on so: a table's title may be JSON too."""
    start = text[:100_000].lstrip()
    second_line = start.partition("\n")[2].lstrip()
    opens = re.match(r"\{|\[\s*[\[{]", start)
    return bool(opens) and (not second_line or second_line[0] in '{}[]"')


def json_logs(path: Path, text: str, choices: Choices) -> list[Log]:
    """Return a log for each run in a text that `is_json`."""
    check_size(text.count(",") + text.count("}"), MAX_VALUES, "values and records")
    try:
        document = _parse(text, choices)
        if isinstance(document, list) and all(isinstance(item, list) for _, item in document):
            rows = [(line, [_cell(value) for value in item]) for line, item in document]
            return matrix_logs(path, rows, choices)
        layout, records = _records(document)
        logs = table_logs(path, _rows(records), choices)
    except RecursionError as error:
        raise InputError(f"it is nested too deeply. {_SHAPES}") from error
    return [replace(log, layout=layout) if log.layout == Layout.TABLE else log for log in logs]


def _parse(text: str, choices: Choices) -> Records | dict[str, Any]:
    try:
        document = json.loads(text, parse_int=float)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise InputError(f"line {error.lineno} is not JSON: {error.msg}. {_SHAPES}") from error
        return _lines(text, choices)
    return document if isinstance(document, dict) else list(enumerate(document, 1))


def _lines(text: str, choices: Choices) -> Records:
    """Parse JSON Lines. A last line without a line end may have been cut by a kill."""
    lines = text.split("\n")
    records = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            records.append((number, json.loads(line, parse_int=float)))
        except json.JSONDecodeError as error:
            if number < len(lines) or not records:
                raise InputError(f"line {number} is not JSON: {error.msg}. {_SHAPES}") from error
            choices.notes.append(f"the last line, line {number}, is cut off and is left out")
    return records


def _records(document: Records | dict[str, Any]) -> tuple[Layout, Records]:
    if isinstance(document, list):
        return Layout.JSON, document
    if isinstance(document.get("log_history"), list):
        return Layout.TRAINER_STATE, list(enumerate(document["log_history"], 1))
    columns = dict(islice(_lists(document, ""), MAX_SERIES + 1))
    check_size(len(columns), MAX_SERIES, "columns")
    if len({len(column) for column in columns.values()}) != 1:
        raise InputError(f"it holds no lists, or lists of different lengths. {_SHAPES}")
    first, *others = columns.values()
    if not others and all(isinstance(item, dict) for item in first):  # As in {"history": [...]}.
        return Layout.JSON, list(enumerate(first, 1))
    rows = (dict(zip(columns, row, strict=True)) for row in zip(first, *others, strict=True))
    return Layout.JSON, list(enumerate(rows, 1))


def _lists(document: dict[str, Any], prefix: str) -> Iterator[tuple[str, list[Any]]]:
    check_size(len(prefix), MAX_NAME, "characters in a name")
    for key, value in document.items():
        if isinstance(value, dict):
            yield from _lists(value, f"{prefix}{key}/")
        elif isinstance(value, list):
            yield f"{prefix}{key}", value


def _rows(records: Records) -> list[Row]:
    places: dict[str, int] = {}  # Of the columns, in the order of their first appearance.
    body = []
    for line, record in records:
        if not isinstance(record, dict):
            raise InputError(f"record {line} is not an object with names. {_SHAPES}")
        cells = {}
        for name, cell in _flatten(record, ""):
            cells[places.setdefault(name, len(places))] = cell
            check_size(len(places), MAX_SERIES, "columns")
        check_size(len(places) * len(records), MAX_CELLS, "cells")
        if cells:
            body.append((line, [cells.get(place, "") for place in range(len(places))]))
    return [(0, list(places)), *body] if body else []


def _flatten(value: Any, name: str) -> Iterator[tuple[str, str]]:
    """Yield the cells of a record: `{"acc": [0.9]}` has the column `acc/0`."""
    check_size(len(name), MAX_NAME, "characters in a name")
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(item, f"{name}/{key}" if name else str(key))
    else:
        yield name, _cell(value)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return exact_cell(value)
    return "" if value is None else str(value).strip()
