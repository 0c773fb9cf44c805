"""Which column is time, and what is done about steps that lag or go back."""

import pandas as pd
import pytest
from logs.truth import FLAG, SWITCHES, frame, is_true, read, save, true_steps
from torch.utils.tensorboard import SummaryWriter

from stability_gap import measure


def history(step):
    """W&B's history of a loop that calls `wandb.log` once for each task."""
    long = frame().melt("step").sort_values("step", kind="stable")
    rows = [{step: k, f"eval/{task}_accuracy": value} for k, task, value in long.to_numpy()]
    return pd.DataFrame(rows).rename_axis("_step").reset_index()


@pytest.mark.parametrize(
    "step", ["train/global_step", "global_step", "step", "iteration", "train/step", "num_updates"]
)
def test_a_real_step_wins_over_wandbs(measured, step):
    result = measured(save(history(step)), *FLAG)
    assert is_true(result) and (result["step_column"], result["layout"]) == (step, "W&B")


def test_wandbs_step_alone(refused, notes, measured):
    assert "--step-column" in refused(save(history("clock")), *FLAG)
    assert is_true(measured("log.csv", *FLAG, "--step-column", "clock"))
    one_call = frame().rename(columns={"step": "_step"}).assign(total_steps=36)
    assert "counts the calls of wandb.log" in notes(save(one_call), *FLAG)
    assert is_true(measured("log.csv", *FLAG))


def test_wandbs_step_beside_a_counter_of_unknown_name(refused, measured):
    name = save(frame().rename(columns={"step": "batch"}).assign(_step=range(0, 74, 2)))
    assert "'batch' the updates" in refused(name, *FLAG)
    assert is_true(measured(name, *FLAG, "--step-column", "batch"))


def test_lightnings_steps_in_wandbs_history():
    log = history("trainer/global_step")[3:]
    log["trainer/global_step"] -= 1
    assert true_steps(read(save(log), switches=SWITCHES)) == list(range(1, 37))


def test_two_columns_of_steps(refused, notes, measured):
    assert "'step', not 'iter'" in notes(save(frame().assign(iter=range(0, 74, 2))), *FLAG)
    assert "both 'step' and 'Step'" in refused(save(frame().assign(Step=range(1, 38))), *FLAG)
    assert is_true(measured("log.csv", *FLAG, "--step-column", "step"))


@pytest.mark.parametrize("every", [1, 4])
def test_a_plain_table_that_may_lag_names_the_offset(notes, every):
    log = frame()[every::every]
    assert "--offset" not in notes(save(log), *FLAG)
    assert "--offset 1" in notes(save(log.assign(step=log.step - 1)), *FLAG)
    assert true_steps(read("log.csv", switches=SWITCHES, offset=1)) == log.step.tolist()


def test_lightnings_steps_stay_where_they_already_fit_the_switches(notes, measured):
    names = [f"val_acc/dataloader_idx_{task}" for task in range(3)]
    name = save(frame(names).assign(epoch=0))
    assert is_true(measured(name, *FLAG)) and "--offset 1" in notes(name, *FLAG)


def test_lightnings_log_without_its_first_value():
    log = frame([f"val_acc/dataloader_idx_{task}" for task in range(3)])[2:]
    name = save(log.assign(step=log.step - 1, epoch=0))
    assert true_steps(read(name, switches=SWITCHES)) == list(range(2, 37))
    # With a shorter last task, only the empty row at step 0 shows where the count starts.
    save(pd.concat([pd.DataFrame({"step": [1]}), log[:-3]]).eval("step = step - 1").assign(epoch=0))
    assert true_steps(read(name, switches=SWITCHES)) == list(range(2, 34))


def test_a_table_with_epochs_is_not_taken_for_lightnings(measured):
    log = frame().assign(epoch=lambda table: table.step // 12)
    result = measured(save(log.sort_index(axis=1), "metrics.csv"), *FLAG)
    assert is_true(result) and (result["layout"], result["offset"]) == ("table", 0)


@pytest.mark.parametrize("seen_only", [False, True])
def test_steps_that_restart_at_each_task(refused, seen_only):
    log = frame(seen_only=seen_only)[1:]
    if seen_only:
        log.loc[12, "task_2"] = log.loc[24, "task_3"] = None
    name = save(log.assign(step=(log.step - 1) % 12 + 1))
    assert true_steps(read(name, switches=SWITCHES)) == list(range(1, 37))
    for flags in ((), ("--switches", "20,40")):
        message = refused(name, *flags)
        assert "cumulative" in message and "--repeats" not in message


def test_a_run_that_was_started_again_is_not_chained(refused, measured):
    name = save(pd.concat([frame()[:13].assign(task_1=50), frame()[:13], frame()]))
    assert "--repeats last" in refused(name, *FLAG)
    assert is_true(measured(name, *FLAG, "--repeats", "last"))


def test_every_does_not_count_the_rows_of_several_tasks(refused):
    long = frame().melt("step", var_name="task").sort_values("step").drop(columns="step")
    assert "--step-column" in refused(save(long), *FLAG, "--every", 1)


def write_events(log, **settings):
    with SummaryWriter("events", **settings) as writer:
        for step, *values in log.itertuples(index=False):
            for task, value in enumerate(values):
                writer.add_scalar(f"acc/task_{task}", value, step)


def test_tensorboards_purge_marker(measured, notes):
    write_events(pd.concat([frame()[:15], frame()[15:20].assign(task_1=3)]))
    write_events(frame()[15:], purge_step=15)
    assert is_true(measured("events", *FLAG))
    assert "restart at step 15" in notes("events", *FLAG)
    assert measured("events", *FLAG, "--repeats", "first")["min-ACC"] < 40


@pytest.mark.parametrize("tag", ["eval/acc", "Top1", "task1/acc"])
def test_groups_of_scalars_are_one_run(call, tag):
    with SummaryWriter("events") as writer:
        for step, *values in frame().itertuples(index=False):
            writer.add_scalars(tag, {f"test/task{t}": v for t, v in enumerate(values)}, step)
            writer.add_scalars("task2/loss", {"train": 0.3, "test": 0.4}, step)
        writer.add_hparams({"lr": 0.1}, {"hparam/accuracy": 0.9})
    assert true_steps(read("events", switches=SWITCHES)) == list(range(37))
    assert call(measure.main, "events", *FLAG, "--no-plot").out.count("the tasks are") == 1
