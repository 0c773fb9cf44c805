"""Which steps a recording evaluates, and going on from a checkpoint."""

import io
import json
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from helpers import ROOT, config
from torch import nn

from stability_gap import InputError, Recorder, RunWarning, Score
from stability_gap.config.schema import parse_settings
from stability_gap.evaluation.schedule import EvalSchedule
from stability_gap.runs import store

# The model puts out the number of updates so far, so that each value says when it was taken.
STEP = Score("step", higher_is_better=True, function=lambda outputs, labels: outputs.mean())
DATA = torch.zeros(2, 1), torch.ones(2)


def clock(step=0):
    model = nn.Linear(1, 1)
    model.bias.data.fill_(step)
    return model


def advance(recorder, model, steps):
    for _ in range(steps):
        model.bias.data += 1
        recorder.step()


def assert_values_are_steps(curves):
    for task in range(curves.tasks):
        steps, values = curves.task(task)
        assert values.tolist() == steps.tolist() == [s for s in curves.steps if s >= steps[0]]


@pytest.mark.parametrize("announce", [False, True])
@pytest.mark.parametrize("every", [1, 30])
def test_near_switch_takes_the_steps_of_our_own_runs(tmp_path, announce, every):
    model = clock()
    with Recorder(model, tmp_path, score=STEP, schedule="near_switch", every=every) as recorder:
        for length in (93, 3, 120):
            recorder.start_task(DATA, length if announce else None)
            advance(recorder, model, length)
    curves = store.read_run(recorder.folder).curves
    settings = parse_settings(config("eval.schedule=near_switch", f"eval.every={every}")).eval
    assert curves.steps.tolist() == EvalSchedule(settings, curves.bounds, [1] * 3).steps.tolist()
    assert_values_are_steps(curves)


def test_an_announced_length_spares_the_copies_of_the_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("stability_gap.evaluation.evaluator.Snapshot", None)
    model = clock()
    with Recorder(model, tmp_path, score=STEP, every=5) as recorder:
        recorder.start_task(DATA, steps=8)
        advance(recorder, model, 8)
    assert store.read_run(recorder.folder).curves.steps.tolist() == [0, 5, 7, 8]


@pytest.mark.parametrize(
    ("announced", "told", "steps"),
    [(3, False, [0, 2, 3, 5, 7, 8]), (20, False, [0, 5, 8]), (20, True, [0, 5, 8])],
)
def test_a_task_may_end_elsewhere_than_announced(tmp_path, announced, told, steps):
    model = clock()
    with Recorder(model, tmp_path, score=STEP, every=5) as recorder:
        recorder.start_task(DATA, announced)
        advance(recorder, model, 8)
        if told:
            recorder.end_task()
        is_surprise = announced > 8 and not told
        with pytest.warns(RunWarning, match="end_task") if is_surprise else nullcontext():
            recorder.start_task(DATA)
        advance(recorder, model, 1)
    curves = store.read_run(recorder.folder).curves
    assert curves.steps.tolist() == [*steps, 9]
    assert_values_are_steps(curves)


def test_tasks_may_lie_in_the_past_and_the_new_one_may_have_no_test_data(tmp_path):
    model = clock()
    with Recorder(model, tmp_path, score=STEP) as recorder:
        for data in (DATA, DATA, None):
            recorder.start_task(data)
        advance(recorder, model, 2)
    run = store.read_run(recorder.folder)
    assert (run.curves.switches, run.record["test_sizes"]) == ((0, 0), [2, 2, None])
    np.testing.assert_array_equal(run.curves.values, [[step, step, np.nan] for step in range(3)])
    assert not run.diverged


def through_json(state):
    return json.loads(json.dumps(state, allow_nan=False))


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def interrupted(folder):
    """Return the state at step 9 of a recording that got to step 12."""
    model = clock()
    recorder = Recorder(model, folder, score=STEP, every=4)
    for length in (6, 3):
        recorder.start_task(DATA)
        advance(recorder, model, length)
    state = recorder.state_dict()
    advance(recorder, model, 3)
    recorder.abort(KeyboardInterrupt())
    return state


def sample(version, state):
    return json.loads((ROOT / "tests" / "samples" / f"recording_state_{version}.json").read_text())


@pytest.mark.parametrize(
    "stored", [dict, through_json, through_torch, partial(sample, 1), partial(sample, 2)]
)
def test_a_recording_goes_on_from_its_state(tmp_path, stored):
    state, model = stored(interrupted(tmp_path)), clock(9)
    with Recorder(model, tmp_path, score=STEP, every=4) as recorder:
        recorder.load_state_dict(state, [DATA, DATA])
        advance(recorder, model, 1)
    curves = store.read_run(recorder.folder).curves
    assert (curves.switches, curves.steps.tolist()) == ((6,), [0, 4, 5, 6, 8, 9, 10])
    assert_values_are_steps(curves)


@pytest.mark.parametrize(
    ("change", "data", "every", "cause"),
    [
        ({}, [DATA], 4, "had begun 2 tasks, not 1"),
        ({}, [DATA, (DATA[0], 2 * DATA[1])], 4, "task 2 had other test data"),
        ({}, [DATA, (DATA[0] + 1, DATA[1])], 4, "task 2 had other test data"),
        ({}, [DATA, DATA], 5, "evaluated with"),
        ({"format_version": 3}, [DATA, DATA], 4, "Upgrade"),
        ({"format_version": None}, [DATA, DATA], 4, "damaged"),
    ],
)
def test_another_recordings_state_is_refused(tmp_path, change, data, every, cause):
    state = interrupted(tmp_path) | change
    with pytest.raises(InputError, match=cause):
        Recorder(clock(9), tmp_path, score=STEP, every=every).load_state_dict(state, data)


def test_a_state_from_a_tasks_end_keeps_the_baseline(tmp_path):
    model, options = clock(), {"score": STEP, "schedule": "near_switch"}
    first = Recorder(model, tmp_path / "first", **options)
    first.start_task(DATA)
    advance(first, model, 99)
    with Recorder(model, tmp_path, **options) as recorder:
        recorder.load_state_dict(through_json(first.state_dict()), [DATA])
        recorder.start_task(DATA)
        advance(recorder, model, 1)
    curves = store.read_run(recorder.folder).curves
    assert curves.steps[-8:].tolist() == [92, *range(94, 101)]
    assert_values_are_steps(curves)


@pytest.mark.parametrize("announce", [False, True])
def test_new_every_thins_out_only_the_task_in_training(tmp_path, announce):
    model = clock()
    with Recorder(model, tmp_path, score=STEP, new_every=10) as recorder:
        for length in (27, 25):
            recorder.start_task(DATA, length if announce else None)
            advance(recorder, model, length - 8)
            assert recorder.latest == ({0: 44} if length == 25 else {})
            advance(recorder, model, 8)
        lines = (recorder.folder / "partial.csv").read_text().splitlines()
        assert "44,44.0," in lines
    curves = store.read_run(recorder.folder).curves
    assert [*map(list, curves.task(0))] == [[0, 10, 20, *range(22, 53)]] * 2
    assert [*map(list, curves.task(1))] == [[27, 30, 40, *range(47, 53)]] * 2


def test_a_recording_under_new_every_goes_on_from_a_step_that_lacks_the_new_task(tmp_path):
    model = clock()
    options = {"score": STEP, "new_every": 10}
    first = Recorder(model, tmp_path, **options)
    for length in (7, 5):
        first.start_task(DATA)
        advance(first, model, length)
    state = json.loads(json.dumps(first.state_dict()))
    first.abort(RuntimeError())
    with Recorder(model, tmp_path, **options) as recorder:
        recorder.load_state_dict(state, [DATA, DATA])
        advance(recorder, model, 2)
    assert store.read_run(recorder.folder).curves.task(1)[1].tolist() == [7, *range(9, 15)]
