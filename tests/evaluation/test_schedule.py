from collections import defaultdict

import numpy as np
import pytest
from helpers import ROOT, config, small, small_run

from stability_gap.config.schema import parse_settings
from stability_gap.evaluation.schedule import EvalSchedule
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import compute_metrics
from stability_gap.reporting.brief import summarise_briefly
from stability_gap.runs import store


def schedule(bounds, sizes, *overrides):
    return EvalSchedule(parse_settings(config(*overrides)).eval, bounds, sizes)


def test_the_last_two_steps_of_each_task_are_always_evaluated():
    assert schedule([0, 1, 2], [9, 9], "eval.every=9").steps.tolist() == [0, 1, 2]
    assert schedule([0, 7, 14], [9, 9], "eval.every=5").steps.tolist() == [0, 5, 6, 7, 10, 13, 14]


def test_near_switch_evaluates_every_fifth_step_of_a_ramp():
    given = "eval.schedule=near_switch", "scenario.angles=[0,50]", "scenario.steps_per_task=300"
    steps = small(*given, "scenario.ramp=200").prepare().schedule.steps
    assert np.diff(steps[(steps >= 300) & (steps <= 540)]).max() == 5


def test_the_images_stay_the_same_by_default():
    default = schedule([0, 5], [10_000])
    assert default.images(0, 0, 0).tolist() == default.images(0, 3, 0).tolist()


def test_images_are_drawn_afresh_without_replacement():
    afresh = schedule([0, 5, 10], [10_000] * 2, "eval.samples=2048", "eval.resample=true")
    places = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)]
    picks = {frozenset(afresh.images(*place)) for place in places}
    assert [len(pick) for pick in picks] == [2048] * 4


def test_a_small_test_set_is_evaluated_whole_at_any_larger_sample():
    for samples in (100, 2047, 2048, 10**6):
        found = schedule([0, 5], [100], f"eval.samples={samples}").images(0, 3, 0)
        assert found.tolist() == list(range(100))


def test_near_switch_is_dense_around_a_switch_and_thins_out():
    steps = schedule([0, 10, 140], [9, 9], "eval.schedule=near_switch").steps
    later = [45, 51, 58, 65, 73, 82, 90, 92, 104, 117]  # Each 12% further, and step 100.
    assert (steps - 10).tolist() == [*range(-10, 41), *later, *range(125, 131)]


@pytest.mark.parametrize("folder", ["whole_test_set", "benchmark"])
def test_near_switch_finds_the_depth_of_the_thesis_with_a_sixth_of_the_evaluations(folder):
    bounds = range(0, 2001, 500)
    steps = schedule(bounds, [10_000] * 4, "eval.schedule=near_switch").steps
    missed = defaultdict(list)
    for run in map(store.read_run, store.find_runs([ROOT / "multirun_outputs" / folder])):
        dense = run.curves
        sparse = Curves(steps, dense.values[steps], dense.switches)
        assert np.isfinite(dense.values).sum() >= 6 * np.isfinite(sparse.values).sum()
        depths = [compute_metrics(curves).overall["depth"] for curves in (dense, sparse)]
        missed[run.config["optimizer"]["name"]].append(depths[0] - depths[1])
    assert len(missed) == 5
    assert all(0 <= np.mean(values) <= 0.15 for values in missed.values())


def test_a_run_on_near_switch_has_the_dense_runs_values_and_weights():
    length = "scenario.steps_per_task=60"
    dense, sparse = small_run(length), small_run(length, "eval.schedule=near_switch")
    assert len(sparse.curves.steps) < len(dense.curves.steps)
    np.testing.assert_array_equal(sparse.curves.values, dense.curves.values[sparse.curves.steps])
    assert sparse.record["weights_sha256"] == dense.record["weights_sha256"]


def test_new_every_thins_out_only_the_task_in_training():
    given = "scenario.angles=[0,50,100]", "scenario.steps_per_task=12"
    dense = small_run(*given).curves
    thin = small_run(*given, "eval.new_every=4").curves
    assert thin.task(0)[0].tolist() == [0, 4, *range(7, 37)]
    assert thin.task(1)[0].tolist() == [12, 16, *range(19, 37)]
    assert thin.task(2)[0].tolist() == [24, 28, *range(31, 37)]
    for task in range(3):
        steps, values = thin.task(task)
        assert values.tolist() == dense.values[steps, task].tolist()
    assert "can miss" not in summarise_briefly(thin)
    for name in ("depth", "ACC", "FORG"):
        assert compute_metrics(thin).overall[name] == compute_metrics(dense).overall[name]


def test_light_thins_out_after_ten_steps():
    steps = schedule([0, 0, 80], [9, 9], "eval.schedule=light").steps
    later = [12, 14, 16, 18, 21, 24, 27, 31, 35, 40, 45, 50, 51, 58, 65, 73]
    assert steps.tolist() == [*range(11), *later, *range(75, 81)]
