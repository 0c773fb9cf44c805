"""Trained branches in tables and figures: controls, early stops, and diagnoses."""

import html
import re
from pathlib import Path

import pytest
from helpers import ROOT, SMALL, fake_run
from scored_runs import diagnosed, scored_run, two_rivals

import stability_gap
from stability_gap import aggregate, compare, measure, plot, report
from stability_gap.metrics.scores import ACCURACY
from stability_gap.reporting.figures.diagnosis import plot_diagnosis
from stability_gap.reporting.plots import plot_run, rendered
from stability_gap.runs.diagnoses import write_diagnosis
from stability_gap.runs.store import find_runs, read_run

pytestmark = pytest.mark.filterwarnings("ignore::stability_gap.RunWarning")
BRANCHES = {
    "plain": (),
    "control": ("branch.task=2", "branch.scenario.control=true"),
    "short": ("branch.task=2", "branch.steps=5"),
}


@pytest.fixture(scope="module")
def branches(tmp_path_factory):
    root = tmp_path_factory.mktemp("branches")
    shared = (*SMALL, "scenario.angles=[0,90,45]", "scenario.steps_per_task=14", "model.hidden=[8]")
    shared += ("accelerate=false", f"output_dir={root}")
    return root, {
        name: stability_gap.run(*shared, *own, progress=False) for name, own in BRANCHES.items()
    }


def test_each_branch_is_told_apart_and_a_control_is_no_rival(branches):
    root, _ = branches
    table = stability_gap.load_summary(root)
    assert table["branch.scenario.control"].count() == table["branch.steps"].count() == 1
    cautions = stability_gap.compare_runs(root, metrics=["depth"])["caution"]
    assert cautions.str.contains("unlike in tasks").all()


def test_data_orders_of_one_trunk_are_no_seeds(tmp_path):
    for order in (1, 2):
        fake_run(tmp_path, 90 + order, overrides=["branch.task=2", f"branch.seed={order}"])
    table = stability_gap.load_summary(tmp_path)
    assert table[["branch.seed", "n"]].values.tolist() == [[1, 1], [2, 1]]


def test_a_stored_run_knows_its_ramp(tmp_path):
    folder = fake_run(tmp_path, overrides=["branch.task=2", "branch.scenario.ramp=7"])
    assert read_run(folder).curves.plan.ramp == 7


def test_runs_of_other_pretrained_weights_are_not_pooled(tmp_path):
    for seed, digest in enumerate("aab"):
        scored_run(tmp_path, seed=seed, level=3 + seed, record={"pretrained_sha256": digest})
    table = stability_gap.load_summary(tmp_path)
    assert table[["pretrained_sha256", "n"]].values.tolist() == [["a", 2], ["b", 1]]


def test_an_adapter_is_named_beside_another_rate(tmp_path):
    fake_run(tmp_path, overrides=["adapter=lora", "optimizer.lr=0.001"])
    fake_run(tmp_path)
    assert stability_gap.load_summary(tmp_path)["adapter"].dropna().tolist() == ["lora"]
    assert len(stability_gap.load_runs(tmp_path, where={"adapter": "lora"})) == 1


def test_a_run_that_stops_early_says_so_and_shares_a_figure(call, branches):
    root, runs = branches
    assert "up to the run's early stop" in " ".join(runs["short"].summary().split())
    assert "early stop" not in runs["plain"].summary()
    assert "early stop" in " ".join(call(measure.main, runs["short"].folder).out.split())
    assert "these stop early" in call(aggregate.main, root).err
    lines = stability_gap.plot_bands(root).get_legend_handles_labels()[0]
    assert sorted(line.get_xdata()[-1] for line in lines) == [19, 42, 42]


def test_a_trained_control_is_found_without_a_flag(call, branches):
    root, runs = branches
    assert call(report.main, root).status == 0
    sentences = re.findall(r"Against their controls: [^.]* in 1\.", Path("report.html").read_text())
    assert len(sentences) == 2  # For the whole run, and for the short one.
    found = stability_gap.load_verdicts(runs["plain"].folder, control=runs["control"].folder)
    assert [(verdict["task"], verdict["during"]) for verdict in found] == [(1, 2), (1, 3)]
    assert "--control must name" in call(report.main, root, "--control", "optimizer=adam").err


def test_a_mean_of_chosen_tasks_is_not_called_one_of_all(call):
    scored_run(Path("runs"), score=ACCURACY, level=90, last_level=50, depth=5)
    assert "Means of all tasks, old and new: ACC" in call(aggregate.main, "runs").out
    assert "those of task 1 alone" in call(aggregate.main, "runs", "--task=1").out
    for flags, words in (([], "mean of all tasks: 70.00%"), (["--task=1"], "task 1: 90.00%")):
        call(report.main, "runs", *flags)
        assert f"final accuracy, {words}" in Path("report.html").read_text()


def test_the_guards_interventions_lie_under_the_curves(tmp_path):
    scored_run(tmp_path, probes={"guard": {"undone": {105: 1, 107: 1}}})
    run = read_run(*find_runs([tmp_path]))
    ticks = plot_run(run.curves, probes=run.probes).axes[2].collections
    assert [list(row.get_positions()) for row in ticks] == [[], [], [105, 107]]


def test_the_figure_of_a_diagnosis(call):
    record = diagnosed(Path("runs"))
    assert call(plot.main, "runs", "--kind=diagnosis", "--format=svg").out.endswith(
        "diagnosis.svg\n"
    )
    old, _, arms, layers = plot_diagnosis(record).axes
    assert [max(line.get_ydata()) for line in old.lines] == [3, 4, 3.25, 3.5]
    assert list(old.lines[2].get_xdata()) == [0, 1, 2]  # Three steps of the ladder stand for one.
    assert [bar.get_width() for bar in (*arms.patches, *layers.patches)] == [0.75, -2, 0.5]
    nothing = {"cause": "none", "arms": record["arms"][:2], "layers": [], "remedy": None}
    figure = plot_diagnosis(record | nothing)
    assert len(figure.axes) == 2 and rendered(figure, "svg")


def test_the_arms_of_a_diagnosis_stay_out_of_the_other_runs_tables(call):
    diagnosed(Path("runs/diagnosis_a"))
    assert set(stability_gap.load_runs("runs")["name"]) == {"control", "plain"}
    two_rivals(Path("runs"))
    assert set(stability_gap.load_runs("runs")["name"]) == {"a", "b"}
    assert "diagnosis_a: the arms of this diagnosis are left out" in call(compare.main, "runs").err
    assert len(stability_gap.load_summary(["runs", "runs/diagnosis_a"])) == 4
    assert len(stability_gap.load_summary("runs", where={"source": "diagnosis"})) == 2


def test_the_arms_of_two_diagnoses_are_no_rivals(call):
    for name in "ab":
        diagnosed(Path("runs", name))
    assert "these configurations differ in tasks" in call(aggregate.main, "runs").err


def test_the_page_recommends_only_a_remedy_that_helped_and_survives_damage(call):
    record = diagnosed(Path("runs/a"))
    record["remedy"] |= {"share": None, "settings": ["betas=[0,0.9]"]}
    write_diagnosis(Path("runs/a"), record)
    Path("runs/diagnosis.json").write_text("{")
    assert "Cannot read the diagnosis" in call(report.main, "runs").err
    shown = html.unescape(Path("report.html").read_text())
    assert "with no clear gain:</p>\n<pre>'betas=[0,0.9]'</pre>" in shown


def test_bold_goes_to_the_leaderboards_winner(call):
    table = call(
        aggregate.main,
        ROOT / "multirun_outputs/leaderboard/thesis",
        "--format=markdown",
        "--columns=mitigation,optimizer,depth",
    ).out
    (bold,) = (row.split(" | ") for row in table.splitlines() if "**" in row)
    first = (ROOT / "docs/results/leaderboard.md").read_text().partition("\n| 1 | ")[2].split(" | ")
    assert [bold[0].lstrip("| "), bold[1]] == first[:2]
