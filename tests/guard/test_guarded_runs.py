"""`mitigation=guard` in our own trainer."""

import numpy as np
import pytest
import tiny_models
import torch
from helpers import SMALL, config, killed_at, small, small_run

from stability_gap import InputError
from stability_gap.guard.in_run import guard_among
from stability_gap.train import main
from stability_gap.training.run import Job
from stability_gap.training.state import TrainState

SETTING = (
    *("scenario.angles=[0,90,180]", "scenario.steps_per_task=[25,12,12]"),
    *("model.hidden=[16]", "optimizer.lr=0.3"),
)
GUARDED = (*SETTING, "mitigation=guard", "mitigation.guard.budget=5")


@torch.no_grad()
def scores_on_probes(experiment):
    found = []
    for probe in experiment.guard_engine.tests:
        batch = probe.fetch(np.arange(len(probe)), None)
        total, count = probe.objective.evaluate(experiment.model, batch)
        found.append(probe.objective.score.sign * float(total / count))
    return np.array(found)


def largest_drop(experiment):
    """Train, and return the largest drop of any old task's probe since the last switch."""
    state = TrainState(experiment)
    drops = [0.0]
    for phase in experiment.phases:
        baselines = scores_on_probes(experiment)
        for _ in range(phase.length):
            state.update()
            drops += list((baselines - scores_on_probes(experiment))[: phase.task])
    return max(drops)


@pytest.mark.filterwarnings("ignore::stability_gap.RunWarning")
@pytest.mark.parametrize(
    "changes",
    [
        "",
        "method=finetune accelerate=false",
        "method=replay mitigation=[guard,curriculum] mitigation.curriculum.steps=3",
        "optimizer=muon optimizer.adamw_lr=0.1 mitigation.guard.budget=0.1",
        "accumulate=2 precision=bf16 switch=reset",
    ],
)
def test_no_probe_drops_by_more_than_the_budget(changes):
    experiment = small(*GUARDED, *changes.split()).prepare()
    drop = largest_drop(experiment)
    record = guard_among(experiment.mitigations).keeper.record()
    assert drop == pytest.approx(record["largest_drop"], abs=1e-4)
    assert drop <= 5 + 1e-4
    assert record["shortened"] + record["undone"] > 0
    assert (record["steered"] > 0) == ("finetune" not in changes)


def test_without_a_tight_budget_the_probe_would_drop_further():
    assert largest_drop(small(*GUARDED, "mitigation.guard.budget=1000").prepare()) > 20


@pytest.mark.filterwarnings("ignore::stability_gap.RunWarning")
def test_it_holds_a_language_models_loss_under_lora(tmp_path):
    pytest.importorskip("peft")
    files = ",".join(map(str, tiny_models.text_files(tmp_path)))
    overrides = (
        *("model=hf", f"model.id={tiny_models.gpt2(tmp_path / 'model')}", "adapter=lora"),
        *(
            "data=text",
            f"data.files=[{files}]",
            "scenario=domains",
            "scenario.steps_per_task=[8,8]",
        ),
        *("optimizer=adam", "optimizer.lr=0.1", "mitigation=guard", "mitigation.guard.samples=4"),
    )
    experiment = Job(config(*overrides, "mitigation.guard.budget=0.001")).prepare(threads=1)
    assert largest_drop(experiment) <= 0.001 + 1e-5
    assert guard_among(experiment.mitigations).keeper.record()["kept"] < 1


def test_the_probe_is_training_data_that_no_task_trains_on():
    def rows(examples):
        return {row.numpy().tobytes() for row in examples.pixels}

    experiment = small(*GUARDED, "mitigation.guard.samples=30").prepare()
    probe = rows(experiment.guard_engine.tests[0])
    assert len(probe) == 30
    for task, whole in zip(experiment.tasks, experiment.scenario_tasks, strict=True):
        assert rows(task.train) == rows(whole.train) - probe
        assert not rows(task.test) & probe
    assert experiment.tasks[0].train.pixels is experiment.tasks[1].train.pixels


def test_a_resumed_run_is_the_unbroken_one(tmp_path):
    job = small(*GUARDED, f"output_dir={tmp_path}", "checkpoint_every=1")
    for step in (20, 26, 31, 38, 43):
        killed_at(job, step)
    broken, whole = job.run(job.prepare()), small_run(*GUARDED)
    assert broken.record["resumed_at"] == 42
    assert broken.record["weights_sha256"] == whole.record["weights_sha256"]
    assert broken.probes["guard"] == whole.readings["guard"]
    assert min(min(steps) for steps in broken.probes["guard"].values()) > 25


def test_a_branchs_trunk_holds_the_probe_out_too(tmp_path):
    def stored(*overrides):
        job = small(*SETTING, "branch.task=2", f"output_dir={tmp_path}", *overrides)
        return job.run(job.prepare()).record["weights_sha256"]

    stored("branch.optimizer.lr=0.1")
    stored("branch.mitigation=guard", "branch.mitigation.guard.budget=9")
    branch = stored("branch.mitigation=guard", "branch.mitigation.guard.budget=5")
    assert len(list(tmp_path.glob(".trunks/*.pt"))) == 2
    assert branch == small_run(*GUARDED).record["weights_sha256"]


def test_a_branch_goes_on_with_its_trunks_guard():
    branch = small_run(*GUARDED, "branch.task=3", "branch.method=replay")
    assert branch.record["guard"]["updates"] == 24


def test_the_terminal_says_what_was_undone(call):
    finished = call(main, *SMALL, *GUARDED)
    assert "for a budget of 5.00 points. Of 24 updates, it undid" in " ".join(finished.out.split())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ("mitigation.guard.budget=-1", "budget must be above 0"),
        ("eval.average=0.9", "eval.average"),
        ("mitigation=[guard,ncm]", "do not stack"),
        ("mitigation=[guard,head_warmup]", "do not stack"),
        ("branch.task=2 branch.mitigation.guard.samples=7", "cannot change"),
    ],
)
def test_what_could_break_the_budget_is_refused(changes, cause):
    with pytest.raises(InputError, match=cause):
        small(*GUARDED, *changes.split()).prepare()
