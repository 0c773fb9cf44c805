import pytest
from helpers import curves_of

from stability_gap.metrics.collapse import has_collapsed
from stability_gap.reporting.summary import summarise


def run(first, second):
    """Each task's accuracy at the start, the switch and the end, as far as it has begun."""
    return curves_of(first, second, switches=[1])


@pytest.mark.parametrize(
    ("curves", "chance", "collapsed"),
    [
        (run([9, 80, 11], [30, 10]), 10, True),
        (run([9, 40, 20], [11, 15]), 10, True),
        (run([9, 40, 20], [11, 15]), None, True),
        (run([95, 90, 10], [12, 10]), None, True),  # It was trained before.
        (run([35, 99, 50], [52, 51]), 50, True),
        (run([0, 99, 0], [0, 28]), 10, True),  # It always answers one of the last task's classes.
        (run([9, 45, 40], [12, 20]), 10, False),  # It is slow.
        (run([1, 20, 12], [0, 15]), 1, False),  # It has many classes.
        (run([50, 99, 0], [0, 99]), 10, False),  # It forgets everything, but learns.
        (run([50, 99, 45], [0, 48]), None, False),
        (run([90, 90, 90], [90, 90]), None, False),
    ],
)
def test_which_runs_have_collapsed(curves, chance, collapsed):
    assert has_collapsed(curves, chance) == collapsed


def test_a_summary_says_so():
    assert "near chance" in summarise(run([9, 80, 11], [30, 10]))
    assert "near chance" not in summarise(run([9, 80, 81], [30, 80]))


def test_a_pretrained_models_first_accuracy_is_not_chance():
    assert not has_collapsed(curves_of([40, 38, 39], [30, 32, 33], switches=[0]))
