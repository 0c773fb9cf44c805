import math

import pytest
from helpers import ROOT, curves_of, fake_run

from stability_gap.analysis.pooling import Estimate
from studies.replications import measures
from studies.replications.__main__ import main
from studies.replications.comparisons import Comparison, published

# Three tasks of three updates, from step 0 on.
THREE = curves_of([10, 50, 90, 92, 70, 80, 60, 75, 85, 40], [70] * 7, [40] * 4, switches=[3, 6])


def test_the_docs_page_is_what_the_runs_give(call, tmp_path):
    assert call(main, "--runs", ROOT / "multirun_outputs").status == 0
    written = (tmp_path / "results" / "papers.md").read_text(encoding="utf-8")
    assert written == (ROOT / "docs" / "results" / "papers.md").read_text(encoding="utf-8")


def test_missing_runs_are_refused(call, tmp_path):
    assert "experiment=reuss" in call(main).err
    fake_run(tmp_path / "multirun_outputs" / "reuss")
    result = call(main)
    assert (result.status, "'Linear over 50 steps'" in result.err) == (2, True)


def test_reuss_measures_after_each_update_but_skips_one_for_min_acc():
    curves = curves_of([10, 50, 90, 92, 60, 70, 80], [10, 20, 30, 96], switches=[3])
    assert measures.reuss(curves) == {"depth": 92 - 60, "min-ACC": 70, "ACC": 88}
    rising = curves_of([10, 20, 30, 40, 50, 60, 70], [10] * 4, switches=[3])
    assert measures.reuss(rising)["depth"] == 0


def test_rodriguez_garcia_measure_the_first_task_after_each_update():
    expected = {"depth": ((92 - 60) + (60 - 40)) / 2, "final accuracy": 40}
    assert measures.rodriguez_garcia(THREE) == expected


def test_zhankov_measures_before_each_update():
    expected = {"depth at switch 1": 90 - 70, "depth at switch 2": 80 - 60, "ACC": 65}
    assert measures.zhankov(THREE) == expected


def test_published_deviations_become_standard_errors():
    value = published("reuss")["Replay", "depth"]
    assert (value.mean, value.se, value.n) == pytest.approx((15.9, 1.163, 5), abs=1e-3)


def test_differences_are_in_combined_standard_errors():
    near, far = (Comparison("", "", Estimate(x, 3, 5), Estimate(20, 4, 15)) for x in (35, 4))
    assert (near.z, near.agrees, far.z, far.agrees) == (3, True, -3.2, False)


def test_a_single_run_is_taken_to_vary_as_the_published_ones_do():
    """Three runs with a standard error of 1 have a variance of 3."""
    assert Comparison("", "", Estimate(26, math.nan, 1), Estimate(20, 1, 3)).z == pytest.approx(3)
