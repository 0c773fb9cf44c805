import json

import pytest

import stability_gap
from stability_gap import aggregate, measure


def test_a_log_of_an_earlier_release_gets_a_note_until_it_is_stored_again(call, tmp_path):
    rows = [f"{step},{90 - 9 * (step == 12)},{80 if step >= 10 else ''}" for step in range(21)]
    (tmp_path / "log.csv").write_text("\n".join(["step,acc_task_1,acc_task_2", *rows, ""]))
    storing = "log.csv", "--switches=10", "--no-plot", "--store=kept"
    assert call(measure.main, *storing).status == 0
    (path,) = tmp_path.glob("kept/*/run.json")
    record = json.loads(path.read_text())
    del record["log"]
    path.write_text(json.dumps(record))
    assert "Store the log again" in call(aggregate.main, "kept").err
    assert call(measure.main, *storing).status == 0
    assert "Store the log again" not in call(aggregate.main, "kept").err


def test_a_row_per_task_is_not_read_a_task_early():
    matrix = [[98, 10], [90, 96]]
    with pytest.raises(stability_gap.InputError, match="a whole task early"):
        stability_gap.gap_metrics(matrix, [1], steps=[1, 2], variant="thesis")
    found = stability_gap.gap_metrics(matrix, [1], steps=[1, 2])
    assert (found["ACC"], found["FORG"]) == (93, 8)
