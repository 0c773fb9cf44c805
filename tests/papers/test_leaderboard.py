import json
import shutil

import pytest
from helpers import ROOT, config

from stability_gap.papers.leaderboard.__main__ import main
from stability_gap.papers.leaderboard.page import PAGE, render
from stability_gap.papers.leaderboard.plan import load_plan
from stability_gap.papers.leaderboard.readout import has_other_readout
from stability_gap.papers.leaderboard.standings import standings
from stability_gap.papers.leaderboard.storage import Board
from stability_gap.runs import store

PLAN = """
budget: 2
tuning_seed: 7
result_seeds: [0, 1]
margins: {ACC: 10, baseline: 10, anytime-ACC: 10}
shared: data._target_=targets.blobs accelerate=false model.hidden=[32]
scenarios:
  tiny:
    title: Tiny
    overrides: scenario.angles=[0,90] scenario.steps_per_task=30 scenario.batch_size=16
    lr: {adam: 0.05}
rates: [0.001, 1]
entries:
  plain: {sweep: ""}
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("leaderboard")
    (folder / "plan.yaml").write_text(PLAN)
    places = [f"--plan={folder}/plan.yaml", f"--runs={folder}/runs", f"--out={folder}/first"]
    main(["run", "--workers=1", *places])
    return folder


@pytest.fixture
def board(call, made, tmp_path):
    """Call the command on a copy of the tiny leaderboard."""
    shutil.copytree(made / "runs", tmp_path / "runs")
    (tmp_path / "plan.yaml").write_text(PLAN)
    return lambda *words: call(main, *words, "--plan=plan.yaml", "--runs=runs", "--out=out")


def configs(folder):
    runs = map(store.read_run, store.find_runs([folder]))
    return [
        (r.config["optimizer"]["lr"], r.config["eval"]["split"], r.config["seed"]) for r in runs
    ]


def test_tuning_is_kept_apart_from_results_and_slow_learning_loses(made):
    assert sorted(configs(made / "first")) == [(5e-5, "validation", 7), (0.05, "validation", 7)]
    assert configs(made / "runs") == [(0.05, "test", 0), (0.05, "test", 1)]
    slow, quick = json.loads((made / "runs/tiny/plain/adam/trials.json").read_text())["trials"]
    assert slow["scores"]["values"]["depth"] < quick["scores"]["values"]["depth"]


def test_a_finished_plan_trains_nothing(board, made, tmp_path):
    assert board("run", "--workers=1").status == 0
    assert not (tmp_path / "out" / "trials").exists()
    assert (tmp_path / "out" / PAGE).read_text() == (made / "first" / PAGE).read_text()


def test_runs_of_another_plan_are_not_shown(board, tmp_path):
    (tmp_path / "plan.yaml").write_text(PLAN.replace("steps_per_task=30", "steps_per_task=20"))
    assert "no complete scenario of this plan" in board("page").err
    assert "lacks this plan's plain entries" in board("add", "mine", "clip=1").err


def test_what_is_incomplete_is_named(board, tmp_path):
    (tmp_path / "plan.yaml").write_text(PLAN + "  clipped: {sweep: clip=1}\n")
    assert board("page").status == 0
    assert "left out: `clipped` with `adam`." in (tmp_path / "out" / PAGE).read_text()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["mine", "clip=1,2"], "has 4 trials, counting its learning rates, and the budget is 2"),
        (["mine", "scenario.steps_per_task=99"], "mine sets scenario.steps_per_task"),
        (["mine", "seed=3"], "mine sets seed"),
        (["mine", "mitigation=[lenient]", "--config-dir=conf"], "sets eval.samples"),
        (["mine", "mitigation=[more]", "--config-dir=conf"], "sets scenario.more"),
        (["mine", "mitigation=[er_ace]"], "mine with adam on tiny"),
        (["mine", "optimizer=sgd,nag"], "cannot name"),
        (["mine", "optimizer.lr=1", "--rates=1"], "takes no rates"),
        (["mine", "clip=1", "--scenario=tin"], "Did you mean 'tiny'?"),
        (["two words", "clip=1"], "cannot name"),
        (["Plain", "clip=1"], "Choose another name"),
    ],
)
def test_an_unfair_or_senseless_entry_is_refused(board, tmp_path, words, cause):
    (tmp_path / "conf" / "mitigation").mkdir(parents=True)
    lenient = "# @package _global_\neval: {samples: 9}"
    (tmp_path / "conf" / "mitigation" / "lenient.yaml").write_text(lenient)
    more = "# @package _global_\nscenario: {more: 1}"
    (tmp_path / "conf" / "mitigation" / "more.yaml").write_text(more)
    done = board("add", *words)
    assert (done.status, cause in done.err) == (2, True), done.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("tuning_seed: 7", "tuning_seed: 1", "no seed twice"),
        ("budget: 2", "budget: many", "is no plan"),
        ("budget: 2", "\tbudget: 2", "line 2"),
        ("    title: Tiny\n", "", "scenarios.tiny.title"),
        ("budget: 2", "budget: 1", "the budget is 1"),
        ("baseline: 10, ", "", "needs margins"),
        ("  plain:", "  other:", "needs an entry 'plain'"),
    ],
)
def test_a_bad_plan_is_refused(board, tmp_path, old, new, cause):
    (tmp_path / "plan.yaml").write_text(PLAN.replace(old, new))
    done = board("run")
    assert (done.status, cause in done.err) == (2, True), done.err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "is damaged"),
        ('{"format_version": 1}', "is damaged"),
        ('{"format_version": 2}', "Upg"),
    ],
)
def test_an_unreadable_file_is_named(board, tmp_path, text, cause):
    (tmp_path / "runs" / "costs.json").write_text(text)
    done = board("page")
    assert (done.status, "costs.json" in done.err, cause in done.err) == (2, True, True)


def test_a_leaderboard_of_format_1_opens(board, tmp_path):
    shutil.rmtree(tmp_path / "runs")
    shutil.copytree(ROOT / "tests" / "samples" / "leaderboard_1", tmp_path / "runs")
    assert board("page").status == 0
    rows = (tmp_path / "out" / PAGE).read_text().splitlines()
    (row,) = (row for row in rows if row.startswith("| 1 |"))
    assert row.startswith("| 1 | plain | adam | 5.00 [-58.53, 68.53] |")
    assert row.endswith("| 0.91 |")


def test_the_page_is_what_the_stored_runs_give(tmp_path):
    plan = load_plan()
    ours, users = Board(plan, ROOT / "multirun_outputs" / "leaderboard"), Board(plan, tmp_path)
    boards = {scenario: standings(ours, users, scenario) for scenario in plan.scenarios}
    assert render(plan, boards) == (ROOT / "docs" / PAGE).read_text(encoding="utf-8")
    results = [result for board in boards.values() for result in board.results]
    assert {result.trials for result in results} == {plan.budget}


MINE = """
import time
from stability_gap.mitigations import Mitigation

class Busy(Mitigation):
    def __init__(self, seconds):
        self.seconds = seconds

    def start_update(self, context):
        end = time.process_time() + self.seconds
        while time.process_time() < end:
            pass
"""


def test_a_users_entry_is_tuned_timed_and_ranked_with_ours(board, tmp_path, monkeypatch):
    (tmp_path / "my_busy.py").write_text(MINE)
    (tmp_path / "conf" / "mitigation").mkdir(parents=True)
    option = "busy: {_target_: my_busy.Busy, seconds: 0}"
    (tmp_path / "conf" / "mitigation" / "busy.yaml").write_text(option)
    monkeypatch.syspath_prepend(tmp_path)
    before = sorted((tmp_path / "runs").rglob("*"))
    words = ["mitigation=[busy]", "mitigation.busy.seconds=0.003"]
    done = board("add", "my_busy", *words, "--config-dir=conf", "--workers=1")
    assert done.status == 0, done.err
    assert sorted((tmp_path / "runs").rglob("*")) == before
    rows = (tmp_path / "out" / PAGE).read_text().splitlines()
    plain, mine = (row.split(" | ") for row in rows if row.startswith(("| 1 |", "| 2 |")))
    assert (plain[1], mine[1], mine[-1]) == ("plain", r"my\_busy", "yours |")
    assert mine[2:-2] == plain[2:-2]  # It only wastes time.
    (cost,) = Board(None, tmp_path / "out" / "entries").costs().values()
    assert (cost.ratio - 1) * cost.plain_ms == pytest.approx(3, rel=0.5)
    assert float(mine[-2]) == round(cost.ratio, 2)
    assert "my_busy" in done.out


@pytest.mark.parametrize(
    ("override", "other"),
    [
        ("mitigation=[ncm]", True),
        ("eval.average=0.9", True),
        ("optimizer=schedulefree", True),
        ("mitigation=[ngm,curriculum]", False),
    ],
)
def test_other_readouts_are_recognised(override, other):
    assert has_other_readout(config(override)) is other
