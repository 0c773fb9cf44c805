"""The report, used as a reader would use it."""

import base64
import csv
import io
import json
import re
import subprocess
from functools import cache
from xml.etree import ElementTree

import numpy as np
import pytest
from browser import LAPTOP, Page, start_browser
from helpers import ROOT, TINY, curves_of, fake_run, pdf_text, system_program
from scored_runs import HOSTILE, diagnosed, scored_run, two_rivals

import stability_gap
from stability_gap import report
from stability_gap.metrics.scores import ACCURACY
from stability_gap.reporting.verdicts import FINDING_WORDS
from stability_gap.runs.store import RECORD
from stability_gap.runs.writer import RunWriter

pytestmark = pytest.mark.filterwarnings("ignore::stability_gap.RunWarning")
STORED = ROOT / "multirun_outputs"
BENCHMARK, PROBED = STORED / "benchmark", ROOT / "tests" / "samples" / "format_1_kinds"
ADAGRAD = {"optimizer": "adagrad"}
MARKUP = [
    "</script><script>document.title='run'</script>",
    "<img src=x onerror=\"document.title='run'\">",
    "<a href='page.html'>a</a> <b>b</b> &amp; %{x} {{ 7*7 }} <!--",
    r"=1+1 \input{x}",
]


@pytest.fixture(scope="module")
def open_report(tmp_path_factory):
    @cache
    def written(*arguments):
        path = tmp_path_factory.mktemp("report") / "report.html"
        report.main([*map(str, arguments), "--out", str(path)])
        return path

    with start_browser() as browser:
        yield lambda *arguments, width=LAPTOP: Page(browser, written(*arguments), width)


def test_it_opens_on_the_gap_with_bands_and_explained_headings(open_report):
    page = open_report(BENCHMARK)
    assert page.texts(".finding h2") == ["A stability gap in 12 of 12 configurations."]
    (first, last), (low, high) = page.range(), page.range(axis="yaxis")
    assert 400 < first < 500 < last <= 1000 and 85 < low < high < 100
    assert page.run("return arguments[0].getBoundingClientRect().bottom", page.find(".plot")) < 768

    page.tick_only("adagrad")
    assert page.texts("#curves .entries li") == ["adagradrecovered gap in 10 of 10 seeds"]
    band, line = page.traces()
    curves = stability_gap.load_curves(BENCHMARK, where=ADAGRAD)
    by_step = curves[(curves.task == 1) & curves.step.between(first, last)].groupby("step").accuracy
    assert line["y"] == pytest.approx(list(by_step.mean()), abs=1e-4)
    upper = band["y"][: len(line["y"])]
    assert upper == pytest.approx(list(by_step.mean() + by_step.sem()), abs=1e-4)
    assert "time below" in page.find("#summary [data-column=TBP]").text
    page.assert_clean()


def test_single_runs_show_their_own_values(open_report):
    page = open_report(BENCHMARK)
    page.tick_only("adagrad")
    for menu, text in (("task", "2"), ("view", "the whole run"), ("seed", "seed 3")):
        page.choose(menu, text)
    curves = stability_gap.load_curves(BENCHMARK, where=ADAGRAD)
    one = curves[(curves.task == 2) & (curves.seed == 3)].accuracy
    assert page.lines()["adagrad (seed 3)"]["y"] == pytest.approx(list(one), abs=1e-4)

    each = stability_gap.load_runs(BENCHMARK, where=ADAGRAD)
    page.choose("metric", "GD: drop of the smoothed curve")
    _, runs, mean = page.traces("tradeoff")
    assert runs["y"] == pytest.approx(list(each.GD))
    assert mean["x"] == pytest.approx([each.ACC.mean()])
    page.find("#runs input").send_keys("adagrad")
    assert page.column("runs", "area") == [f"{area:.1f}" for area in each.area]
    assert "train optimizer=adagrad seed=1 eval.samples=2048" in page.column("runs", "command")[1]
    page.assert_clean()


def test_the_controls_and_the_chart_agree(open_report):
    page = open_report(BENCHMARK)
    page.choose("task", "3")
    assert page.chosen("view") == "switch to task 4, at step 1500"
    assert page.range()[0] < 1500 < page.range()[1] and len(page.lines()) == 7

    page.drag()
    zoom = page.range()
    assert zoom[0] > 1500 and page.chosen("view") == f"steps {zoom[0]} to {zoom[1]}"
    page.browser.get("about:blank")
    page.browser.back()
    page.settle()
    assert page.range() == zoom and page.chosen("view") == f"steps {zoom[0]} to {zoom[1]}"
    assert (page.chosen("task"), page.texts("#curves .ytitle")) == ("3", ["Task 3 accuracy (%)"])

    page.double_click()
    page.wait(lambda: page.chosen("view") == "the whole run")
    page.settle()
    assert page.range() == [0, 2000]
    page.browser.back()
    page.wait(lambda: page.range() == zoom)
    page.assert_clean()


def test_an_empty_view_says_why(open_report, tmp_path):
    two_rivals(tmp_path)
    scored_run(tmp_path, "a", seed=7)
    page = open_report(tmp_path)
    page.tick_only("b")
    page.choose("seed", "seed 7")
    assert page.texts("#curves .empty") == [
        "Nothing to draw: the ticked configurations have no run with seed 7."
    ]
    page.click("#none")
    assert page.texts("#curves .empty") == ["Nothing to draw: no configuration is ticked."]
    assert not page.find("#curves .save").is_enabled()


def test_a_probe_shares_the_x_axis(open_report, tmp_path):
    stability_gap.run(*TINY, "scenario.steps_per_task=30", "probe=loss", f"output_dir={tmp_path}")
    page = open_report(tmp_path)
    before = page.range()
    page.drag()
    assert page.range("probes") == page.range() != before
    page.choose("view", "the whole run")
    page.drag("probes")
    assert page.range("probes") == page.range() != [0, 60]
    assert page.save("probes", tmp_path / "saved").name.startswith("test-loss-task-1-steps")
    page.assert_clean()


def test_probes_and_runs_from_elsewhere(open_report):
    page = open_report(PROBED)
    commands, drawn = [], {}
    for experiment in page.options("experiment")[:-1]:
        page.choose("experiment", experiment)
        commands += page.column("runs", "command")
        page.choose("view", "the whole run")
        for probe in page.options("probe"):
            page.choose("probe", probe)
            (drawn[probe],) = page.traces("probes")
    assert drawn["Effective step size: all layers"]["y"] == pytest.approx([0.1] * 4, rel=1e-3)
    assert drawn["Old tasks on the line (%): step 2 on"]["x"] == [0, 0.5, 1]
    assert any("stability_gap.measure" in command for command in commands)
    page.assert_clean()


def test_a_saved_figure_names_its_lines_task_and_seeds(open_report, tmp_path):
    page = open_report(BENCHMARK)
    page.choose("task", "2")
    page.click("#all")
    saved = page.save("curves", tmp_path / "saved")
    assert saved.name.startswith("task-2-accuracy-as-task-3-starts-to-train-steps-9")
    words = list(ElementTree.parse(saved).getroot().itertext())
    assert {f"{name} (seeds 0–9)" for name in page.column("key")} < set(words)
    assert "Task 2 accuracy (%)" in words and any("standard error" in word for word in words)


def test_a_saved_scatter_plot_keeps_its_zoom(open_report, tmp_path):
    page = open_report(BENCHMARK)
    zoom = "return Plotly.relayout(arguments[0], {'yaxis.range': [100, 200]}).then(() => null)"
    page.run(zoom, page.find("#tradeoff .plot"))
    words = ElementTree.parse(page.save("tradeoff", tmp_path / "saved")).getroot().itertext()
    assert {"100", "200"} < set(words)


def test_a_copied_table_fits_a_page_of_latex(open_report, tmp_path):
    table = open_report(BENCHMARK).copy("summary", "latex")
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{table}\\end{{document}}")
    command = [system_program("pdflatex"), "-interaction=nonstopmode", "-halt-on-error", "paper"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and "Overfull" not in done.stdout


def test_tables_copy_as_csv_and_latex(open_report, tmp_path):
    two_rivals(tmp_path)
    page = open_report(tmp_path)
    page.sort("summary", "final")
    rows = list(csv.DictReader(io.StringIO(page.copy("summary", "csv"))))
    assert [row["configuration"] for row in rows] == ["a", "b"]
    assert [float(rows[1][key]) for key in ("depth", "depth_se")] == pytest.approx(
        [0.22, 0.02 / 3**0.5]
    )
    page.find("#key input[type=search]").send_keys("b")
    assert page.copy("key", "latex").splitlines()[3:] == [
        r"configuration & depth & final-old & final-new \\",
        r"\midrule",
        r"b & $\mathbf{0.2200 \pm 0.0115}$ & $4.0200 \pm 0.0115$ & $4.0200 \pm 0.0115$ \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


@pytest.mark.parametrize("folder", ["ranking", "moments"])
def test_lines_can_be_told_apart_and_the_key_hides_none(open_report, folder):
    page = open_report(STORED / folder)
    for experiment in page.options("experiment") or [None]:
        if experiment:
            page.choose("experiment", experiment)
        opening = [line["line"]["color"] for line in page.lines().values()]
        assert len(set(opening)) == len(opening)
        page.click("#all")
        looks = {(line["line"]["color"], line["line"]["dash"]) for line in page.lines().values()}
        assert len(looks) == len(page.column("key")) == len(page.texts("#curves .entries li"))
        scrolls = "return arguments[0].scrollHeight > arguments[0].clientHeight"
        assert not any(page.run(scrolls, page.find(key)) for key in ("#key .scroll", ".entries"))


@pytest.mark.parametrize("width", [LAPTOP, 683, 400])
def test_charts_fill_the_window_and_names_stay_in_view(open_report, width):
    page = open_report(BENCHMARK, width=width)
    assert page.run("return document.documentElement.scrollWidth") <= width
    for chart in ("curves", "tradeoff"):
        area, legend = page.find(f"#{chart} .nsewdrag").rect, page.find(f"#{chart} .entries").rect
        assert area["width"] > width / 2 and legend["y"] > area["y"] + area["height"]
    page.run("arguments[0].scrollLeft = 1e4", page.find("#runs .scroll"))
    assert page.find("#runs th:nth-child(2)").rect["x"] < 0 < page.find("#runs td").rect["x"]


def test_a_printed_page_has_whole_tables(open_report, tmp_path):
    page = open_report(BENCHMARK, "--where", "seed=5,6,7,8,9", "--metrics", "depth")
    assert len(page.column("runs")) == 50
    printed = page.browser.execute_cdp_cmd("Page.printToPDF", {"preferCSSPageSize": True})
    (tmp_path / "report.pdf").write_bytes(base64.b64decode(printed["data"]))
    text = "".join(pdf_text(tmp_path / "report.pdf", "-raw").split())
    assert text.count("python-mstability_gap.train") == 60 and text.count("seed=9") == 12
    pages = pdf_text(tmp_path / "report.pdf", "-raw").split("\f")
    assert all("folder" in own for own in pages if "multirun" in own)  # The runs' headings.
    assert all(cell.replace(" ", "") in text for cell in page.column("summary", "never recovered"))


def test_sorting_goes_by_size_and_leaves_the_undefined_last(open_report, tmp_path):
    for lr, final in ((0.01, 91), (0.1, 19.5), (0.001, 100), (0.00002, 50)):
        fake_run(tmp_path, final, overrides=[f"optimizer.lr={lr}"])
    fake_run(tmp_path, overrides=["optimizer.lr=3"], diverged_at=2)
    page = open_report(tmp_path)
    rates = ["2e-05", "0.001", "0.01", "0.1", "3"]
    assert page.sort("summary", "configuration") == [f"sgd lr={rate}" for rate in rates]
    assert page.sort("summary", "ACC") == ["19.50", "50.00", "91.00", "100.00", "n/a"]
    assert page.sort("summary", "ACC") == ["100.00", "91.00", "50.00", "19.50", "n/a"]
    for _ in ("ascending", "descending"):
        assert page.sort("summary", "never recovered")[-1] == "n/a"


def test_a_filter_matches_whole_numbers(open_report, tmp_path):
    for lr in (0.1, 0.15, 10.1):
        fake_run(tmp_path, 90.1, overrides=[f"optimizer.lr={lr}"])
    page = open_report(tmp_path)
    for word in ("0.1", " lr=0.10"):
        page.find("#key input[type=search]").send_keys(word)
        assert page.column("key") == ["sgd lr=0.1"]


def test_tasks_have_their_names(open_report, tmp_path):
    old, new = MARKUP[2], "German"
    two_rivals(tmp_path, names=(old, new), last_level=7)
    page = open_report(tmp_path)
    assert page.options("task") == [old, new]
    assert page.chosen("view") == "switch to German, at step 100"
    assert page.texts("#curves .ytitle") == [f"{old} loss (nats)"]
    assert page.texts("#tradeoff .xtitle") == ["Final loss (nats) on German"]
    assert set(page.texts(".about")) == {f"Old tasks: {old}. New task: German. "}
    assert page.column("key", "final-old") == ["4.0200 ± 0.0115", "3.0100 ± 0.0058"]
    assert page.column("key", "final-new") == ["7.0000 ± 0.0000"] * 2
    metrics, units = (page.column("differences", short) for short in ("metric", "unit"))
    assert {("FORG", "nats"), ("TBP", "steps")} < set(zip(metrics, units, strict=True))
    assert page.column("runs", "command")[1] == page.copy("runs", "command", 2) == "# name=b seed=1"
    assert page.find_all("b, svg a, p a[href='page.html']") == []
    page.assert_clean()


def test_the_tolerance_decides_what_no_gap_must_rule_out(call, tmp_path):
    for seed in range(3):
        jitter = 90 + np.random.default_rng(seed).normal(0, 0.3, 401)
        config = {"source": "recorder", "name": "flat", "seed": seed}
        with RunWriter(tmp_path / str(seed), config) as writer:
            writer.finish(curves_of(jitter, jitter[200:], switches=[200]), {"diverged_at": None})
    for flags, kind in (([], "no gap"), (["--tolerance=0.1"], "undecided")):
        assert call(report.main, ".", *flags).status == 0
        page = (tmp_path / "report.html").read_text(encoding="utf-8")
        assert re.search(r"<h2>(.*)</h2>", page)[1].lower().startswith(FINDING_WORDS[kind])
    assert "above 0" in call(report.main, ".", "--tolerance=0").err


def test_the_differences_follow_the_ticks_and_show_both_p_values(open_report):
    page = open_report(BENCHMARK)
    page.tick_only("rmsprop", "adagrad")
    assert page.column("differences", "metric") == ["depth", "ACC", "min-ACC", "GD", "TBP"]
    assert page.column("differences", "tests") == ["330"] * 5
    found = stability_gap.compare_runs(BENCHMARK)
    pair = found[found["first"].str.contains("adagrad") & found.second.str.contains("rmsprop")]
    for short, values in (("p", pair.p), ("p (Holm)", pair.p_holm)):
        shown = [float(text.lstrip("< ")) for text in page.column("differences", short)]
        assert shown == pytest.approx(list(values), abs=1e-4)

    page.click("#all")
    page.click("#differences .more")
    rows = list(csv.DictReader(io.StringIO(page.copy("differences", "csv"))))
    ends = ("first - second_low", "first - second_high")
    apart = [row for row in rows if float(row[ends[0]]) > 0 or float(row[ends[1]]) < 0]
    assert {row["differs"] for row in apart} == {"yes", "only before correction"}


def test_outdated_runs_are_flagged(open_report, tmp_path):
    for seed in (0, 1):
        path = fake_run(tmp_path, 90 + seed, seed=seed, overrides=["optimizer=muon"]) / RECORD
        path.write_text(json.dumps(json.loads(path.read_text()) | {"revision": 0}))
    page = open_report(tmp_path)
    assert page.column("key", "flags") == ["outdated"]
    assert page.column("runs", "state") == ["outdated"] * 2


def test_a_diverged_configuration_does_not_count_as_one_without_a_gap(open_report, tmp_path):
    two_rivals(tmp_path)
    scored_run(tmp_path, "c", diverged_at=150)
    page = open_report(tmp_path)
    assert page.texts(".finding h2") == ["A stability gap in 2 of 2 configurations."]
    assert "leaves out 1 of the 3 configurations" in page.find(".finding p").text


def test_sparse_runs_are_said_to_be_too_sparse(open_report):
    page = open_report(STORED / "grid", "--where", "optimizer=rmsprop")
    assert page.texts(".finding h2") == ["These runs were evaluated too sparsely to show a gap."]
    assert page.chosen("view") == "the whole run" and len(page.lines()) == 6
    assert not page.find("#against-final").is_displayed()


def test_the_leaderboard_ranks_each_scenario_on_its_own(open_report):
    flags = "--where", "optimizer=adam", "--baseline", "mitigation=none"
    page = open_report(STORED / "leaderboard", *flags)
    assert page.options("experiment")[:3] == ["small_buffer", "split", "thesis"]
    page.choose("experiment", "split")
    summary = stability_gap.load_summary(STORED / "leaderboard/split", where={"optimizer": "adam"})
    best = summary.sort_values("depth").iloc[0]
    assert page.column("key")[0] == f"adam {best.mitigation}"
    assert "Experiment: split." in page.copy("summary", "latex")
    assert page.column("key", "depth")[0] == f"{best.depth:.2f} ± {best.depth_se:.2f}"
    assert "adam (seeds 0–4)" in page.lines()
    assert set(page.column("differences", "second")) == {"adam"}
    page.assert_clean()


def test_one_score_at_a_time(open_report, tmp_path):
    def peaks():
        return sorted(max(line["y"]) for line in page.lines().values())

    def titles():
        return page.texts("#curves .ytitle, #tradeoff .xtitle")

    shape = {"switches": (0, 0), "schedule": "near_switch", "score": HOSTILE}
    two_rivals(tmp_path, ACCURACY, scale=22)
    two_rivals(tmp_path, **shape)
    scored_run(tmp_path, seed=3, diverged_at=7, **shape)
    scored_run(tmp_path, switches=(0,), unseen_last=True)
    page = open_report(tmp_path)
    assert peaks() == pytest.approx([66.22, 88.44])
    assert titles() == ["Task 1 accuracy (%)", "Final accuracy (%) over all tasks"]
    assert page.column("summary", "ACC") == ["88.44 ± 0.25", "66.22 ± 0.13"]

    page.choose("experiment", HOSTILE.label)
    assert peaks() == pytest.approx([3.52, 4.24])
    assert titles() == [f"Task 1 {HOSTILE.label}", f"Final {HOSTILE.label} on task 3"]
    assert page.texts("#better") == ["left"]
    assert page.column("summary", "final") == ["4.0200 ± 0.0115", "3.0100 ± 0.0058"]
    assert page.find_all("b, i") == []

    page.choose("experiment", "loss (nats)")
    assert page.options("task") == ["1"] and titles()[1] == "Final loss (nats) on old tasks"
    page.assert_clean()


def test_a_run_beside_its_control_with_its_guard_and_rate(open_report, tmp_path):
    guard = {"budget": 1, "largest_drop": 0.5, "updates": 200, "steered": 2, "shortened": 0}
    guard |= {"undone": 1, "kept": 0.9, "stalled_at": None, "seconds": 1}
    readings = {
        "guard": {"steered": {103: 1, 104: 1}, "undone": {105: 1}},
        "learning rate": {"lr": {100: 0.0, 110: 0.5, 300: 0.25}},
    }
    for seed in (0, 1):
        scored_run(tmp_path, "a", seed, depth=0.5 + seed, record={"guard": guard}, probes=readings)
        scored_run(tmp_path, "same data", seed, depth=0.25 + seed / 2)
    page = open_report(tmp_path, "--control", "name=same data")
    page.tick_only("a")
    peaks = {name: max(line["y"]) for name, line in page.lines().items()}
    assert peaks == {"a (seeds 0–1)": 4, "control of a (seeds 0–1)": 3.5}
    assert "Against their controls: a stability gap in 2." in page.find(".finding p").text
    assert page.texts("#curves small") == ["against the control: recovered gap in 2 of 2 seeds"]

    page.choose("control", "subtracted")
    page.choose("seed", "seed 1")
    assert max(page.lines()["a (seed 1)"]["y"]) == 0.75
    (ticks,) = page.traces("guard")
    assert (ticks["x"], ticks["y"]) == ([103, 104, 105], [0, 0, 2])
    assert page.texts("#guard .ytick") == ["steered", "shortened", "undone"]
    assert "it undid 1" in " ".join(page.find("#guard small").text.split())
    assert page.traces("rate")[0]["y"] == [0, 0.5, 0.25]
    assert page.range("guard") == page.range("rate") == page.range()
    page.assert_clean()


def test_a_diagnosis_comes_first(open_report, tmp_path):
    diagnosed(tmp_path)
    page = open_report(tmp_path)
    assert page.texts(".finding h2")[0] == "Cause: overshoot"
    assert page.run("return arguments[0].naturalWidth", page.find(".diagnosis img")) > 600
    assert page.texts(".diagnosis tr:nth-child(3) td") == [
        r"<b>$\ladder_3$",
        "overshoot",
        "removes 75 [62, 88]",
        "0.2500 [0.1250, 0.3750]",
        "4.0000",
    ]
    assert page.texts(".diagnosis pre") == ["lr=0.1"]
    assert page.chosen("control") == "beside"
    page.assert_clean()


def test_markup_in_names_stays_text(open_report, tmp_path):
    root = tmp_path / "<i>runs"
    for name in MARKUP:
        for seed in (0, 1):
            fake_run(root, 90 + seed, name=name, seed=seed)
    fake_run(root, name=MARKUP[1], seed=2, diverged_at=3)
    (fake_run(root, seed=9) / "curves.csv").write_text("<u>cut")
    page = open_report(root, "--title", "<h1>mine")
    assert page.browser.title == "<h1>mine"
    assert sorted(page.column("summary")) == sorted(page.texts("#curves .name")) == sorted(MARKUP)
    assert page.find_all("img, b, i, u, svg a, td a") == []
    assert all(word in page.find("#warnings").text for word in ("damaged", "diverged", "<i>runs"))
    words = ElementTree.parse(page.save("tradeoff", tmp_path / "saved")).getroot().itertext()
    assert {f"{name} (seeds 0–1)" for name in MARKUP} < set(words)
    assert "\n'=1+1 " in page.copy("key", "csv")
    assert r"=1+1 \textbackslash{}input\{x\}" in page.copy("key", "latex")
    page.assert_clean()
