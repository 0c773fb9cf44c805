"""Damaged and outsized files get a refusal, and never a traceback."""

import struct
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from logs.truth import FLAG, SWITCHES, frame, save
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from stability_gap.errors import InputError
from stability_gap.logs.assemble import read_runs
from stability_gap.logs.series import Choices

OUTSIZED = {
    "values and records": lambda: '{"step": [' + "1," * 5_000_001 + "1]}",
    "2,000,000 lines": lambda: "step,task_1\n" + "1,2\n" * 2_000_001,
    "nested too deeply": lambda: "[" * 100_000,
    "50,000 columns": lambda: '[{"acc": [' + "1," * 50_000 + "1]}]",
    "20,000,000 cells": lambda: "".join(f'{{"step": {i}, "k{i}": 1}}\n' for i in range(20_000)),
    "characters in a name": lambda: "step," + "(" * 1001 + "\n1,2\n",
    "is not a number": lambda: "step,task_1\n1," + "9" * 130_000 + "x\n",
}


@pytest.mark.parametrize("cause", OUTSIZED)
def test_outsized_text(refused, cause):
    assert cause in refused(save(OUTSIZED[cause]()), *FLAG)


def test_a_workbook_with_a_false_row_number(refused, monkeypatch):
    monkeypatch.setattr("stability_gap.logs.series.MAX_LINES", 1000)
    monkeypatch.setattr("stability_gap.logs.readers.MAX_LINES", 1000)
    frame().to_excel("whole.xlsx")
    with zipfile.ZipFile("whole.xlsx") as whole, zipfile.ZipFile("log.xlsx", "w") as damaged:
        for name in whole.namelist():
            damaged.writestr(name, whole.read(name).replace(b'<row r="9"', b'<row r="1e15"'))
    assert "1,000 lines" in refused("log.xlsx", *FLAG)


def test_an_event_that_claims_to_be_longer_than_any_file(refused):
    length = struct.pack("<Q", 2**63 + 5)
    Path("log.tfevents").write_bytes(length + struct.pack("<I", masked_crc32c(length)) + b"cut")
    assert "not events" in refused("log.tfevents")


@pytest.mark.parametrize(
    "damage", [(b"}", b"("), (b"'shape'", b"['shap']"), (b"(3, 2)", b"(9, 9)")]
)
def test_an_array_with_a_damaged_header(refused, damage):
    np.save("log.npy", np.ones((3, 2)))
    Path("log.npy").write_bytes(Path("log.npy").read_bytes().replace(*damage))
    assert "cut off" in refused("log.npy")


LOG = frame(seen_only=True)
WHOLE = [
    LOG.to_csv(index=False),
    LOG.melt("step", var_name="task").dropna().to_csv(),
    LOG.to_json(orient="records", lines=True),
    LOG.to_json(orient="values"),
]
SCRAPS = ["", *',;\n"{}[]:- ', "1e999", "9" * 30, "nan", "step", "_step", "__MIN", "\\ud800", "\0"]


@settings(max_examples=80)
@given(
    st.sampled_from(WHOLE),
    st.lists(st.tuples(st.integers(0, 700), st.integers(0, 9), st.sampled_from(SCRAPS))),
    st.sampled_from([{}, {"switches": SWITCHES}, {"rows": "tasks"}, {"every": 1, "partial": True}]),
)
def test_damaged_text_gives_curves_or_a_refusal(text, edits, flags):
    for start, length, scrap in edits:
        text = text[:start] + scrap + text[start + length :]
    with tempfile.TemporaryDirectory() as folder, suppress(InputError):
        (path := Path(folder) / "log").write_text(text)
        assert read_runs([path], Choices(**flags))
