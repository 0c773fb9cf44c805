"""Open a log by what it holds, whatever it is called. Nothing is ever unpickled."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from stability_gap.errors import InputError
from stability_gap.logs.arrays import array_logs, load_npy
from stability_gap.logs.cells import NoTable, is_text, number, text_rows, workbook_rows
from stability_gap.logs.events import event_log, folder_logs
from stability_gap.logs.json_logs import is_json, json_logs
from stability_gap.logs.layouts import table_logs
from stability_gap.logs.own_files import is_own, without_cut_line
from stability_gap.logs.series import MAX_BYTES, MAX_CELLS, Choices, Layout, Log, about, check_size

_KINDS = (
    "The kinds of file that are read: CSV, .xlsx, .npy, JSON, JSON Lines and TensorBoard events."
)
_REFUSED = {
    b"\x80": "a pickle, which could run code. Save the curves as .npy or CSV",
    b"\xd0\xcf\x11\xe0": "an .xls or a locked workbook. Save it as .xlsx or CSV",
    b"\x1f\x8b": "compressed. Unpack it first",
    b":W&B": "W&B's own journal of a run. Save the run's history as CSV or JSON Lines",
}
_WORD_THEN_NUMBER = re.compile(r"[^\W\d]['\"]?[ =:]{1,3}[-.]?\d")  # As in "step 3" or "acc=0.9".


def read_logs(paths: Sequence[Path], choices: Choices) -> list[Log]:
    """Read each file or folder. The event files of one folder are one run."""
    logs: list[Log] = []
    events: dict[Path, list[Path]] = {}
    for path in dict.fromkeys(paths):
        with about(path):
            if path.is_dir():
                logs += folder_logs(path, choices)
            elif "tfevents" in path.name:
                events.setdefault(path.parent, []).append(path)
            else:
                logs += _file(path, choices)
    for folder, files in events.items():
        with about(folder):
            logs.append(event_log(folder, files, choices))
    return logs


def _file(path: Path, choices: Choices) -> list[Log]:
    check_size(path.stat().st_size)
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)  # A pipe or a device has no size to ask for.
    check_size(len(content))
    for start, what in _REFUSED.items():
        if content.startswith(start):
            raise InputError(f"it is {what}.")
    if content.startswith(b"\x93NUMPY"):
        return _npy(path, choices)
    if b"brain.Event:" in content[:64]:
        return [event_log(path, [path], choices)]
    if content.startswith(b"PK\x03\x04"):
        return _workbook(path, content, choices)
    return _text(path, content.decode(json.detect_encoding(content), errors="replace"), choices)


def _npy(path: Path, choices: Choices) -> list[Log]:
    array = load_npy(path)
    if not array.dtype.names or array.ndim != 1:
        return array_logs(path, array, choices)
    check_size(len(array) * len(array.dtype.names), MAX_CELLS, "cells")
    rows = [list(array.dtype.names), *([str(x) for x in row] for row in array.tolist())]
    return table_logs(path, list(enumerate(rows)), choices)


def _text(path: Path, text: str, choices: Choices) -> list[Log]:
    text = without_cut_line(path, text, choices)
    if "\0" in text:
        raise InputError(f"it is neither text nor a workbook, an array or an event file. {_KINDS}")
    if is_json(text):
        return json_logs(path, text, choices)
    try:
        logs = table_logs(path, text_rows(text, choices), choices)
    except NoTable as error:
        if _is_prose(text):
            raise InputError(f"it is running text, and no table. {_KINDS}") from error
        raise
    return [replace(log, layout=Layout.OURS) for log in logs] if is_own(path, text) else logs


def _is_prose(text: str) -> bool:
    """Whether the numbers stand between words, as in what a training script prints."""
    lines = [line for line in text[:100_000].splitlines() if re.search(r"\d", line)]
    return 2 * sum(_is_sentence(line[:1000]) for line in lines) > len(lines)


def _is_sentence(line: str) -> bool:
    found = line.split()
    mostly_numbers = 2 * sum(number(word) is not None for word in found) > len(found)
    has_cells = not is_text([cell.strip('"') for cell in re.split(r"[,;|\t]", line)])
    return bool(_WORD_THEN_NUMBER.search(line)) and not mostly_numbers and not has_cells


def _workbook(path: Path, content: bytes, choices: Choices) -> list[Log]:
    found, refusals = {}, []
    for name, rows in workbook_rows(content).items():
        try:
            found[name] = table_logs(path, rows, choices)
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
