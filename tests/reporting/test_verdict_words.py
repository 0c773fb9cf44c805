import numpy as np
import pytest
from helpers import curves_of

import stability_gap
from stability_gap import InputError, Score
from stability_gap.evaluation.steps import StepRule
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import SPARSE_BIAS
from stability_gap.metrics.scores import LOSS
from stability_gap.metrics.verdicts import judge
from stability_gap.reporting.summary import summarise
from stability_gap.reporting.verdicts import describe


def table(old):
    return np.column_stack([old, np.full(len(old), old[0])])


@pytest.mark.parametrize(
    ("window", "text"),
    [
        ([4.14] * 20, "no gap deeper than 0.0001 nats. Its loss was never higher than before."),
        (
            [4.14, 4.16, *[4.14] * 18],
            "a gap that closed. Its loss rose by 0.0200 nats (jitter and drift explain up to "
            "0.0000 nats) and was back 5 steps after the switch; no clear forgetting lasts.",
        ),
        (
            [4.2, *[4.15] * 19],
            "a gap that closed in part. Its loss rose by 0.0600 nats (jitter and drift explain up "
            "to 0.0000 nats) and ends 0.0100 nats higher than before the switch, ",
        ),
        ([4.2] * 20, "lasting forgetting, with no clear recovery. Its loss rose by 0.0600 nats"),
        ([4.14] * 5 + [np.nan] * 15, "no verdict. Training diverged or the values break off"),
    ],
)
def test_the_words_for_a_loss(window, text):
    (verdict,) = stability_gap.verdicts(table([4.14] * 21 + window), [20], score="loss")
    assert verdict["text"].startswith("Task 1 during task 2: ")
    assert text in verdict["text"]


def test_a_steady_fall_is_told_with_what_would_decide_it():
    verdict, _ = stability_gap.verdicts(table(90 - np.arange(41) / 2), [20], unit="percent")
    assert (verdict["kind"], verdict["finding"]) == ("undecided", "worse")
    assert "worse, cause unknown without a control" in verdict["text"]
    assert "and ends 11.00 points lower" in verdict["text"]  # From step 18 to step 40.


def test_a_noisy_curve_is_undecided_unless_the_user_tolerates_more():
    noisy = table([70, 50] * 20 + [70])
    (verdict,) = stability_gap.verdicts(noisy, [20], unit="percent")
    assert "undecided. Its accuracy fell by 12.00 points. A gap of up to" in verdict["text"]
    assert '"no gap" must rule out 3.00 points. More test examples' in verdict["text"]
    (verdict,) = stability_gap.verdicts(noisy, [20], unit="percent", tolerance=50)
    assert verdict["kind"] == "no gap"


def test_sparse_evaluation_is_no_reassurance():
    (sparse,) = stability_gap.verdicts(table([90] * 41), [200], steps=range(0, 401, 10))
    assert "too few evaluations to tell" in sparse["text"]
    assert "10 steps apart can miss a brief gap" in sparse["text"]
    (ends,) = stability_gap.verdicts(table([90] * 3), [200], steps=[0, 200, 400])
    assert "too few evaluations to tell. Evaluations 200 steps apart" in ends["text"]


@pytest.mark.parametrize(
    ("options", "message"), [({}, "fractions"), ({"score": "loss", "variant": "x"}, "variant")]
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        stability_gap.verdicts(table([0.9] * 41), [20], **options)


def test_many_windows_are_told_by_the_worst_of_each_switch():
    switches = [20, 40, 60, 80, 100]
    curves = curves_of(*([90] * (121 - start) for start in [0, *switches]), switches=switches)
    curves.values[103, :3] = [80, 70, 85]
    texts = describe(judge(curves), curves)
    assert len(texts) == 5
    assert texts[-1].startswith("Task 2 during task 6: a gap that closed. Its accuracy fell by 20.")
    assert texts[-1].endswith("the worst of 5 tasks (3 beyond jitter).")


def test_a_summary_speaks_of_its_own_score():
    loss = table([4.14] * 23 + [4.64, *[4.14] * 7, *[4.3] * 5, *[4.14] * 15])
    text = summarise(Curves(np.arange(51), loss, (20,), LOSS))
    assert "4.6400  highest loss on old tasks, nats" in text
    assert "Task 1 during task 2 rises by 0.5000 nats, where GD is 0.1600" in text
    assert "Task 1 during task 2: a gap that closed" in text
    assert not any(word in text for word in ("point", "accuracy", "ACC", "%"))
    bare = summarise(Curves(np.arange(51), loss, (20,), Score("{F1}", higher_is_better=True)))
    assert "lowest {F1} on old tasks\n" in bare


def test_a_summary_names_what_sparse_steps_bias():
    def summary(rule):
        starts = {s: s // 500 * 500 for s in range(1001)}
        steps = [s for s, start in starts.items() if rule.due_tasks(s, start, start + 500, 1)]
        return summarise(Curves(np.array(steps), table([90.0] * len(steps)), (500,)))

    assert f"are up to 10 steps apart: {SPARSE_BIAS}" in summary(StepRule("regular", 10))
    near = summary(StepRule("near_switch", 1))
    assert "each of the 40 steps after a switch, and elsewhere up to" in near
    assert SPARSE_BIAS in near
    assert SPARSE_BIAS not in summary(StepRule("regular", 1))


def test_a_summary_of_a_diverged_run_does_not_reassure():
    curves = curves_of([90] * 41, [90] * 21, switches=[20])
    assert "no gap" in summarise(curves)
    text = summarise(curves, diverged_at=7)
    assert "diverged at step 7" in text
    assert "no gap" not in text
