from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from helpers import ROOT, curves_of
from scipy import signal, stats

from stability_gap.evaluation.steps import StepRule
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import VARIANTS, compute_metrics
from stability_gap.metrics.jitter import fit_jitter, student_quantile
from stability_gap.metrics.scores import LOSS, Score
from stability_gap.metrics.verdicts import FALLS, judge
from stability_gap.runs import store

DENSE, NEAR_SWITCH = StepRule("regular", 1), StepRule("near_switch", 1)
JITTERY = [91, 89] * 10 + [91]


def two_tasks(window, history=(90,) * 21):
    """The switch is at the last step of `history`. The new task is never evaluated."""
    unseen = [np.nan] * (len(window) + 1)
    return curves_of([*history, *window], unseen, switches=[len(history) - 1])


def thinned(curves, rule):
    phases = pairwise(curves.bounds)
    due = [s for a, b in phases for s in range(a, b + 1) if rule.is_due(s, a, b)]
    kept = np.isin(curves.steps, due)
    return replace(curves, steps=curves.steps[kept], values=curves.values[kept])


def stored(name):
    return [store.read_run(f).curves for f in store.find_runs([ROOT / "multirun_outputs" / name])]


@pytest.mark.parametrize("freedom", [4, 10, 250])
@pytest.mark.parametrize("chance", [0.05, 1e-3, 1e-4])
def test_the_quantile_is_students_or_a_little_higher(chance, freedom):
    ratio = student_quantile(chance, freedom) / stats.t.isf(chance, freedom)
    assert 0.995 < ratio < (1.07 if freedom == 4 else 1.02)  # As docs/verdicts.md says.


def test_jitter_is_split_into_noise_and_wander():
    # About the line 2t, the residuals' squares sum to 8, and those of their 7 changes to 8.
    jitter = fit_jitter(np.arange(8), 2 * np.arange(8) + np.array([1, 1, -1, -1, -1, -1, 1, 1.0]))
    assert (jitter.slope, jitter.noise, jitter.wander) == pytest.approx((2, 4 / 7, 8 / 6 - 4 / 7))
    spreads = jitter.limit(0.05, (4, 1), np.array([0, 7])) / student_quantile(0.05, 6)
    assert spreads**2 == pytest.approx([5 / 7 + 2 * 16 / 21, 5 / 7 + 15 * 16 / 21])


@pytest.mark.parametrize(("lowest", "kind"), [(85.5, "no gap"), (85.2, "recovered")])
def test_the_threshold_by_hand(lowest, kind):
    # Steps 10 to 20 have a variance of (11 - 1/11) / 9, and the baseline is 89.8.
    # Student's t with 9 degrees of freedom exceeds 3.690 with a chance of 0.05 / 20.
    (verdict,) = judge(two_tasks([90, lowest, *[90] * 18], JITTERY))
    assert verdict.threshold == pytest.approx(3.690 * np.sqrt(120 / 99 * (1 + 1 / 5)), 0.005)
    assert (verdict.kind, verdict.depth) == (kind, pytest.approx(89.8 - lowest))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("window", "kind", "depth", "recovery_step", "lasting"),
    [
        ([90] * 20, "no gap", 0, None, 0),
        ([90, 70, *[90] * 18], "recovered", 20, 25, 0),  # Step 22 is smoothed into 23 and 24.
        ([70, 60, 75, *[80] * 17], "partly recovered", 30, None, 10),
        ([85, *[80] * 19], "forgetting", 10, None, 10),
        ([*[90] * 38, 70, 70], "forgetting", 20, None, 20),  # It had no time to recover.
    ],
)
def test_the_kinds(variant, window, kind, depth, recovery_step, lasting):
    (verdict,) = judge(two_tasks(window), variant)
    assert (verdict.task, verdict.during, verdict.switch, verdict.kind) == (1, 2, 20, kind)
    assert (verdict.depth, verdict.lasting) == (depth, lasting)
    assert verdict.recovery_step == recovery_step


def test_a_curve_that_ends_within_jitter_has_recovered_though_tbp_says_never():
    curves = two_tasks([70, *[89.5] * 19], JITTERY)
    (verdict,) = judge(curves)
    assert not compute_metrics(curves).windows[1, 2].recovered
    assert (verdict.kind, verdict.recovery_step) == ("recovered", 24)
    assert verdict.lasting == pytest.approx(0.3)


@pytest.mark.parametrize("factor", [1e-9, 0.001, 1e6])
def test_neither_scale_nor_direction_matters(factor):
    curves = two_tasks([70, 60, 75, *[80] * 17], JITTERY)
    error = Score("error", higher_is_better=False)
    (plain,) = judge(curves)
    (turned,) = judge(replace(curves, values=factor * (4000 - curves.values), score=error))
    assert turned.kind == plain.kind == "partly recovered"
    for name in ("depth", "threshold", "lasting"):
        assert getattr(turned, name) / factor == pytest.approx(getattr(plain, name), 1e-3)


def test_a_fall_that_began_before_the_switch_is_no_gap_but_a_plunge_on_it_is():
    line = 90 - np.arange(61) / 2
    assert judge(two_tasks(line[21:], line[:21]))[0].kind == "no gap"
    line[23] -= 5  # The curve ends lower still.
    assert judge(two_tasks(line[21:], line[:21]))[0].kind in FALLS


@pytest.mark.parametrize("at", [3, 30])
@pytest.mark.parametrize(("rise", "kind"), [(0, "no gap"), (0.02, "recovered")])
def test_a_switch_at_step_0_takes_its_jitter_from_the_window(at, rise, kind):
    loss = 4.14 + 0.001 * (-1) ** np.arange(41)
    loss[at] += rise
    (verdict,) = judge(Curves(np.arange(41), np.column_stack([loss, loss]), (0,), LOSS))
    assert verdict.kind == kind


def test_too_few_evaluations():
    flat, dip = two_tasks([90] * 100, [90] * 101), two_tasks([80] * 30 + [90] * 70, [90] * 101)
    kinds = [
        [judge(thinned(curves, StepRule("regular", every)))[0].kind for every in (5, 10, 50, 100)]
        for curves in (flat, dip)
    ]
    assert kinds[0] == ["no gap", "too few", "too few", "too few"]
    assert kinds[1] == ["recovered", "recovered", "too few", "too few"]
    assert judge(two_tasks([70, 90, 90, 90], [90] * 5))[0].kind == "too few"


@pytest.mark.parametrize("rule", [DENSE, NEAR_SWITCH])
@pytest.mark.parametrize("first_nan", [121, 130, 194, 199])
def test_values_that_break_off_get_no_verdict(rule, first_nan):
    curves = two_tasks([90] * 80, [90] * 121)
    curves.values[first_nan:] = np.nan
    assert judge(thinned(curves, rule))[0].kind == "broken"


def test_a_logs_empty_last_row_and_skipped_rows_are_no_break():
    curves = two_tasks([90] * 40, [90] * 41)
    curves.values[-1] = np.nan
    assert judge(curves)[0].kind == "no gap"
    curves.values[1::2] = np.nan
    assert judge(curves)[0].kind == "no gap"


def test_a_divergence_spoils_its_window_and_the_later_ones():
    curves = curves_of([90] * 61, [90] * 41, [90] * 21, switches=[20, 40])
    assert [v.kind for v in judge(curves, diverged_at=45)] == ["no gap", "broken", "broken"]


@pytest.mark.parametrize("rule", [DENSE, StepRule("regular", 5), NEAR_SWITCH])
@pytest.mark.parametrize(("phi", "drift"), [(0, 0), (0.9, 0), (0, 0.05)])
def test_simulated_jitter_is_seldom_a_gap(rule, phi, drift):
    shocks = np.random.default_rng(1).normal(size=(100, 301))
    noise = signal.lfilter([1], [1, -phi], shocks)[:, 100:] - drift * np.arange(201)
    kinds = [judge(thinned(two_tasks(a[121:], a[:121]), rule))[0].kind for a in 70 + noise]
    assert kinds.count("no gap") >= 90


@pytest.mark.parametrize("rule", [DENSE, NEAR_SWITCH])
def test_at_most_one_control_window_in_ten_is_a_gap(rule):
    kinds = [v.kind for curves in stored("control") for v in judge(thinned(curves, rule))]
    assert len(kinds) == 150
    assert kinds.count("no gap") >= 135


def test_real_gaps_are_found_with_the_metrics_depth():
    pairs = [
        pair
        for curves in stored("whole_test_set")
        for pair in zip(judge(curves), compute_metrics(curves).windows.values(), strict=True)
    ]
    assert all(verdict.depth == gap.depth for verdict, gap in pairs)
    assert all((v.depth > v.threshold) == (v.kind in FALLS) for v, _ in pairs)
    assert sum(verdict.kind in FALLS for verdict, _ in pairs) == 145  # As docs/verdicts.md says.
