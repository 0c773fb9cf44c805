import json

import numpy as np
import pytest
import torch
from helpers import SAMPLES, config
from tqdm import tqdm

import stability_gap
from stability_gap import InputError, compare
from stability_gap.__main__ import main
from stability_gap.data.batches import Batch
from stability_gap.diagnosis import arms
from stability_gap.diagnosis.engine import ArmRunner
from stability_gap.diagnosis.own_run import RunSwitch, _with_more_old
from stability_gap.diagnosis.text import describe
from stability_gap.runs.diagnoses import read_diagnosis
from stability_gap.training.run import Job
from stability_gap.training.single_run import train

STEPS = 4
RUN = (
    "data._target_=targets.blobs",
    "scenario.angles=[0,90]",
    "scenario.steps_per_task=8",
    "scenario.batch_size=16",
    "model.hidden=[12]",
    "accelerate=false",
    "threads=1",
)
REWARMED = (
    *RUN,
    "optimizer=adam",
    "optimizer.lr=0.1",
    "schedule.warmup=2",
    "schedule.decay=cosine",
)


def switch_of(*settings):
    switch = RunSwitch(lambda more: config(*settings, *more), None)
    switch.train_trunk()
    return switch


def old_scores_of(switch, arm):
    return ArmRunner(switch, 1, None, tqdm(disable=True)).run(arm, STEPS).old[0].tolist()


def old_scores_of_branch(*settings, every=1):
    curves = train(Job(config(*settings, "branch.task=2", "branch.seed=1")).prepare()).curves
    return curves.values[curves.steps >= curves.switches[0], 0][::every][: STEPS + 1].tolist()


LAST_RATE = 0.1 * (1 + np.cos(np.pi * 5 / 6)) / 2
HELD = f"branch.optimizer.lr={LAST_RATE} branch.schedule.warmup=0 branch.schedule.decay=none"
STRETCHED = "branch.scenario.steps_per_task=24 branch.schedule.warmup=6"


@pytest.mark.parametrize(
    ("arm", "branch"),
    [
        (arms.PLAIN, ""),
        (arms.RESTART_ONLY, "branch.scenario.control=true"),
        (arms.NO_RESTART, HELD),
        (arms.CONTROL, f"{HELD} branch.scenario.control=true"),
        (arms.NO_MOMENTUM, "branch.optimizer.betas=[0.0,0.99]"),
        (arms.ladder(3), f"branch.optimizer.lr={0.1 / 3} {STRETCHED}"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_an_arm_is_the_branch_that_a_user_would_write(arm, branch):
    wanted = old_scores_of_branch(*REWARMED, *branch.split(), every=arm.stretch)
    assert old_scores_of(switch_of(*REWARMED), arm) == wanted


@pytest.mark.parametrize(
    "settings",
    [
        "scenario.angles=[0,45,90] branch.task=3 optimizer=sam scenario.ramp=2",
        "scenario.epochs=1 mitigation=curriculum schedule.restart=false schedule.decay=linear",
        "optimizer=muon",
        "method=derpp optimizer=schedulefree",
        "mitigation=guard mitigation.guard.samples=40",
    ],
)
def test_every_arm_fits_other_parts_and_starts_from_the_same_model(settings):
    switch = switch_of(*RUN, *settings.split())
    chosen = [arms.CONTROL, arms.PLAIN, arms.ladder(3), *arms.choose_arms(switch)[0]]
    runner = ArmRunner(switch, 1, None, tqdm(disable=True))
    found = np.array([runner.run(arm, 2).old[0] for arm in chosen])
    assert np.isfinite(found).all()
    assert len(set(found[:, 0])) == 1


def test_a_pretrained_models_control_stays_as_it_is():
    switch = switch_of(*RUN, "scenario.steps_per_task=[0,8]")
    assert len(set(old_scores_of(switch, arms.CONTROL))) == 1
    assert len(set(old_scores_of(switch, arms.RESTART_ONLY))) > 1


@pytest.mark.parametrize(
    ("kind", "settings", "wanted"),
    [
        ("keep_state", "optimizer=adam switch=reset", "branch.switch=keep"),
        ("keep_state", "schedule.decay=linear", "branch.optimizer.lr=0.03333"),
        ("no_momentum", "optimizer=nag", "branch.optimizer.nesterov=false"),
        ("reset_second", "optimizer=adam", "branch.switch=reset_second"),
        ("more_old", "method=replay method.buffer=10", "branch.method.buffer=80"),
        ("ramp", "", "branch.scenario.ramp=4"),
        ("ramp", "method=finetune", "branch.method=replay"),
    ],
)
def test_the_printed_settings_train_the_remedy(kind, settings, wanted):
    switch = switch_of(*RUN, *settings.split())
    remedy = switch.remedy(kind, arms.choose_arms(switch)[1], 3, STEPS)
    assert wanted in remedy.settings
    found = old_scores_of(switch, arms.Arm("remedy", "", remedy=remedy))
    assert found == old_scores_of_branch(*RUN, *settings.split(), *remedy.settings)


@pytest.mark.parametrize(
    ("weights", "keeps_mixture", "sizes", "old_share"),
    [
        (None, False, (18, 6), 0.5),
        (None, True, (18, 18), 0.5),
        ([0.15] * 2 + [0.1] * 6, False, (16, 6), 0.3),
    ],
)
def test_the_larger_old_batch_keeps_the_new_examples(weights, keeps_mixture, sizes, old_share):
    tasks = [task.train for task in Job(config(*RUN)).prepare().tasks]
    batch = Batch.of(tasks, [np.arange(2), np.arange(6)], weights)
    rng = np.random.default_rng(0)
    (large,) = _with_more_old(lambda *_: [batch], 8, keeps_mixture, tasks, 8, rng)
    assert large.sizes == sizes
    assert torch.equal(large.inputs[-6:], batch.inputs[2:])
    shares = [float(part.sum()) for part in large.weights.split(list(sizes))]
    assert shares == pytest.approx([old_share, 0.6 if weights else 0.5])


@pytest.mark.filterwarnings("ignore:copy")  # The control stays at 100% in every order.
def test_the_command_stores_a_finding_whose_arms_are_ordinary_runs(call, tmp_path):
    settings = [*RUN, "scenario.steps_per_task=[30,8]", "optimizer=adam", "optimizer.lr=0.02"]
    settings += ["branch.task=2", "branch.switch=reset", "branch.optimizer.lr=1.0"]
    done = call(main, "diagnose", *settings, "--steps=4", "--orders=3", "--format=json")
    assert done.status == 0, done.err
    assert "updates" in done.err
    record = json.loads(done.out)
    assert record["cause"] == "restart"
    folder = tmp_path / record.pop("folder")
    assert read_diagnosis(folder) == record
    assert (folder / "diagnosis.png").exists()
    runs = stability_gap.load_runs(folder).groupby("name")
    for arm in filter(lambda arm: arm["curves"], record["arms"]):
        assert runs["depth"].mean()[arm["name"]] == pytest.approx(arm["depth"]["mean"])
    assert set(runs.get_group("remedy")["seed"]).isdisjoint(runs.get_group("plain")["seed"])
    assert "restart_only" in call(compare.main, folder, "--baseline", "name=plain").out
    assert callable(stability_gap.diagnose)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--task=3"], "--task must be from 2 to 2"),
        (["--steps=9"], "has only 8"),
        (["experiment=reuss"], "grid=[]"),
    ],
)
def test_the_command_refuses_what_it_cannot_diagnose(call, arguments, message):
    done = call(main, "diagnose", *RUN, *arguments)
    assert done.status == 2
    assert message in done.err


def test_the_sample_opens_and_fits_one_screen(tmp_path):
    record = read_diagnosis(SAMPLES / "diagnosis_1")
    lines = describe(record).splitlines()
    assert lines[0].startswith(f"Cause: {record['cause']}.")
    assert len(lines) <= 30
    assert max(map(len, lines)) <= 80
    (tmp_path / "diagnosis.json").write_text(json.dumps(record | {"format_version": 2}))
    with pytest.raises(InputError, match="Upgrade"):
        read_diagnosis(tmp_path)
