"""Closed forms for a linear model of two inputs and two classes; see test_methods.py."""

import math

import pytest
import torch
from helpers import SMALL, small_run
from torch import nn

import stability_gap
from stability_gap import probes, train
from stability_gap.data import Examples, Task
from stability_gap.probes.base import ProbeContext
from stability_gap.runs import store


def task(points, labels):
    examples = Examples(torch.tensor(points, dtype=torch.float32), torch.tensor(labels), (2,))
    return Task(examples, examples, 2)


def linear(first_row=(0, 0), second_row=(0, 0)):
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    model[0].weight.data = torch.tensor([first_row, second_row], dtype=torch.float32)
    return model


def read(probe, tasks, step, model, before=None, norm=None):
    bounds = range(0, 10 * len(tasks) + 1, 10)
    pairs = zip(model.named_parameters(), (before or model).parameters(), strict=True)
    update = {name: (new - old).detach() for (name, new), old in pairs}
    moment = ProbeContext(step, 0, bounds, tasks, before or model, update, norm)
    return {(series, place): value for series, place, value in probe.measure(moment)}


def test_loss_and_accuracy_per_class():
    tasks = [task([[1, 0]] * 600 + [[-1, 0]] * 200, [0] * 700 + [1] * 100), task([[0, 1]], [1])]
    model = linear((math.log(3), 0))
    first = (700 * math.log(4 / 3) + 100 * math.log(4)) / 800
    expected = {("task 1", 10): first, ("task 2", 10): math.log(2)}
    assert read(probes.Loss(1), tasks, 10, model) == pytest.approx(expected)
    expected = {("task 1 class 0", 9): 600 / 7, ("task 1 class 1", 9): 100}
    assert read(probes.Classes(1), tasks, 9, model) == pytest.approx(expected)


def test_update_size():
    before, after = (nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)) for _ in range(2))
    nn.utils.vector_to_parameters(torch.ones(4), before.parameters())
    nn.utils.vector_to_parameters(torch.tensor([4.0, -3, 13, 1]), after.parameters())
    found = read(probes.UpdateSize(1), [], 1, after, before, torch.tensor(26.0))
    assert {name: value for (name, _), value in found.items()} == {
        "layer 0": 5,
        "layer 1": 12,
        "all layers": 13,
        "effective step size": 0.5,
    }


def test_angles():
    """Downhill is (1, 0) for the old task and (-1, -1) for the new. The update is (0, -1)."""
    tasks = [task([[2, 0]], [0]), task([[2, 2]], [1])]
    found = read(probes.Angles(1), tasks, 11, linear((0, -1), (0, 1)), linear())
    assert {name: value for (name, _), value in found.items()} == pytest.approx(
        {"old and new": 135, "old and update": 90, "new and update": 45}
    )


def test_sharpness():
    """The Hessian is (diag p - p pᵀ) ⊗ E[x xᵀ], whose top eigenvalue is 2 p (1 - p) · 2."""
    tasks = [task([[2, 0], [0, 1]], [0, 1]), task([[9, 9]], [0])]
    assert read(probes.Sharpness(1), tasks, 15, linear())["old tasks", 15] == pytest.approx(
        1, rel=1e-3
    )
    found = read(probes.Sharpness(1), tasks, 15, linear((math.log(2), 0)))  # p is 0.8 at (2, 0).
    assert found["old tasks", 15] == pytest.approx(0.64, rel=1e-3)


def test_sharpness_on_more_images_than_it_holds_at_once():
    tasks = [task([[2, 0]] * 1500 + [[0, 1]] * 1500, [0] * 1500 + [1] * 1500), task([[9, 9]], [0])]
    found = read(probes.Sharpness(1), tasks, 15, linear((math.log(2), 0)))
    assert found["old tasks", 15] == pytest.approx(0.64, rel=1e-3)
    assert math.isnan(read(probes.Sharpness(1), tasks, 15, linear((math.nan, 0)))["old tasks", 15])


def test_a_path_of_too_many_points_is_refused(call):
    done = call(train.main, *SMALL, "probe=path", "probe.path.points=1e9")
    assert (done.status, "probe.path.points must be at most 10000" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("last", "name", "line"),
    [
        # From (3, -1) to (-1, 3) one image is right up to 3/4 of the way, the other from 1/4 on.
        ((-1, 3), "step 10 to 14", [50, 50, 100, 100, 50, 50]),
        ((-1, -1), "step 10 to 20, never recovered", [50, 50, 50, 50, 0, 0]),
    ],
)
def test_the_path_ends_at_the_recovery_from_the_lowest_point(last, name, line):
    tasks, probe = [task([[1, 0], [0, 1]], [0, 0]), task([[1, 1]], [1])], probes.Path(1, "all", 6)
    final = (9, 9) if last[1] > 0 else last
    for step, row in {10: (3, -1), 11: (5, -1), 12: (-2, -2), 14: last, 20: final}.items():
        found = read(probe, tasks, step, linear(row))
    assert {series for series, _ in found} == {name}
    assert list(found.values()) == line


@pytest.mark.parametrize(
    "settings", ["optimizer=schedulefree", "model._target_=targets.stochastic"]
)
def test_no_probe_changes_the_run(settings):
    shared = settings, "scenario.angles=[0,50]", "+data.size=28", "model.hidden=[8]"
    plain, probed = (small_run(*shared, *more) for more in ([], ["probe=all"]))
    assert plain.record["weights_sha256"] == probed.record["weights_sha256"]
    assert plain.curves.values.tobytes() == probed.curves.values.tobytes()
    assert plain.readings == {} and len(probed.readings) == 6 and all(probed.readings.values())


def test_readings_are_stored_and_a_cut_is_noticed(call, tmp_path):
    assert call(train.main, *SMALL, "probe=[loss,path]", "model.hidden=[8]").status == 0
    table = stability_gap.load_probes(tmp_path)
    assert table.groupby("probe").size().to_dict() == {"loss": 17 + 13 + 9 + 5, "path": 3 * 21}
    (file,) = tmp_path.rglob(store.PROBES)
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(store.UnreadableRun, match=r"probes\.csv"):
        store.read_run(file.parent)


def test_a_probe_may_yield_tensors_and_an_earlier_file_with_them_opens(call, tmp_path):
    own = "+probe.mine._target_=targets.TensorProbe", "+probe.mine.every=8"
    assert call(train.main, *SMALL, *own, "model.hidden=[8]").status == 0
    (file,) = tmp_path.rglob(store.PROBES)
    expected = {"mine": {"half": {0: 0.5, 8: 0.5, 16: 0.5}}}
    assert store.read_run(file.parent).probes == expected
    file.write_text(file.read_text().replace(",0.5", ",tensor(0.5000)"))
    assert store.read_run(file.parent).probes == expected
