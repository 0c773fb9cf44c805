"""What a result says about its log, and logs that an earlier release stored."""

import csv
import json
from pathlib import Path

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
    assert "The corrected run replaces it" in notes(lagging, *FLAG, "--store", "runs")
    assert stability_gap.load_runs("runs")["TBP"].tolist() == [EXPECTED["TBP"]]
    assert stored_record()[0].with_name("curves.csv.replaced").exists()
    assert "replaces it" not in notes(lagging, *FLAG, "--store", "runs")


def test_other_stored_curves_are_never_replaced(call, notes, lagging):
    notes(lagging, *FLAG, "--store", "runs", "--offset", 0)
    again = (lagging, *FLAG, "--store", "runs", "--no-plot")
    assert "holds other curves" in call(measure.main, *again).err
    forget_the_reading()
    before = stored_record()
    save(Path(lagging).read_text().replace("0.93", "0.5"))
    done = call(measure.main, *again)
    assert done.status == 2 and "delete that folder" in done.err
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


def test_among_several_attempts_a_divergence_is_said_to_be_uncertain(call):
    save(json.dumps({"switches": [12, 24], "diverged_at": 5}), "run/unfinished.json")
    path = save(frame(seen_only=True), "run/partial.csv")
    assert "several attempts" not in call(measure.main, path, "--no-plot").err
    save(frame(seen_only=True)[:6], "run/partial.1.csv")
    assert "only the latest of several attempts" in call(measure.main, path, "--no-plot").err
