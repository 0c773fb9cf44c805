"""Follow the tutorial and the how-to pages as a reader would, and check what they claim."""

import os
import re
import subprocess
import sys
import sysconfig

import pytest
from helpers import ROOT

from stability_gap import load_summary

pytestmark = pytest.mark.filterwarnings("ignore::stability_gap.RunWarning")
ENVIRONMENT = os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}


def wording(text):
    return " ".join(re.sub(r"-?\d+(\.\d+)?", "#", text).split())


@pytest.fixture
def follow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")

    def run(page):
        output = ""
        text = (ROOT / "docs" / page).read_text(encoding="utf-8")
        for kind, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
            if kind == "text":
                assert wording(block) in wording(output)
            elif named := re.match(r"# (\S+\.\w+)\n", block):
                (tmp_path / named[1]).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / named[1]).write_text(block)
            else:
                command = {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}[kind]
                done = subprocess.run(
                    [*command, block], env=ENVIRONMENT, capture_output=True, text=True
                )
                assert done.returncode == 0, done.stderr
                output = done.stdout

    return run


def test_the_tutorial(follow, tmp_path):
    follow("tutorial.md")
    depth = load_summary("outputs/tutorial").set_index("optimizer").depth
    assert depth["rmsprop"] < 0.7 * depth["sgd"]
    for name in ("report.html", "figures/switch.pdf", "figures/table.tex"):
        assert (tmp_path / name).stat().st_size


def test_measure_my_model(follow):
    follow("how-to/measure-my-model.md")
    assert list(load_summary("outputs/mine").windows) == [1]


def test_measure_my_logs(follow):
    follow("how-to/measure-my-logs.md")
    assert list(load_summary("outputs/logged").n) == [3]


def test_compare_two_settings(follow):
    follow("how-to/compare-two-settings.md")
    less, more = load_summary("outputs/momentum").itertuples()
    assert less.depth < more.depth and less.ACC < more.ACC


def test_close_a_gap(follow):
    follow("how-to/close-a-gap.md")
    rows = load_summary("outputs/remedy").set_index("mitigation")
    change = rows.loc["curriculum", ["depth", "ACC", "anytime-ACC"]] - rows.loc["none"]
    assert change["depth"] < -1 and abs(change["ACC"]) < 1 and change["anytime-ACC"] < 0


def test_add_a_method(follow):
    follow("how-to/add-a-method.md")
    forgetting = load_summary("outputs/recent").set_index("method").FORG
    assert forgetting["recent"] > forgetting["joint"] + 5
