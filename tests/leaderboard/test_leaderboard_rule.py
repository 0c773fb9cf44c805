from typing import NamedTuple

import pytest
from helpers import config, curves_of, fake_run

from stability_gap.errors import InputError
from stability_gap.leaderboard import rule
from stability_gap.runs import store

MARGINS = {"ACC": 1, "baseline": 1, "anytime-ACC": 2}
BAR = {"ACC": 94, "baseline": 95, "anytime-ACC": 88}


class Named(NamedTuple):
    name: str
    scores: rule.Scores


def candidate(name, depth, final=95, baseline=96, anytime=90, faults=()):
    values = dict(zip(rule.METRICS, (depth, 0, final, baseline, anytime), strict=True))
    return Named(name, rule.Scores(values, faults))


def order(*candidates):
    return [c.name for c in rule.ranked(candidates, BAR)]


def test_one_sound_plain_candidate_sets_the_whole_bar():
    plain = [
        candidate("best final", 1, final=96, anytime=85),
        candidate("best sum", 9),
        candidate("diverged", 0, final=99, faults=("diverged",)),
    ]
    assert rule.bar_of(plain, MARGINS) == BAR
    with pytest.raises(InputError, match="so there is no bar"):
        rule.bar_of(plain[2:], MARGINS)


def test_above_the_bar_only_depth_counts():
    on_the_bar = candidate("on the bar", 2, final=94, baseline=95, anytime=88)
    assert order(candidate("accurate", 3, final=99), on_the_bar) == ["on the bar", "accurate"]
    assert rule.qualifies(on_the_bar.scores, BAR)


@pytest.mark.parametrize(
    "flaw",
    [
        {"final": 93.9},
        {"anytime": 87.9, "final": 99},
        {"baseline": 94.9},
        {"faults": ("diverged",)},
        {"faults": ("collapsed",)},
    ],
)
def test_a_small_gap_does_not_make_up_for_a_flaw(flaw):
    flawed = candidate("flawed", -1, **flaw)
    assert order(flawed, candidate("deep", 30)) == ["deep", "flawed"]
    assert not rule.qualifies(flawed.scores, BAR)


def test_below_the_bar_the_nearest_comes_first_and_the_faulty_last():
    assert order(
        candidate("faulty", 0, faults=("diverged",)),
        candidate("1 + 1 short", 1, final=93, anytime=87),
        candidate("1.5 short", 9, baseline=93.5),
    ) == ["1.5 short", "1 + 1 short", "faulty"]


def test_one_faulty_seed_spoils_the_mean():
    seeds = [candidate("", 1).scores, candidate("", 4, faults=("collapsed",)).scores]
    assert rule.pooled(seeds) == candidate("", 2.5, faults=("collapsed",)).scores


def test_the_baseline_is_averaged_over_a_tasks_windows_and_then_over_tasks(tmp_path):
    curves = curves_of([90] * 11 + [80] * 20, [60] * 21, [70] * 11, switches=[10, 20])
    run = store.Run(tmp_path, {"config": config(), "diverged_at": None, "revision": 0}, curves)
    values = rule.scores_of(run).values
    assert (values["baseline"], values["depth"]) == pytest.approx(((85 + 60) / 2, (5 + 0) / 2))


@pytest.mark.parametrize(
    ("made", "faults"),
    [({}, ()), ({"final": 11}, ("collapsed",)), ({"diverged_at": 3}, ("diverged",))],
)
def test_the_faults_of_a_stored_run(tmp_path, made, faults):
    assert rule.scores_of(store.read_run(fake_run(tmp_path, **made))).faults == faults
