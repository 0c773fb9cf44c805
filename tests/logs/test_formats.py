"""JSON, task matrices, running text, and the recorder's partial.csv."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from logs.truth import FLAG, TRUTH, frame, is_true, read, save, true_steps

RECORDS = frame().to_dict("records")


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


JSON = {
    "lines": lines(RECORDS),
    "lines after the settings": lines([{"lr": 0.1, "seed": 3}, *RECORDS]),
    "nested": lines({"step": r["step"], "test": {"acc": list(r.values())[1:]}} for r in RECORDS),
    "long": frame().melt("step", var_name="task").to_json(orient="records", lines=True),
    "list": json.dumps(RECORDS, indent=2),
    "list in an object": json.dumps({"lr": 0.1, "history": RECORDS}),
    "list beside other lists": json.dumps({"tasks": ["a", "b", "c"], "log": {"rows": RECORDS}}),
    "rows under a header": json.dumps([list(frame()), *frame().to_numpy().tolist()]),
    "columns": json.dumps(frame().to_dict("list")),
    "matrix": json.dumps(TRUTH.tolist()),
}


@pytest.mark.parametrize("form", JSON)
def test_json(measured, form):
    assert is_true(measured(save(JSON[form], "log"), *FLAG))


def test_a_cut_last_line_of_json_is_left_out(notes):
    name = save(JSON["lines"][:-5], "log.jsonl")
    assert "line 37, is cut off" in notes(name, *FLAG)
    assert true_steps(read(name, switches=(12, 24))) == list(range(36))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (JSON["list"][:-30], "is not JSON"),
        (JSON["lines"].replace('{"step": 7,', '{"step" 7,'), "line 8 is not JSON"),
        (JSON["lines"].replace('{"step": 7,', "{"), "line 8 has values, but no step"),
        ('{"step": [1, 2], "acc": [0.5]}', "different lengths"),
        ('{"lr": 0.1}', "no lists"),
        (JSON["lines"] + "3\n", "record 38"),
    ],
)
def test_bad_json(refused, content, cause):
    assert cause in refused(save(content, "log.json"), *FLAG)


@pytest.mark.parametrize(
    "line",
    [
        "step {} acc {}",
        "step: {}, accuracy: {}",
        "2031-05-04 09:30:00,120 INFO iter={} acc={}",
        "Iteration {} | test accuracy {}%",
        "[{}/36] the accuracy is {}",
    ],
)
def test_running_text_is_named(refused, line):
    text = "".join(line.format(step, value) + "\n" for step, value in enumerate(TRUTH[:, 0]))
    message = refused(save(f"Training starts\n{text}", "train.log"), *FLAG, "--partial")
    assert "not what a script prints" in message


@pytest.mark.parametrize("separator", [",", " "])
def test_a_table_with_words_in_it_is_no_running_text(refused, separator):
    rows = (separator.join([str(step), "mnist", "0.5"]) for step in range(9))
    text = "\n".join([separator.join(["clock", "task", "accuracy"]), *rows, ""])
    assert "--step-column" in refused(save(text.replace(",mnist", ",task 1")), *FLAG)


MATRIX = np.array([[97.0, 12, 9], [75, 94, 11], [61, 82, 91]])  # A row after each task.
SEEN = np.where(np.tri(3), MATRIX, np.nan)
NAMED = pd.DataFrame(MATRIX, columns=["task_1", "task_2", "task_3"])
BY_TASK = pd.DataFrame(MATRIX.T, columns=["after_1", "after_2", "after_3"]).rename_axis("task")
LABELLED = pd.DataFrame(
    SEEN, ["after_task1", "after_task2", "after_task3"], ["Ants", "Cars", "Bees"]
)


def save_matrix(content):
    if isinstance(content, np.ndarray):
        np.save("matrix.npy", content)
        return "matrix.npy"
    return save(content)


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (MATRIX, "--rows steps"),
        (MATRIX.T / 100, "--rows tasks"),
        (MATRIX.T, "--rows tasks --offset 1 --switches 1,2"),
        (MATRIX, "--every 500 --offset 500 --switches 500,1000"),
        (SEEN, ""),
        (SEEN.T, ""),
        (np.c_[[1, 2, 3], MATRIX], "--switches 1,2 --rows steps"),
        (np.c_[[1, 2, 3], SEEN], "--switches 1,2"),
        (np.r_[[[10, 10, 10]], MATRIX], "--switches 1,2"),
        (NAMED.rename_axis("after_task").to_csv(), ""),
        (NAMED.set_axis([1, 2, 3]).rename_axis("train_task").to_csv(), ""),
        (NAMED, "--every 1 --offset 1 --switches 1,2"),
        (NAMED.assign(loss=0.3), "--rows steps"),
        (pd.DataFrame(MATRIX).to_csv(), "--rows steps"),
        (BY_TASK.to_csv(), "--rows tasks"),
        (BY_TASK.to_csv(), "--switches 1,2 --every 1 --offset 1 --rows tasks"),
        (LABELLED.to_csv(na_rep="-"), "--rows steps"),
        (LABELLED.assign(Average=70).to_csv() + "Mean,77,88,91,70\n", "--rows steps"),
        (LABELLED.T.to_csv(), "--rows tasks"),
        (LABELLED.fillna(10).to_csv(), "--rows steps"),
        (json.dumps(MATRIX.T.tolist()), "--rows tasks"),
    ],
)
def test_task_matrices(measured, content, flags):
    for variant in ("thesis", "equations"):
        result = measured(save_matrix(content), *flags.split(), "--variant", variant)
        assert result["ACC"] == pytest.approx((61 + 82 + 91) / 3)
        assert result["FORG"] == pytest.approx((97 - 61 + 94 - 82) / 2)
        assert [result[key] for key in ("GD", "TBP", "DS", "RS")] == [None] * 4
        assert result["switches"] == ([500, 1000] if "500" in flags else [1, 2])


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (MATRIX, "--offset 1 --switches 1,2"),
        (np.stack([MATRIX.T] * 2), ""),
        (np.c_[[1, 2, 3], MATRIX], "--switches 1,2"),
        (MATRIX.T, "--every 500 --offset 500 --switches 500,1000"),
        (BY_TASK.to_csv(index=False, header=False), "--every 1 --offset 1 --switches 1,2"),
        (BY_TASK.to_csv(), "--step-column task --offset 1 --switches 1,2"),
        (BY_TASK.to_csv(), ""),
        (LABELLED.T.to_csv(), "--switches 1,2 --every 1 --offset 1"),
    ],
)
def test_a_matrix_that_may_be_transposed_is_refused(refused, content, flags):
    assert "--rows" in refused(save_matrix(content), *flags.split())


@pytest.mark.parametrize(("matrix", "rows"), [(LABELLED, "steps"), (LABELLED.T, "tasks")])
def test_a_matrix_names_its_tasks(measured, matrix, rows):
    assert measured(save(matrix.to_csv()), "--rows", rows)["task_names"] == ["Ants", "Cars", "Bees"]


def test_a_matrix_of_total_forgetting(measured):
    result = measured(save("after_task,task_1,task_2,task_3\n1,98,,\n2,0,94,\n3,0,0,90\n"))
    assert (result["FORG"], result["ACC"]) == (96, 30)


def test_a_row_without_a_value_keeps_its_place_among_counted_rows():
    log = frame().drop(columns="step").astype(object)
    log.loc[14] = "n/a"
    run = read(save(log), switches=(12, 24), every=1)
    assert true_steps(run) == [step for step in range(37) if step != 14]


def test_a_row_more_than_tasks_is_the_one_before_training(notes):
    name = save("after_task,task_1,task_2\n0,10,10\n1,90,12\n2,60,80\n")
    assert "row 0 counts as before any training" in notes(name)


def test_more_rows_than_that_leave_the_switches_open(refused):
    assert "--switches" in refused(save(frame().drop(columns="step")), "--rows", "steps")


def save_partial(text):
    save('{"switches": [12, 24]}', "run/unfinished.json")
    return save(text, "run/partial.csv")


def test_a_partial_csv_that_is_cut_anywhere():
    text = frame(seen_only=True).to_csv(index=False)
    for end in range(text.index("\n24,") + 1, text.index("\n26,") + 3, 3):
        run = read(save_partial(text[:end]))
        last = text[:end].count("\n") - 2
        assert true_steps(run) == list(range(last + 1))
        assert run.curves.switches == ((12, 24) if last > 24 else (12,))


def test_a_partial_csv_ends_at_its_last_step_though_one_more_would_even_its_tasks():
    run = read(save_partial(frame(seen_only=True)[:-1].to_csv(index=False)))
    assert run.curves.bounds == (0, 12, 24, 35)


def test_a_cut_line_is_mentioned(notes):
    text = frame(seen_only=True).to_csv(index=False)
    assert "cut off" not in notes(save_partial(text))
    assert "is cut off and is left out" in notes(save_partial(text[:-4]))
    assert "is cut off" in notes(save(text[:-4], "run/partial.2.csv"))
    assert "has no line end" in notes(save(text[:-4], "elsewhere.csv"))


def test_our_own_files_are_in_percent_however_low():
    log = frame(seen_only=True) / [1, 100, 100, 100]
    run = read(save_partial(log.to_csv(index=False)))
    assert (run.reading.unit, run.curves.values[-1, 0]) == ("percent", 0.93)
    Path("run/unfinished.json").unlink()
    assert read("run/partial.csv").reading.unit == "fraction"
