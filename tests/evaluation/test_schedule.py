from helpers import config

from stability_gap.config.schema import parse_settings
from stability_gap.evaluation.schedule import EvalSchedule


def schedule(bounds, sizes, *overrides):
    return EvalSchedule(parse_settings(config(*overrides)).eval, bounds, sizes)


def test_the_last_two_steps_of_each_task_are_always_evaluated():
    assert schedule([0, 1, 2], [9, 9], "eval.every=9").steps.tolist() == [0, 1, 2]
    assert schedule([0, 7, 14], [9, 9], "eval.every=5").steps.tolist() == [0, 5, 6, 7, 10, 13, 14]


def test_images_are_drawn_afresh_without_replacement():
    default = schedule([0, 5, 10], [10_000] * 2)
    places = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)]
    picks = {frozenset(default.images(*place)) for place in places}
    assert [len(pick) for pick in picks] == [2048] * 4


def test_a_small_test_set_is_evaluated_whole_at_any_larger_sample():
    for samples in (100, 2047, 2048, 10**6):
        found = schedule([0, 5], [100], f"eval.samples={samples}").images(0, 3, 0)
        assert found.tolist() == list(range(100))
