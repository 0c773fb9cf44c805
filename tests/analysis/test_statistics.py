import json
import math

import numpy as np
import pytest
from helpers import experiment, fake_run, trained
from scipy import stats

import stability_gap
from stability_gap import InputError, aggregate, bootstrap_interval, compare, gap_metrics
from stability_gap.analysis.statistics import holm, median_recovery, p_value, symmetric_interval
from stability_gap.metrics.noise import FLOORED, Sampling, measure_curves


def flat(level, steps=2000, tasks=4):
    return np.full((steps + 1, tasks), float(level)), list(range(0, steps, steps // tasks))[1:]


def test_the_floor_of_the_thesis_protocol():
    """An independent simulation of a frozen model at 96% gave 0.5, 258 and 94.7."""
    floor = stability_gap.noise_floor(*flat(96), samples=2048, test_size=10_000)
    assert floor["GD_floor"] == pytest.approx(0.5, abs=0.06)
    assert floor["TBP_floor"] == pytest.approx(258, abs=15)
    assert floor["min-ACC_floor"] == pytest.approx(94.7, abs=0.06)
    # An evaluation has a deviation of 0.386, and the least of 500 normal values is -3.04.
    assert floor["depth_floor"] == pytest.approx(3.04 * 0.386, abs=0.07)


@pytest.mark.parametrize(
    ("level", "samples", "size", "every", "variant"),
    [(90, 200, 1000, 1, "thesis"), (99, 100, None, 1, "equations"), (55, 900, 1000, 7, "thesis")],
)
def test_the_floor_is_what_frozen_models_show(level, samples, size, every, variant):
    rng = np.random.default_rng(1)
    right, steps = np.arange(1000) < 10 * level, np.arange(0, 141, every)
    timing = {"switches": [35, 98], "steps": steps, "variant": variant}
    shown = []
    for _ in range(150):
        picks = [rng.choice(right, samples, size is None) for _ in range(2 * len(steps))]
        accuracy = 100 * np.mean(picks, axis=1).reshape(-1, 2)
        shown.append(gap_metrics(accuracy[:, [0, 1, 1]], **timing))
    truth = np.full((len(steps), 3), level)
    floor = stability_gap.noise_floor(truth, samples=samples, test_size=size, **timing)
    for metric in FLOORED:
        values = [run[metric] for run in shown]
        assert abs(np.mean(values) - floor[f"{metric}_floor"]) < 4 * stats.sem(values)


@pytest.mark.parametrize("fixed", ["eval.resample=false", "eval.samples=all"])
def test_a_frozen_network_on_fixed_images_has_no_gap(fixed):
    curves = trained(experiment("optimizer.lr=0", fixed)).curves
    metrics = measure_curves(curves, [Sampling(1, 1)] * 2, "thesis")
    assert [metrics.overall[m] for m in FLOORED] == [0, curves.values[0, 0], 0, 0]
    assert list(metrics.floor.values()) == pytest.approx([0, curves.values[0, 0], 0, 0])


def test_the_control_trains_on_no_new_data():
    whole = ("eval.samples=all", "eval.engine=reference")
    control = trained(experiment("scenario.control=true", *whole)).curves
    unrotated = trained(experiment("scenario.angles=[0,0]", *whole)).curves
    np.testing.assert_array_equal(control.values, unrotated.values)


def test_the_aggregator_shows_the_floor(call, tmp_path):
    fake_run(tmp_path, overrides=["eval.samples=2048", "eval.resample=true"])
    assert "GD floor" in call(aggregate.main, ".").out
    assert "floor" not in call(aggregate.main, ".", "--format", "latex").out
    assert "GD floor" in call(aggregate.main, ".", "--format", "latex", "--noise-floor").out
    spread = math.sqrt(90 * 10 / 2048 * 7952 / 9999)  # The least of ten normal values is -1.54.
    floor = stability_gap.load_summary(tmp_path)["min-ACC_floor"][0]
    assert floor == pytest.approx(90 - 1.54 * spread, abs=0.05)


def test_arrays_with_tasks_of_unequal_length():
    old = [50] * 3 + [90] * 7 + [90, 80, 80, 80, 80, 80, 80] + [90] * 14
    accuracy = np.array([old, [np.nan] * 10 + [70] * 21]).T
    metrics = gap_metrics(accuracy, [10], variant="thesis")
    assert [metrics[key] for key in ("GD", "TBP", "DS", "ACC")] == [10, 9, -2.5, 80]
    assert stability_gap.window_metrics(accuracy, [10], variant="thesis")[0]["time_of_minimum"] == 3


@pytest.mark.parametrize(
    ("accuracy", "switches", "steps", "cause"),
    [
        (np.full((9, 2), 0.9), [4], None, "fractions"),
        (np.full((2, 9), 90), [4], None, "shape"),
        (np.full((9, 2), 90), [9], None, "switches"),
        (np.full((3, 2), 90), [1], [0, 2, 1], "increase"),
        (np.full((3, 2), 90), [1.5], None, "whole"),
        (np.full((3, 2), 190), [1], None, "outside"),
    ],
)
def test_bad_arrays(accuracy, switches, steps, cause):
    with pytest.raises(InputError, match=cause):
        gap_metrics(accuracy, switches, steps=steps)


@pytest.mark.parametrize(
    ("law", "runs", "least"),
    [
        (stats.norm(), 5, 0.93),
        (stats.norm(), 10, 0.93),
        (stats.gamma(2), 10, 0.92),
        (stats.gamma(2), 3, 0.93),
        (stats.gamma(2), 5, 0.93),
    ],
)
def test_intervals_cover_the_mean(law, runs, least):
    """With 600 trials, a coverage of 95% has a standard error of 0.9 points."""
    found = [bootstrap_interval(row) for row in law.rvs((600, runs), random_state=0)]
    assert least <= np.mean([i.low <= law.mean() <= i.high for i in found]) <= 0.985


def test_intervals_of_few_or_tied_values():
    assert bootstrap_interval([1, 3, np.nan]) == pytest.approx((2, -10.706, 14.706, 2), abs=1e-3)
    np.testing.assert_equal(tuple(bootstrap_interval([4] * 6)), (4, np.nan, np.nan, 6))
    assert math.isnan(bootstrap_interval([0.3, 0.1 + 0.2, 0.3]).low)
    assert bootstrap_interval([0] * 9 + [10]) == pytest.approx((1, -1.262, 3.262, 10), abs=1e-3)
    assert math.isnan(bootstrap_interval([1]).low)


def test_a_skewed_sample_gets_room_on_its_long_side():
    """The mean is 4, the standard error 1.5811 and t 2.7764. Willink's a is 1.6971 / 6√5."""
    a = 0.12649
    high = 4 - 1.5811 * (np.cbrt(1 + 6 * a * (-2.7764 - a)) - 1) / (2 * a)
    assert bootstrap_interval([1, 2, 3, 4, 10]) == pytest.approx((4, -0.39, high, 5), abs=0.01)
    assert bootstrap_interval([-1, -2, -3, -4, -10])[1:3] == pytest.approx((-high, 0.39), abs=0.01)


def test_no_difference_is_significant_while_its_interval_holds_zero():
    samples = stats.lognorm(1.5).rvs((60, 10), random_state=0) - 0.2
    holds = np.array([symmetric_interval(sample).low <= 0 for sample in samples])
    assert (stats.ttest_1samp(samples[holds], 0, axis=1).pvalue < 0.05).any()
    assert min(map(p_value, samples[holds])) >= 0.05


def test_equal_differences_get_the_sign_test():
    assert [p_value(sample) for sample in ([3] * 6, [3] * 2, [0] * 6)] == [1 / 32, 1 / 2, 1]


def test_holm_by_hand():
    adjusted = holm([0.01, 0.04, np.nan, 0.03, 0.005])
    np.testing.assert_allclose(adjusted, [0.03, 0.06, np.nan, 0.06, 0.02])


def test_holm_keeps_false_findings_rare():
    rng, plain, corrected = np.random.default_rng(0), [], []
    for _ in range(300):
        runs = rng.normal(size=(4, 5)) + 3 * rng.normal(size=5)  # Seeds differ, settings not.
        p = [p_value(runs[a] - runs[b]) for a in range(4) for b in range(a)]
        plain.append(min(p) < 0.05)
        corrected.append(holm(p).min() < 0.05)
    assert np.mean(corrected) < 0.075 < 0.15 < np.mean(plain)


def test_recovery_is_censored():
    # Survival is 4/5 after 10, and with the window of 15 gone, 8/15 after 20 and 4/15 after 30.
    assert median_recovery([10, 15, 20, 30, 99], [True, False, True, True, False]) == 30
    assert median_recovery([10, 99, 99], [True, False, False]) == math.inf
    rng = np.random.default_rng(0)
    times, ends = rng.exponential(100, 4000), rng.choice([40, 200], 4000)
    seen = np.minimum(times, ends)
    assert median_recovery(seen, times <= ends) == pytest.approx(100 * math.log(2), rel=0.08)
    assert np.median(seen) == 40


@pytest.fixture
def three(tmp_path):
    finals = {"sgd": [80, 85, 90, 95], "adam": [81, 87, 93, 99], "nag": [80, 86, 89]}
    for name, values in finals.items():
        for seed, final in enumerate(values):
            fake_run(tmp_path, final, overrides=[f"optimizer={name}"], seed=seed)
    return finals


def test_comparisons_pair_by_seed(call, three):
    done = call(
        compare.main, ".", "--metrics", "ACC", "--baseline", "optimizer=sgd", "--format=json"
    )
    adam, nag = json.loads(done.out)["differences"]
    p = stats.ttest_rel(three["adam"], three["sgd"]).pvalue
    assert [adam[key] for key in ("n", "difference", "p", "p_holm")] == pytest.approx(
        [4, 2.5, p, 2 * p]
    )
    assert adam["high"] == pytest.approx(2.5 + 3.182 * math.sqrt(5 / 12), abs=1e-3)
    assert p < 0.05 and not adam["significant"]
    assert (nag["n"], nag["difference"]) == (3, 0)
    assert "only the shared ones" in done.err


def test_comparisons_in_every_form(call, three, tmp_path):
    for form in ("text", "markdown", "latex"):
        assert "2.50" in call(compare.main, ".", "--format", form).out
    assert len(call(compare.main, ".", "--format", "csv").out.splitlines()) == 1 + 5 * 3
    with pytest.warns(stability_gap.RunWarning):
        table = stability_gap.compare_runs(tmp_path, metrics=["ACC"], baseline={"optimizer": "nag"})
    assert table["difference"].tolist() == [2, 0]
    assert "not 2" in call(compare.main, ".", "--baseline", "optimizer=sgd,nag").err
