"""The array functions refuse what is no accuracy in percent, and take what is one."""

from functools import partial

import numpy as np
import pytest
from helpers import curves_of

from stability_gap import InputError, gap_metrics, noise_floor, window_metrics

FUNCTIONS = [gap_metrics, window_metrics, partial(noise_floor, samples=100)]
TIME = np.arange(101)
BUMP = np.where(TIME >= 50, (TIME - 50) / 5 * np.exp(1 - (TIME - 50) / 5), 0)  # It peaks at 1.


def learning(start, end, dip=0.0):
    """Two tasks that go from `start` to `end`. The first then moves by `dip` for a while."""
    curve = end + (start - end) * np.exp(-TIME / 8)
    return curves_of(curve + dip * BUMP, curve[:51], switches=[50]).values


def jittered(accuracy, share):
    return accuracy * np.random.default_rng(0).normal(1, share, accuracy.shape)


LOSSES = {
    "cross-entropy": learning(2.3, 0.1, 0.3),
    "noisy": jittered(learning(2.3, 0.4, 0.3), 0.1),
    "below one": learning(0.69, 0.05, 0.1),
    "language model": learning(4.5, 4.2, 0.4),
    "level until the switch": learning(2, 2, 0.5),
    "perplexity": learning(90, 25, 10),
    "times 100": learning(69, 12, 10),
    "only the first task": learning(2.3, 0.1, 0.3) * [1, np.nan],
}
ACCURACIES = {
    "ordinary": learning(10, 95, -20),
    "many classes": learning(0.1, 4, -1),
    "low and level": learning(5, 5, -2),
    "one task under 1 among low ones": learning(0.1, 3, -1) * [1, 0.3],
    "a task that is never learnt": learning(10, 95, -20) * [1, 0],
    "guessing": jittered(learning(10, 10), 0.05),
    "a trained model that collapses": curves_of(
        [95, 40, *[10] * 99], [10] * 51, switches=[50]
    ).values,
    "backward transfer": learning(10, 70, 15),
}


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_refused(function, name):
    with pytest.raises(InputError, match="like a loss"):
        function(LOSSES[name], [50])


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("task", [1, 2])
def test_one_task_in_fractions_is_refused(function, task):
    accuracy = learning(10, 95, -20)
    accuracy[:, task - 1] /= 100
    with pytest.raises(InputError, match=f"Task {task} never exceeds 1"):
        function(accuracy, [50])


@pytest.mark.parametrize("name", ACCURACIES)
def test_accuracies_are_taken(name):
    accuracy = ACCURACIES[name]
    assert gap_metrics(accuracy, [50])["ACC"] == pytest.approx(accuracy[100].mean())


def test_the_caller_can_vouch_for_the_unit():
    assert gap_metrics(learning(0.9, 0.9, -0.5), [50], unit="percent")["depth"] == pytest.approx(
        0.5
    )
    with pytest.raises(InputError, match="unit must be"):
        gap_metrics(learning(10, 90), [50], unit="loss")
