import math

import pytest
from helpers import ROOT, curves_of

from studies.findings.closed import accuracy_before_switches, steps_to_learn
from studies.findings.common import Study

FIRST, SECOND = [10, 50, 97, 80, 96, 20, 20], [30, 90, 92, 20, 20]


def test_the_lowest_mean_before_a_switch_leaves_out_the_new_task():
    curves = curves_of(FIRST, SECOND, [5, 89, 91], switches=[2, 4])
    assert accuracy_before_switches(curves) == (96 + 92) / 2


def test_steps_count_from_each_switch_to_the_first_90_percent():
    assert steps_to_learn(curves_of(FIRST, SECOND, [5, 89, 91], switches=[2, 4])) == (1 + 2) / 2
    assert steps_to_learn(curves_of(FIRST, SECOND, [5, 89, 89], switches=[2, 4])) == math.inf


@pytest.mark.parametrize(
    "names", [("closed_gap_search", "closed_gap"), ("closed_gap_cheaper", "closed_gap_lpr")]
)
def test_the_preset_is_a_trial_of_the_search_on_other_seeds_and_data(names):
    search, final = (Study(ROOT / "multirun_outputs", name) for name in names)
    results = final.runs(final.one({}))
    trials = [run.config for group in search.groups for run in search.runs(group)]
    keys = ("optimizer", "mitigation", "schedule", "scenario", "model", "method")
    assert [results[0].config[key] for key in keys] in [[t[key] for key in keys] for t in trials]
    assert not {run.config["seed"] for run in results} & {trial["seed"] for trial in trials}
    assert {trial["eval"]["split"] for trial in trials} == {"validation"}
