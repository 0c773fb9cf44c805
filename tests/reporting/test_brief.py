from dataclasses import replace

import numpy as np
import pytest
from helpers import curves_of

from stability_gap.metrics.curves import Curves
from stability_gap.metrics.noise import FIXED, Sampling, measure_curves
from stability_gap.metrics.scores import LOSS
from stability_gap.reporting.brief import summarise_briefly


def two_tasks(window, **options):
    return summarise_briefly(curves_of([90] * 21 + window, [80] * 21, switches=[20]), **options)


def row(text, metric):
    (line,) = (line for line in text.splitlines() if f"({metric})" in line)
    return line.partition(")")[2].split()


def prose(text):
    return " ".join(text.split())


@pytest.mark.parametrize(
    ("window", "headline"),
    [
        ([90] * 20, "no gap deeper than 0.01 points"),
        ([70] + [90] * 19, "a stability gap"),
        ([70] + [85] * 19, "a stability gap and lasting forgetting"),
        ([70] * 20, "lasting forgetting"),
        ([90] * 5 + [np.nan] * 15, "undecided, since the curves break off"),
    ],
)
def test_the_first_line_is_the_verdict(window, headline):
    assert two_tasks(window).startswith(f"Verdict: {headline}.\n")


def test_the_numbers_are_those_worked_out_by_hand():
    text = two_tasks([70] + [86] * 19)
    assert row(text, "depth") == ["20.00", "points"]
    assert row(text, "FORG") == ["4.00", "points"]
    assert row(text, "ACC") == ["83.00", "%"]
    assert (row(text, "old-ACC"), row(text, "new-ACC")) == (["86.00", "%"], ["80.00", "%"])


def test_the_tasks_have_their_names():
    curves = curves_of([90] * 21 + [70] + [90] * 19, [80] * 21, switches=[20])
    text = summarise_briefly(replace(curves, names=("english", "ger\x1b[2Jman")))
    assert "english during ger\\x1b[2Jman: a gap that closed" in text
    assert "Old tasks: english.\nLast task: ger" in text


def test_the_noise_floor_is_given_or_accounted_for():
    window, sampling = [70] + [90] * 19, [Sampling(100, None)] * 2
    floor = measure_curves(
        curves_of([90] * 21 + window, [80] * 21, switches=[20]), sampling, "equations"
    ).floor
    assert 4 < floor["depth_floor"] < 8  # The lowest of 20 draws is about 1.9 times 3 points down.
    text = two_tasks(window, sampling=sampling)
    assert row(text, "depth") == ["20.00", f"{floor['depth_floor']:.2f}", "points"]
    assert "noise floor" not in two_tasks(window, sampling=[FIXED] * 2)
    assert "noise floor is unknown" in two_tasks(window)


def test_many_windows_are_counted_and_the_worst_is_told():
    switches = [20, 40, 60, 80, 100]
    curves = curves_of(*([90] * (121 - start) for start in [0, *switches]), switches=switches)
    curves.values[103, :3] = [80, 70, 85]
    text = prose(summarise_briefly(curves))
    assert "15 checks of a task after a switch found: no gap (12), a gap that closed (3)." in text
    assert "Worst: Task 2 during task 6: a gap that closed. means" in text
    assert "fell by" not in text and text.count("depth") == 1  # The table's mean is the one depth.


def test_what_could_mislead_is_said():
    diverged = two_tasks([90] * 20, diverged_at=7)
    assert diverged.startswith("DIVERGED at step 7") and "no gap" not in diverged
    flat = np.full((41, 2), 90.0)
    assert "up to 10 steps apart" in summarise_briefly(Curves(np.arange(41) * 10, flat, (200,)))
    assert "too sparse" in summarise_briefly(Curves(np.arange(3) * 200, flat[:3], (200,)))
    assert "near chance" in summarise_briefly(Curves(np.arange(41), flat / 9, (20,)))
    assert "no gap to measure" in prose(summarise_briefly(Curves(np.arange(41), flat[:, :1], ())))


def test_a_loss_has_its_own_words():
    loss = np.array([4.0] * 21 + [4.5] + [4.0] * 19)
    text = summarise_briefly(Curves(np.arange(41), np.column_stack([loss, loss]), (20,), LOSS))
    assert row(text, "depth") == ["0.5000", "nats"]
    assert not any(word in text for word in ("point", "accuracy", "ACC", "%"))
