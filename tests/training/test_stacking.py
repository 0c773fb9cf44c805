import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import SMALL, small, trained

import stability_gap
from stability_gap import train
from stability_gap.runs import store
from stability_gap.training.stacking import rules, stacked_run
from stability_gap.training.stacking.stacked_run import train_stack

BASE = ("model.hidden=[20]", "eval.samples=15")


def flat(run):
    return torch.cat([p.detach().flatten().cpu() for p in run.model.parameters()])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "settings",
    [
        "optimizer=sgd clip=0.05 freeze=[*.bias]",
        "optimizer=nag scenario=split_task eval.every=3",
        "optimizer=adam switch=reset_first schedule.warmup=2",
        "optimizer=adamw scenario=permuted eval.samples=all normalise=true",
        "optimizer=rmsprop method=finetune switch=reset eval.resample=true",
        "eval.resample=true eval.new_every=5 scenario.steps_per_task=9 optimizer.lr=0.01",
        "optimizer=adagrad scenario=split_class scenario.growing=false",
        "optimizer=radam model=cnn model.channels=[3]",
    ],
)
def test_each_seed_of_a_stack_is_its_single_run(settings, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no cuda device")
    given = *BASE, "scenario.steps_per_task=6", *settings.split()
    stacked = [small(*given, f"seed={seed}", f"device={device}").prepare() for seed in (0, 5, 2)]
    assert rules.unsupported_reason(stacked[0]) is None
    for run, result in zip(stacked, train_stack(stacked), strict=True):
        single = small(*given, f"seed={run.settings.seed}").prepare()
        start, expected = flat(single), trained(single).curves
        assert (flat(run) - flat(single)).norm() < 1e-2 * (flat(single) - start).norm()
        np.testing.assert_array_equal(result.curves.steps, expected.steps)
        differing = ~np.isclose(result.curves.values, expected.values, equal_nan=True)
        assert differing.sum() <= 1  # Sums round otherwise, which can tip an image over.


def test_a_seed_that_diverges_takes_no_other_along():
    runs = [small(*BASE, "clip=1", f"seed={seed}").prepare() for seed in (0, 1)]
    runs[0].model[1].weight.data[0, 0] = torch.nan
    assert [result.record["diverged_at"] for result in train_stack(runs)] == [0, None]


def test_a_stack_reads_nothing_back_while_it_trains(monkeypatch):
    """On a GPU, each of these would make the host wait."""
    runs = [small(*BASE, "clip=1", f"seed={seed}").prepare() for seed in (0, 1)]
    monkeypatch.setattr(stacked_run, "collect_result", lambda *given: SimpleNamespace(record={}))
    with torch.profiler.profile() as profile:
        train_stack(runs)
    names = {event.key for event in profile.key_averages()}
    assert "aten::bmm" in names and not names & {"aten::item", "aten::nonzero"}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("optimizer=muon", "element-wise"),
        ("optimizer=adafactor", "element-wise"),
        ("optimizer=sam", "element-wise"),
        ("optimizer._target_=targets.Closed", "element-wise"),
        (
            "optimizer._target_=stability_gap.optimizers.sgd_with_plain_head",
            "by their shapes",
        ),
        ("method=gem", "only joint"),
        ("probe=loss", "probes"),
        ("lr_factors={head:2}", "lr_factors"),
        ("precision=bf16", "precision"),
        ("schedule.restart=false", "do not restart"),
        ("scenario.steps_per_task=[0,4,4,4]", "in the past"),
        ("model._target_=targets.altered +model.how=counter", "changes its own"),
        ("model._target_=targets.altered +model.how=counting_buffer", "changes its own"),
        ("+hooks.a._target_=targets.Diary", "hooks"),
        ("model._target_=targets.altered +model.how=gradient_hook", "has hooks"),
        ("model._target_=targets.altered +model.how=closure", "patched"),
        ("model=resnet18 model.width=2", "running statistics"),
        ("model._target_=targets.stochastic +data.size=28", "random layers"),
    ],
)
def test_what_cannot_be_stacked(settings, cause):
    assert cause in rules.unsupported_reason(small(*settings.split()).prepare())


def test_a_stacked_sweep_gives_ordinary_runs_and_resumes(call, tmp_path):
    sweep = "-m", *SMALL, *BASE, "stack=3", "hydra.launcher.n_jobs=1"
    assert "2 new" in call(train.main, *sweep, "seed=1,3").out
    done = call(train.main, *sweep, "optimizer=sgd,adafactor", "seed=range(6)")
    assert "10 new, 2 skipped" in done.out and "one by one: the optimizer" in done.out
    sizes = [store.read_run(f).record.get("stacked") for f in sorted(tmp_path.glob("outputs/sgd*"))]
    assert sizes == [3, 2, 3, 2, 3, None]
    with pytest.warns(stability_gap.RunWarning):  # Such short runs get notes.
        assert stability_gap.load_summary(tmp_path)["n"].tolist() == [6, 6]


def test_seeds_with_buffers_of_their_own_are_not_stacked(call):
    own = "model._target_=targets.altered", "+model.how=random_buffer"
    done = call(
        train.main, "-m", *SMALL, *BASE, *own, "stack=2", "seed=0,1", "hydra/launcher=basic"
    )
    assert "2 new" in done.out and "differ in more than their parameters" in done.out


def test_a_failure_of_one_unstacked_seed_is_its_own(call):
    unlucky = "method._target_=targets.Unlucky", "stack=3", "seed=0,1,2", "hydra/launcher=basic"
    done = call(train.main, "-m", *SMALL, *BASE, *unlucky)
    assert "2 of 3 runs finished" in done.out
    (failure,) = [line for line in done.err.splitlines() if line.startswith("failed:")]
    assert "seed=1" in failure and "ZeroDivisionError" in failure


def test_a_finished_stack_frees_its_graphs_without_the_garbage_collector(monkeypatch):
    class Recorded:
        def __init__(self, function):
            self.function = function
            graphs.append(weakref.ref(self))

        def __call__(self, rows):
            return self.function(rows)

    graphs, runs = [], [small(*BASE, f"seed={seed}").prepare() for seed in (0, 1)]
    monkeypatch.setattr(stacked_run, "Graphed", Recorded)
    monkeypatch.setattr(rules, "update_config_for", lambda run: (run.phases[0].update, True))
    gc.disable()
    try:
        train_stack(runs)
        assert [graph() for graph in graphs] == [None] * 4
    finally:
        gc.enable()


def test_seeds_with_tasks_of_their_own_are_not_stacked(call):
    sweep = "-m", *SMALL, *BASE, "scenario._target_=targets.shuffled", "hydra/launcher=basic"
    done = call(train.main, *sweep, "stack=2", "seed=0,1")
    assert "2 new" in done.out and "the seeds' tasks differ" in done.out
    done = call(train.main, *sweep, "stack=2", "seed=0,1", "scenario.angles=[0]")
    assert "2 new" in done.out and "one by one" not in done.out
