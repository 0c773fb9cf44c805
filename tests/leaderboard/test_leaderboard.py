import json
import re
import shutil

import pytest
from helpers import ROOT, SAMPLES, SMALL, config
from matplotlib.figure import Figure

from stability_gap.leaderboard import cost, page
from stability_gap.leaderboard.__main__ import main
from stability_gap.leaderboard.admission import has_other_readout
from stability_gap.leaderboard.page import PAGE, render
from stability_gap.leaderboard.plan import load_plan
from stability_gap.leaderboard.rule import Scores
from stability_gap.leaderboard.standings import choose, standings
from stability_gap.leaderboard.storage import Board, Trial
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
def board(call, made, tmp_path, monkeypatch):
    """Call the command on a copy of the tiny leaderboard. `made` has drawn its figure already."""
    monkeypatch.setattr(page, "_draw_ranking", lambda *given: Figure((1, 1)))
    shutil.copytree(made / "runs", tmp_path / "runs")
    (tmp_path / "plan.yaml").write_text(PLAN)
    return lambda *words: call(main, *words, "--plan=plan.yaml", "--runs=runs", "--out=out")


def rows(out):
    """The ranked rows of a page, each as its cells."""
    lines = (out / PAGE).read_text().splitlines()
    return [line.split(" | ") for line in lines if re.match(r"\| \d+ \|", line)]


def configs(folder):
    runs = map(store.read_run, store.find_runs([folder]))
    return [
        (r.config["optimizer"]["lr"], r.config["eval"]["split"], r.config["seed"]) for r in runs
    ]


def test_tuning_is_kept_apart_from_results_and_slow_learning_loses(made):
    assert sorted(configs(made / "first")) == [(5e-5, "validation", 7), (0.05, "validation", 7)]
    assert configs(made / "runs") == [(0.05, "test", 0), (0.05, "test", 1)]
    slow, quick = json.loads((made / "runs/tiny/plain/adam/trials.json").read_text())["trials"]
    assert (
        slow["scores"]["equations"]["values"]["depth"]
        < quick["scores"]["equations"]["values"]["depth"]
    )


def test_a_finished_plan_trains_nothing(board, made, tmp_path):
    assert board("run", "--workers=1").status == 0
    assert not (tmp_path / "out" / "trials").exists()
    assert rows(tmp_path / "out") == rows(made / "first")


def test_a_wider_range_trains_only_its_new_trials(board, made, tmp_path):
    wider = PLAN.replace("budget: 2", "budget: 3").replace("[0.001, 1]", "[0.001, 0.002, 1]")
    (tmp_path / "plan.yaml").write_text(wider)
    assert board("run", "--workers=1").status == 0
    assert configs(tmp_path / "out") == [(1e-4, "validation", 7)]
    stored = json.loads((tmp_path / "runs/tiny/plain/adam/trials.json").read_text())["trials"]
    rates = [trial["overrides"][1] for trial in stored]
    assert rates == ["optimizer.lr=5e-05", "optimizer.lr=0.0001", "optimizer.lr=0.05"]
    assert rows(tmp_path / "out") == rows(made / "first")


def test_the_page_describes_the_users_plan(board, tmp_path):
    (tmp_path / "plan.yaml").write_text(PLAN.replace("title: Tiny", "title: <b>My</b> *blobs*"))
    assert board("page").status == 0
    text = (tmp_path / "out" / PAGE).read_text()
    assert "crossed with `adam`, on 1 scenario." in text
    assert r"## &lt;b&gt;My&lt;/b&gt; \*blobs\*" in text
    assert "leaderboard run --plan=plan.yaml --runs=runs --out=out " in text
    assert "scored in the variant `equations`" in text
    assert not re.findall(r"MNIST|NAG|RMSprop|thesis|ncm|split\b[^=]|make |\.md", text)


def test_a_foreign_page_is_kept_and_nothing_is_trained(board, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / PAGE).write_text("Mine")
    assert board("add", "mine", "clip=1").status == 2
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["Mine"]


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
        (["mine", "branch.task=2", "branch.method=replay"], "mine sets branch.method"),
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
        ("budget: 2", "budget: many", "is not a valid plan"),
        ("budget: 2", "\tbudget: 2", "line 2"),
        ("    title: Tiny\n", "", "scenarios.tiny.title"),
        ("budget: 2", "budget: 1", "the budget is 1"),
        ("baseline: 10, ", "", "needs margins"),
        ("  tiny:", "  ../tiny:", "cannot name a scenario"),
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
        ('{"format_version": 3}', "Upg"),
    ],
)
def test_an_unreadable_file_is_named(board, tmp_path, text, cause):
    (tmp_path / "runs" / "costs.json").write_text(text)
    done = board("page")
    assert (done.status, "costs.json" in done.err, cause in done.err) == (2, True, True)


def test_a_leaderboard_of_format_1_opens(board, tmp_path):
    """Its two runs have the depths 0 and 10."""
    shutil.rmtree(tmp_path / "runs")
    shutil.copytree(SAMPLES / "leaderboard_1", tmp_path / "runs")
    assert board("page").status == 0
    (row,) = rows(tmp_path / "out")
    assert (row[1:3], row[3].split()[0], row[-1]) == (["plain", "adam"], "5.00", "0.91 |")
    assert "the variant `thesis`" in (tmp_path / "out" / PAGE).read_text()
    # It was evaluated under the defaults of its time, which a new entry would not be.
    assert "lacks this plan's plain entries" in board("add", "mine", "clip=1").err


def test_a_leaderboard_of_format_2_opens(call, tmp_path):
    """Its two runs have the depths 64.2 - 65 and 53 - 68."""
    sample = SAMPLES / "leaderboard_2"
    assert call(main, "page", f"--plan={sample}/plan.yaml", f"--runs={sample}").status == 0
    (row,) = rows(tmp_path / "results" / "leaderboard")
    assert (row[1:3], row[3].split()[0], row[-1]) == (["plain", "adam"], "-7.90", "1.00 |")


def trial(name, **depths):
    levels = {"ACC": 90, "baseline": 90, "anytime-ACC": 90}
    scores = {variant: Scores(levels | {"depth": depth}) for variant, depth in depths.items()}
    return Trial(name, (), False, scores, {})


def test_trials_are_compared_in_the_variant_that_they_and_their_bar_all_have(tmp_path):
    ours = Board(load_plan(), tmp_path)
    both = [trial("a", thesis=1, equations=4), trial("b", thesis=2, equations=3)]
    earlier = [trial("c", thesis=5)]
    assert choose(ours, both, plain=both) == (both[1], "equations")
    assert choose(ours, both, plain=both + earlier) == (both[0], "thesis")
    assert choose(ours, earlier, plain=both) == (earlier[0], "thesis")


def test_the_page_is_what_the_stored_runs_give(tmp_path):
    plan = load_plan()
    ours, users = Board(plan, ROOT / "multirun_outputs" / "leaderboard"), Board(plan, tmp_path)
    boards = {scenario: standings(ours, users, scenario) for scenario in plan.scenarios}
    assert (
        (ROOT / "docs" / "results" / PAGE)
        .read_text(encoding="utf-8")
        .startswith(render(plan, boards))
    )
    results = [result for board in boards.values() for result in board.results]
    assert len(results) == sum(len(plan.own_entries(scenario)) for scenario in plan.scenarios)
    assert {result.trials for result in results} == {8, 10}


MINE = """
from stability_gap.mitigations import Mitigation

class Scaled(Mitigation):
    def transform(self, gradient, context):
        return 1 * gradient
"""


def test_a_users_entry_is_ranked_with_the_plans_and_follows_its_code(board, tmp_path, monkeypatch):
    (tmp_path / "my_scaled.py").write_text(MINE)
    (tmp_path / "conf" / "mitigation").mkdir(parents=True)
    (tmp_path / "conf/mitigation/scaled.yaml").write_text("scaled: {_target_: my_scaled.Scaled}")
    monkeypatch.syspath_prepend(tmp_path)
    before = sorted((tmp_path / "runs").rglob("*"))
    add = "add", "my_scaled", "mitigation=[scaled]", "--rates=1", "--config-dir=conf", "--workers=1"
    done = board(*add)
    assert done.status == 0, done.err
    assert sorted((tmp_path / "runs").rglob("*")) == before
    plain, mine = rows(tmp_path / "out")
    assert (plain[1], mine[1], mine[-1]) == ("plain", r"my\_scaled", "yours |")
    assert mine[2:-2] == plain[2:-2]  # It changes nothing.
    (timed,) = Board(None, tmp_path / "out" / "entries").costs().values()
    assert float(mine[-2]) == round(timed.ratio, 2)
    assert "my_scaled" in done.out

    (tmp_path / "my_scaled.py").write_text(MINE.replace("1 * gradient", "0.0 * gradient"))
    assert board("page").status == 0
    assert "left out: `my_scaled` with `adam`." in (tmp_path / "out" / PAGE).read_text()
    again = board(*add)
    assert (again.status, "Timing" in again.out) == (0, True), again.err
    assert "low ACC" in again.out and len(rows(tmp_path / "out")) == 1
    (trials,) = (tmp_path / "out" / "entries").rglob("trials.json")
    (only,) = json.loads(trials.read_text())["trials"]
    assert only["scores"]["equations"]["values"]["depth"] == 0  # Nothing moves.


def test_a_plan_may_name_the_users_config_groups(board, tmp_path):
    (tmp_path / "conf" / "model").mkdir(parents=True)
    shutil.copy(ROOT / "conf" / "model" / "mlp.yaml", tmp_path / "conf" / "model" / "own.yaml")
    (tmp_path / "plan.yaml").write_text(PLAN.replace("shared: ", "shared: model=own "))
    for command in (["run"], ["add", "mine", "clip=1", "--rates=1"]):
        done = board(*command, "--config-dir=conf", "--workers=1")
        assert done.status == 0, done.err
    assert "yours" in done.out

    # Under another model, the plain entry is made anew, and the stored entry no longer compares.
    model = tmp_path / "conf" / "model" / "own.yaml"
    model.write_text(model.read_text() + "zero_biases: true\n")
    assert board("run", "--config-dir=conf", "--workers=1").status == 0
    assert "left out: `mine` with `adam`." in (tmp_path / "out" / PAGE).read_text()


def test_a_cost_is_the_ratio_of_the_cpu_times(monkeypatch):
    """On a clock that only updates advance: by 2 ms, and by 5 ms under clipping."""
    now = [0.0]

    def update(state):
        now[0] += 0.005 if state.experiment.settings.clip else 0.002

    monkeypatch.setattr(cost.TrainState, "update", update)
    monkeypatch.setattr(cost.time, "process_time", lambda: now[0])
    tiny = *SMALL, "model.hidden=[8]", "accelerate=false"
    (found,) = cost.measure_costs(config(*tiny), [config(*tiny, "clip=1")])
    assert (found.ratio, found.plain_ms) == (2.5, 2)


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
