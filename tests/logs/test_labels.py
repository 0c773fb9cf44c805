"""Columns of labels: which of them tell runs or tasks apart, and which only name a phase."""

import numpy as np
import pandas as pd
import pytest
from logs.truth import FLAG, frame, is_true, save

PHASES = np.repeat([1, 2, 3], [13, 12, 12])
NAMES = np.array(["birds", "cars", "ships"])
WIDE = frame([f"acc_{name}" for name in NAMES])
LONG = frame().melt("step", var_name="tested", value_name="accuracy")
LONG = LONG.assign(tested=LONG.tested.str[-1].astype(int), trained=PHASES[LONG.step])


@pytest.mark.parametrize("column", ["phase", "task", "dataset", "stage", "optimizer"])
@pytest.mark.parametrize("labels", [PHASES, NAMES[PHASES - 1]], ids=["numbers", "names"])
def test_a_column_of_the_phase_changes_nothing(measured, column, labels):
    assert is_true(measured(save(WIDE.assign(**{column: labels})), *FLAG))
    for name in ("acc_task1", "accuracy"):
        alone = measured(save(frame([name])), *FLAG, "--partial")
        assert measured(save(frame([name]).assign(**{column: labels})), *FLAG, "--partial") == alone


def test_phases_that_count_their_own_steps(measured):
    log = WIDE.assign(phase=NAMES[PHASES - 1], step=WIDE.step - 12 * (PHASES - 1))
    assert is_true(measured(save(log), *FLAG))


def test_a_phase_of_training_or_testing_splits_the_columns(measured):
    log = pd.concat([WIDE.assign(phase="test"), WIDE.assign(phase="train", acc_birds=99)])
    result = measured(save(log), *FLAG)
    assert is_true(result) and result["task_names"] == NAMES.tolist()


def test_the_evaluated_task_wins_over_the_trained_one(measured):
    log = LONG.rename(columns={"tested": "eval_task", "trained": "task"})
    assert is_true(measured(save(log), *FLAG))


def test_a_long_tables_labels_name_the_tasks(measured):
    log = LONG.assign(task=NAMES[LONG.tested - 1])[["step", "task", "accuracy"]]
    for column in ("accuracy", "value"):
        result = measured(save(log.rename(columns={"accuracy": column}).to_csv()), *FLAG)
        assert is_true(result) and result["task_names"] == NAMES.tolist()


def test_a_task_may_be_called_like_a_column_of_steps(measured):
    log = LONG.assign(task=np.array(["it", "de", "en"])[LONG.tested - 1])
    assert is_true(measured(save(log[["step", "task", "accuracy"]].to_csv()), *FLAG))


def test_an_unknown_column_of_the_evaluated_task_is_named(refused, pasted):
    message = refused(save(LONG), *FLAG)
    assert "differ in 'tested'." in message and "--repeats" not in message
    assert is_true(pasted("log.csv", *FLAG, flag="--task-column"))


def test_the_settings_of_a_sweep_are_named(refused, pasted, notes):
    runs = [WIDE.assign(buffer=10, lr=0.1), WIDE.assign(buffer=500, lr=0.1, acc_birds=90)]
    name = save(pd.concat([*runs, runs[1].assign(lr=0.5)]).assign(seed=0))
    message = refused(name, *FLAG)
    assert "differ in 'buffer', 'lr'." in message and "--repeats" not in message
    first, second, _ = pasted(name, *FLAG, flag="--run-columns")
    assert is_true(first) and not is_true(second)
    assert second["run"] == "log.csv (buffer 500 lr 0.1)"
    assert "leaves out rows that differ in 'buffer'" in notes(name, *FLAG, "--repeats", "last")


def test_a_clock_does_not_make_runs_of_a_restart(refused):
    log = pd.concat([WIDE[:20].assign(acc_birds=50), WIDE[15:]])
    assert "--repeats last" in refused(save(log.assign(seconds=range(len(log)))), *FLAG)
