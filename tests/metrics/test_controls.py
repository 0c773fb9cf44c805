"""A verdict against a control, on the paired difference, and a budget."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, fake_run
from scipy.signal import lfilter

from stability_gap import InputError, load_verdicts, measure, verdicts
from stability_gap.metrics.budget import find_breaches
from stability_gap.metrics.curves import Curves, Plan
from stability_gap.metrics.definitions import compute_metrics
from stability_gap.metrics.scores import LOSS
from stability_gap.metrics.verdicts import FALLS, judge
from stability_gap.runs.writer import RunWriter

STEPS = np.arange(161)
SINCE = (STEPS - 80).clip(min=0)
DIP = SINCE / 5 * np.exp(1 - SINCE / 5)  # It is 1 at step 85.
NOISE = np.random.default_rng(0).normal(0, 0.1, (2, 161))


def pair(own=0.0, shared=0.0):
    """Return a run's curves and its control's, which are identical up to the switch at step 80."""
    control = 90 + NOISE[0] - shared
    old = control + NOISE[1] * (SINCE > 0) - own
    return np.c_[old, np.linspace(50, 85, 161)], np.c_[control, control]


def test_a_dip_that_the_control_has_too_is_no_gap():
    run, control = pair(shared=8 * DIP)
    assert verdicts(run, [80])[0]["kind"] == "recovered"
    (verdict,) = verdicts(run, [80], control=control)
    assert (verdict["kind"], verdict["against_control"]) == ("no gap", True)
    assert verdict["depth"] == pytest.approx(-NOISE[1, 81:].min())


def test_a_gap_below_the_shared_jitter_is_found():
    run, control = pair(2 * DIP, 2 * (-1.0) ** STEPS)
    assert verdicts(run, [80])[0]["kind"] == "undecided"
    (verdict,) = verdicts(run, [80], control=control[:, 0])
    assert verdict["kind"] == "recovered" and "against the control" in verdict["text"]
    assert verdict["depth"] == pytest.approx((2 * DIP - NOISE[1])[81:].max())


@pytest.mark.parametrize(("own", "finding"), [(0, "no gap"), (SINCE / 8, "forgetting")])
def test_a_control_tells_why_a_loss_worsens_steadily(own, finding):
    run, control = (13 - curves[80:] / 10 for curves in pair(own, SINCE / 8))
    assert verdicts(run, [0], score="loss")[0]["finding"] == "worse"
    (verdict,) = verdicts(run, [0], score="loss", control=control)
    assert verdict["finding"] == finding
    assert verdict["tolerance"] == pytest.approx(0.05 * run[0, 0])


def test_runs_that_part_at_the_switch_seldom_show_a_gap():
    rng = np.random.default_rng(0)
    found = 0
    for _ in range(100):
        shocks = rng.normal(0, 0.2, (2, 161))
        shocks[1, :81] = shocks[0, :81]
        old, control = 90 + lfilter([1], [1, -0.8], shocks)
        found += verdicts(np.c_[old, old], [80], control=control)[0]["kind"] in FALLS
    assert found <= 5


def test_tasks_that_repeat_the_old_data_are_not_paired():
    run, control = pair()
    found = verdicts(np.c_[run, run[:, 1]], [80, 120], control=np.c_[control, control[:, 0]])
    assert [(verdict["task"], verdict["during"]) for verdict in found] == [(1, 2), (1, 3)]


def stored(folder, values, config=(), steps=STEPS, switches=(80,), names=(), **record):
    config = {"source": "recorder", "name": folder.name, "seed": 0} | dict(config)
    score = LOSS if "eval" in config else Curves.score
    with RunWriter(folder, config) as writer:
        writer.finish(Curves(steps, values[steps], switches, score, names), record)
    return folder


def test_stored_runs_and_logs_give_the_verdict_of_their_arrays(tmp_path, call):
    run, control = pair(3 * DIP, 8 * DIP)
    (expected,) = verdicts(run, [80], control=control)
    first = stored(tmp_path / "run", run)
    second = stored(tmp_path / "control", control[:, :1], switches=())
    assert load_verdicts(first, control=second) == [expected]
    pd.DataFrame({"step": STEPS, "acc_1": run[:, 0], "acc_2": run[:, 1]}).to_csv("run.csv")
    pd.DataFrame({"step": STEPS, "acc_1": control[:, 0]}).to_csv("control.csv")
    for ours, theirs in ((first, second), ("run.csv", "control.csv"), ("run.csv", second)):
        flags = ("--switches", 80, "--control", theirs, "--no-plot", "--format", "json")
        (verdict,) = json.loads(call(measure.main, ours, *flags).out)["verdicts"]
        assert verdict["text"] == expected["text"]
    text = call(measure.main, first, "--control", second).out
    assert "Verdict against the control: a stability gap." in text


@pytest.mark.parametrize(
    ("unlike", "cause"),
    [
        ({"steps": STEPS[::2]}, "no value of english at 40 of the run's steps, first at step 81"),
        ({"steps": STEPS[:121]}, "first at step 121"),
        ({"switches": (70,)}, r"switches at the steps \[80\], and its control at \[70\]"),
        ({"config": {"eval": {"score": LOSS.to_config()}}}, "its control the loss"),
        ({"names": ("french", None)}, "the control has french in its place"),
        ({"test_sizes": [400, 400]}, "other test sets: test_sizes of task 1 is 500"),
        ({"test_sha256": ["b", "b"]}, "other test sets"),
        ({"diverged_at": 100}, "diverged"),
    ],
)
def test_an_unlike_control_is_refused(tmp_path, call, unlike, cause):
    run, control = pair()
    facts = {"names": ("english", "german"), "test_sizes": [500, 300], "test_sha256": ["a", "c"]}
    first = stored(tmp_path / "run", run, **facts)
    second = stored(tmp_path / "control", control, **unlike)
    with pytest.raises(InputError, match=cause):
        load_verdicts(first, control=second)
    done = call(measure.main, first, "--control", second)
    assert (done.status, done.out) == (2, "")


def test_a_trained_control_pairs_only_the_task_that_it_repeats():
    def folder(experiment, seed):
        return next((ROOT / "multirun_outputs" / experiment).glob(f"adam*seed{seed}*"))

    found = load_verdicts(folder("whole_test_set", 0), control=folder("control", 0))
    assert [verdict["task"] for verdict in found] == [1, 1, 1] and found[0]["kind"] in FALLS
    with pytest.raises(InputError, match="seed is 0"):
        load_verdicts(folder("whole_test_set", 0), control=folder("control", 1))


def test_a_control_that_branches_late_says_nothing_on_earlier_switches():
    values = np.c_[90 + NOISE[0] - 8 * DIP, 80 + NOISE.T]
    run = Curves(STEPS, values, (80, 120))
    control = replace(run, plan=Plan(control_from=2))
    assert [(v.task, v.during) for v in judge(run, control=control)] == [(1, 3), (2, 3)]


def test_a_control_needs_the_runs_pretrained_model(tmp_path):
    run, control = (fake_run(tmp_path, overrides=[f"scenario.control={c}"]) for c in (False, True))
    for folder in (run, control):
        record = json.loads((folder / "run.json").read_text())
        (folder / "run.json").write_text(json.dumps(record | {"pretrained_sha256": folder.name}))
    with pytest.raises(InputError, match="pretrained_sha256 is"):
        load_verdicts(run, control=control)


@pytest.mark.parametrize("switch", [0, 160])
def test_a_gap_late_in_a_ramp_is_found(switch):
    steps = np.arange(switch + 161)
    old = 90 + np.resize(NOISE, len(steps)) - 3 * np.exp(-(((steps - switch - 110) / 8) ** 2))
    (verdict,) = judge(Curves(steps, np.c_[old, 80 + 0 * old], (switch,), plan=Plan(ramp=110)))
    assert verdict.kind == "recovered"


def test_a_brief_gap_late_in_a_ramp_is_found_against_a_control():
    run, control = pair(5 * np.exp(-(((SINCE - 60) / 3) ** 2)))
    ramped = Curves(STEPS, run, (80,), plan=Plan(ramp=60))
    assert judge(ramped, control=Curves(STEPS, control, (80,)))[0].kind == "recovered"


def test_no_gap_needs_dense_evaluations_throughout_a_ramp():
    steps = STEPS[(STEPS <= 40) | (STEPS % 10 == 0)]
    curves = Curves(steps, 90 + NOISE.T[steps], (0,))
    assert judge(curves)[0].kind == "no gap"
    assert judge(replace(curves, plan=Plan(ramp=100)))[0].kind == "too few"


OLD = [90.0] * 11 + [88, 85, 89, 90, 90, 90, 90, 90, 90, 90]  # Its depth is 5, at step 12.


@pytest.mark.parametrize(
    ("budget", "status"),
    [("5", 0), ("4.9", 3), ("birds=1", 3), ("1=6", 0), ("cars=1", 2), ("-1", 2), ("nan", 2)],
)
def test_measure_fails_on_a_breach(call, budget, status):
    pd.DataFrame({"step": range(21), "acc_birds": OLD, "acc_cars": 80}).to_csv("log.csv")
    done = call(measure.main, "log.csv", "--switches", 10, f"--budget={budget}", "--no-plot")
    assert done.status == status
    assert ("at step 12, its accuracy is 5 points worse" in done.err) == (status == 3)


def test_a_breach_is_a_depth_above_the_budget_or_a_divergence():
    curves = Curves(STEPS, 3 + NOISE.T[:, [0, 1, 1]], (50, 100), LOSS)
    depths = [gap.depth for gap in compute_metrics(curves).windows.values()]
    assert [breach.drop for breach in find_breaches(curves, 0)] == pytest.approx(depths)
    assert not find_breaches(curves, max(depths))
    assert [breach.step for breach in find_breaches(curves, 9, diverged_at=120)] == [120, 120]


@pytest.mark.parametrize("last", [80, 90])
def test_a_budget_that_cannot_be_checked_does_not_pass(last):
    values = np.c_[np.where(last >= STEPS, 90.0, np.nan), np.full(161, 80.0)]
    with pytest.raises(InputError, match="cannot be checked"):
        find_breaches(Curves(STEPS, values, (80,)), 1)
