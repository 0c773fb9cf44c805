"""The report in a real browser. Without Chromium these are skipped, unless SYSTEM_TESTS is set."""

import os
import shlex
import shutil

import pytest
from helpers import ROOT, config, fake_run
from scored_runs import HOSTILE, scored_run, two_rivals
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

import stability_gap
from stability_gap import report
from stability_gap.config.identity import identity
from stability_gap.config.overrides import command_for
from stability_gap.metrics.scores import ACCURACY
from stability_gap.runs import store

BENCHMARK = ROOT / "multirun_outputs" / "benchmark"
QUIET = ("gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage")
MARKUP = [
    "</script><script>document.title='run'</script>",
    "<img src=x onerror=\"document.title='run'\">",
    "<a href='page.html'>a</a> <b>b</b> &amp; %{x} {{ 7*7 }} <!--",
]


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        assert not os.environ.get("SYSTEM_TESTS"), "chromium or chromedriver is not on PATH"
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    # Chromium looks up its makers' hosts even with its background networking off.
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.binary_location = program
    flags = ["headless", "no-first-run", "window-size=1400,1100", *(f"disable-{q}" for q in QUIET)]
    for flag in flags + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        yield running


def settle(browser):
    WebDriverWait(browser, 120).until(
        lambda b: b.execute_script("return document.body.dataset.state") == "ready"
    )


def open_report(browser, call, tmp_path, *arguments):
    assert call(report.main, *arguments).status == 0
    browser.get((tmp_path / "report.html").as_uri())
    settle(browser)


def choose(browser, name, text):
    Select(browser.find_element(By.ID, name)).select_by_visible_text(text)
    settle(browser)


def column(browser, table, title):
    return browser.execute_script(
        """const table = document.getElementById(arguments[0]);
        const at = [...table.rows[0].cells].findIndex((cell) => cell.textContent === arguments[1]);
        return [...table.tBodies[0].rows].map((row) => row.cells[at].textContent);""",
        table,
        title,
    )


def assert_clean(browser):
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


def test_the_whole_benchmark(browser, call, tmp_path):
    open_report(browser, call, tmp_path, BENCHMARK)
    chart = "return document.getElementById('curves')"
    assert len(browser.find_elements(By.CSS_SELECTOR, "#curves .js-line")) == 12
    curves = stability_gap.load_curves(BENCHMARK, where={"optimizer": "adagrad"})
    mean = curves[curves.task == 1].groupby("step").accuracy.mean()
    assert browser.execute_script(f"{chart}.data[0].y") == pytest.approx(list(mean), abs=1e-4)

    choose(browser, "task", "2")
    choose(browser, "seed", "3")
    one = curves[(curves.task == 2) & (curves.seed == 3)].accuracy
    assert browser.execute_script(f"{chart}.data[0].y.join()").split(",") == [
        f"{value:.15g}" for value in one
    ]
    area = browser.find_element(By.CSS_SELECTOR, "#curves .nsewdrag")
    actions = webdriver.ActionChains(browser).move_to_element(area).click_and_hold()
    actions.move_by_offset(60, 30).move_by_offset(60, 30).release().perform()
    low, high = browser.execute_script(f"{chart}.layout.xaxis.range")
    assert 1200 < low < high < 1500
    choose(browser, "zoom", "switch at 1000")
    assert browser.execute_script(f"{chart}.layout.xaxis.range") == [950, 1250]

    assert len(browser.find_elements(By.CSS_SELECTOR, "#tradeoff .scatterlayer .point")) == 132
    each = stability_gap.load_runs(BENCHMARK, where={"optimizer": "adagrad"})
    for metric in ("GD", "depth"):
        choose(browser, "gap", metric)
        drawn = browser.execute_script("return document.getElementById('tradeoff').data[0].y")
        assert drawn == pytest.approx(list(each[metric]))
    assert column(browser, "runs", "area")[0] == f"{each['area'][0]:.1f}"
    heading = browser.find_element(By.XPATH, "//table[@id='summary']//th[.='FORG']")
    for descending in (False, True):
        heading.click()
        values = [float(text.split()[0]) for text in column(browser, "summary", "FORG")]
        assert values == sorted(values, reverse=descending)
    assert len(column(browser, "differences", "differs")) == 4 * 66
    assert column(browser, "runs", "command")[1].endswith("train optimizer=adagrad seed=1")
    assert_clean(browser)


def test_markup_in_names_stays_text(browser, call, tmp_path):
    root = tmp_path / "<i>runs"
    for name in MARKUP:
        for seed in (0, 1):
            fake_run(root, 90 + seed, name=name, seed=seed)
    fake_run(root, name=MARKUP[1], seed=2, diverged_at=3)
    (fake_run(root, seed=9) / "curves.csv").write_text("<u>cut")
    open_report(browser, call, tmp_path, root, "--title", "<h1>mine")
    assert browser.title == "<h1>mine"
    assert sorted(column(browser, "summary", "optimizer")) == sorted(MARKUP)
    legend = browser.find_elements(By.CSS_SELECTOR, "#tradeoff .legendtext")
    assert sorted(e.get_attribute("textContent") for e in legend) == sorted(
        f"optimizer={name}" for name in MARKUP
    )
    assert browser.find_elements(By.CSS_SELECTOR, "img, b, u, svg a, td *, li *") == []
    warnings = browser.find_element(By.ID, "warnings").text
    assert all(word in warnings for word in ("damaged", "diverged", "<i>runs"))
    assert_clean(browser)


def test_one_score_at_a_time(browser, call, tmp_path):
    def peaks():
        script = "return document.getElementById('curves').data.map((t) => Math.max(...t.y))"
        return browser.execute_script(script)

    def titles():
        found = browser.find_elements(By.CSS_SELECTOR, "#curves .ytitle, #tradeoff .xtitle")
        return [title.get_attribute("textContent") for title in found]

    shape = {"switches": (0, 0), "schedule": "near_switch", "score": HOSTILE}
    two_rivals(tmp_path, ACCURACY, scale=22)
    two_rivals(tmp_path, **shape)
    scored_run(tmp_path, seed=3, diverged_at=7, **shape)
    scored_run(tmp_path, switches=(0,), unseen_last=True)
    open_report(browser, call, tmp_path, ".")
    assert peaks() == pytest.approx([66.22, 88.44])
    assert titles() == ["Task 1 accuracy (%)", "Final accuracy, ACC (%)"]

    choose(browser, "score", f"{HOSTILE.label}, lower is better")
    choose(browser, "zoom", "switch at 0")
    assert peaks() == pytest.approx([3.52, 4.24])
    assert titles() == [f"Task 1 {HOSTILE.label}", f"Final {HOSTILE.label}"]
    chart = "return document.getElementById('curves')"
    assert browser.execute_script(f"{chart}.layout.xaxis.range") == [-20, 100]
    assert browser.find_element(By.ID, "better").text == "left"
    assert not browser.find_element(By.ID, "unplaced").is_displayed()

    choose(browser, "score", "loss (nats), lower is better")
    assert [option.text for option in Select(browser.find_element(By.ID, "task")).options] == ["1"]
    assert browser.find_element(By.ID, "unplaced").is_displayed()
    assert column(browser, "summary", "ACC") == ["66.22 ± 0.13", "88.44 ± 0.25"]
    assert column(browser, "summary-2", "final") == ["3.0100 ± 0.0058", "4.0200 ± 0.0115"]
    assert column(browser, "differences-2", "metric") == ["final", "worst", "GD", "TBP"]
    assert browser.find_elements(By.CSS_SELECTOR, "b, .caption *, li *") == []
    assert_clean(browser)


def test_probes_and_runs_from_elsewhere(browser, call, tmp_path):
    open_report(browser, call, tmp_path, ROOT / "tests" / "samples" / "format_1_kinds")
    choose(browser, "probe", "Effective step size: all layers")
    drawn = browser.execute_script("return document.getElementById('probes').data.map((t) => t.y)")
    assert drawn == [pytest.approx([0.1] * 4, rel=1e-3)]
    choose(browser, "probe", "Old tasks on the line (%): step 2 on")
    assert browser.execute_script("return document.getElementById('probes').data[0].x") == [
        0,
        0.5,
        1,
    ]
    assert any("stability_gap.measure" in text for text in column(browser, "runs", "command"))
    assert_clean(browser)


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        ("optimizer=nag", "optimizer.momentum=0.3", "seed=4", "init_seed=1", "model=mlp3"),
        ("optimizer=adam", "optimizer.betas=[0,0.9]", "+optimizer.eps=1e-6", "eval.samples=all"),
        ("~optimizer.momentum", "scenario.angles=[0,12.5]", "scenario.control=true", "device=auto"),
        (r"""optimizer.name='a "b" \'c\', $(d) \${e} ü\\'""",),
        ("optimizer.name='1e3'",),
        ("probe=[path,loss]", "probe.loss.every=3", "method=gem", "scenario=split_task"),
        ("branch.task=2", "optimizer@branch.optimizer=adam", "data=npz", "data.path='a b.npz'"),
    ],
)
def test_the_command_composes_its_run_again(overrides):
    wanted = config(*overrides)
    words = shlex.split(command_for({"config": wanted}))
    assert config(*words[3:]) == wanted


def test_the_command_of_a_run_from_an_earlier_release():
    (folder,) = store.find_runs([ROOT / "tests" / "samples" / "format_1"])
    run = store.read_run(folder)
    assert identity(config(*shlex.split(command_for(run.record))[3:])) == identity(run.config)
