"""Follow the tutorial and the how-to pages as a reader would, and check what they claim."""

import re
import shlex
import sys
from glob import glob

import pytest
import tiny_models
from helpers import ROOT

from stability_gap import load_summary
from stability_gap.__main__ import main
from stability_gap.sweeps import launchers

pytestmark = pytest.mark.filterwarnings("ignore::stability_gap.RunWarning")
# The pages' claims hold with less work too.
SHORTER = {
    "seed=0,1,2": "seed=0,1",
    "seed=range(5)": "seed=range(3)",
    "eval.schedule=near_switch": "eval.schedule=near_switch eval.samples=1000",
    "steps_per_task=[100,40]": "steps_per_task=10",
    "stability-gap diagnose": "stability-gap diagnose --orders 3",
}


def wording(text):
    return " ".join(re.sub(r"-?\d+(\.\d+)?", "#", text).split())


@pytest.fixture
def follow(call, capsys, tmp_path, monkeypatch):
    """Run a page's blocks in this process: starting Python anew would take most of the time."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.setattr(launchers, "cores", lambda: 1)
    monkeypatch.setattr(sys, "path", list(sys.path))  # The command adds its folder.

    def run_commands(block):
        output = ""
        for long, short in SHORTER.items():
            block = block.replace(long, short)
        for line in block.replace("\\\n", "").splitlines():
            program, *words = shlex.split(line, comments=True)
            assert program == "stability-gap"
            done = call(main, *(found for word in words for found in sorted(glob(word)) or [word]))
            assert done.status == 0, done.err
            output += done.out
        return output

    def run(page):
        output = ""
        text = (ROOT / "docs" / page).read_text(encoding="utf-8")
        for kind, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
            if kind == "text":
                assert wording(block) in wording(output)
            elif named := re.match(r"# (\S+\.\w+)\n", block):
                (tmp_path / named[1]).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / named[1]).write_text(block)
            elif kind == "python":
                exec(block, {"__name__": "__main__"})
                output = capsys.readouterr().out
            else:
                output = run_commands(block)

    return run


def test_the_tutorial(follow, tmp_path):
    tiny_models.timm_resnet(tmp_path / "resnet18.a1_in1k")  # A folder goes before the hub.
    follow("tutorial.md")
    depth = load_summary("outputs/tutorial").set_index("optimizer").depth
    assert depth["rmsprop"] < 0.7 * depth["sgd"]
    assert load_summary("outputs/guarded").depth.item() < 0.4 * depth["sgd"]
    assert list(load_summary("outputs/pretrained").windows) == [1]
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
