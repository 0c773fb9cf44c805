"""What the defaults must get right: the headline, the bar on a gap, and censored values."""

import json
import math

import numpy as np
import pytest
from helpers import ROOT, config, curves_of
from scored_runs import scored_run, two_rivals

import stability_gap
from stability_gap import aggregate, compare, plot
from stability_gap.config.identity import folder_name
from stability_gap.metrics.definitions import METRICS
from stability_gap.metrics.scores import ACCURACY, LOSS
from stability_gap.runs.corrections import REVISION
from stability_gap.runs.writer import RunWriter

pytestmark = pytest.mark.filterwarnings("ignore::stability_gap.RunWarning")


def store(root, *overrides, level=90, depth=5, below=10, before=None, seeds=(0, 1)):
    """The old task is at `before`, `depth` lower for `below` of 50 steps, and then at `level`."""
    for seed in seeds:
        start = level if before is None else before
        old = np.array([start] * 21 + [start - depth] * below + [level] * (50 - below)) + seed
        settings = config(*overrides) | {"seed": seed}
        with RunWriter(root / folder_name(settings), settings) as writer:
            curves = curves_of(old, [level + seed] * 51, switches=[20])
            writer.finish(curves, {"diverged_at": None, "revision": REVISION})


def best_rates(root, metric="depth"):
    return stability_gap.load_summary(root, best=metric)["optimizer.lr"].tolist()


def test_depth_comes_first_everywhere(call, tmp_path):
    two_rivals(tmp_path / "runs", ACCURACY, scale=22)
    for load in (stability_gap.load_summary, stability_gap.load_runs):
        assert next(column for column in load("runs") if column in METRICS) == "depth"
    assert stability_gap.compare_runs("runs")["metric"][0] == "depth"
    for command in (aggregate, compare):
        assert call(command.main, "runs").out.split()[1:3] == ["n", "depth"]
    call(plot.main, "runs", "--kind=table")
    assert r"configuration & n & depth & ACC \\" in (tmp_path / "figures/table.tex").read_text()


def test_compare_finds_the_plunge_without_a_first_moment():
    """The depths are worked out here from the curves, as docs/metrics.md defines them."""
    folder = ROOT / "multirun_outputs" / "moments"
    where = {"branch.optimizer.betas": [(0, 0.99), (0.9, 0.99)]}
    curves = stability_gap.load_curves(folder, where=where).query("task == 1")
    runs = ["branch.optimizer.betas", "seed"]
    baseline = curves.query("495 < step <= 500").groupby(runs)["accuracy"].mean()
    depths = baseline - curves.query("step > 500").groupby(runs)["accuracy"].min()
    without, usual = depths.groupby(runs[0]).mean()
    first = stability_gap.compare_runs(folder, where=where).iloc[0]
    assert (first["metric"], first["difference"]) == ("depth", pytest.approx(without - usual))
    assert first["difference"] == pytest.approx(4.50, abs=0.005) and first["low"] > 0


@pytest.mark.parametrize("metric", ["depth", "area", "min-ACC"])
def test_a_gap_wins_only_above_the_bar(tmp_path, metric):
    store(tmp_path, "optimizer.lr=0.1", level=74, depth=50)
    store(tmp_path, "optimizer.lr=0.01", level=73.5, depth=45)
    store(tmp_path, "optimizer.lr=0.001", level=33, depth=1)
    assert best_rates(tmp_path, metric) == [0.01]
    assert best_rates(tmp_path, "ACC") == [0.1]


def test_a_late_learner_has_no_small_gap_to_win_with(tmp_path):
    store(tmp_path, "optimizer.lr=0.1")
    store(tmp_path, "optimizer.lr=0.01", before=88, depth=1)
    assert best_rates(tmp_path) == [0.1]


def test_the_bar_holds_for_single_runs_and_where_plain_training_fails(tmp_path):
    store(tmp_path, "optimizer.lr=1", level=30)
    store(tmp_path, "optimizer.lr=0.1", "mitigation=lpr", level=74, seeds=[0])
    store(tmp_path, "optimizer.lr=0.001", "mitigation=lpr", level=33, depth=1)
    assert best_rates(tmp_path) == [0.1, 1]


def test_the_bar_of_a_loss_is_one_percent(tmp_path):
    for lr, level, depth in ((1, 3.0, 0.3), (2, 3.02, 0.2), (3, 3.04, 0.1)):
        settings = {"optimizer": {"lr": lr}}
        scored_run(tmp_path, score=LOSS, level=level, depth=depth, settings=settings)
    assert best_rates(tmp_path) == [2]


def test_an_optimizer_below_the_bar_enters_with_its_nearest_and_is_not_bold(call, tmp_path):
    store(tmp_path, level=90, depth=8)
    store(tmp_path, "optimizer=adam", "optimizer.lr=0.1", level=70, depth=2)
    store(tmp_path, "optimizer=adam", "optimizer.lr=0.01", level=69.5, depth=1)
    done = call(aggregate.main, ".", "--by=depth", "--metrics=depth", "--format=markdown")
    assert [row.split(" | ")[:4] for row in done.out.splitlines()[2:]] == [
        ["| adam", "0.1", "2", "2.00 ± 0.00"],
        ["| sgd", "0.1", "2", "**8.00 ± 0.00**"],
    ]
    assert "nearest is shown: optimizer=adam" in done.err
    assert "misses the bar: optimizer=adam" in done.err


@pytest.mark.parametrize(("split", "said"), [("test", True), ("validation", False)])
def test_a_choice_on_the_test_data_is_called_that(call, tmp_path, split, said):
    store(tmp_path, f"eval.split={split}")
    assert "test data" not in call(aggregate.main, ".", "--best").err
    store(tmp_path, f"eval.split={split}", "optimizer.lr=0.01")
    for command, *flags in ((aggregate,), (plot, "--kind=table")):
        assert ("by ACC on the test data" in call(command.main, ".", "--best", *flags).err) == said


def test_censored_recoveries_give_a_bound(call, tmp_path):
    store(tmp_path, "optimizer=adam", below=50, seeds=range(3))
    for seed, below in enumerate((18, 28, 50)):  # Smoothing adds 2 steps, and the next is back.
        store(tmp_path, "optimizer=nag", below=below, seeds=[seed])
    for seed, below in enumerate((7, 8, 9)):
        store(tmp_path, below=below, seeds=[seed])
    flags = ".", "--metrics=TBP"
    never, partly, always = call(aggregate.main, *flags, "--format=markdown").out.splitlines()[2:]
    assert "| ≥ 50.0 |" in never and "| ≥ 34.0 ± 8.5 |" in partly
    assert "| **11.0 ± 0.6** |" in always
    assert stability_gap.load_summary(".")["TBP_is_bound"].tolist() == [True, True, False]
    assert stability_gap.load_runs(".")["TBP_is_bound"].sum() == 4

    content = json.loads(call(compare.main, *flags, "--format=json").out)
    ends = [(row["TBP_low"], row["TBP_high"]) for row in content["configurations"]]
    assert ends[0] == (None, None) and ends[1][0] < 34 and ends[1][1] is None
    assert ends[2] == pytest.approx((11 - 4.303 / 3**0.5, 11 + 4.303 / 3**0.5), abs=1e-3)
    out = call(compare.main, *flags).out
    assert "16.0 (censored)" in out and "≥ 39.0 [36.5, ∞)" in out and "[50.0, 50.0]" not in out
    turned = stability_gap.compare_runs(".", metrics="TBP", baseline={"optimizer": "adam"})
    assert turned[["low", "high"]].values[1] == pytest.approx([-math.inf, -36.516], abs=1e-3)


def test_a_difference_without_spread_has_no_interval(call, tmp_path):
    store(tmp_path, depth=5.1, seeds=range(3))
    store(tmp_path, "optimizer=adam", depth=2.3, seeds=range(3))
    out = call(compare.main, ".", "--metrics=depth").out
    assert "[" not in out and "too few seeds to tell" in out


@pytest.mark.parametrize(
    ("wanted", "name"),
    [("1", "one"), ("1.0", "one"), ("true", "yes"), ("0", "zero"), ("[1]", "ones")],
)
def test_a_filter_tells_a_number_from_a_truth_value(call, tmp_path, wanted, name):
    values = {"one": 1, "yes": True, "zero": 0, "no": False, "ones": [1], "yeses": [True]}
    for own, value in values.items():
        scored_run(tmp_path, own, settings={"x": value})
    done = call(aggregate.main, ".", f"--where=x={wanted}", "--format=json")
    assert [row["name"] for row in json.loads(done.out)["configurations"]] == [name]
