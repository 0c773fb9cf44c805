import csv
import io
import json
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, fake_run

import stability_gap
from stability_gap import aggregate
from stability_gap.runs import store


@pytest.fixture
def runs(tmp_path):
    root = tmp_path / "runs"
    for seed, final in enumerate([90, 92, 97]):
        fake_run(root, final, seed=seed, overrides=(f"threads={seed + 1}",))
    for seed, final in enumerate([95, 96]):
        fake_run(root / "deep" / "er", final, seed=seed, overrides=("optimizer.lr=0.01",))
    fake_run(root, 80, overrides=("optimizer=adam",))
    return root


@pytest.fixture
def rows(call):
    def read(*arguments):
        result = call(aggregate.main, *arguments, "--format", "csv")
        assert result.status == 0, result.err
        return list(csv.DictReader(io.StringIO(result.out)))

    return read


def test_means_and_standard_errors_by_hand(runs, rows):
    adam, slow, fast = rows(runs)
    assert list(fast)[:5] == ["optimizer", "optimizer.lr", "n", "depth", "depth_se"]
    assert [fast[key] for key in ("optimizer", "optimizer.lr", "n")] == ["sgd", "0.1", "3"]
    assert float(fast["ACC"]) == 93
    assert float(fast["ACC_se"]) == pytest.approx((26 / 2 / 3) ** 0.5)
    assert (float(fast["GD"]), float(fast["min-ACC"])) == (10, 83)
    assert float(slow["ACC_se"]) == pytest.approx(0.5)
    assert (adam["n"], adam["ACC_se"]) == ("1", "")


def test_metrics_come_from_the_curves(tmp_path, rows):
    path = fake_run(tmp_path) / store.CURVES
    path.write_text(path.read_text().replace("20,90.0,90.0", "20,70.0,60.0"))
    assert float(rows(tmp_path)[0]["ACC"]) == 65
    assert float(rows(tmp_path, "--variant", "thesis")[0]["ACC"]) == 90


@pytest.mark.parametrize(
    "change",
    [
        "init_seed=0",
        "+optimizer.weight_decay=0.1",
        "optimizer._target_=my.SGD",
        "model=mlp3",
        "scenario.angles=[0,1]",
        "eval.samples=100",
        "eval.split=validation",
    ],
)
def test_unlike_runs_are_neither_pooled_nor_shown_alike(tmp_path, rows, change):
    fake_run(tmp_path)
    fake_run(tmp_path, seed=1, overrides=(change,))
    one, other = rows(tmp_path)
    assert one["n"] == other["n"] == "1"
    assert one != other


def test_every_unusable_run_is_named(call, runs):
    spoilt = [fake_run(runs, 10, seed=seed) for seed in (10, 11, 12)]
    (spoilt[0] / store.RECORD).unlink()
    (spoilt[1] / store.CURVES).write_bytes(b"\xff\x00")
    (spoilt[2] / store.RECORD).write_text('{"format_version": 99}')
    spoilt += [fake_run(runs, 10, seed=13, diverged_at=3), fake_run(runs / "z", 11)]
    result = call(aggregate.main, runs, runs / "deep", "--format", "json")
    content = json.loads(result.out)
    kinds = ["unfinished", "damaged", "newer format", "diverged", "duplicated"]
    named = {p["folder"]: p["kind"] for p in content["problems"] if p["folder"]}
    assert named == dict(zip(map(str, spoilt), kinds, strict=True))
    assert all(f"{kind}: {folder}" in result.err for folder, kind in named.items())
    assert "OTHER curves" in result.err
    row = content["configurations"][-1]
    assert (row["n"], row["ACC"], row["diverged"]) == (3, 93, 1)
    assert (result.status, call(aggregate.main, runs, "--strict").status) == (0, 1)
    assert "diverged" in call(aggregate.main, runs).out


def test_diverged_runs_count_only_on_request(tmp_path, rows):
    fake_run(tmp_path, 10, diverged_at=3)
    assert [rows(tmp_path)[0][key] for key in ("n", "ACC", "diverged")] == ["0", "", "1"]
    assert rows(tmp_path, "--include-diverged")[0]["ACC"] == "10.0"


@pytest.mark.parametrize(
    ("filters", "counts"),
    [
        (["optimizer=adam"], ["1"]),
        (["optimizer.lr=1e-2,.1"], ["2", "3"]),
        (["optimizer=sgd", "seed=0,1"], ["2", "2"]),
        (["optimizer.betas=[0.9, 0.99],[1,2]"], ["1"]),
        (["init_seed=null", "eval.resample=false"], ["1", "2", "3"]),
    ],
)
def test_filters(runs, rows, filters, counts):
    assert [row["n"] for row in rows(runs, *(f"--where={f}" for f in filters))] == counts


def test_best_setting_per_optimizer(runs, rows):
    def winners():
        return [(row["optimizer"], row["optimizer.lr"]) for row in rows("--best", runs)]

    assert winners() == [("adam", "0.001"), ("sgd", "0.01")]
    fake_run(runs, seed=5, overrides=("optimizer.lr=0.01",), diverged_at=1)
    assert winners() == [("adam", "0.001"), ("sgd", "0.1")]
    fake_run(runs, 20, overrides=("model=mlp3",))  # Another model is another contest.
    assert len(winners()) == 3


def test_the_best_is_bold(call, runs):
    latex, markdown = (call(aggregate.main, runs, "--format", f).out for f in ("latex", "markdown"))
    assert r"$\mathbf{95.50 \pm 0.50}$" in latex
    assert r"$93.00 \pm 2.08$" in latex
    assert all(rule in latex for rule in (r"\toprule", r"\midrule", r"\bottomrule"))
    assert "| **95.50 ± 0.50** |" in markdown
    assert "93.00 ± 2.08" in call(aggregate.main, runs).out


@pytest.mark.parametrize(
    ("form", "name", "shown"),
    [
        ("latex", r"[a_b]&\input{x}%", r"{[}a\_b{]}\&\textbackslash{}input\{x\}\%"),
        ("markdown", "<b>a|*b*\nc", r"&lt;b&gt;a\|\*b\*\\nc"),
        ("csv", "=1+1", "'=1+1,"),
        ("text", "\x1b[31mred", r"\x1b[31mred"),
    ],
)
def test_users_text_stays_text(call, tmp_path, form, name, shown):
    fake_run(tmp_path, name=name)
    assert shown in call(aggregate.main, tmp_path, "--format", form).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere", "Cannot read nowhere"),
        ("empty", "no finished run in empty"),
        ("runs --where optimiser=sgd", "Did you mean 'optimizer'"),
        ("runs --where optimizer=lion", "optimizer = adam, sgd"),
        ("runs --where adam", "Write key=value"),
        ("runs --where seed=0 --where seed=1", "twice"),
        ("runs --metrics acc", "Did you mean 'ACC'"),
    ],
)
def test_bad_input(call, runs, arguments, message):
    (runs.parent / "empty").mkdir()
    result = call(aggregate.main, *arguments.split())
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_data_frames(runs):
    summary = stability_gap.load_summary(runs, where={"optimizer": "sgd"})
    assert summary[["optimizer.lr", "n", "ACC"]].values.tolist() == [[0.01, 2, 95.5], [0.1, 3, 93]]
    each = stability_gap.load_runs(str(runs), where={"model.hidden": [400, 400], "seed": range(2)})
    assert each["ACC"].tolist() == [80, 95, 96, 90, 92]
    curves = stability_gap.load_curves([runs], where={"optimizer.betas": (0.9, 0.99)})
    assert curves.groupby("task")["step"].agg(["min", "max"]).values.tolist() == [[0, 20], [10, 20]]
    assert curves.query("task == 1 and step == 13")["accuracy"].item() == 70
    shutil.copytree(runs / "deep", runs / "twin")
    with pytest.warns(stability_gap.RunWarning, match="duplicated"):
        assert len(stability_gap.load_runs(runs)) == 6


def test_plot_shows_each_mean_curve(runs):
    fake_run(runs, 50, name=r"$\oops$")
    figure = stability_gap.plot_curves(runs)
    figure.savefig(io.BytesIO())
    lines = {line.get_label(): line.get_ydata() for line in figure.axes[0].get_lines()}
    assert lines["sgd lr=0.1 (n=3)"][[0, 13]].tolist() == [93, 83]
    with pytest.raises(stability_gap.InputError, match="between 1 and 2"):
        stability_gap.plot_curves(runs, task=3)


def test_analysis_imports_neither_torch_nor_hydra(runs):
    code = (
        "import sys, stability_gap, stability_gap.aggregate as a, studies.thesis.__main__\n"
        "a.main(sys.argv[1:]); stability_gap.plot_curves(sys.argv[1])\n"
        "print({'torch', 'hydra', 'numba'} & set(sys.modules))"
    )
    out = subprocess.check_output([sys.executable, "-c", code, runs], text=True, cwd=ROOT)
    assert out.endswith("set()\n")
