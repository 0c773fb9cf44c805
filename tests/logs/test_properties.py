"""Any curves come back from any layout, and no column's place or name changes them unsaid."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from logs.truth import SWITCHES, TRUTH, frame
from torch.utils.tensorboard import SummaryWriter

from stability_gap.errors import InputError
from stability_gap.logs.assemble import read_runs
from stability_gap.logs.series import Choices
from stability_gap.metrics.scores import ACCURACY


@st.composite
def runs(draw):
    """A table of steps and tasks in percent, and its switches."""
    every = draw(st.sampled_from([1, 1, 2, 50]))
    lengths = every * np.array(draw(st.lists(st.sampled_from([3, 6, 9]), min_size=2, max_size=4)))
    bounds = np.cumsum(lengths)
    steps = np.arange(every, bounds[-1] + 1, every)
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    values = rng.integers(20, 1001, (len(steps), len(lengths))) / 10
    if draw(st.booleans()):  # Only the tasks so far are evaluated.
        values[steps[:, None] <= bounds - lengths] = np.nan
    log = pd.DataFrame(values).add_prefix("acc_task")
    return log.assign(step=steps), tuple(bounds[:-1].tolist())


def long(log):
    rows = log.melt("step", var_name="task", value_name="value").dropna()
    return rows.sort_values("step", kind="stable")


def fractions(log):
    return log.assign(**{name: log[name] / 100 for name in log if name != "step"})


def write_workbook(log, path):
    with path.open("wb") as file:
        log.to_excel(file, index=False, engine="openpyxl")


def write_array(log, path):
    with path.open("wb") as file:
        np.save(file, log[["step", *log.columns[:-1]]].to_numpy())


def write_events(log, path, name="{}", lag=0, grouped=False):
    with SummaryWriter(path) as writer:
        for step, task, value in long(fractions(log)).to_numpy():
            if grouped:
                writer.add_scalars("eval", {task: value}, step)
            else:
                writer.add_scalar(name.format(task), value, step - lag)


def write_lightning(log, path):
    named = fractions(log).rename(columns=lambda n: n.replace("_task", "/dataloader_idx_"))
    named.assign(step=log.step - 1, epoch=0).to_csv(path, index=False)


def write_wandb(log, path):
    rows = [{"global_step": step, task: value} for step, task, value in long(log).to_numpy()]
    pd.DataFrame(rows).rename_axis("_step").to_csv(path)


def write_chart(log, path):
    ends = ("", "__MIN", "__MAX")
    columns = {f"a-run - {name}{end}": log[name] for name in log.columns[:-1] for end in ends}
    pd.DataFrame({"Step": log.step} | columns).to_csv(path, index=False)


def write_trainer_state(log, path):
    rows = long(fractions(log)).to_numpy()
    history = [{f"eval_{task}": value, "eval_loss": 2.0, "step": k} for k, task, value in rows]
    path.write_text(json.dumps({"log_history": history}, indent=2, sort_keys=True))


WRITERS = {
    "wide": lambda log, path: log.to_csv(path),
    "decimal commas": lambda log, path: fractions(log).to_csv(path, sep=";", decimal=","),
    "long": lambda log, path: long(log).to_csv(path, index=False),
    "workbook": write_workbook,
    "array": write_array,
    "JSON": lambda log, path: path.write_text(json.dumps(log.to_dict("list"))),
    "JSON Lines": lambda log, path: log.to_json(path, orient="records", lines=True),
    "trainer state": write_trainer_state,
    "events": write_events,
    "grouped events": lambda log, path: write_events(log, path, grouped=True),
    "Lightning": write_lightning,
    "W&B history": write_wandb,
    "W&B chart": write_chart,
}


@pytest.mark.parametrize("layout", WRITERS)
@settings(max_examples=5)
@given(runs())
def test_any_curves_come_back_from_any_layout(layout, run):
    log, switches = run
    with tempfile.TemporaryDirectory() as folder:
        WRITERS[layout](log, path := Path(folder) / "log")
        score = ACCURACY if layout == "array" else None  # It has no names, and these may fall.
        (found,) = read_runs([path], Choices(switches=switches, score=score))
    assert found.curves.steps.tolist() == log.step.tolist()
    np.testing.assert_allclose(found.curves.values, log.drop(columns="step"), atol=1e-9)


SPELLINGS = {
    "step": ["step", "Iteration", "global_step", "_step", "clock"],
    "calls": ["_step", "epoch", "index", "row"],
    "spread": ["stderr", "acc_std", "sem_task1", "wobble", "task_1_ci"],
    "loss": ["loss", "val_loss_task1", "objective", "nll", "ppl"],
    "speed": ["samples_per_second", "runtime", "knots", "gpu_util"],
}
TASK_NAMES = ["task_{n}", "acc{n}", "T{n}", "val/acc_task{n}", "{word}", "{word}_acc", "{n}"]


@settings(max_examples=60)
@given(st.data())
def test_no_shuffling_or_renaming_changes_the_curves_unsaid(data):
    log = frame(seen_only=data.draw(st.booleans()))
    log = log.assign(calls=3 * log.step, spread=0.3, loss=3 / (1 + log.step), speed=55.5)
    names = {column: data.draw(st.sampled_from(some)) for column, some in SPELLINGS.items()}
    template = data.draw(st.sampled_from(TASK_NAMES))
    numbers = data.draw(st.just([1, 2, 3]) | st.permutations([1, 2, 3]))
    for task, number, word in zip((1, 2, 3), numbers, ("wiki", "code", "news"), strict=True):
        names[f"task_{task}"] = template.format(n=number, word=word)
    log = log[data.draw(st.permutations(list(log)))].rename(columns=names)
    choices = Choices(switches=SWITCHES, partial=data.draw(st.booleans()))
    with tempfile.TemporaryDirectory() as folder:
        log.to_csv(path := Path(folder) / "log.csv", index=False)
        try:
            (run,) = read_runs([path], choices)
        except InputError:
            return
    said = " ".join(choices.notes)
    if run.curves.steps.tolist() != list(range(37)):
        assert "--step-column" in said
    elif not (np.isnan(run.curves.values) | (run.curves.values == TRUTH)).all():
        assert "when they are learned" in said
    else:
        assert len(run.reading.columns) == 3
