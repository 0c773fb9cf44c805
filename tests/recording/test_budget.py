"""A budget in the recorder, on a model whose scores are set by hand."""

import json
import math

import numpy as np
import pytest
import torch
from torch import nn

from stability_gap import BudgetStop, InputError, Recorder, RunWarning, measure
from stability_gap.runs import store

pytestmark = pytest.mark.filterwarnings("error::stability_gap.RunWarning")


class Dial(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("value", torch.tensor(90.0))


def recorder_of(dial, folder, **options):
    def scores(model):
        return {"old": model.value, "steady": 50}

    return Recorder(dial, folder, evaluate=scores, **options)


def turn(dial, recorder, values):
    for value in values:
        dial.value.fill_(value)
        recorder.step()


def test_a_stop_stores_the_run_with_its_breach_and_leaves_the_block(tmp_path, call):
    dial = Dial()
    recorder = recorder_of(dial, tmp_path, budget=2, on_breach="stop")
    with pytest.warns(RunWarning, match="at step 3, its accuracy is 2.5 points worse"), recorder:
        recorder.start_task(name="new")
        turn(dial, recorder, [89, 88, 87.5, 10])
    run = store.read_run(recorder.folder)
    assert run.curves.values[:, 0].tolist() == [90, 89, 88, 87.5]
    assert run.record["breaches"] == [
        {"task": 1, "name": "old", "step": 3, "drop": 2.5, "budget": 2}
    ]
    assert torch.load(recorder.folder / "within_budget_step_2.pt") == {"value": 88}
    recorder.budget.restore()
    assert (dial.value, recorder.budget.step) == (88, 2)
    done = call(measure.main, recorder.folder, "--budget", 2, "--format", "json", "--no-plot")
    assert (done.status, json.loads(done.out)["depth"] > 0) == (3, True)


def test_the_baseline_is_that_of_depth_and_a_warning_comes_once_per_window(tmp_path):
    dial = Dial()
    with recorder_of(dial, tmp_path, budget={"old": 1}) as recorder:
        recorder.start_task(name="old")
        turn(dial, recorder, [10, 80, 80, 80, 90, 95])  # The last five average 85.
        recorder.start_task(name="steady")
        turn(dial, recorder, [84])
        with pytest.warns(RunWarning) as caught:
            turn(dial, recorder, [83, 70, 85, 60, 60, 60, 60, 60])
            recorder.start_task(name="third")
            turn(dial, recorder, [59, 58])
    assert [str(warning.message).partition(": ")[2][:35] for warning in caught] == [
        "at step 8, its accuracy is 2 points",
        "at step 17, its accuracy is 2 point",
    ]
    assert [(b.step, b.drop) for b in recorder.budget.breaches] == [(11, 25), (17, 2)]
    assert [path.name for path in recorder.folder.glob("*.pt")] == ["within_budget_step_16.pt"]


def test_a_function_gets_every_breach_and_may_restore_the_weights_or_stop(tmp_path):
    dial, seen = Dial(), []

    def react(breach):
        recorder.budget.restore()
        seen.append((breach.step, dial.value.item()))
        return np.isnan(breach.drop)

    recorder = recorder_of(dial, tmp_path, budget={1: 1}, on_breach=react)
    recorder.start_task(name="new")
    with pytest.raises(BudgetStop, match="not finite"), pytest.warns(RunWarning, match="diverged"):
        turn(dial, recorder, [80, 89.5, 80, 80, math.nan, 90])
    assert seen == [(1, 90), (3, 89.5), (4, 89.5), (5, 89.5)]
    assert store.read_run(recorder.folder).record["diverged_at"] == 5


def test_tied_and_frozen_matrices_are_copied_once_unless_they_change(tmp_path):
    dial = Dial()
    for name in ("trained", "frozen", "teacher"):
        setattr(dial, name, nn.Parameter(torch.eye(2), requires_grad=name == "trained"))
    dial.tied = dial.trained
    dial.offloaded = nn.Parameter(torch.eye(2, device="meta"), requires_grad=False)
    with recorder_of(dial, tmp_path, budget=1, on_breach=lambda breach: True) as recorder:
        recorder.start_task(name="new")
        first = recorder.budget.weights
        for value in (90, 80):
            for parameter in (dial.trained, dial.frozen if value == 80 else dial.teacher):
                parameter.data += 1
            turn(dial, recorder, [value])
    kept = recorder.budget.weights
    assert kept["frozen"] is first["frozen"]
    assert kept["tied"] is kept["trained"]
    recorder.budget.restore()
    assert [p.sum().item() for p in (dial.trained, dial.frozen, dial.teacher)] == [6, 2, 6]


@pytest.mark.parametrize(
    ("values", "step", "kept"), [([89.5, 89.25, 89], 3, 89), ([89.5, 89.25, 70, 60, 60], 2, 89.25)]
)
def test_the_baseline_and_the_weights_survive_a_resume(tmp_path, values, step, kept):
    dial, seen = Dial(), []
    options = {"budget": 1, "every": 2, "on_breach": seen.append}
    first = recorder_of(dial, tmp_path, **options)
    first.start_task(name="new", steps=20)
    turn(dial, first, values)
    state = json.loads(json.dumps(first.state_dict()))
    first.abort(KeyboardInterrupt())
    with recorder_of(dial, tmp_path, **options) as recorder:
        recorder.load_state_dict(state)
        turn(dial, recorder, [88])
    assert (seen[-1].step, seen[-1].drop) == (len(values) + 1, 2)
    assert (recorder.budget.step, recorder.budget.weights) == (step, {"value": kept})


def test_a_breach_in_a_tasks_last_steps_stops_before_the_next_task(tmp_path):
    dial = Dial()
    with recorder_of(dial, tmp_path, budget=1, every=9, on_breach=lambda breach: True) as recorder:
        recorder.start_task(name="new")
        turn(dial, recorder, [90, 70])
        recorder.start_task(name="never")
        turn(dial, recorder, [70])
    assert store.read_run(recorder.folder).curves.bounds == (0, 0, 0, 2)
    assert recorder.budget.weights == {"value": 90}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": -1}, "a number from 0 on"),
        ({"budget": 1, "on_breach": "halt"}, "on_breach cannot be 'halt'"),
        ({"on_breach": "stop"}, "needs a budget"),
    ],
)
def test_a_bad_budget_is_refused(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        recorder_of(Dial(), tmp_path, **options)


def test_a_budget_for_a_task_that_never_came_is_named(tmp_path):
    recorder = recorder_of(Dial(), tmp_path, budget={"olde": 1})
    with pytest.warns(RunWarning, match="Did you mean 'old'"), recorder:
        recorder.start_task(name="new")
        recorder.step()
