"""Read JSON and JSON Lines, by turning their records into the rows of a table."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from stability_gap.errors import InputError
from stability_gap.logs.cells import Row, exact_cell
from stability_gap.logs.layouts import matrix_logs, table_logs
from stability_gap.logs.series import MAX_CELLS, MAX_NAME, Choices, Layout, Log, check_size

Records = list[tuple[int, Any]]  # Each with its line, or its place in the list.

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
    columns = dict(_lists(document, ""))
    if len({len(column) for column in columns.values()}) != 1:
        raise InputError(f"it holds no lists, or lists of different lengths. {_SHAPES}")
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    records = list(enumerate(rows, 1))
    if len(columns) == 1 and all(isinstance(item, dict) for item in next(iter(columns.values()))):
        records = list(enumerate(next(iter(columns.values())), 1))  # As in {"history": [...]}.
    return Layout.JSON, records


def _lists(document: dict[str, Any], prefix: str) -> Iterator[tuple[str, list[Any]]]:
    check_size(len(prefix), MAX_NAME, "characters in a name")
    for key, value in document.items():
        if isinstance(value, dict):
            yield from _lists(value, f"{prefix}{key}/")
        elif isinstance(value, list):
            yield f"{prefix}{key}", value


def _rows(records: Records) -> list[Row]:
    flat = []
    for line, record in records:
        if not isinstance(record, dict):
            raise InputError(f"record {line} is not an object with names. {_SHAPES}")
        flat.append((line, dict(_flatten(record, ""))))
    header = list(dict.fromkeys(name for _, cells in flat for name in cells))
    check_size(len(header) * len(flat), MAX_CELLS, "cells")
    body = [(line, [cells.get(name, "") for name in header]) for line, cells in flat if cells]
    return [(0, header), *body] if header else []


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
