import numpy as np
import pytest
from scipy import stats

from stability_gap.diagnosis import rule
from stability_gap.diagnosis.rule import ArmCurves


def curves(old, new):
    return ArmCurves(np.array([old], float), np.array([new], float))


def share(mean, margin=0.05):
    return {"mean": mean, "low": mean - margin, "high": mean + margin}


def test_an_interval_is_students():
    values = np.array([4.0, 5.5, 7.0, 4.5, 6.0])
    found = rule.estimate(values)
    wanted = stats.ttest_1samp(values, 0).confidence_interval()
    assert (found["mean"], found["low"], found["high"]) == pytest.approx((5.4, *wanted))


def test_a_share_is_paired_so_orders_of_unlike_depth_do_not_widen_it():
    wholes = np.array([2.0, 10.0, 40.0])
    assert rule.share_of(0.6 * wholes, wholes) == pytest.approx(share(0.6, 0))
    assert rule.share_of(1.5 * wholes, wholes) == share(1, 0)


def test_an_arm_that_only_goes_down_the_same_path_more_slowly_removes_nothing():
    gains = np.minimum(10 * np.arange(21), 100)
    plain = curves(90 - gains / 5, gains)
    slow = curves(90 - np.minimum(gains, 60) / 5, np.minimum(gains, 60))
    assert plain.depths - slow.depths == [8]
    # The slow arm ends at 60. With the margin of 10, the plain arm counts until its gain is 80.
    assert rule.removed_depths(plain, slow, tolerance=3) == [16 - 12]
    assert rule.removed_depths(slow, plain, tolerance=3) == [12 - 14]


def test_an_arm_that_learns_nothing_gets_no_share_unless_there_is_nothing_to_learn():
    frozen = curves([90] * 7, [10] * 7)
    dip = [90, 60, 80, 90, 90, 90, 90]
    assert rule.removed_depths(curves(dip, [10, 5, 80, 80, 80, 80, 80]), frozen, 3) is None
    assert rule.removed_depths(curves(dip, [10] * 7), frozen, 3) == [30]


def test_a_score_that_is_not_finite_is_the_deepest_drop():
    assert curves([-2, -3, np.nan], [-5, -4, np.nan]).depths == [100 * 5]


@pytest.mark.parametrize(
    ("gaps", "answer"),
    [
        ([4, 5, 6], "yes"),
        ([4, 5, 6, 4, 900], "yes"),
        ([0.5, 0.6, 0.7], "no"),
        ([-1, 0, 1, 0, 0], "no"),
        ([-2, 1, 8], "unclear"),
    ],
)
def test_a_gap_must_be_clear_and_large_enough(gaps, answer):
    assert rule.has_gap(np.array(gaps, float), tolerance=3) == answer


@pytest.mark.parametrize(
    ("size", "flipped", "answer"), [(50, 1, "no"), (50, 2, "yes"), (25, 1, "unclear")]
)
def test_one_test_example_that_flips_in_every_order_is_no_gap(size, flipped, answer):
    assert rule.has_gap(np.full(5, flipped * 100 / size), 3, example=100 / size) == answer


@pytest.mark.parametrize(
    ("shares", "cause"),
    [
        ({"ladder_3": share(0.9), "more_old": share(0.1)}, "overshoot"),
        ({"ladder_3": share(0.9), "no_momentum": share(0.6)}, "momentum"),
        ({"ladder_3": share(0.9), "refreshed": None}, "overshoot"),
        ({"refreshed": share(0.9), "restart_only": share(0.6), "no_restart": None}, "restart"),
        ({"ladder_3": share(0.9), "refreshed": share(0.6, 0.5)}, "undecided"),
        ({"ladder_3": share(0.9), "refreshed": share(0.4, 0.5)}, "undecided"),
        ({"ladder_3": share(0.9), "no_momentum": share(-5, 9)}, "overshoot"),
        ({"rate_0": share(0.8), "old_statistics": share(0.9)}, "batch_norm"),
        ({"rate_0": share(0), "old_statistics": share(0.9), "ladder_3": share(0.7)}, "overshoot"),
        ({"rate_0": share(0), "old_statistics": share(0.9), "ladder_10": share(0)}, "undecided"),
        ({"ladder_3": share(0.6), "old_head": share(0.9)}, "overshoot"),
        ({"ladder_10": share(0.3), "old_head": share(0.9)}, "head"),
        ({"ladder_3": share(0.1), "ladder_10": share(0.2), "old_head": share(0.3)}, "path"),
    ],
)
def test_the_cause_follows_the_stated_order(shares, cause):
    assert rule.name_cause(shares, follows_path=True)[0] == cause


def test_the_path_needs_more_than_the_failure_of_the_others():
    assert rule.name_cause({"ladder_10": share(0)}, follows_path=False)[0] == "undecided"


def test_other_causes_count_from_a_clear_quarter():
    shares = {"ladder_10": share(0.6), "old_head": share(0.3), "more_old": share(0.3, 0.4)}
    assert rule.other_causes(shares, "overshoot") == ["head", "path"]


def test_a_short_arm_is_matched_at_its_end_and_not_in_its_middle():
    gains = [0, 20, 40, 60, 80, 100]
    plain = curves([90, 90, 90, 89, 80, 70], gains)
    gentle = curves([90, 90, 90, 89, 88, 86], gains)
    assert rule.removed_depths(plain, gentle, tolerance=3) == [20 - 4]
