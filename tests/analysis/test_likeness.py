"""Only like runs are pooled, and only like rows without a flag are ranked."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers import ROOT, config, curves_of

import stability_gap
from stability_gap import aggregate, compare, report
from stability_gap.config.identity import folder_name
from stability_gap.metrics.curves import Curves
from stability_gap.runs.corrections import OUTDATED_SUFFIX, REVISION
from stability_gap.runs.writer import RunWriter

pytestmark = pytest.mark.filterwarnings("ignore::stability_gap.RunWarning")


def gap(depth=10.0, final=90.0):
    """Two tasks of 100 steps. The first is `depth` lower from step 103 to 112."""
    old = np.full(201, final)
    old[0], old[103:113] = 10, final - depth
    return curves_of(old, [10] + [final] * 100, switches=[100])


def thinned(curves, steps):
    return Curves(curves.steps[steps], curves.values[steps], curves.switches)


def first_task_only(curves):
    return Curves(curves.steps, curves.values * [1, np.nan], curves.switches)


def log(name="a", **settings):
    return {"source": "log", "name": name, **settings}


def keep(root, settings, seeds=(0, 1), depth=10, final=90, change=None, probes=None, **record):
    """Store a run per seed. Each is a tenth of its seed higher, and as much deeper."""
    folders = []
    for seed in seeds:
        own, curves = settings | {"seed": seed}, gap(depth + seed / 10, final + seed / 10)
        folders.append(root / folder_name(own))
        with RunWriter(folders[-1], own) as writer:
            writer.finish(change(curves) if change else curves, record, probes)
    return folders


def table(call, *arguments):
    done = call(aggregate.main, ".", "--format=json", "--strict", *arguments)
    return json.loads(done.out)["configurations"], done


def bold(call, *arguments):
    """The bold means of depth."""
    out = call(aggregate.main, ".", "--format=markdown", "--metrics=depth", *arguments).out
    return sorted(map(float, re.findall(r"\*\*(-?[\d.]+)", out)))


def named(*names):
    return {"change": lambda curves: replace(curves, names=names)}


UNLIKE = {
    "data_sha256": ({"data_sha256": "a" * 64}, {"data_sha256": "b" * 64}),
    "init_weights_sha256": ({"init_weights_sha256": "a" * 64}, {"init_weights_sha256": "b" * 64}),
    "tasks_sha256": ({"tasks_sha256": "a" * 64}, {"tasks_sha256": "b" * 64}),
    "task_names": (named("English", "German"), named("German", "English")),
    "test_size": ({"test_sizes": [100, 100]}, {"test_sizes": [50, 50]}),
    "eval_spacing": ({}, {"change": lambda c: thinned(c, np.arange(0, 201, 5))}),
    "tasks_measured": ({}, {"change": first_task_only}),
}


@pytest.mark.parametrize("key", UNLIKE)
def test_runs_of_one_name_under_other_conditions_are_kept_apart(call, tmp_path, key):
    one, other = UNLIKE[key]
    keep(tmp_path / "x", log(), (0, 1, 2), **one)
    keep(tmp_path / "y", log(), (2, 3), depth=5, **other)  # Seed 2 is no duplicate.
    rows, done = table(call)
    assert [(row["n"], round(row["depth"], 2)) for row in rows] == [(3, 10.1), (2, 5.25)]
    assert rows[0][key] != rows[1][key]
    assert done.status == 1 and re.search(f"unlike: .*seed=2,3.*{key}", done.err)
    assert bold(call) == []
    assert stability_gap.load_runs(tmp_path)[key].nunique() == 2
    (pair,) = stability_gap.compare_runs(tmp_path, metrics=["GD"]).itertuples()
    assert pair.first != pair.second and pair.caution.startswith("unlike in")


@pytest.mark.parametrize("key", UNLIKE)
def test_bold_and_best_are_among_like_rows(call, tmp_path, key):
    for place, conditions in enumerate(UNLIKE[key]):
        for lr in (1, 2):
            settings = log(optimizer={"lr": 10 * place + lr})
            keep(tmp_path, settings, depth=10 * place + lr, **conditions)
    assert bold(call) == [1.05, 11.05]
    assert [row["optimizer.lr"] for row in table(call, "--by=depth")[0]] == [1, 11]
    rows, done = table(call)
    assert (done.status, key in rows[0]) == (0, True)
    assert "ranked only against those that were measured" in done.err
    compared = call(compare.main, ".", "--metrics=depth")
    assert compared.out.count("unlike in") == 4 and "4 pairs differ in" in compared.err


@pytest.mark.parametrize(
    ("change", "ranked"),
    [
        ("data=fashion_mnist", False),
        ("scenario.angles=[0,10]", False),
        ("scenario.control=true", False),
        ("eval.split=validation", False),
        ("eval.resample=true", False),
        ("method=replay", True),
        ("scenario.growing=false", True),
        ("eval.average=0.9", True),
    ],
)
def test_which_settings_are_ranked_against_each_other(call, tmp_path, change, ranked):
    keep(tmp_path, config())
    keep(tmp_path, config(change), depth=5)
    assert bold(call) == ([5.05] if ranked else [])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"code_sha256": "a" * 64}, {"code_sha256": "b" * 64}),
        ({"versions": {"pytorch-optimizer": "3.11"}}, {"versions": {"pytorch-optimizer": "4.1"}}),
    ],
)
def test_other_code_is_not_pooled_but_is_ranked_and_compared(call, tmp_path, one, other):
    keep(tmp_path, log(), (0, 1), **one)
    keep(tmp_path / "edited", log(), (0, 1, 2), depth=5, **other)
    assert sorted(row["n"] for row in table(call)[0]) == [2, 3]
    assert bold(call) == [5.1]
    assert stability_gap.compare_runs(tmp_path, metrics=["depth"]).caution.tolist() == [""]


@pytest.mark.parametrize(("digests", "counts"), [("aaa", [3]), ("abc", [3]), ("aab", [2, 1])])
def test_recordings_pool_if_their_data_agree_or_follow_the_seed(call, tmp_path, digests, counts):
    for seed, digest in enumerate(digests):
        keep(tmp_path, log(source="recorder"), [seed], data_sha256=digest * 64)
    rows, done = table(call)
    assert [row["n"] for row in rows] == counts
    assert ("other test data" in done.err) == (digests == "abc")


def test_recordings_pool_although_a_gradient_scaler_skipped_other_updates(call, tmp_path):
    def skip_two(curves):
        return Curves(curves.steps[:-2], curves.values[2:], (98,))

    keep(tmp_path, log(source="recorder"), [0])
    keep(tmp_path, log(source="recorder"), [1], change=skip_two, skipped_updates=[2, 0])
    assert [(row["n"], round(row["depth"], 2)) for row in table(call)[0]] == [(2, 10.05)]
    assert stability_gap.plot_curves(tmp_path).axes and call(report.main, ".").status == 0


def test_the_whole_test_set_pools_whether_or_not_it_is_said_to_be_drawn_afresh(call, tmp_path):
    for seed, resample in enumerate(("true", "false")):
        keep(tmp_path, config("eval.samples=all", f"eval.resample={resample}"), [seed])
    assert [row["n"] for row in table(call)[0]] == [2]


def test_a_run_without_a_key_pools_with_those_that_agree_on_it(call, tmp_path):
    settings = config("data=npz", "data.path=a.npz")
    keep(tmp_path, settings, (0, 1))
    keep(tmp_path, settings, (2,), test_sizes=[70, 70])
    keep(tmp_path, settings, (3,), test_sizes=[70, 70], data_sha256="a" * 64)
    rows, done = table(call)
    assert ([row["n"] for row in rows], done.status) == ([4], 0)
    keep(tmp_path, settings, (4,), test_sizes=[70, 70], data_sha256="b" * 64)
    assert [row["n"] for row in table(call)[0]] == [2, 1, 1, 1]


def test_a_run_on_mnist_without_test_sizes_had_10000(call, tmp_path):
    keep(tmp_path, config(), (0,))
    keep(tmp_path, config(), (1,), test_sizes=[10_000] * 2)
    assert [row["n"] for row in table(call)[0]] == [2]
    keep(tmp_path, config(), (2,), test_sizes=[5000] * 2)
    assert [row["n"] for row in table(call)[0]] == [2, 1]


def test_small_differences_pool_with_a_note(call, tmp_path):
    keep(tmp_path, log(), (0,), test_sizes=[90, 110])
    holes = np.setdiff1d(np.arange(201), [0, 40, 150])
    keep(tmp_path, log(), (1,), change=lambda c: thinned(c, holes), test_sizes=[105, 95])
    rows, done = table(call)
    assert ([row["n"] for row in rows], done.status) == ([2], 0)
    assert "not all at the same steps" in done.err and "divided differently" in done.err


def test_a_hole_after_the_switch_is_another_schedule(call, tmp_path):
    keep(tmp_path, log(), (0,))
    keep(tmp_path, log(), (1,), change=lambda c: thinned(c, np.r_[:101, 120:201]))
    assert [row["eval_spacing"] for row in table(call)[0]] == [1, [1, 20]]
    assert [row["depth"] for row in table(call, "--where=eval_spacing=1")[0]] == [10]


def test_the_task_filter_makes_partial_and_whole_runs_alike(call, tmp_path):
    keep(tmp_path, log("whole"), final=80)
    keep(tmp_path, log("part", logged_tasks=1), depth=5, change=first_task_only)
    assert (bold(call), bold(call, "--task=1")) == ([], [5.05])
    assert list(stability_gap.load_summary(tmp_path, task=1)["ACC"]) == pytest.approx(
        [90.05, 80.05]
    )
    assert set(stability_gap.compare_runs(tmp_path, task=[1])["caution"]) == {""}
    assert set(stability_gap.load_runs(tmp_path, task=2)["name"]) == {"whole"}
    assert call(report.main, ".", "--task=1").status == 0
    assert "task 1 alone" in (tmp_path / "report.html").read_text(encoding="utf-8")
    for text, message in (("3", "no curve of task 3"), ("0", "from 1 on"), ("x", "from 1 on")):
        done = call(aggregate.main, ".", "--task", text)
        assert done.status == 2 and message in done.err


def test_copies_are_named_and_give_no_error_or_test(call, tmp_path):
    keep(tmp_path, log("copied"), range(10), change=lambda _: gap(1))
    keep(tmp_path, log("real"), range(10))
    (copied, real), done = table(call)
    assert [copied[key] for key in ("copies", "depth", "depth_se")] == [9, 1, None]
    assert real["copies"] == 0 and real["depth_se"] > 0
    assert (done.status, done.err.count("copy: "), bold(call)) == (1, 9, [10.45])
    (pair,) = stability_gap.compare_runs(tmp_path, metrics=["depth"]).itertuples()
    assert np.isnan([pair.p, pair.low]).all() and not pair.significant
    assert stability_gap.load_runs(tmp_path)["copy"].sum() == 9


@pytest.mark.parametrize(
    ("flag", "flawed", "status"),
    [
        ("2 collapsed", {"final": 11}, 1),
        ("single run", {"seeds": (0,)}, 0),
        ("1 diverged", {}, 1),
    ],
)
def test_a_flagged_row_is_never_bold_or_best(call, tmp_path, flag, flawed, status):
    keep(tmp_path, config("optimizer.lr=0.01"), depth=12)
    keep(tmp_path, config())
    keep(tmp_path, config("optimizer.lr=1"), depth=1, **flawed)
    if "diverged" in flag:
        keep(tmp_path, config("optimizer.lr=1"), (5,), depth=1, diverged_at=4)
    assert bold(call) == bold(call, "--include-diverged") == [10.05]
    assert [row["optimizer.lr"] for row in table(call, "--by=GD")[0]] == [0.1]
    done = call(aggregate.main, ".", "--strict")
    assert f"{flag}\n" in done.out and flag.split()[-1] in done.err
    assert done.status == status
    assert flag in call(compare.main, ".").out
    assert "a flagged one is shown" in table(call, "--best", "--where=optimizer.lr=1")[1].err


def test_outdated_runs_open_apart_from_current_ones(call, tmp_path):
    muon = config("optimizer=muon")
    for folder in keep(tmp_path, muon, depth=1):
        folder.rename(folder.with_name(folder.name + OUTDATED_SUFFIX))
    keep(tmp_path, muon, revision=REVISION)
    rows, done = table(call)
    assert [(row["n"], row["outdated"]) for row in rows] == [(2, False), (2, True)]
    assert (done.status, done.err.count("Train it again"), "duplicated" in done.err) == (
        1,
        2,
        False,
    )
    assert bold(call) == [10.05]
    assert [row["outdated"] for row in table(call, "--by=depth")[0]] == [False]
    for load in (stability_gap.load_runs, stability_gap.load_curves):
        assert load(tmp_path)["outdated"].mean() == 0.5
    pairs = stability_gap.compare_runs(tmp_path, metrics=["depth"], baseline={"optimizer": "muon"})
    assert pairs[["first", "caution"]].values.tolist() == [
        ["optimizer=muon outdated=true", "first: outdated"]
    ]
    labels = stability_gap.plot_curves(tmp_path).axes[0].get_legend_handles_labels()[1]
    assert labels == ["muon (n=2)", "muon outdated=true (n=2)"]
    assert call(report.main, ".").status == 0
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("Train it again") == 2


def test_a_doubted_run_gets_a_note(call, tmp_path):
    keep(tmp_path, config("model._target_=mine.Net"), (0,), engine="tuned")
    keep(tmp_path, config("model._target_=mine.Net"), (1,), engine="tuned", revision=REVISION)
    rows, done = table(call)
    assert ([row["n"] for row in rows], done.status) == ([2], 0)
    assert done.err.count("Run its training command again") == 1


@pytest.mark.parametrize(
    "key",
    ["n", "task", "step", "accuracy", "folder", "GD", "depth", "ACC_se", "x", "diverged", "copy"],
)
def test_a_setting_named_like_one_of_our_columns_is_kept(call, tmp_path, key):
    probes = {"loss": {"task 1": {3: 0.5}}}
    for value in (777, 888):
        keep(tmp_path, log(**{key: value}), probes=probes)
    keep(tmp_path / "plain", log(other=1), probes=probes)
    for name in ("summary", "runs", "curves", "probes"):
        load = getattr(stability_gap, f"load_{name}")
        frame, ours = load(tmp_path, where={key: [777, 888]}), load(tmp_path / "plain").columns
        assert set(frame[f"settings.{key}" if key in ours else key]) == {777, 888}
        assert set(ours) < set(frame.columns) and frame.columns.is_unique
        assert key not in ours or not {777, 888} & set(frame[key])
    for name in (key, f"settings.{key}"):
        assert [row["n"] for row in table(call, f"--where={name}=777")[0]] == [2]
    assert "888" in call(aggregate.main, ".").out


def test_the_released_columns_stay_and_depth_leads(call, tmp_path):
    keep(tmp_path, log())
    metrics = ("ACC", "FORG", "min-ACC", "TBP", "GD", "DS", "RS", "WC-ACC")
    metrics += ("WF-10", "WF-100", "WP-10", "WP-100")
    counts, floors = ["windows", "never_recovered", "diverged"], ["GD", "min-ACC", "TBP"]
    floors = [f"{metric}_floor" for metric in floors]
    with_errors = [metric + end for metric in metrics for end in ("", "_se")]
    released = {
        stability_gap.load_summary: ["name", "n", *with_errors, *counts, *floors],
        stability_gap.load_runs: ["name", "seed", *metrics, *counts, "folder", *floors],
    }
    for load, columns in released.items():
        found = list(load(tmp_path).columns)
        assert found[:3] == [*columns[:2], "depth"]
        assert {*columns, "rel-depth", "area", "anytime-ACC", "depth_floor"} < set(found)


def test_the_stored_plunge_that_gd_misses_is_named(call, tmp_path):
    for folder in (ROOT / "multirun_outputs" / "moments").glob("adam*seed8*"):
        shutil.copytree(folder, tmp_path / folder.name)
    notes = call(aggregate.main, ".", "--variant=thesis").err
    assert re.search(r"\[0,0.99\].*misses a plunge.*seed 8.*GD is 0.02 and depth 17.5", notes)
    assert not re.search(r"\[0.9,0.99\][^;]*misses a plunge", notes)
