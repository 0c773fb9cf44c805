"""Losses, perplexities and users' own scores; a switch at step 0; and what our own files state."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from logs.truth import FLAG, LOSSES, SWITCHES, TRUTH, frame, is_true, read, save

from stability_gap import Score, measure
from stability_gap.metrics.scores import LOSS
from stability_gap.runs import store

OLD = np.array([3.0] * 11 + [3.25] + [3.5] * 5 + [3.0] * 14)
NEW = np.linspace(4, 2, 31)
AS_LOSS = ("--score", "loss")
BLEU = ("--score", "bleu", "--higher-is-better")
MAE = ("--score", "mae", "--lower-is-better")
FROM_0 = ("--switches", 0, "--variant", "equations")


def log(**columns):
    return save(pd.DataFrame({"step": range(31)} | columns))


def losses(template="loss_task{}"):
    names = [template.format(task) for task in (1, 2, 3)]
    return frame(names).assign(**dict(zip(names, LOSSES.T, strict=True)))


def test_a_loss_by_hand(measured):
    name = log(old_loss=OLD, new_loss=4.0, old_runtime=5.5)
    result = measured(name, "--switches", 10, *AS_LOSS, "--variant", "equations")
    # Steps 12 to 16 lie 0.5 above the baseline, and step 19 is the first mean of five without them.
    assert [result[key] for key in ("GD", "TBP", "FORG", "depth")] == [0.5, 9, 0, 0.5]
    assert (result["ACC"], result["min-ACC"], result["by_window"][0]["base"]) == (3.5, 3.5, 3)
    assert (result["unit"], result["score_unit"], result["diverged_at"]) == ("loss", "nats", None)


@pytest.mark.parametrize(
    ("flags", "word", "old", "depth", "worst"),
    [
        (AS_LOSS, "loss", 1000 * OLD - 3200, 500, 300),
        (("--score", "perplexity"), "ppl", 100 * OLD, 50, 350),
        (BLEU, "BLEU", 1 - OLD / 10, 0.05, 0.65),
        (MAE, "mae", OLD / 1000, 0.0005, 0.0035),
        (("--score", "error", "--lower-is-better"), "error", OLD, 0.5, 3.5),
        (("--score", "mean reward", "--higher-is-better"), "mean_reward", -OLD, 0.5, -3.5),
    ],
)
def test_any_score_keeps_its_values(measured, flags, word, old, depth, worst):
    others = {"eval_old_acc": 0.5, "train_loss": 1.0, f"eval_old_{word}_std": 0.1, "rouge": 3}
    result = measured(log(**others, **{f"eval_old_{word}": old}), *flags, *FROM_0)
    assert result["columns"] == [f"eval_old_{word}"]
    assert (result["depth"], result["min-ACC"]) == pytest.approx((depth, worst))


@pytest.mark.parametrize("tasks", [("task1", "task2"), ("old", "new")])
def test_training_losses_per_task_count_where_there_are_no_others(measured, tasks):
    names = [f"train_loss_{task}" for task in tasks]
    columns = dict(zip(names, (OLD, OLD + 1), strict=True))
    result = measured(log(train_loss=1.0, **columns), *AS_LOSS, "--switches", 10)
    assert result["columns"] == names


def test_each_score_has_its_own_columns(measured):
    curves = {"loss": 1, "mae": 2, "perplexity": 3, "bleu": -1}
    columns = {
        f"eval_{task}_{score}": factor * values
        for score, factor in curves.items()
        for task, values in (("en", OLD), ("de", NEW))
    }
    name = log(loss=2.0, **columns)
    for flags in (AS_LOSS, MAE, ("--score", "perplexity"), BLEU):
        result = measured(name, *flags, *FROM_0)
        assert result["columns"] == [f"eval_en_{flags[1]}", f"eval_de_{flags[1]}"]
        assert result["depth"] == 0.5 * abs(curves[flags[1]])


def test_long_tables_and_a_column_of_the_task_in_training():
    long = losses("task_{}").melt("step", var_name="task", value_name="loss").assign(accuracy=0.5)
    for table in (long, losses().assign(task=np.arange(37) // 13)):
        run = read(save(table), switches=SWITCHES, score=LOSS)
        np.testing.assert_array_equal(run.curves.values, LOSSES)


@pytest.mark.parametrize(
    ("columns", "flags", "cause"),
    [
        ({"bleu": OLD}, ("--score", "bleu"), "--higher-is-better or --lower-is-better"),
        ({"val_loss": OLD}, (*AS_LOSS, "--higher-is-better"), "lower is better"),
        ({"val_loss": OLD}, ("--lower-is-better",), "Add --score"),
        ({"val_loss": OLD}, (*AS_LOSS, "--unit", "percent"), "--unit is for accuracies"),
        ({"val_loss": OLD}, (*AS_LOSS, "--samples", 10), "--samples is for accuracies"),
        ({"val_loss": OLD}, (), "--score loss"),
        ({"val_ppl": OLD}, (), "--score perplexity"),
        ({"task_1": 100 * OLD}, (), "give --score"),
        ({"gap/bleu/task_1": OLD}, (), "--score bleu --higher-is-better"),
        ({"train_loss": OLD, "train_loss_step": OLD}, AS_LOSS, "training batches"),
        ({"loss": OLD, "grad_norm": OLD, "learning_rate": NEW}, AS_LOSS, "training batches"),
        ({"val_loss": OLD, "test_loss": OLD}, AS_LOSS, "several sets"),
        ({"f1_task1": OLD, "f1_task2": NEW}, AS_LOSS, "no column that looks like a task's loss"),
        ({"val_acc": OLD}, AS_LOSS, "no column that looks like a task's loss"),
        ({"val_acc": OLD}, (*AS_LOSS, "--columns", "val_acc"), "is no loss"),
        ({"val_acc": OLD}, (*MAE, "--columns", "val_acc"), "is no mae"),
        ({"val_loss": OLD}, ("--score", "perplexity", "--columns", "val*"), "is no perplexity"),
        ({"a_rouge": OLD, "b_rouge": NEW}, BLEU, "looks like a task's bleu"),
        ({"rouge1": OLD, "rouge2": NEW}, ("--score", "rouge", "--higher-is-better"), "looks like"),
        ({"task_1": OLD, "task_2": np.linspace(10, 90, 31)}, AS_LOSS, "gets worse while"),
        ({"task_1": "91%"}, AS_LOSS, "is in %"),
        ({"val_ppl": OLD / 4}, ("--score", "perplexity"), "0.75 at step 0"),
        ({"val_ppl": ["987.5"] * 30 + ["1,234"]}, ("--score", "perplexity"), "thousands"),
        ({"de_loss": NEW, "en_loss": OLD}, AS_LOSS, "--columns en_loss,de_loss"),
        ({"bleu": ["-987"] * 30 + ["-1.234"]}, BLEU, "thousands"),
        ({"en_loss": [None, *OLD[1:]], "de_loss": NEW}, AS_LOSS, "'en_loss' has no value at step"),
        ({"val_loss": [None, *OLD[1:]]}, AS_LOSS, "no value at step 0"),
        ({"gap/loss/a": OLD, "b_loss": NEW}, (*AS_LOSS, "--columns", "*"), "mixes"),
    ],
)
def test_refusals(refused, columns, flags, cause):
    assert cause in refused(log(**columns), *flags, "--switches", 0)


def test_the_trainers_loss_is_no_task(refused):
    history = [{"loss": value, "step": step} for step, value in enumerate(OLD)]
    name = save(json.dumps({"log_history": history}), "trainer_state.json")
    assert "training batches" in refused(name, *AS_LOSS, "--switches", 0)


def test_losses_below_1_need_the_score(pasted):
    name = log(task_1=OLD / 6, task_2=np.linspace(0.55, 0.5, 31))
    assert pasted(name, *FROM_0, flag="loss")["depth"] == pytest.approx(0.5 / 6)


@pytest.mark.parametrize("switches", [["0,0"], [0, 0], [0, 10], ["0,", 10]])
def test_switches_at_0(measured, switches):
    name = log(loss_task1=OLD, loss_task2=OLD, loss_task3=NEW)
    result = measured("--switches", *switches, name, *AS_LOSS)
    assert (result["switches"][0], len(result["switches"]), result["min-ACC"]) == (0, 2, 3.5)


def test_the_new_task_need_not_be_evaluated(measured, refused):
    np.save("steps.npy", np.c_[range(31), OLD])
    np.save("empty.npy", np.c_[OLD, np.full(31, np.nan)])
    for name in ("steps.npy", "empty.npy"):
        result = measured(name, *AS_LOSS, *FROM_0)
        assert (result["depth"], result["ACC"], result["diverged_at"]) == (0.5, None, None)
    assert measured(log(old_acc=1 - OLD / 10), *FROM_0)["depth"] == pytest.approx(5)
    assert "before the log began" in refused(save(frame()), "--switches", "0,12,24")


@pytest.mark.parametrize("cell", ["nan", "NaN", "inf", "-Infinity", "tensor(nan)"])
@pytest.mark.parametrize("flags", [(), ("--every", 1)])
def test_a_divergence_is_said_and_stored(call, measured, cell, flags):
    table = pd.DataFrame({"step": range(31), "val_loss": [*OLD[:5], cell, *OLD[6:]]})
    arguments = (save(table[["val_loss"]] if flags else table), *AS_LOSS, *FROM_0, *flags)
    result = measured(*arguments)
    assert (result["diverged_at"], result["TBP"]) == (5, 19)
    done = call(measure.main, *arguments, "--no-plot", "--store", "runs")
    assert "DIVERGED at step 5" in done.out and "'val_loss' is" in done.err
    assert store.read_run(*store.find_runs([Path("runs")])).record["diverged_at"] == 5
    missing = measured(*arguments, "--nan", "missing")
    assert missing["diverged_at"] == (None if "nan" in cell.lower() else 5)


def test_a_divergence_is_counted_like_the_other_steps():
    table = losses()[1:].astype(object)
    table.loc[15, "loss_task1"] = "nan"
    restarting = table.assign(step=(table.step - 1) % 12 + 1)
    assert read(save(restarting), switches=SWITCHES, score=LOSS).diverged_at == 15
    redone = save(pd.concat([table[:15], losses()[12:]]))
    assert read(redone, switches=SWITCHES, score=LOSS, repeats="last").diverged_at is None
    assert read(redone, switches=SWITCHES, score=LOSS, repeats="first").diverged_at == 15


def test_an_infinite_accuracy_is_refused(refused):
    assert "inf at step 30" in refused(log(acc=[0.5] * 30 + [np.inf]), "--switches", 0)


def test_a_stored_run_keeps_its_score_and_switches(notes, measured, refused, call):
    arguments = (log(val_mae=OLD), *MAE, "--score-unit", "cm", "--switches", 0, "--end", 32)
    assert call(measure.main, *arguments, "--store", "runs").status == 0
    assert Path("log.gap.png").read_bytes().startswith(b"\x89PNG")
    (folder,) = store.find_runs([Path("runs")])
    stated = {"name": "mae", "higher_is_better": False, "unit": "cm"}
    assert store.read_run(folder).config["eval"] == {"score": stated}
    original, again = measured(*arguments), measured(folder / "curves.csv")
    assert again == original | {"layout": "stability-gap", "columns": ["task_1"]}
    for flags in (AS_LOSS, ("--score", "accuracy"), MAE):
        assert "recorded the mae (cm)" in refused(folder / "curves.csv", *flags)
    notes(save(frame()), *FLAG, "--store", "accuracies")
    (other,) = store.find_runs([Path("accuracies")])
    assert "eval" not in store.read_run(other).config and is_true(measured(other / "curves.csv"))
    assert "unlike scores" in refused(folder / "curves.csv", other / "curves.csv")


def partial(columns, record="unfinished.json", **keys):
    config = {"eval": {"score": LOSS.to_config()}}
    save(json.dumps({"config": config} | keys), f"run/{record}")
    tasks = {f"task_{task}": values for task, values in enumerate(columns, 1)}
    return save(pd.DataFrame({"step": range(31)} | tasks), "run/partial.csv")


LATE = np.where(np.arange(31) < 10, np.nan, NEW)


@pytest.mark.parametrize(
    ("columns", "keys", "switches"),
    [
        ([OLD, NEW], {}, (0,)),
        ([OLD, OLD, LATE], {"switches": [0, 12]}, (0, 10)),
        ([OLD, LATE], {"record": "run.json", "switches": [5], "steps": 99}, (10,)),
        ([OLD, np.nan], {"switches": [0]}, (0,)),
        ([OLD, LATE, np.nan], {"switches": [10, 20]}, (10, 20)),
        ([OLD, LATE, np.nan], {"switches": [10, 30]}, (10,)),
    ],
)
def test_a_partial_csv_of_a_loss(columns, keys, switches):
    curves = read(partial(columns, **keys)).curves
    assert (curves.score, curves.switches, curves.bounds[-1]) == (LOSS, switches, 30)
    np.testing.assert_array_equal(curves.values[:, 0], OLD)


@pytest.mark.parametrize(
    "keys", [{}, {"switches": [12, 20]}, {"record": "run.json", "switches": [10, 20]}]
)
def test_an_empty_column_does_not_show_its_switch(refused, measured, keys):
    name = partial([OLD, LATE, np.nan], **keys)
    assert "Give --switches" in refused(name)
    assert measured(name, "--switches", "10,20")["score"] == "loss"


def test_a_damaged_record_vouches_for_nothing(refused, measured):
    name = partial([OLD, NEW])
    save("{", "run/unfinished.json")
    assert "--score loss" in refused(name)
    assert measured(name, *AS_LOSS)["depth"] == 0.5


def test_a_callbacks_keys_are_the_tasks_whatever_their_names():
    names = ["gap/accuracy/forget set", "gap/accuracy/id", "gap/accuracy/best"]
    low = frame(names, seen_only=True) / [1, 100, 100, 100]
    name = save(low.assign(val_acc=0.5, **{"gap/f1/macro/task_1": 7.0}))
    run = read(name)
    assert (run.curves.switches, run.reading.unit) == (SWITCHES, "percent")
    np.testing.assert_allclose(run.curves.values[:, 0], TRUTH[:, 0] / 100)
    own = read(name, switches=(0,), score=Score("f1/macro", higher_is_better=True))
    assert own.reading.columns == ("gap/f1/macro/task_1",)
