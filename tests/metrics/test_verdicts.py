from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from helpers import ROOT, curves_of
from scipy import signal, stats

from stability_gap.errors import InputError
from stability_gap.evaluation.steps import StepRule
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import VARIANTS, compute_metrics
from stability_gap.metrics.jitter import fit_jitter
from stability_gap.metrics.scores import LOSS, Score
from stability_gap.metrics.verdicts import FALLS, conclude, judge
from stability_gap.runs import store

DENSE, NEAR_SWITCH = StepRule("regular", 1), StepRule("near_switch", 1)
JITTERY = [91, 89] * 10 + [91]
PLAIN = Score("plain", higher_is_better=True)  # It is no count of right answers.


def two_tasks(window, history=(90,) * 21):
    """The switch is at the last step of `history`. The new task is never evaluated."""
    unseen = [np.nan] * (len(window) + 1)
    return curves_of([*history, *window], unseen, switches=[len(history) - 1])


def thinned(curves, rule):
    phases = pairwise(curves.bounds)
    due = [s for a, b in phases for s in range(a, b + 1) if rule.due_tasks(s, a, b, 1)]
    kept = np.isin(curves.steps, due)
    return replace(curves, steps=curves.steps[kept], values=curves.values[kept])


def stored(name):
    return [store.read_run(f).curves for f in store.find_runs([ROOT / "multirun_outputs" / name])]


def test_no_gap_rules_out_nothing_finer_than_one_test_example():
    (verdict,) = judge(two_tasks([95, 95.5] * 10))
    assert (verdict.kind, verdict.depth, verdict.threshold) == ("no gap", -5, 0.5)


def test_a_cluster_and_one_distant_value_are_no_calm_stretch():
    """The curve wanders by 2 points, which the six steps before the switch do not show."""
    steps = np.array([0, 100, *range(195, 281)])
    wave = 80 + np.cos((steps - 200) * 2 * np.pi / 50) + 0.01 * (-1) ** steps
    (verdict,) = judge(Curves(steps, np.c_[wave, wave * np.nan], (200,), PLAIN))
    assert verdict.depth == pytest.approx(2, abs=0.1)
    assert verdict.kind not in FALLS


def test_jitter_is_split_into_noise_and_wander():
    # About the line 2t, the residuals' squares sum to 8, and those of their 7 changes to 8.
    jitter = fit_jitter(np.arange(8), 2 * np.arange(8) + np.array([1, 1, -1, -1, -1, -1, 1, 1.0]))
    assert (jitter.drift, jitter.noise, jitter.wander) == pytest.approx((0, 4 / 7, 8 / 6 - 4 / 7))
    variances = jitter.variance((4, 1), np.array([0, 7]))
    assert variances == pytest.approx([5 / 7 + 2 * 16 / 21, 5 / 7 + 15 * 16 / 21])


@pytest.mark.parametrize(("margin", "is_found"), [(-0.01, False), (0.01, True)])
def test_the_thresholds_by_hand(margin, is_found):
    # Steps 10 to 20 have a variance of (11 - 1/11) / 9, and the baseline is 90.2. Of the window's
    # 4.5%, single values get a third, and the second of 20 steps (4/5 - 4/6) / (1 - 4/24) of that.
    spread = np.sqrt(120 / 99 * (1 + 1 / 5))
    limit = stats.t.isf(0.015 * 0.16, 4) * spread
    curves = two_tasks([90, 90.2 - limit - margin, *[90] * 18], JITTERY)
    (verdict,) = judge(replace(curves, score=PLAIN), tolerance=20)
    # The baseline's median is 91, so a gap may be 0.8 deeper than it seems.
    ruled_out = limit + margin + 0.8 + stats.t.isf(0.05, 9) * spread
    assert verdict.kind == ("recovered" if is_found else "no gap")
    assert verdict.threshold == pytest.approx(limit if is_found else ruled_out, abs=1e-3)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("window", "kind", "depth", "recovery_step", "lasting"),
    [
        ([90] * 20, "no gap", 0, None, 0),
        ([90, 70, *[90] * 18], "recovered", 20, 25, 0),  # Step 22 is smoothed into 23 and 24.
        ([70, 60, 75, *[80] * 17], "partly recovered", 30, None, 10),
        ([85, *[80] * 19], "forgetting", 10, None, 10),
        ([*[90] * 38, 70, 70], "forgetting", 20, None, 20),  # It had no time to recover.
        ([40, *[43] * 19], "forgetting", 50, None, 47),  # 94% of the fall lasts.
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
    assert verdict.lasting == pytest.approx(90.2 - 89.5)


@pytest.mark.parametrize("factor", [1e-9, 0.001, 1e6])
def test_neither_scale_nor_direction_matters(factor):
    curves = two_tasks([70, 60, 75, *[80] * 17], JITTERY)
    error = Score("error", higher_is_better=False)
    (plain,) = judge(replace(curves, score=PLAIN))
    (turned,) = judge(replace(curves, values=factor * (4000 - curves.values), score=error))
    assert turned.kind == plain.kind == "partly recovered"
    for name in ("depth", "threshold", "lasting"):
        assert getattr(turned, name) / factor == pytest.approx(getattr(plain, name), abs=0.005)


def test_a_fall_that_began_before_the_switch_is_not_blamed_on_it_but_a_plunge_is():
    line = 90 - np.arange(61) / 2
    (verdict, _) = judge(two_tasks(line[21:], line[:21]))
    assert (verdict.kind, verdict.steady, verdict.depth) == ("undecided", True, 21)
    line[23] -= 5  # The curve ends lower still.
    assert judge(two_tasks(line[21:], line[:21]))[0].kind in FALLS


@pytest.mark.parametrize("at", [3, 30])
@pytest.mark.parametrize(("rise", "kind"), [(0, "no gap"), (0.2, "recovered")])
def test_a_switch_at_step_0_takes_its_jitter_from_the_window(at, rise, kind):
    loss = 4.14 + 0.001 * (-1) ** np.arange(41)
    loss[at] += rise
    (verdict,) = judge(Curves(np.arange(41), np.column_stack([loss, loss]), (0,), LOSS))
    assert verdict.kind == kind


def test_a_steady_worsening_from_step_0_has_no_known_cause():
    findings = []
    for noise in np.random.default_rng(0).normal(size=(100, 81)):
        loss = 4 + (noise + np.linspace(0, 10, 81)) / 250
        values = np.column_stack([loss, np.full(81, 3)])
        findings.append(conclude(judge(Curves(np.arange(81), values, (0,), LOSS))))
    assert findings.count("worse") >= 95


def test_an_old_skill_that_is_listed_last_gets_a_verdict_if_it_gets_worse():
    steps = np.arange(41)
    german = 3 + np.exp(-steps / 10)
    english = 4.43 - 1.06 * np.exp(-steps / 3)
    worse = judge(Curves(steps, np.column_stack([german, english]), (0,), LOSS))
    assert [(v.task, v.during, v.kind) for v in worse] == [(1, 2, "no gap"), (2, 2, "forgetting")]
    assert (worse[1].lasting, conclude(worse)) == (pytest.approx(1.06, 1e-4), "forgetting")
    learnt = judge(Curves(steps, np.column_stack([german, german]), (0,), LOSS))
    assert [(v.task, v.during) for v in learnt] == [(1, 2)]


@pytest.mark.parametrize("flipped", [slice(176, 177), slice(176, None), slice(0, 10)])
def test_one_example_of_500_is_no_gap(flipped):
    window = np.full(250, 98.0)
    window[flipped] -= 0.2
    assert judge(two_tasks(window, [98] * 251))[0].kind == "no gap"


def test_a_fall_after_the_last_update_counts():
    (verdict,) = judge(two_tasks([20], [90] * 21))
    assert (verdict.kind, verdict.depth) == ("forgetting", 70)
    loss = np.array([3.0] * 40 + [9])
    (verdict,) = judge(Curves(np.arange(41), np.column_stack([loss, loss * 0]), (20,), LOSS))
    assert (verdict.kind, verdict.lasting) == ("forgetting", 6)


@pytest.mark.parametrize("spike", [35, 38, 40])
def test_a_spike_before_the_switch_hides_no_gap(spike):
    values = 90 + np.random.default_rng(0).normal(0, 0.3, 81)
    values[spike] = 20
    values[41:50] -= 30
    assert judge(two_tasks(values[41:], values[:41]))[0].kind == "recovered"


def test_no_gap_must_rule_out_the_tolerance():
    values = 60 + np.random.default_rng(0).normal(0, 5, 201)
    curves = two_tasks(values[101:], values[:101])
    verdict = judge(curves)[0]
    assert (verdict.kind, verdict.tolerance) == ("undecided", 3)
    assert verdict.threshold > verdict.depth + 5
    assert judge(curves, tolerance=verdict.threshold)[0].kind == "no gap"
    assert judge(replace(curves, score=PLAIN))[0].tolerance == pytest.approx(
        values[96:101].mean() / 20
    )


@pytest.mark.parametrize("tolerance", [0, -1, np.nan, np.inf, "3", True])
def test_a_bad_tolerance_is_refused(tolerance):
    with pytest.raises(InputError, match="tolerance must be"):
        judge(two_tasks([90] * 20), tolerance=tolerance)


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


def simulated(draw, tasks, runs):
    """Judge runs of 100 steps a task, whose values are `draw(rng, shape)`."""
    rng = np.random.default_rng(1)
    steps = np.arange(100 * tasks + 1)
    switches = tuple(range(100, 100 * tasks, 100))
    return [judge(Curves(steps, draw(rng, (len(steps), tasks)), switches)) for _ in range(runs)]


def share_with_a_fall(runs):
    return np.mean([any(verdict.kind in FALLS for verdict in run) for run in runs])


def test_normal_jitter_in_ten_tasks_is_no_gap():
    runs = simulated(lambda rng, shape: rng.normal(80, 0.3, shape), tasks=10, runs=60)
    assert share_with_a_fall(runs) <= 0.05
    assert [conclude(run) for run in runs].count("no gap") >= 54


@pytest.mark.parametrize(
    ("draw", "most"),
    [
        (lambda rng, shape: rng.hypergeometric(9950, 50, 2048, shape) / 20.48, 0.05),
        (lambda rng, shape: rng.binomial(200, 0.995, shape) / 2, 0.05),
        (lambda rng, shape: 50 + 0.1 * rng.standard_t(3, shape), 0.15),
    ],
)
def test_counts_and_heavy_tails_are_seldom_a_gap(draw, most):
    assert share_with_a_fall(simulated(draw, tasks=4, runs=200)) <= most


def test_a_gap_of_5_sd_is_found():
    time = (np.arange(401) - 100).clip(min=0)[:, None] / 10
    dip = 1.5 * time * np.exp(1 - time) * [1, 0, 0, 0]
    runs = simulated(lambda rng, shape: rng.normal(80, 0.3, shape) - dip, tasks=4, runs=100)
    assert share_with_a_fall(run[:1] for run in runs) >= 0.8


@pytest.mark.parametrize("rule", [DENSE, StepRule("regular", 5), NEAR_SWITCH])
def test_wander_is_seldom_a_gap(rule):
    shocks = np.random.default_rng(1).normal(size=(100, 701))
    wander = 70 + 0.1 * signal.lfilter([1], [1, -0.9], shocks)[:, 100:]
    runs = [judge(thinned(two_tasks(values[301:], values[:301]), rule)) for values in wander]
    assert share_with_a_fall(runs) <= 0.05


@pytest.mark.parametrize("rule", [DENSE, NEAR_SWITCH])
def test_no_run_of_the_control_has_a_gap(rule):
    findings = [conclude(judge(thinned(curves, rule))) for curves in stored("control")]
    assert findings == ["no gap"] * 25


def test_real_gaps_are_found_with_the_metrics_depth():
    pairs = [
        pair
        for curves in stored("whole_test_set")
        for pair in zip(judge(curves), compute_metrics(curves).windows.values(), strict=True)
    ]
    assert all(verdict.depth == pytest.approx(gap.depth, abs=1e-12) for verdict, gap in pairs)
    assert all((v.depth > v.threshold) == (v.kind in FALLS) for v, _ in pairs)
    assert (
        sum(verdict.kind in FALLS for verdict, _ in pairs) == 141
    )  # As docs/results/reliability.md says.
