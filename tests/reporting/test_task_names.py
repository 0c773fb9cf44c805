"""What a user calls the tasks is in every table, data frame and figure, as text."""

import csv
import io
import json

import pytest
from scored_runs import scored_run, two_rivals

import stability_gap
from stability_gap import aggregate, compare, plot
from stability_gap.metrics.scores import ACCURACY
from stability_gap.reporting.plots import plot_run, rendered
from stability_gap.runs import store

pytestmark = pytest.mark.filterwarnings("ignore::stability_gap.RunWarning")
NAMES = ("English", "Code", "German")
TASKS = {"old_tasks": "English, Code", "new_task": "German"}


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    root = tmp_path_factory.mktemp("named")
    two_rivals(root, switches=(0, 100), names=NAMES)
    return root


def test_rows_for_programs(call, named):
    for load in (stability_gap.load_runs, stability_gap.load_summary, stability_gap.compare_runs):
        assert load(named)[list(TASKS)].drop_duplicates().to_dict("records") == [TASKS]
    curves = stability_gap.load_curves(named)
    assert dict(zip(curves["task"], curves["task_name"], strict=True)) == dict(enumerate(NAMES, 1))
    content = json.loads(call(compare.main, named, "--format=json").out)
    assert TASKS.items() < content["configurations"][0].items()
    only = stability_gap.load_summary(named, task=2)
    assert (only["old_tasks"][0], only["new_task"][0]) == ("Code", "")


@pytest.mark.parametrize("form", ["text", "markdown", "latex"])
@pytest.mark.parametrize("command", [aggregate, compare])
def test_tables_for_reading(call, named, command, form):
    out = call(command.main, named, "--format", form).out
    assert "Old tasks: English, Code." in out and "New task: German." in out
    assert "Means of all tasks, old and new: final, anytime." in out


def test_old_and_new_stand_apart_where_their_mean_points_the_wrong_way(call, tmp_path):
    for seed in (0, 1):
        for name, old, new in (("a", 80, 20), ("b", 70, 90)):
            shape = {"level": old + seed, "last_level": new + seed, "names": ("cats", "dogs")}
            scored_run(tmp_path, name, seed, score=ACCURACY, **shape)
    found = stability_gap.compare_runs(tmp_path).set_index("metric")["difference"]
    assert found[["ACC", "old-ACC", "new-ACC"]].tolist() == pytest.approx([-30, 10, -70])
    call(plot.main, ".", "--kind=table")
    table = (tmp_path / "figures" / "table.tex").read_text()
    assert r"depth & old-ACC & new-ACC \\" in table and "Old tasks: cats." in table


def test_figures(named):
    assert stability_gap.plot_bands(named, task=2).get_ylabel() == "Code loss (nats)"
    assert stability_gap.plot_curves(named).axes[0].get_ylabel() == "English loss (nats)"
    axes = stability_gap.plot_switch(named, new_task=3)
    assert axes.get_xlabel() == "Updates since German began"
    assert axes.get_ylabel().split() == ["Change", "in", "English", "loss", "(nats)"]
    axes = stability_gap.plot_tradeoff(named, against="new-ACC")
    assert "English, Code" in axes.get_ylabel().replace("\n", " ")
    assert "German" in axes.get_xlabel() and "English" not in axes.get_xlabel()
    assert stability_gap.plot_tradeoff(named, task=1).get_xlabel() == "final loss, English (nats)"


def test_runs_that_disagree_on_a_name(call, tmp_path):
    scored_run(tmp_path, "a", names=("English", "German"))
    scored_run(tmp_path, "b", names=("German", None))
    first, second = call(aggregate.main, ".", "--format=markdown").out.splitlines()[-2:]
    assert r"| a | \[English,German\] |" in first and r"| b | \[German,null\] |" in second
    assert stability_gap.plot_bands(tmp_path).get_ylabel().startswith("English / German loss")


def test_names_stay_text(call, tmp_path):
    names = (r"=$\x{$ <b>", "_new\n%")
    scored_run(tmp_path / "runs", names=names)
    (row,) = csv.DictReader(io.StringIO(call(aggregate.main, "runs", "--format=csv").out))
    assert (row["old_tasks"], row["new_task"]) == (f"'{names[0]}", r"_new\n%")
    latex = call(aggregate.main, "runs", "--format=latex").out
    assert (
        r"=\$\textbackslash{}x\{\$ \textless{}b" in latex and r"\_new\textbackslash{}n\%" in latex
    )
    assert "&lt;b&gt;" in call(aggregate.main, "runs", "--format=markdown").out
    assert call(plot.main, "runs", "--format=svg").status == 0  # `\x` is no mathematics.
    (folder,) = store.find_runs([tmp_path / "runs"])
    figure = plot_run(store.read_run(folder).curves)
    rendered(figure, "svg")
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [names[0], r"_new\n%"]
