"""Which columns are taken as the tasks, and in which order."""

import numpy as np
import pandas as pd
import pytest
from logs.truth import FLAG, TRUTH, frame, is_true, read, save

NOISE = np.random.default_rng(0).uniform(0.2, 0.9, TRUTH.shape)
LOSS = (100 - TRUTH) / 20


def table(values, *names):
    return pd.DataFrame({"step": range(len(values))} | dict(zip(names, values.T, strict=False)))


def numbered(template):
    return [template.format(task) for task in (1, 2, 3)]


@pytest.mark.parametrize(
    ("mean", "spread"),
    [
        ("mean_perf", "stderr_perf"),
        ("mean", "sem"),
        ("accMean", "accStdDev"),
        ("avg_acc", "acc_ci95"),
        ("accuracy", "accuracy_sd"),
        ("score", "score_var"),
        ("accuracy", "±"),
    ],
)
def test_a_mean_is_taken_and_its_spread_is_not(mean, spread):
    name = save(table(np.c_[NOISE[:, 0], TRUTH[:, 0]], spread, mean))
    run = read(name, switches=(12, 24), partial=True)
    assert run.reading.columns == (mean,)
    assert run.curves.values[:, 0].tolist() == TRUTH[:, 0].tolist()


@pytest.mark.parametrize(
    ("taken", "beside"),
    [
        ("task{}_mean", "task{}_stderr"),
        ("mean_acc_task{}", "std_acc_task{}"),
        ("acc_task{}", "acc_task{}_upper"),
        ("acc_task{}", "avg_acc_task{}"),
        ("acc_task{}", "best_acc_task{}"),
        ("task_{}", "speedup_task{}"),
        ("test_acc_{}", "train_acc_{}"),
        ("valacc{}", "grad_accum_{}"),
    ],
)
def test_the_accuracies_are_taken_among_other_families(measured, taken, beside):
    result = measured(save(table(np.c_[NOISE, TRUTH], *numbered(beside), *numbered(taken))), *FLAG)
    assert result["columns"] == numbered(taken) and is_true(result)


def test_means_and_spreads_in_a_long_table(measured):
    long = frame().melt("step", var_name="task", value_name="mean").assign(std=0.4)
    assert is_true(measured(save(long), *FLAG))


@pytest.mark.parametrize(
    "names",
    [
        ("photo", "art", "sketch"),
        ("rot0", "rot80", "rot160"),
        ("acc_en", "acc_hi", "acc_de"),
        ("acc_en", "acc_de", "acc_se"),
        ("news_acc", "glossary_acc", "code_acc"),
        ("acc_voc", "acc_ms_coco", "acc_id"),
        ("task1_photo", "Task 2 (art)", "task_3"),
        ("0", "80", "160"),
        ("first", "second", "third"),
        ("acc_v2", "acc_v1", "acc_v3"),
    ],
)
def test_tasks_with_names_of_their_own(measured, names):
    result = measured(save(frame(names)), *FLAG)
    assert result["columns"] == list(names) and is_true(result)


@pytest.mark.parametrize(
    ("values", "names", "flag"),
    [
        (LOSS, numbered("eval_loss_{}"), "--score loss"),
        (LOSS / 5, numbered("nll/task{}"), "--score loss"),
        (LOSS, numbered("task_{}"), "--score loss"),
        (LOSS / 5, numbered("task_{}"), "--score loss"),
        (100 - TRUTH, numbered("task{}_error"), "--columns"),
        (100 - TRUTH, numbered("task{}_surprise"), "--columns"),
        (100 - TRUTH, numbered("ppl_task{}"), "--score perplexity"),
        (100 * NOISE, numbered("task{}_items_per_second"), "--columns"),
        (50 + NOISE, numbered("task{}_humidity"), "--columns"),
        (50 + NOISE, ["watts", "decibels", "knots"], "--columns"),
        (np.outer(range(37), [1, 2, 2.5]), ["seen", "done", "progress"], "--columns"),
        (TRUTH, ["avg_acc"], "--columns"),
        (np.c_[TRUTH[:, 0], 2 * NOISE], ["mean_acc", "wobble_acc"], "--columns"),
        (np.c_[TRUTH[:, 0], 2 * NOISE], ["photo", "wobble"], "--columns"),
        (np.c_[TRUTH, NOISE], numbered("task{}_mean_acc") + numbered("task{}_pm_acc"), "--columns"),
        (TRUTH, ["val_acc", "test_acc"], "--columns"),
        (TRUTH, ["acc1", "acc5"], "--columns"),
        (TRUTH, ["acc_mean", "acc_se"], "--columns"),
    ],
)
def test_what_is_not_known_to_be_an_accuracy_is_refused(refused, values, names, flag):
    assert flag in refused(save(table(values, *names)), *FLAG, "--partial")


@pytest.mark.parametrize("template", ["loss_task{}", "task{}_ppl"])
def test_naming_another_score_needs_the_flag(refused, measured, template):
    name = save(frame(numbered(template)))
    arguments = (name, *FLAG, "--columns", template.format("*"))
    assert "--score accuracy" in refused(*arguments)
    assert is_true(measured(*arguments, "--score", "accuracy"))


def test_the_flags_that_a_refusal_names_settle_it(measured):
    unknown = save(table(50 + NOISE, "watts", "decibels", "knots"))
    assert measured(unknown, *FLAG, "--columns", "watts,decibels,knots")["ACC"] > 50
    low = save(table(LOSS, *numbered("task_{}")))
    result = measured(low, *FLAG, "--unit", "percent", "--variant", "equations")
    assert result["ACC"] == pytest.approx((0.35 + 0.4 + 0.55) / 3)


def test_tensorboards_csv_export_is_named_by_its_file(refused, measured):
    export = pd.DataFrame({"Wall time": 1.7e9, "Step": range(37), "Value": TRUTH[:, 0]})
    assert "--score loss" in refused(save(export, "run-a-tag-loss_task_1.csv"), *FLAG, "--partial")
    arguments = (save(export, "run-a-tag-acc_task_1.csv"), *FLAG, "--partial")
    assert measured(*arguments)["columns"] == ["acc_task_1"]
    assert measured(*arguments, "--columns", "Value")["min-ACC"] == 68


def test_a_number_at_the_end_orders_the_tasks(measured):
    shuffled = frame(["acc/0", "acc/1", "acc/2"])[["acc/2", "step", "acc/0", "acc/1"]]
    assert is_true(measured(save(shuffled), *FLAG))
    assert is_true(measured("log.csv", *FLAG, "--columns", "acc/*"))


def test_the_order_of_the_columns_is_checked_against_learning(refused, notes, measured):
    log = frame(["wiki_acc", "code_acc", "news_acc"])
    assert "taken as the file has them" in notes(save(log), *FLAG)
    assert "when they are learned" in refused(save(log.sort_index(axis=1)), *FLAG)
    assert is_true(measured("log.csv", *FLAG, "--columns", "wiki_acc,code_acc,news_acc"))
    misnumbered = save(frame(["task_2", "task_1", "task_3"]))
    assert "order is 'task_2', 'task_1', 'task_3'" in notes(misnumbered, *FLAG)


def test_every_column_that_is_left_out_is_named(notes):
    log = frame().assign(lr=0.1, remark="fine", train_acc=90, acc_std=0.2, empty=None)
    assert "left out 'lr', 'remark', 'train_acc', 'acc_std', 'empty';" in notes(save(log), *FLAG)
    assert "left out" not in notes(save(frame()), *FLAG)


def test_columns_of_any_name_beside_a_loops_bookkeeping(measured):
    log = frame(["photo", "task_art", "HumanEval"]).assign(
        loss=0.3, lr=0.1, epoch=1, seed=2, task=1
    )
    result = measured(save(log), *FLAG)
    assert is_true(result) and result["task_names"] == ["photo", "task_art", "HumanEval"]


def test_columns_of_any_name_must_improve_in_training(refused):
    one_task = table(TRUTH[:, [0, 0, 0]], "precision", "recall", "kappa")
    assert "not seen to improve" in refused(save(one_task), *FLAG)
    assert "not seen to improve" in refused(save(table(50 + NOISE, "a", "b", "c")), *FLAG)


@pytest.mark.parametrize(
    "names",
    [
        numbered("adam/task{}"),
        ["a, b perf", "it's [c] perf", "$(d) perf"],
    ],
)
def test_the_line_that_a_refusal_gives_can_be_pasted(pasted, refused, names):
    name = save(frame(names), "my log.csv")
    assert all(f"'{column}'" in refused(name, *FLAG) for column in names)
    result = pasted(name, *FLAG)
    assert is_true(result) and result["columns"] == names


def test_each_set_that_may_be_the_tasks_gets_its_line(pasted):
    name = save(table(np.c_[NOISE, TRUTH], *numbered("val_acc_t{}"), *numbered("test_acc_t{}")))
    assert is_true(pasted(name, *FLAG, flag="test_acc_t*"))


def test_a_wrong_order_gets_a_line_with_the_right_one(pasted):
    log = frame(["wiki_acc", "code_acc", "news_acc"]).sort_index(axis=1)
    assert is_true(pasted(save(log), *FLAG))


@pytest.mark.parametrize(
    ("columns", "names"),
    [
        (("eval_wiki_accuracy", "eval_C4_accuracy", "eval_id_accuracy"), ["wiki", "C4", "id"]),
        (("val_acc/MNIST", "val_acc/FashionMNIST", "val_acc/ms_coco"), None),
        (("task1_photo", "Task 2 (art)", "task_3"), ["photo", "art", None]),
        (("rot0", "rot80", "rot160"), ["rot0", "rot80", "rot160"]),
        (numbered("val_acc/dataloader_idx_{}"), [None] * 3),
        (numbered("ema_acc_task{}"), [None] * 3),
        (numbered("acc/{}"), [None] * 3),
        (("gap/accuracy/test set", "gap/accuracy/task_2", "gap/accuracy/80"), None),
    ],
)
def test_names_that_say_more_than_a_number_name_the_tasks(measured, columns, names):
    last_parts = [None if "task_" in column else column.split("/")[-1] for column in columns]
    assert measured(save(frame(columns)), *FLAG)["task_names"] == (names or last_parts)
