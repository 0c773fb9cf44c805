"""Metrics of scores other than accuracy, and of a switch at step 0."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stability_gap import InputError, Score, gap_metrics, noise_floor, verdicts, window_metrics
from stability_gap.metrics.definitions import LEVELS, VARIANTS

# Level at 4 until the switch at step 10, a spike to 4.5, and then level at 4.1.
OLD = [4.0] * 11 + [4.2, 4.5, 4.3] + [4.1] * 17
NEW = [math.nan] * 10 + [6.0] + [5.0] * 20
LOSSES = np.column_stack([OLD, NEW])


def test_a_spike_in_a_loss_is_a_positive_gap():
    found = gap_metrics(LOSSES, [10], score="loss", variant="equations")
    expected = {
        "depth": 0.5,
        "rel-depth": 0.5 / 4,
        "area": 0.1 + 0.4 + 0.2,
        "FORG": 0.1,
        "ACC": (4.1 + 5) / 2,
        "min-ACC": 4.5,
        "WC-ACC": (5 + 4.5) / 2,
        "GD": (4.5 + 4.2 + 4.2 + 4.5 + 4.3) / 5 - 4,  # At time 1, mirrored.
        "anytime-ACC": (10 * 4 + (13 + 17 * 4.1 + 20 * 5) / 2) / 30,
        "WF-10": (0.5 + 0) / 2,
        "WP-10": (0.4 + 1) / 2,
        "never_recovered": 1,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    (window,) = window_metrics(LOSSES, [10], score="loss")
    assert (window["base"], window["lowest"]) == (4, 4.5)


@pytest.mark.parametrize("variant", VARIANTS)
@given(st.lists(st.integers(0, 100), min_size=40, max_size=40), st.sampled_from([1e-12, 1, 1e9]))
def test_an_error_rate_has_the_gap_of_its_accuracy_at_any_scale(variant, values, scale):
    accuracy = np.array(values, float).reshape(20, 2)
    error = Score("error", higher_is_better=False)
    ours = gap_metrics(scale * (100 - accuracy), [8], score=error, variant=variant)
    for name, value in gap_metrics(accuracy, [8], unit="percent", variant=variant).items():
        if name in ("TBP", "windows", "never_recovered"):
            assert ours[name] == value
        elif name != "rel-depth":
            expected = 100 - value if name in LEVELS else value
            assert ours[name] / scale == pytest.approx(expected, abs=1e-7, nan_ok=True), name


def test_a_negative_score_has_a_positive_relative_depth():
    reward = Score("reward", higher_is_better=True)
    assert gap_metrics(-LOSSES, [10], score=reward)["rel-depth"] == pytest.approx(0.125)


@pytest.mark.parametrize("variant", VARIANTS)
def test_at_step_0_the_baseline_is_the_value_before_the_first_update(variant):
    (window,) = window_metrics(LOSSES[10:], [0], score="loss", variant=variant)
    assert [window[key] for key in ("base", "depth", "area")] == pytest.approx([4, 0.5, 0.7])
    found = gap_metrics(LOSSES[10:], [0], score="loss", variant=variant)
    assert found["FORG"] == pytest.approx(0.1)
    first, last = ((4 + 6) / 2, 16) if variant == "thesis" else (0, 17)
    total = first + (13 + 3 * 5) / 2 + last * (4.1 + 5) / 2
    assert found["anytime-ACC"] == pytest.approx(total / 20)


def test_several_tasks_may_lie_in_the_past():
    values = np.column_stack([OLD[10:], np.array(OLD[10:]) * 2, NEW[10:]])
    windows = window_metrics(values, [0, 0], score="loss")
    assert [(w["task"], w["during"], w["depth"]) for w in windows] == [(1, 3, 0.5), (2, 3, 1)]
    assert gap_metrics(values, [0, 0], score="loss")["FORG"] == pytest.approx(0.15)


def test_without_a_value_at_step_0_there_is_no_baseline():
    found = gap_metrics(LOSSES[11:], [0], steps=range(1, 21), score="loss")
    assert math.isnan(found["depth"]) and math.isnan(found["FORG"])


def test_a_switch_at_step_0_has_a_noise_floor():
    floor = noise_floor(np.full((101, 3), 90.0), [0, 0], samples=900, variant="equations")
    assert floor["depth_floor"] == pytest.approx(2.5, abs=0.15)  # The least of 100 normals, SD 1.


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: gap_metrics(LOSSES, [10], score="los"), "Did you mean 'loss'"),
        (lambda: gap_metrics(LOSSES, [10], score=min), "direction"),
        (lambda: gap_metrics(LOSSES, [10]), 'score="loss"'),
        (lambda: gap_metrics(LOSSES, [10], score="loss", unit="percent"), "vouches"),
        (lambda: gap_metrics(LOSSES * np.inf, [10], score="loss"), "infinite"),
        (lambda: gap_metrics(np.ones((9, 3)), [4, 0], score="loss"), "do not increase"),
        (lambda: noise_floor(LOSSES, [10], samples=9, score="loss"), "spread"),
        (lambda: Score("a\nb", higher_is_better=True), "one line"),
        (lambda: Score(" ", higher_is_better=True), "needs a name"),
        (lambda: Score("a", higher_is_better="no"), "true or false"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(InputError, match=cause):
        call()


@pytest.mark.parametrize("rise", [np.exp(-(((np.arange(81) - 40) / 5) ** 2)), np.arange(81) > 55])
def test_a_late_rise_after_a_switch_at_step_0_never_passes_for_jitter(rise):
    noise = np.random.default_rng(0).normal(4, 0.002, (81, 2))
    assert verdicts(noise, [0], score="loss")[0]["kind"] == "no gap"
    (verdict,) = verdicts(noise + np.outer(rise, [1, 0]), [0], score="loss")
    assert verdict["kind"] == "undecided"
    assert "rose by 1.00" in verdict["text"]


@pytest.mark.parametrize("function", [gap_metrics, window_metrics])
@pytest.mark.parametrize(("rows", "switch"), [([10, 12], 0), ([9, 10, 12], 1)])
def test_a_row_per_task_needs_the_equations_variant(function, rows, switch):
    with pytest.raises(InputError, match="a whole task early"):
        function(LOSSES[rows], [switch], score="loss", variant="thesis")
    assert gap_metrics(LOSSES[rows], [switch], score="loss")["FORG"] == 0.5


def test_two_steps_after_a_switch_at_step_0_are_no_row_per_task():
    metrics = gap_metrics(LOSSES[10:13], [0], score="loss", variant="thesis")
    assert metrics["depth"] == pytest.approx(0.2)
