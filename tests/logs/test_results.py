"""What a result says about its log, and logs that an earlier release stored."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from logs.truth import EXPECTED, FLAG, LOSSES, SWITCHES, TRUTH, frame, save

import stability_gap
from stability_gap import measure

NAMES = [f"val_acc/dataloader_idx_{task}" for task in range(3)]
READING = {
    "layout": "Lightning",
    "columns": NAMES,
    "step_column": "step",
    "unit": "fraction",
    "offset": 1,
    "step_scale": 1,
}


@pytest.fixture
def lagging():
    log = frame(NAMES)[1:] / [1, 100, 100, 100]
    return save(log.assign(step=log.step - 1, epoch=0))


def stored_record():
    (path,) = Path("runs").glob("*/run.json")
    return path, json.loads(path.read_text())


def forget_the_reading():
    """Releases that took every step at face value did not store how they read a log."""
    path, record = stored_record()
    del record["log"]
    path.write_text(json.dumps(record))


def test_every_result_says_how_its_log_was_read(call, measured, lagging):
    assert measured(lagging, *FLAG).items() >= READING.items()
    text = call(measure.main, lagging, *FLAG, "--no-plot", "--store", "runs").out.splitlines()
    assert text[:2] == [
        f"log.csv: the tasks are {', '.join(NAMES)}",
        "layout Lightning, step column 'step', unit fraction, offset 1",
    ]
    assert stored_record()[1]["log"] == READING
    table = call(measure.main, lagging, *FLAG, "--no-plot", "--format", "csv").out
    (row,) = csv.DictReader(table.splitlines())
    assert (row["step_column"], row["unit"], row["offset"]) == ("step", "fraction", "1")
    assert NAMES[2] in row["columns"]


def test_all_scores_have_one_record_that_begins_with_depth(measured):
    accuracy = measured(save(frame()), *FLAG)
    losses = frame().assign(**{f"task_{task + 1}": LOSSES[:, task] for task in range(3)})
    loss = measured(save(losses), *FLAG, "--score", "loss")
    assert list(accuracy) == list(loss)
    assert next(iter(loss)) == "depth"
    assert (accuracy["variant"], accuracy["score"], loss["score"]) == (
        "equations",
        "accuracy",
        "loss",
    )


def test_a_plot_replaces_only_our_own(call):
    arguments = (save(frame()), *FLAG, "--store", "runs")
    Path("log.gap.png").write_bytes(b"my own figure")
    done = call(measure.main, *arguments)
    assert (done.status, done.out) == (2, "") and "log.gap.png" in done.err
    assert Path("log.gap.png").read_bytes() == b"my own figure" and not Path("runs").exists()
    Path("log.gap.png").unlink()
    assert [call(measure.main, *arguments).status for _ in range(2)] == [0, 0]


def test_a_stored_command_holds_no_secret(notes):
    token = "hf_" + "aB3" * 11
    notes(save(frame(), f"{token}/log.csv"), *FLAG, "--store", "runs")
    path, record = stored_record()
    assert token not in path.read_text() and "--switches 12,24" in record["command"]


def test_a_log_that_was_stored_one_step_early_is_replaced(notes, lagging):
    notes(lagging, *FLAG, "--store", "runs", "--offset", 0)
    forget_the_reading()
    assert stability_gap.load_runs("runs")["TBP"][0] != EXPECTED["TBP"]
    notes(lagging, *FLAG, "--store", "runs")
    assert stability_gap.load_runs("runs")["TBP"].tolist() == [EXPECTED["TBP"]]
    assert stored_record()[0].with_name("curves.csv.replaced").exists()


def test_other_stored_curves_are_never_replaced(call, notes, lagging):
    notes(lagging, *FLAG, "--store", "runs", "--offset", 0)
    again = (lagging, *FLAG, "--store", "runs", "--no-plot")
    assert "holds other curves" in call(measure.main, *again).err
    forget_the_reading()
    before = stored_record()
    save(Path(lagging).read_text().replace("0.93", "0.5"))
    done = call(measure.main, *again)
    assert done.status == 2 and "holds other curves" in done.err
    assert stored_record() == before


def test_a_stored_task_matrix_keeps_its_metrics(notes):
    notes(save("after_task,task_1,task_2\n0,90,10\n1,60,80\n"), "--store", "runs")
    run = stability_gap.load_runs("runs").iloc[0]
    assert (run["ACC"], run["FORG"], run["windows"]) == (70, 30, 0)


def own_curves(steps, **keys):
    """The curves.csv of a finished run of accuracies."""
    save(json.dumps({"switches": [12, 24], "steps": steps} | keys), "run/run.json")
    return save(frame(seen_only=True)[: steps + 1], "run/curves.csv")


def test_our_own_run_ends_where_it_says_though_one_more_step_would_even_its_tasks(measured):
    expected = stability_gap.gap_metrics(TRUTH[:36], SWITCHES)
    assert measured(own_curves(35))["ACC"] == pytest.approx(expected["ACC"])


def test_our_own_diverged_run_of_accuracies_stays_diverged(call):
    done = call(measure.main, own_curves(36, diverged_at=20), "--no-plot", "--store", "runs")
    assert "DIVERGED at step 20" in done.out and "Verdict" not in done.out
    assert stored_record()[1]["diverged_at"] == 20


def attempt(name, switch, steps):
    """An attempt whose second task has no test data. Task 1 falls from 90 to 60 at the switch."""
    values = [60 if switch < step <= switch + 3 else 90 for step in range(steps + 1)]
    return save(pd.DataFrame({"step": range(steps + 1), "task_1": values, "task_2": None}), name)


def test_each_attempt_keeps_its_own_switches_and_names(measured, refused):
    latest = {"switches": [22], "task_names": ["new", None], "diverged_at": 23}
    save(json.dumps(latest), "run/unfinished.json")
    short = attempt("run/partial.1.csv", 22, 24)
    assert measured(short).items() >= latest.items()  # So far, it is the only one.
    longest = attempt("run/partial.csv", 20, 40)
    assert "Give --switches" in refused(longest)
    own = {"switches": [20], "task_names": ["birds", "cars"], "diverged_at": None}
    save(json.dumps({"format_version": 1} | own), "run/tasks.partial.json")
    assert measured(longest).items() >= (own | {"depth": 30}).items()
    save(json.dumps({"format_version": 2} | own), "run/tasks.partial.json")
    assert "newer format" in refused(longest)


def test_names_reach_the_text_the_stored_run_and_its_curves(call, measured):
    name = save(frame(["acc_birds", "acc_cars", "acc_ships"]))
    text = call(measure.main, name, *FLAG, "--no-plot", "--store", "runs").out
    assert "birds" in text.partition("Verdict")[2]
    path, record = stored_record()
    assert record["task_names"] == ["birds", "cars", "ships"]
    assert measured(path.with_name("curves.csv"))["task_names"] == ["birds", "cars", "ships"]


def test_a_log_that_was_stored_without_names_gets_them_and_stays_one_run(notes):
    arguments = (save(frame(["acc_birds", "acc_cars", "acc_ships"])), *FLAG, "--store", "runs")
    notes(*arguments)
    path, record = stored_record()
    del record["task_names"]
    path.write_text(json.dumps(record | {"format_version": 1}))
    assert len(stability_gap.load_runs("runs")) == 1
    notes(*arguments)
    assert len(stability_gap.load_runs("runs")) == 1
    assert stored_record()[1]["task_names"] == ["birds", "cars", "ships"]


def test_the_variant_holds_in_text_too(call, measured):
    """Task 1 is at 70 after its own last update, and at 90 otherwise."""
    values = [70 if step == 20 else 90 for step in range(41)]
    name = save(pd.DataFrame({"step": range(41), "acc_task1": values, "acc_task2": 80}))
    for flags, depth in (((), -4), (("--variant", "thesis"), 20)):
        assert measured(name, "--switches", 20, *flags)["depth"] == depth
        text = call(measure.main, name, "--switches", 20, "--no-plot", *flags).out
        assert re.search(rf"depth\)? +{depth}\.00", text)


def test_the_tolerance_decides_what_no_gap_must_rule_out(call, measured):
    jitter = np.random.default_rng(0).normal(0, 0.3, 401)
    name = save(pd.DataFrame({"step": range(401), "acc_task1": 90 + jitter, "acc_task2": 80}))
    for flags, kind in (((), "no gap"), (("--tolerance", 0.01), "undecided")):
        assert measured(name, "--switches", 200, *flags)["verdicts"][0]["kind"] == kind
        text = call(measure.main, name, "--switches", 200, "--no-plot", *flags).out
        assert f"Verdict: {kind}" in text
