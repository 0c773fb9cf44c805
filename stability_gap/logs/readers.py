"""Open a log by what it holds, whatever it is called. Nothing is ever unpickled.

Text, workbooks and JSON all become a frame of cells, indexed by line, for `tables` to read.
"""

import csv
import io
import json
import math
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from stability_gap.errors import InputError
from stability_gap.logs import own_files
from stability_gap.logs.events import event_log, folder_logs
from stability_gap.logs.matrices import array_logs, load_npy, matrix_logs
from stability_gap.logs.series import (
    MAX_BYTES,
    MAX_LINES,
    MAX_NAME,
    Choices,
    Layout,
    Log,
    NoTable,
    about,
    check_shape,
    check_size,
    listing,
)
from stability_gap.logs.spelling import Cell, is_text, number
from stability_gap.logs.tables import table_logs
from stability_gap.runs import store

_MAX_JSON_VALUES = 5_000_000  # Each takes far more memory than a cell of a table.
_JSON_SHAPES = (
    "JSON is read as a list of records, a record per line, an object with one list of records or "
    "with equally long lists, or a list of lists."
)
_REFUSED = {
    b"\x80": "a pickle, which could run code. Save the curves as .npy or CSV",
    b"\xd0\xcf\x11\xe0": "an .xls or a locked workbook. Save it as .xlsx or CSV",
    b"\x1f\x8b": "compressed. Unpack it first",
    b":W&B": "W&B's own journal of a run. Save the run's history as CSV or JSON Lines",
}


def read_logs(paths: Sequence[Path], choices: Choices) -> list[Log]:
    """Read each file or folder. The event files of one folder are one run."""
    logs: list[Log] = []
    events: dict[Path, list[Path]] = {}
    for path in dict.fromkeys(paths):
        with about(path):
            if (path / store.RECORD).exists():
                logs += _file_logs(path / store.CURVES, choices)
            elif path.is_dir():
                logs += folder_logs(path, choices)
            elif "tfevents" in path.name:
                events.setdefault(path.parent, []).append(path)
            else:
                logs += _file_logs(path, choices)
    for folder, files in events.items():
        with about(folder):
            logs.append(event_log(folder, files, choices))
    return logs


def _file_logs(path: Path, choices: Choices) -> list[Log]:
    check_size(path.stat().st_size)
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)  # A pipe or a device has no size to ask for.
    check_size(len(content))
    for start, kind in _REFUSED.items():
        if content.startswith(start):
            raise InputError(f"it is {kind}.")
    if content.startswith(b"\x93NUMPY"):
        array = load_npy(path)
        if not array.dtype.names or array.ndim != 1:
            return array_logs(path, array, choices)
        return table_logs(path, _cells([array.dtype.names, *array.tolist()]), choices)
    if b"brain.Event:" in content[:64]:
        return [event_log(path, [path], choices)]
    if content.startswith(b"PK\x03\x04"):
        return _workbook_logs(path, content, choices)
    text = content.decode(json.detect_encoding(content), errors="replace")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise InputError("it is neither text nor an .xlsx, .npy or TensorBoard event file.")
    if _is_json(text):
        return _json_logs(path, text, choices)
    is_own = own_files.is_own(path, text)
    if is_own and not text.endswith("\n"):  # A recording was killed. Its 9 may have been 91.5.
        text = text[: text.rindex("\n") + 1]
        choices.notes.append(f"the last line of {path} is cut off and is left out")
    try:
        logs = table_logs(path, _text_cells(text, choices), choices)
    except NoTable as error:
        raise InputError(f"{error} Only tables are read, and not what a script prints.") from error
    return [replace(log, layout=Layout.OURS) for log in logs] if is_own else logs


def _cells(rows: Sequence[Any], lines: Sequence[int] | None = None) -> pd.DataFrame:
    """Return rows of any values as text and numbers, indexed by line."""
    frame = pd.DataFrame(rows, dtype=object).map(_cell).astype(object)
    return frame.set_axis(lines or frame.index + 1)


def _cell(value: Any) -> Cell:
    if type(value) in (int, float):
        return "" if math.isnan(value) else float(value)
    return "" if value is None else str(value)


def _text_cells(text: str, choices: Choices) -> pd.DataFrame:
    check_size(text.count("\n"), MAX_LINES, "lines")
    separator = _separator(text)
    if separator == " ":
        text = re.sub(r"(?m)^# +", "#", text)  # As numpy.savetxt marks its header.
        _check_aligned(text.split("\n"))
    else:
        _check_last_line(text, separator, choices)
    width = max(len(line.split(separator.strip(" ") or None)) for line in text.split("\n"))
    check_shape(text.count("\n"), width)
    try:
        cells = pd.read_csv(
            io.BytesIO(text.encode(errors="replace")),
            sep=r"\s+" if separator == " " else separator,
            names=range(max(width, 1)),
            index_col=False,
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        raise NoTable(f"it is not CSV ({str(error).strip()}).") from error
    return cells.set_axis(cells.index + 1)


def _separator(text: str) -> str:
    """Return the separator that leaves the most numbers whole. Spaces are the last resort."""
    lines = [line[:10_000] for line in text.split("\n", 300)[:300]]

    def count_numbers(separator: str) -> float:
        rows = (next(csv.reader([line], delimiter=separator), []) for line in lines)
        cells = [cell.strip() for row in rows for cell in row]
        count = sum(number(cell) is not None and "  " not in cell for cell in cells)
        return count / 2 if separator == " " else count

    return max("\t;,| ", key=count_numbers)


def _check_aligned(lines: Sequence[str]) -> None:
    """Spaces cannot mark an empty cell, so only later rows may have more cells: new tasks."""
    rows = (line.split() for line in lines)
    widths = [len(row) for row in rows if row and number(row[0]) is not None]
    if widths != sorted(widths):
        raise NoTable("spaces do not show which of its cells are empty. Write nan in them.")


def _check_last_line(text: str, separator: str, choices: Choices) -> None:
    """Compare a last line that has no line end with the line before it."""
    *earlier, last = (line.split(separator) for line in text[-100_000:].split("\n")[-3:])
    if len(earlier) < 2 or number(last[0]) is None:
        return
    if len(last) < len(earlier[-1]):
        raise InputError("its last line is cut off. Remove that line.")
    if len(last[-1]) < len(earlier[-1][-1]):
        choices.notes.append("its last line has no line end; check that its last value is whole")


def _workbook_logs(path: Path, content: bytes, choices: Choices) -> list[Log]:
    """Read each sheet that holds a table as a run."""
    found = {}
    refusals = []
    for name, sheet in _sheets(content).items():
        try:
            found[name] = table_logs(path, sheet, choices)
        except NoTable as error:
            refusals.append(f"sheet '{name}': {error}")
    if not found:
        raise InputError(" ".join(refusals) or "it is a workbook without sheets.")
    choices.notes.extend(f"left out {refusal}" for refusal in refusals)
    return [
        replace(log, run=f"{name} {log.run}".strip()) if len(found) > 1 else log
        for name, logs in found.items()
        for log in logs
    ]


def _sheets(content: bytes) -> dict[str, pd.DataFrame]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            check_size(sum(part.file_size for part in archive.infolist()))
        sheets = {}
        with warnings.catch_warnings(action="ignore"):  # About styles and extensions.
            workbook = pd.ExcelFile(io.BytesIO(content), engine="openpyxl").book
            for sheet in workbook.worksheets:
                sheet.reset_dimensions()  # The size that a file states may be wrong.
                rows = list(islice(sheet.values, MAX_LINES + 1))
                check_shape(len(rows), max(map(len, rows), default=0))
                sheets[sheet.title] = _cells(rows)
    except InputError:
        raise
    except Exception as error:  # A damaged archive can raise anything.
        raise InputError(f"it is not a readable .xlsx workbook ({error}).") from error
    return sheets


def _is_json(text: str) -> bool:
    """Whether the text starts like JSON, and goes on so: a table's title may be JSON too."""
    start = text[:100_000].lstrip()
    second_line = start.partition("\n")[2].lstrip()
    opens = re.match(r"\{|\[\s*[\[{]", start)
    return bool(opens) and (not second_line or second_line[0] in '{}[]"')


def _json_logs(path: Path, text: str, choices: Choices) -> list[Log]:
    check_size(text.count(",") + text.count("}"), _MAX_JSON_VALUES, "values and records")
    layout = Layout.JSON
    try:
        records = _json_documents(text, choices)
        if len(records) == 1:
            (document,) = records.values()
            if isinstance(document, dict) and isinstance(document.get("log_history"), list):
                layout = Layout.TRAINER_STATE
                document = document["log_history"]
            elif isinstance(document, dict):
                document = _records_in(document, choices)
            records = dict(enumerate(document, 1))
        cells = _record_cells(records)
    except RecursionError as error:
        raise InputError(f"it is nested too deeply. {_JSON_SHAPES}") from error
    if all(isinstance(record, list) for record in records.values()):
        cells = cells.iloc[1:]  # Without the header, which only counts the places in a list.
        if cells.empty or not is_text(cells.iloc[0]):
            return matrix_logs(path, cells, choices)
    logs = table_logs(path, cells, choices)
    return [replace(log, layout=layout) if log.layout == Layout.TABLE else log for log in logs]


def _json_documents(text: str, choices: Choices) -> dict[int, Any]:
    """Return the one document of JSON, or those of JSON Lines, by line."""
    # NaN stays text, since pandas would take it for an empty cell.
    decode = json.JSONDecoder(parse_int=float, parse_constant=str).decode
    try:
        return {1: decode(text)}
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            message = f"line {error.lineno} is not JSON: {error.msg}. {_JSON_SHAPES}"
            raise InputError(message) from error
    lines = text.split("\n")
    documents = {}
    for line, content in enumerate(lines, 1):
        try:
            if content.strip():
                documents[line] = decode(content)
        except json.JSONDecodeError as error:
            if line < len(lines) or not documents:
                raise InputError(f"line {line} is not JSON: {error.msg}. {_JSON_SHAPES}") from error
            choices.notes.append(f"the last line, line {line}, is cut off and is left out")
    return documents


def _records_in(document: dict[str, Any], choices: Choices) -> list[Any]:
    """Return an object's one list of records, or else a record for each place in its lists."""
    lists = {name: item for name, item in _flatten(document, dict) if isinstance(item, list)}
    kept = lists
    if len(set(map(len, lists.values()))) > 1:  # Some are settings, such as the tasks' names.
        records = {name: items for name, items in lists.items() if _all_are(items, dict)}
        kept = records or {name: items for name, items in lists.items() if not _all_are(items, str)}
    if len(set(map(len, kept.values()))) != 1:
        raise InputError(f"it holds no lists, or lists of different lengths. {_JSON_SHAPES}")
    if left_out := [name for name in lists if name not in kept]:
        choices.notes.append(f"left out the lists {listing(left_out)}")
    first, *others = kept.values()
    if not others and _all_are(first, dict):
        return first
    return [dict(zip(kept, row, strict=True)) for row in zip(first, *others, strict=True)]


def _all_are(items: list[Any], kind: type) -> bool:
    return bool(items) and all(isinstance(item, kind) for item in items)


def _record_cells(records: dict[int, Any]) -> pd.DataFrame:
    """Return records as cells under a header: `{"acc": [0.9]}` has the column `acc/0`."""
    rows = {}
    header: dict[str, str] = {}
    for line, record in records.items():
        if not isinstance(record, dict | list):
            raise InputError(f"record {line} is not an object with names. {_JSON_SHAPES}")
        rows[line] = dict(_flatten(record, (dict, list)))
        header |= {name: name for name in rows[line]}
        check_shape(len(records), len(header))
    table = [list(header), *([row.get(name) for name in header] for row in rows.values())]
    return _cells(table, [0, *rows])


def _flatten(value: Any, containers: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield what nested `containers` hold, each item with its keys joined by slashes."""
    check_size(len(name), MAX_NAME, "characters in a name")
    if not isinstance(value, containers):
        yield name, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _flatten(item, containers, f"{name}/{key}" if name else str(key))
