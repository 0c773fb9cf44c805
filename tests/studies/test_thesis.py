import shutil

import pytest
from helpers import ROOT, TINY, fake_run

from stability_gap.analysis.pooling import Estimate
from stability_gap.analysis.summary import summarise_runs
from stability_gap.errors import InputError
from stability_gap.runs import store
from stability_gap.train import main
from studies.thesis import __main__ as thesis
from studies.thesis import reproduce
from studies.thesis.agreement import Comparison
from studies.thesis.hypotheses import claim
from studies.thesis.page import render_page
from studies.thesis.results import CHOSEN, TABLE6, TABLE7, Results, setting_of

STORED = ROOT / "multirun_outputs"


@pytest.fixture(scope="module")
def results():
    return Results(STORED)


def test_the_stored_runs_cover_the_published_tables(results):
    assert (len(TABLE6), len(TABLE7)) == (12, 49)
    assert {s: len(group.runs) for s, group in results.benchmark.items()} == dict.fromkeys(
        TABLE6, 10
    )
    assert {s: len(g.runs) + g.diverged for s, g in results.grid.items()} == dict.fromkeys(
        TABLE7, 5
    )


@pytest.mark.parametrize("name", CHOSEN)
def test_the_stored_default_run_lands_where_the_thesis_says(results, name):
    run, published = results.benchmark[CHOSEN[name]].runs[0], TABLE6[CHOSEN[name]]
    assert run.seed == 0
    assert run.value.overall["ACC"] == pytest.approx(published["ACC"].mean, abs=0.7)
    assert run.value.overall["min-ACC"] == pytest.approx(published["min-ACC"].mean, abs=1.5)


@pytest.mark.parametrize("name", CHOSEN)
def test_todays_training_begins_as_the_stored_run_does(results, call, tmp_path, name):
    """Only the beginning, since training amplifies another CPU's rounding."""
    steps = "scenario.steps_per_task=[20,1,1,1]"
    assert call(main, f"optimizer={name}", steps, *reproduce.SAMPLING).status == 0
    (folder,) = store.find_runs([tmp_path])
    stored = store.read_run(results.benchmark[CHOSEN[name]].runs[0].folder)
    today = store.read_run(folder).curves.values[:21, 0]
    assert today == pytest.approx(stored.curves.values[:21, 0], abs=0.2)


def test_a_whole_run_of_today_lands_where_the_thesis_says(call, tmp_path):
    assert call(main, "optimizer=rmsprop", *reproduce.SAMPLING).status == 0
    (folder,) = store.find_runs([tmp_path])
    today, published = store.read_run(folder).record["metrics"]["thesis"], TABLE6[CHOSEN["rmsprop"]]
    assert today["ACC"] == pytest.approx(published["ACC"].mean, abs=0.7)
    assert today["min-ACC"] == pytest.approx(published["min-ACC"].mean, abs=1.5)
    assert today["GD"] == pytest.approx(published["GD"].mean, abs=0.75)


def test_the_docs_page_is_what_the_runs_give(results):
    page = (ROOT / "docs" / "results" / "reproduction.md").read_text(encoding="utf-8")
    assert page.startswith(render_page(results) + "\n<!-- Written by")


def test_tables(call, tmp_path):
    assert call(thesis.main, "tables", "--runs", STORED).status == 0
    folder = tmp_path / "results" / "tables"
    assert len(list(folder.glob("table[1-7].*"))) == 14
    assert (folder / "table6.tex").read_text().count(r"\pm") == 84
    assert (folder / "table7.md").read_text(encoding="utf-8").count("±") == 49


def test_figures(call, tmp_path):
    assert call(thesis.main, "figures", "--runs", STORED, "--out", "here").status == 0
    starts = [path.read_bytes()[:4] for path in sorted(tmp_path.glob("here/figure[1-9].*"))]
    assert starts == [b"%PDF", b"\x89PNG"] * 9


def test_missing_and_foreign_runs_are_refused(call, tmp_path):
    assert "experiment=benchmark" in call(thesis.main, "figures").err
    fake_run(tmp_path / "multirun_outputs" / "benchmark")
    assert "under two runs" in call(thesis.main, "figures").err
    fake_run(
        tmp_path / "multirun_outputs" / "benchmark", overrides=("optimizer=adam", "model=mlp3")
    )
    assert "mixes runs" in call(thesis.main, "figures").err


def test_difference_in_standard_errors_by_hand():
    # Variances between runs are 16 · 4 and 9 · 5, so the initialisation adds 19.
    cell = Comparison(CHOSEN["sgd"], "ACC", Estimate(30, 4, 4), Estimate(20, 3, 5))
    assert (cell.plain, cell.allowed) == pytest.approx((2, 10 / 44**0.5))
    cell = Comparison(CHOSEN["sgd"], "ACC", Estimate(10, 3, 5), Estimate(20, 4, 5))
    assert cell.plain == cell.allowed == -2


def test_claims_are_paired_by_seed(tmp_path):
    for seed, (a, b) in enumerate([(51, 50), (72, 70), (93, 90)]):
        fake_run(tmp_path, a, seed=seed)
        fake_run(tmp_path, b, seed=seed, overrides=("optimizer=adam",))
    groups = {setting_of(group): group for group in summarise_runs([tmp_path]).groups}
    result = claim(groups, "ACC", CHOSEN["sgd"], CHOSEN["adam"], 1)
    assert (result.difference, result.margin) == pytest.approx((2, 4.303 / 3**0.5), abs=1e-3)
    assert result.finding == "unclear"


def test_reproduce_trains_anew_and_compares(call, tmp_path, capsys):
    sweep = ["-m", *TINY, "seed=0,1", "hydra.launcher.n_jobs=1"]
    call(main, *sweep, "output_dir=stored/tiny")
    assert reproduce.reproduce(tmp_path / "it's new", tmp_path / "stored", {"tiny": sweep})
    assert "2 of 2 new runs equal the stored ones exactly" in capsys.readouterr().out


def test_reproduce_notices_other_results(tmp_path):
    for seed, final in enumerate([90, 91, 92]):
        fake_run(tmp_path / "stored", final, seed=seed)
    fake_run(tmp_path / "new", 80, seed=7)
    result = reproduce.check(tmp_path / "new", tmp_path / "stored")
    assert (result.identical, result.cells - result.within, result.good) == (0, 2, False)


def test_reproduce_never_takes_stored_runs_for_new_ones(call, tmp_path):
    for out in (STORED, STORED / "again", ROOT):
        result = call(thesis.main, "reproduce", "--runs", STORED, "--out", out)
        assert (result.status, "a folder apart" in result.err) == (2, True)
    run = store.find_runs([STORED / "benchmark"])[0]
    shutil.copytree(run, tmp_path / run.name)
    with pytest.raises(InputError, match="copy of a stored run"):
        reproduce.check(tmp_path, run)
