import math
from statistics import fmean

import numpy as np
import pytest
from helpers import curves_of
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import uniform_filter1d

from stability_gap.errors import InputError
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import GAP_METRICS, METRICS, VARIANTS, compute_metrics
from stability_gap.reporting.summary import summarise

both_variants = pytest.mark.parametrize("variant", VARIANTS)

# Two tasks of 10 updates.   step 0..9          10  11  12  13  14  15  16  17  18  19  20
DIP = curves_of([50, 60, 70, 80, 85, *[90] * 5, 90, 80, 70, 80, 90, 95, 95, 95, 95, 95, 96],
                                               [20, 40, 60, 70, 80, 82, 84, 86, 88, 89, 92],
                switches=[10])  # fmt: skip


def test_thesis_variant_by_hand():
    # base 90; s = 82, 82, 82, 83, 86, 91, ...; so m = 0, r = 5, x = 1, e = 2.
    expected = {"TBP": 5, "GD": 0, "DS": -8, "RS": 0, "ACC": 92, "FORG": -5, "min-ACC": 70}
    expected |= {"WC-ACC": 89 / 2 + 70 / 2, "WF-10": 10, "WF-100": 10}
    expected |= {"WP-10": (40 + 69) / 2, "WP-100": (45 + 69) / 2}
    # Task 1 sums to 795 and then 885 over ten steps each, and task 2 to 699.
    expected |= {"depth": 20, "rel-depth": 2 / 9, "area": 10 + 20 + 10}
    expected |= {"anytime-ACC": (795 + (885 + 699) / 2) / 20, "old-ACC": 95, "new-ACC": 89}
    assert compute_metrics(DIP, "thesis").overall == pytest.approx(expected)


def test_equations_variant_by_hand():
    # base 90; s(1..) = 76, 80, 83, 86, 91, ...; so the minimum is at 1 and recovery at 5.
    metrics = compute_metrics(DIP)
    expected = {"TBP": 5, "GD": 14, "DS": -14, "RS": 4, "ACC": 94, "FORG": -6, "min-ACC": 70}
    expected |= {"old-ACC": 96, "new-ACC": 92}
    assert {name: metrics.overall[name] for name in expected} == pytest.approx(expected)
    assert metrics.counts == {"windows": 1, "never_recovered": 0}


def test_the_old_tasks_last_update_is_no_part_of_the_gap():
    curves = curves_of([90] * 20 + [70] + [90] * 20, [80] * 21, switches=[20])
    assert compute_metrics(curves).overall["depth"] == (4 * 90 + 70) / 5 - 90
    assert compute_metrics(curves, "thesis").overall["depth"] == 20


def test_the_runs_last_update_counts():
    overall = compute_metrics(curves_of([90] * 40 + [30], [80] * 20 + [50], switches=[20])).overall
    assert (overall["depth"], overall["FORG"], overall["ACC"]) == (60, 60, 40)


def test_thesis_depth_is_raw_at_the_smoothed_minimum():
    window = [90, 90, 88, 84, 80, 84, 88, 90, 90, 90, 90, 90, 90, 90, 90, 90]
    curves = curves_of([90] * 15 + window, [50] * 16, switches=[15])
    gap = compute_metrics(curves, "thesis").windows[1, 2]
    # s[4] = 84.8 and s[9] = 90, the first at the baseline; e = 10 lies past that recovery.
    assert (gap.TBP, gap.GD) == (9, 10)
    assert pytest.approx((-5.2 / 5, 5.2 / 5)) == (gap.DS, gap.RS)


def test_windows_are_averaged_per_task_first():
    first = [90] * 10 + [88] * 10 + [84] * 11  # Gaps of 2 and 4.
    second = [80] * 10 + [71] * 11  # A gap of 9.
    metrics = compute_metrics(curves_of(first, second, [70] * 11, switches=[10, 20]), "thesis")
    assert metrics.overall["GD"] == pytest.approx((3 + 9) / 2)
    assert metrics.overall["TBP"] == 9
    assert metrics.counts == {"windows": 3, "never_recovered": 3}


def test_forgetting_is_from_the_end_of_the_own_phase():
    first = [80] * 11 + [90] * 10 + [85] * 10
    metrics = compute_metrics(curves_of(first, [60] * 21, [70] * 11, switches=[10, 20]))
    assert metrics.overall["FORG"] == (-5 + 0) / 2


def test_windowed_drop_and_rise():
    metrics = compute_metrics(curves_of([90, 50, 90], switches=[]), "equations").overall
    assert metrics["WF-10"] == metrics["WP-10"] == 40
    slope = compute_metrics(curves_of(list(range(100, 49, -1)), switches=[]), "equations").overall
    assert (slope["WF-10"], slope["WF-100"], slope["WP-10"]) == (9, 50, 0)


@both_variants
def test_one_task_has_no_gap(variant):
    curves = curves_of([10, 80, 80], switches=[])
    overall = compute_metrics(curves, variant).overall
    assert overall["ACC"] == overall["WC-ACC"] == 80
    assert all(math.isnan(overall[name]) for name in ("FORG", "min-ACC", *GAP_METRICS))
    assert "One task has no switch" in summarise(curves)


@pytest.mark.parametrize(("variant", "time"), [("thesis", 0), ("equations", 1)])
def test_flat_curve(variant, time):
    metrics = compute_metrics(curves_of([96.1] * 21, [0.3] * 11, switches=[10]), variant)
    assert [metrics.overall[name] for name in ("GD", "DS", "TBP", "FORG")] == [0, 0, time, 0]
    assert math.isnan(metrics.overall["RS"])
    assert metrics.counts["never_recovered"] == 0


def test_rising_curve_has_a_negative_depth():
    curves = curves_of(list(range(50, 71)), [5] * 11, switches=[10])
    equations, thesis = (compute_metrics(curves, variant).overall for variant in VARIANTS)
    assert (thesis["GD"], thesis["TBP"]) == (-3, 0)  # 57 - 60
    assert (equations["GD"], equations["TBP"]) == pytest.approx((-3.8, 1))  # 58 - 61.8


def keep(curves, steps):
    return Curves(curves.steps[steps], curves.values[steps], curves.switches)


@both_variants
def test_evaluation_at_task_ends_gives_accuracy_but_no_gap(variant):
    sparse = keep(DIP, [0, 9, 10, 19, 20])
    overall, dense = (compute_metrics(c, variant).overall for c in (sparse, DIP))
    defined = {name for name in METRICS if not math.isnan(overall[name])}
    assert defined == {"ACC", "old-ACC", "new-ACC", "FORG"}
    assert (overall["ACC"], overall["FORG"]) == (dense["ACC"], dense["FORG"])
    assert "too sparse" in summarise(sparse)


def test_sparse_evaluation_counts_steps_not_rows():
    old = np.interp(np.arange(201), [0, 100, 120, 160, 200], [90, 90, 80, 90, 90])
    steps = sorted({*range(0, 201, 10), 99, 199})
    sparse = keep(curves_of(old, [50] * 101, switches=[100]), steps)
    overall = compute_metrics(sparse, "equations").overall
    assert [overall[name] for name in GAP_METRICS] == pytest.approx([60, 10, -0.5, 0.25])
    assert "up to 10 steps apart" in summarise(sparse)


def test_unknown_variant():
    with pytest.raises(InputError, match="Did you mean 'equations'"):
        compute_metrics(DIP, "equation")


@st.composite
def runs(draw):
    """Accuracies on a coarse grid, so that ties are common."""
    tasks, length = draw(st.integers(2, 4)), draw(st.integers(5, 40))
    stream = np.random.default_rng(draw(st.integers(0, 10**6)))
    levels = draw(st.sampled_from([2, 5, 200]))
    values = [
        40 + stream.integers(0, levels, (tasks - task) * length + 1) / 10 for task in range(tasks)
    ]
    return curves_of(*values, switches=[length * task for task in range(1, tasks)])


def plain_window(before, raw, variant):
    """The protocol, word for word."""
    length, base = len(raw), fmean(before[-5:])
    s = uniform_filter1d(raw, 5, mode="reflect")
    m = next(i for i in range(length) if s[i] <= min(s) + 1e-9)
    r = next((i for i in range(m, length) if s[i] >= base - 1e-9), length - 1)
    x = m + 1
    if variant == "equations":
        e = min(m + x, r)
        return r + 1, base - s[m], (s[m] - base) / x, (s[e] - s[m]) / (e - m) if e > m else None
    e = min(2 * x, length - 1)
    slope = (s[e] - s[m]) / x if e <= r else (s[r] - s[m]) / (r - m) if r > m else None
    return r, base - raw[m], (s[m] - base) / x, slope


def defined_mean(values):
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None


@both_variants
@given(runs())
def test_agrees_with_a_plain_implementation(variant, curves):
    length, shift = curves.switches[0], int(variant == "equations")
    tasks = [curves.task(task)[1][: None if shift else -1] for task in range(curves.tasks)]
    own = length + shift
    per_task = []
    for values in tasks[:-1]:
        starts = range(own, len(values), length)
        windows = [plain_window(values[:i], values[i : i + length], variant) for i in starts]
        per_task.append([defined_mean(column) for column in zip(*windows, strict=True)])
    expected = dict(zip(GAP_METRICS, map(defined_mean, zip(*per_task, strict=True)), strict=True))
    expected["ACC"] = fmean(values[-1] for values in tasks)
    expected["FORG"] = fmean(values[own - 1] - values[-1] for values in tasks[:-1])
    expected["min-ACC"] = fmean(min(values[own:]) for values in tasks[:-1])
    for w in (10, 100):
        expected[f"WF-{w}"] = fmean(
            max(a - v[i : i + w].min() for i, a in enumerate(v)) for v in tasks
        )
        expected[f"WP-{w}"] = fmean(
            max(v[i : i + w].max() - a for i, a in enumerate(v)) for v in tasks
        )
    overall = compute_metrics(curves, variant).overall
    for name, value in expected.items():
        assert overall[name] == pytest.approx(
            math.nan if value is None else value, abs=1e-8, nan_ok=True
        )


@both_variants
@given(runs(), st.floats(-30, 30))
def test_a_shift_moves_the_accuracies_and_nothing_else(variant, curves, shift):
    before = compute_metrics(curves, variant)
    after = compute_metrics(Curves(curves.steps, curves.values + shift, curves.switches), variant)
    for name in set(METRICS) - {"rel-depth"}:
        expected = before.overall[name] + shift * name.endswith("ACC")
        assert after.overall[name] == pytest.approx(expected, abs=1e-8, nan_ok=True)
    assert after.counts == before.counts


@both_variants
@given(runs())
def test_bounds(variant, curves):
    metrics = compute_metrics(curves, variant)
    assert metrics.overall["WC-ACC"] <= metrics.overall["ACC"] + 1e-9
    assert 0 <= metrics.overall["WF-10"] <= metrics.overall["WF-100"]
    for gap in metrics.windows.values():
        assert gap.time_of_minimum <= gap.TBP <= curves.switches[0]
        assert gap.depth + 1e-9 >= gap.GD
        assert 0 <= gap.area <= max(gap.depth, 0) * curves.switches[0] + 1e-9
        assert not gap.RS < 0
