import numpy as np
import pytest
import torch
from helpers import SMALL, config, killed_at, small, small_run, trained

import stability_gap
from stability_gap import train
from stability_gap.config.composer import Composer, compose
from stability_gap.config.identity import identity
from stability_gap.config.overrides import overrides_for
from stability_gap.training.state import TrainState

BASE = ("optimizer=adam", "model.hidden=[16]", "scenario.angles=[0,50,100]")


def stored(root, *overrides):
    job = small(*BASE, f"output_dir={root}", *overrides)
    return job.run(job.prepare(), lambda step: None)


@pytest.fixture
def updates(monkeypatch):
    """The steps that are trained."""

    def counting(state, measure):
        steps.append(state.step + 1)
        return real(state, measure)

    steps, real = [], TrainState.update
    monkeypatch.setattr(TrainState, "update", counting)
    return steps


@pytest.mark.parametrize(
    "more",
    [
        (),
        ("method=replay", "eval.average=0.9", "probe=[update,path]"),
        ("model._target_=targets.stochastic", "+data.size=28", "eval.samples=30"),
        ("hooks.a._target_=targets.Ascend",),
    ],
)
def test_an_unchanged_branch_is_the_unbroken_run_and_reuses_the_trunk(tmp_path, updates, more):
    unbroken = stored(tmp_path, *more)
    other = stored(tmp_path, *more, "branch.task=3", "branch.optimizer.lr=0.1")
    updates.clear()
    same = stored(tmp_path, *more, "branch.task=3")
    assert updates == [9, 10, 11, 12]
    assert same.record["weights_sha256"] == unbroken.record["weights_sha256"]
    assert same.curves.values.tobytes() == unbroken.curves.values.tobytes()
    assert same.probes == unbroken.probes
    assert other.record["weights_sha256"] != unbroken.record["weights_sha256"]
    np.testing.assert_array_equal(other.curves.values[:9], unbroken.curves.values[:9])


def test_a_branch_to_a_corrected_optimizer_shares_the_trunk(tmp_path, updates):
    for name in ("sgd", "muon"):
        stored(tmp_path, "branch.task=2", f"optimizer@branch.optimizer={name}")
    assert updates.count(1) == 1


def test_a_users_datasets_from_two_roots_share_no_trunk(tmp_path, updates):
    given = "branch.task=2", "data._target_=targets.blobs_in"
    for root, clip in (("first", 1), ("second", 2)):
        stored(tmp_path, *given, f"+data.root={root}", f"branch.clip={clip}")
    assert updates.count(1) == 2


def test_overwrite_trains_the_trunk_again(tmp_path, updates):
    stored(tmp_path, "branch.task=2")
    stored(tmp_path, "branch.task=2", "overwrite=true")
    assert updates.count(1) == 2


def test_runs_that_differ_before_the_branch_share_nothing(tmp_path, updates):
    for other in ("seed=0", "seed=1", "optimizer.lr=0.01", "eval.samples=9"):
        stored(tmp_path, "branch.task=2", other)
    assert updates.count(1) == 4


@pytest.mark.parametrize(
    ("changes", "settings", "steps"),
    [
        (["branch.optimizer.lr=0.5"], {"lr": 0.5, "eps": 1e-8}, 12),
        (["+branch.optimizer.amsgrad=true"], {"lr": 0.001, "amsgrad": True}, 12),
        (["branch.switch=reset"], {"lr": 0.001}, 4),
        (["branch.optimizer=rmsprop"], {"alpha": 0.9}, 8),
    ],
)
def test_a_branch_keeps_the_state_that_it_can(changes, settings, steps):
    run = small(*BASE, "branch.task=2", *changes).prepare()
    trained(run)
    optimizer = run.updater.optimizer
    assert {key: optimizer.param_groups[0][key] for key in settings} == settings
    assert {int(state["step"]) for state in optimizer.state.values()} == {steps}


def test_a_branch_that_regroups_the_parameters_needs_a_reset():
    regrouped = *BASE, "optimizer=muon", "branch.task=2", "+branch.optimizer.adamw_weights=[]"
    with pytest.raises(stability_gap.InputError, match="groups the parameters otherwise"):
        small_run(*regrouped)
    assert small_run(*regrouped, "branch.switch=reset").curves.bounds[-1] == 12


@pytest.mark.filterwarnings("ignore:collapsed")
def test_branches_are_ordinary_runs(call, tmp_path):
    sweep = "-m", "branch.task=2", "branch.schedule.warmup=0,3", "seed=0,1"
    assert call(train.main, *SMALL, *BASE, *sweep, "hydra.launcher.n_jobs=1").status == 0
    table = stability_gap.load_summary(tmp_path)
    assert table[["branch.schedule.warmup", "n"]].values.tolist() == [[0, 2], [3, 2]]


def words(text):
    return (*BASE, *text.split())


def assert_same_run(first, second):
    assert first.record["weights_sha256"] == second.record["weights_sha256"]
    np.testing.assert_array_equal(first.curves.steps, second.curves.steps)
    np.testing.assert_array_equal(first.curves.values, second.curves.values)


@pytest.mark.parametrize(
    ("trunk", "changes"),
    [
        ("method=finetune", "method=replay"),
        ("method=finetune", "method=ewc method.samples=4"),
        ("method=replay", "method.buffer=20"),
        ("method=replay", "mitigation=curriculum mitigation.curriculum.steps=3"),
        ("mitigation=curriculum", "mitigation=[]"),
        ("", "scenario.control=true"),
        ("", "scenario.angles=[0,90]"),
        ("", "scenario.growing=false"),
    ],
)
def test_a_change_that_the_first_task_does_not_feel_gives_the_run_that_had_it_all_along(
    trunk, changes
):
    in_branch = " ".join(f"branch.{change}" for change in changes.split())
    branch = small_run(*words(f"{trunk} branch.task=2 {in_branch}"))
    assert_same_run(branch, small_run(*words(f"{trunk} {changes}")))


@pytest.mark.parametrize(
    "changes",
    [
        "method=replay",
        "method.buffer=20 branch.method=replay branch.mitigation=[curriculum,ncm]",
        "scenario.control=true branch.steps=2",
        "freeze=[backbone] branch.lr_factors={head:2} branch.seed=1",
        "eval.every=3 branch.eval.average=0.5 branch.probe=classes",
        "scenario.steps_per_task=7 branch.scenario.batch_size=4 branch.scenario.angles=[0,50,9,9]",
    ],
)
def test_a_branch_is_the_same_run_unbroken_from_a_trunk_resumed_and_forked(tmp_path, changes):
    trunk = "method=finetune probe=loss probe.loss.samples=9 checkpoint_every=3"
    given = words(f"{trunk} branch.task=3 branch.{changes} output_dir={tmp_path}")
    unbroken = small_run(*given)
    stored(tmp_path, *trunk.split(), "branch.task=3")
    killed_at(job := small(*given), 10)
    resumed = job.run(job.prepare())
    assert resumed.record["resumed_at"] == 9
    assert len(list(tmp_path.glob(".trunks/*.pt"))) == 1

    parent = TrainState(small(*words(trunk)).prepare())
    parent.train(8)
    fork = parent.fork(job.settings)
    fork.train()
    forked = fork.result()
    assert_same_run(forked, unbroken)
    assert forked.readings == unbroken.readings
    assert_same_run(resumed, unbroken)
    assert resumed.probes == {name: series for name, series in unbroken.readings.items() if series}


def test_a_trunk_keeps_nothing_of_the_branch_that_has_trained_it(tmp_path):
    given = "scenario=split_class", "model.hidden=[8]", f"output_dir={tmp_path}", "branch.task=2"
    given += "mitigation=frozen_rows", "probe=classes", "probe.classes.every=4"
    for more in (["branch.scenario.control=true"], []):
        job = small(*given, *more)
        run = job.run(job.prepare())
    unbroken = small_run(*given)
    assert len(list(tmp_path.glob(".trunks/*.pt"))) == 1
    assert_same_run(run, unbroken)
    assert run.probes == unbroken.readings


def test_ngm_in_the_trunk_follows_the_trunks_method():
    given = "scenario=split_task", "model.hidden=[8]", "method=derpp", "mitigation=ngm"
    branch = small_run(*given, "branch.task=2", "branch.method=replay", "branch.steps=1")
    np.testing.assert_array_equal(branch.curves.values[:5], small_run(*given).curves.values[:5, :2])


def test_er_ace_counts_the_updates_of_the_trunk_that_it_joins():
    given = "scenario=split_class", "scenario.tasks=2", "model.hidden=[8]", "method=replay"
    given += ("scenario.steps_per_task=[20,4]",)  # More than one pass over the first task.
    branch = small_run(*given, "branch.task=2", "branch.mitigation=er_ace")
    assert_same_run(branch, small_run(*given, "mitigation=er_ace"))


@pytest.mark.parametrize(
    ("change", "budget", "updates"), [("mitigation=[]", 1, 4), ("mitigation.guard.budget=2", 2, 8)]
)
def test_a_branch_keeps_what_its_trunks_guard_has_done(tmp_path, change, budget, updates):
    given = words("mitigation=guard optimizer.lr=0.1 checkpoint_every=3")
    job = small(*given, f"output_dir={tmp_path}", "branch.task=3", f"branch.{change}")
    killed_at(job, 10)
    run = job.run(job.prepare())
    assert (run.record["guard"]["budget"], run.record["guard"]["updates"]) == (budget, updates)
    for series, shares in small_run(*given).readings["guard"].items():
        in_trunk = {step: share for step, share in shares.items() if step <= 8}
        assert in_trunk.items() <= run.probes["guard"].get(series, {}).items()
    assert min(map(min, run.probes["guard"].values())) <= 8


def test_a_method_with_other_arguments_keeps_what_it_has_learnt():
    given = "method=ewc method.samples=4 method.strength=0"
    plain = small(*words(given)).prepare()
    branch = small(*words(f"{given} branch.task=3 branch.method.strength=5")).prepare()
    assert trained(plain).record["weights_sha256"] != trained(branch).record["weights_sha256"]
    assert branch.method.strength == 5
    assert torch.equal(branch.method.fisher, plain.method.fisher)


def test_a_buffer_that_joins_late_holds_what_it_would_have_held():
    late = small(*words("branch.task=3 branch.method=replay branch.method.buffer=30")).prepare()
    early = small(*words("method=replay method.buffer=30")).prepare()
    for run in (late, early):
        trained(run)
    torch.testing.assert_close(late.method.memory, early.method.memory)
    assert list(map(len, late.method.memory)) == [15, 15]


def test_a_short_branch_is_the_start_of_the_long_one_and_a_seed_changes_only_the_branch():
    given = "schedule.decay=cosine branch.task=2"
    whole = small_run(*words(given)).curves
    short = small_run(*words(f"{given} branch.steps=3")).curves
    assert short.bounds == (0, 4, 7)
    np.testing.assert_array_equal(short.values, whole.values[:8, :2])
    losses = []
    for seed in ("null", 0, 1):
        state = TrainState(small(*words(f"{given} branch.seed={seed}")).prepare())
        state.train()
        losses.append(state.losses.tolist())
    assert len({tuple(run[:4]) for run in losses}) == 1
    assert len({run[4] for run in losses}) == 3


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ("branch.model.hidden=[3]", "cannot change model.hidden"),
        ("branch.eval.samples=5", "curves would jump"),
        ("branch.threads=2", "cannot change threads"),
        ("branch.eval.evry=2", "Did you mean 'eval.every'"),
        ("branch.method.bufer=2", "no setting 'branch.method.bufer'"),
        ("branch.optimizer.lr=-1", "In the branch: optimizer.lr must not be negative"),
        ("branch.steps=5", "only 4 steps follow"),
        ("branch.method=ewc", "needs the model as each earlier task left it"),
        ("branch.scenario.angles=[0,60,100]", "another task 2"),
        ("branch.method=finetune branch.mitigation=curriculum", "needs old examples"),
        ("branch.freeze=[typo]", "matches no parameter"),
        ("lr_factors={head:2} branch.lr_factors={}", r"write 'branch.lr_factors=\[\]'"),
        ("scenario.steps_per_task=[0,0,0,4] scenario.angles=[0,1,2,3]", "Task 3 has 0 steps"),
    ],
)
def test_a_branch_that_cannot_be_right_is_refused_before_training(changes, cause):
    with pytest.raises(stability_gap.InputError, match=cause):
        small(*words(f"branch.task=3 {changes}")).prepare()


def test_a_branch_cannot_deal_the_trunks_training_examples_anew():
    given = "scenario=more_data", "scenario.shares=[0.5,0.5]", "branch.task=2"
    with pytest.raises(stability_gap.InputError, match="another task 1"):
        small(*given, "branch.scenario.shares=[0.2,0.8]").prepare()


def test_a_branch_removes_the_trunks_factors():
    run = small(*words("lr_factors={head:2} branch.task=2 branch.lr_factors=[]")).prepare()
    assert [phase.update.lr_factors for phase in run.phases] == [(("head", 2),), (), ()]


def test_a_fork_is_refused_for_another_trunk_and_after_the_switch():
    state = TrainState(small(*BASE).prepare())
    state.train(5)
    for changes, cause in [("clip=1", "as branch.clip"), ("branch.task=2", "too late")]:
        with pytest.raises(stability_gap.InputError, match=cause):
            state.fork(small(*words(changes)).settings)


def test_a_branchs_groups_are_swept_by_name_and_their_command_composes_them_again():
    sweep = Composer(["branch.task=2", "branch.mitigation=[],lpr,[ncm,lpr]"], multirun=True).sweep()
    assert [list(entry.config["branch"]["mitigation"]) for entry in sweep] == [
        [],
        ["lpr"],
        ["ncm", "lpr"],
    ]
    factors = config("branch.task=2", "lr_factors={1.*:0.5}", "branch.lr_factors={*.bias:2}")
    for wanted in (sweep[0].config, sweep[2].config, factors):
        assert identity(compose(overrides_for(wanted))) == identity(wanted)
