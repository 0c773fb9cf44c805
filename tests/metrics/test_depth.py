"""depth, rel-depth, area and anytime-ACC."""

import math
from statistics import fmean

import numpy as np
import pytest
from helpers import ROOT, curves_of
from hypothesis import given
from hypothesis import strategies as st

from stability_gap import gap_metrics, window_metrics
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import VARIANTS, compute_metrics
from stability_gap.metrics.noise import Sampling, measure_curves
from stability_gap.reporting.summary import summarise
from stability_gap.runs import store

both_variants = pytest.mark.parametrize("variant", VARIANTS)
STORED = ROOT / "multirun_outputs"


def two_tasks(window):
    """The old task is at 90 up to and at the switch, step 20, and then follows `window`."""
    return curves_of([90] * 21 + window, [50] * (len(window) + 1), switches=[20])


def test_depth_sees_a_plunge_that_gd_misses():
    # Smoothed, the plunge is shallower than the later dip of 6 points.
    curves = two_tasks([90, 90, 73, *[90] * 7, *[84] * 5, *[90] * 15])
    overall = compute_metrics(curves).overall
    assert [overall[m] for m in ("GD", "depth", "area")] == [6, 17, 17 + 5 * 6]
    assert overall["rel-depth"] == pytest.approx(17 / 90)
    assert "Task 1 during task 2 drops by 17.00 points, where GD is 6.00" in summarise(curves)
    assert "misses" not in summarise(two_tasks([*[84] * 5, *[90] * 25]))
    assert "misses" not in summarise(two_tasks([91, *[99] * 29]))  # It never drops.


def test_sampling_noise_is_no_missed_plunge():
    sampling, rng = Sampling(100, None), np.random.default_rng(3)
    curves = curves_of(*(sampling.draw(90, (n,), rng) for n in (401, 201)), switches=[200])
    assert compute_metrics(curves, "equations").missed_plunges
    assert not measure_curves(curves, [sampling] * 2, "equations").missed_plunges


@both_variants
def test_area_tells_the_dip_from_lasting_forgetting(variant):
    forgets, dips = two_tasks([80] * 20), two_tasks([70, 60, 75, *[80] * 17])
    one, other = (compute_metrics(curves, variant).overall for curves in (forgets, dips))
    assert one["TBP"] == other["TBP"]
    assert (one["area"], other["area"]) == (0, 10 + 20 + 5)
    assert "TBP is at its ceiling" in summarise(dips)


def test_area_is_linear_between_evaluations_however_far_apart():
    steps = np.array([0, 5, 10, 11, 13, 19, 20]) * 10**10
    accuracy = np.column_stack([[50, 90, 90, 80, 90, 90, 90], [60] * 7])
    found = gap_metrics(accuracy, [10**11], steps=steps, variant="equations")
    assert found["area"] == pytest.approx(10 * 3e10 / 2)
    assert found["anytime-ACC"] == pytest.approx((80 + (88.5 + 60) / 2) / 2)


def test_the_next_plunge_does_not_leak_into_a_window():
    steps = [0, 4, 8, 12, 16, 24, 28, 30]
    accuracy = np.column_stack([[90, 90, 90, 90, 90, 10, 90, 90], [70] * 8, [70] * 8])
    assert window_metrics(accuracy, [10, 20], steps=steps)[0]["area"] == 0


def test_what_was_not_evaluated_is_undefined():
    def undefined(first, second):
        found = gap_metrics(np.column_stack([first, second]), [20])
        return {m for m in ("depth", "area", "anytime-ACC") if math.isnan(found[m])}

    whole = [80.0] * 41
    assert undefined(whole, whole) == set()
    assert undefined(whole, [np.nan] * 41) == {"anytime-ACC"}
    assert undefined([np.nan] * 15 + whole[15:], whole) == {"anytime-ACC"}
    assert undefined(whole[:30] + [np.nan] * 11, whole) == {"area", "anytime-ACC"}


def test_a_baseline_of_zero_has_no_relative_depth():
    first = [80] * 10 + [0] * 21
    metrics = compute_metrics(curves_of(first, [60] * 21, [70] * 11, switches=[10, 20]))
    assert metrics.overall["rel-depth"] == (1 + 0) / 2
    assert math.isnan(metrics.windows[1, 3].rel_depth)


@both_variants
@given(st.integers(0, 10**6), st.sampled_from([1, 0.5, 0.2]))
def test_agrees_with_a_sum_over_every_step(variant, seed, density):
    rng, shift = np.random.default_rng(seed), int(variant == "equations")
    bounds = np.cumsum([0, *rng.integers(6, 40, 3)])
    some = np.flatnonzero(rng.random(bounds[-1]) < density)
    steps = np.unique([*some, *bounds, *bounds[:-1] + 2])
    accuracy = rng.uniform(40, 60, (len(steps), 3))
    dense = [np.interp(np.arange(bounds[-1] + 1), steps, column) for column in accuracy.T]
    phases = [np.arange(bounds[p], bounds[p + 1]) + shift for p in range(3)]

    def window(task, phase):
        first, values = phases[phase][0], accuracy[:, task]
        before = values[(steps < first) & (steps >= first - 5)]
        base = before.mean() if len(before) else values[steps < first][-1]
        own = dense[task][phases[phase]]
        level = min(base, own[-math.ceil(len(own) / 10) :].mean())
        depth = base - values[np.isin(steps, phases[phase])].min()
        return np.array([depth, depth / base, np.maximum(level - own, 0).sum()])

    expected = ((window(0, 1) + window(0, 2)) / 2 + window(1, 2)) / 2
    anytime = fmean(fmean(d[s] for d in dense[: p + 1]) for p in range(3) for s in phases[p])
    overall = compute_metrics(Curves(steps, accuracy, tuple(bounds[1:-1])), variant).overall
    found = [overall[m] for m in ("depth", "rel-depth", "area", "anytime-ACC")]
    assert found == pytest.approx([*expected, anytime], abs=1e-8)


def test_the_metrics_of_one_task():
    first = [90] * 11 + [88] * 10 + [84] * 10
    curves = curves_of(first, [80] * 11 + [71] * 10, [70] * 11, switches=[10, 20])
    one, two = (compute_metrics(curves, tasks=[task]).overall for task in (1, 2))
    assert [one[m] for m in ("depth", "ACC", "FORG")] == [3, 84, 6]
    assert [two[m] for m in ("depth", "ACC", "anytime-ACC")] == [9, 71, 75.5]
    assert math.isnan(one["WC-ACC"])


def test_depth_comes_first():
    assert next(iter(gap_metrics(two_tasks([80] * 20).values, [20]))) == "depth"


def test_a_summary_explains_wf_after_the_gap():
    text = summarise(two_tasks([80] * 20))
    assert text.index("depth") < text.index("during task 2") < text.index("WF-10")
    assert "not the gap" in text


@pytest.mark.parametrize(
    ("name", "real", "control"),
    [
        ("sgd", 5.21, 0.10),
        ("nag", 3.96, 0.07),
        ("adagrad", 2.20, 0.09),
        ("rmsprop", 2.08, 1.03),
        ("adam", 4.42, 0.31),
    ],
)
def test_the_stored_depths_are_those_of_an_independent_calculation(name, real, control):
    for experiment, expected in (("whole_test_set", real), ("control", control)):
        runs = map(store.read_run, (STORED / experiment).glob(f"{name}_*"))
        depths = [compute_metrics(run.curves, "equations").overall["depth"] for run in runs]
        assert fmean(depths) == pytest.approx(expected, abs=0.005)
