import numpy as np
import pytest
import torch
from helpers import config, experiment, killed_at, small, small_run, trained
from torch.nn.functional import normalize
from torch.testing import assert_close

from stability_gap import InputError, train
from stability_gap.config.overrides import overrides_for
from stability_gap.runs import store
from stability_gap.training.run import Job
from stability_gap.training.state import TrainState

ROTATED = ("scenario.angles=[0,50,100]", "model.hidden=[80]")
SPLIT = ("scenario=split_class", "scenario.steps_per_task=3", "method=replay", "model.hidden=[80]")
NORMED = "model._target_=remedies.normed"
CNN = ("model=cnn", "model.channels=[3]", "model.hidden=[8]")
# Between them, these have every mitigation but the linear curriculum, which has no state.
STACKS = [
    ("mitigation=[adaptive_curriculum,lpr,projection,er_ace,ncm]", "mitigation.lpr.every=2"),
    ("mitigation=[ngm,balanced,neuronal_decay]", "mitigation.ngm.rate=0.05"),
    ("mitigation=[head_start,frozen_rows,head_warmup]", "mitigation.head_warmup.steps=2"),
]
NEUTRAL = [
    {"curriculum": "steps=0", "lpr": "strength=0", "neuronal_decay": "strength=0"},
    {"adaptive_curriculum": "floor=1", "ngm": "rate=0", "head_warmup": "steps=0"},
]
SPLITS_ONLY = ("mitigation=adaptive_curriculum", "mitigation.adaptive_curriculum.floor=1")


def own(name):
    return f"+mitigation.own._target_=remedies.{name}"


def assert_alike(first, second):
    assert_close(first.model.state_dict(), second.model.state_dict(), atol=2e-5, rtol=1e-4)
    np.testing.assert_allclose(first.curves.values, second.curves.values, atol=1e-9)


def stored(root, *overrides):
    job = small(f"output_dir={root}", *overrides)
    return job.run(job.prepare())


@pytest.mark.parametrize("settings", NEUTRAL)
def test_neutral_settings_give_the_plain_run(settings):
    keys = (f"mitigation.{name}.{setting}" for name, setting in settings.items())
    neutral = small_run(*ROTATED, f"mitigation=[{','.join(settings)}]", *keys)
    assert_alike(neutral, small_run(*ROTATED))


@pytest.mark.parametrize(
    "overrides",
    [
        [NORMED],
        [NORMED, "method=replay", "method.alpha=0.2", "optimizer=sam"],
        [*CNN, "normalise=true"],
        [own("Shrinking")],
        ["method._target_=remedies.Jittered"],
        ["scenario.batch_size=1"],
    ],
)
def test_the_gradients_parts_add_up_to_the_plain_one(overrides):
    assert_alike(small_run(*ROTATED, *overrides, *SPLITS_ONLY), small_run(*ROTATED, *overrides))


def test_a_projection_without_conflicts_gives_the_plain_run():
    same_task = *ROTATED, "scenario.control=true", "scenario.steps_per_task=2", "method=replay"
    projected = "mitigation=projection", "mitigation.projection.reweight=false"
    assert_alike(small_run(*same_task, *projected), small_run(*same_task))


def test_ncm_classifies_by_the_buffers_means_and_leaves_training_alone():
    overrides = *SPLIT, "method.buffer=8", "eval.samples=all"
    run, plain = small(*overrides, "mitigation=ncm").prepare(), small_run(*overrides)
    result = trained(run)
    assert result.record["weights_sha256"] == plain.record["weights_sha256"]
    rows = [*run.method.memory, slice(None)]
    kept = [task.train[own] for task, own in zip(run.tasks, rows, strict=True)]

    def features(sets):
        inputs = torch.cat([part.pixels for part in sets]) / 255
        return normalize(run.model[:-1](inputs)), torch.cat([part.labels for part in sets])

    known, labels = features(kept)
    means = normalize(torch.stack([known[labels == label].mean(0) for label in range(10)]))
    assert_close(result.model[-1].weight, means)
    for task, accuracy in zip(run.tasks, result.curves.values[-1], strict=True):
        found, labels = features([task.test])
        assert accuracy == pytest.approx(5 * (torch.cdist(found, means).argmin(1) == labels).sum())
    assert (result.curves.values[-1] != plain.curves.values[-1]).any()


def test_a_switch_keeps_the_examples_of_the_old_means():
    run, means = small(*SPLIT[:2], "mitigation=ncm", "mitigation.ncm.samples=9").prepare(), []
    for task in (1, 2):
        run.mitigations.enter_task(task)
        with run.evaluator.measuring():
            means.append(run.model[-1].weight[:2].clone())
    assert_close(*means)


def test_under_batch_norm_only_the_head_has_ngms_gain():
    run = small(*ROTATED, NORMED, "mitigation=ngm").prepare()
    TrainState(run).train()
    first, head = (run.model[layer].weight.clone() for layer in (1, -1))
    with run.evaluator.measuring():
        assert_close(run.model[1].weight, first)
        assert (run.model[-1].weight / head).min() > 2


def test_an_optimizers_second_pass_advances_nothing():
    chosen = *ROTATED, "mitigation=[adaptive_curriculum,ngm]", "mitigation.ngm.rate=0.02"
    same = "optimizer.lr=0.01", "optimizer.momentum=0"
    twice = small_run(*chosen, "optimizer=sam", "optimizer.rho=1e-6", *same)
    assert_alike(twice, small_run(*chosen, *same))


@pytest.mark.parametrize(
    ("stack", "overrides"),
    [
        (STACKS[0], ["optimizer=schedulefree", *CNN]),
        (STACKS[0], ["optimizer=adam", "eval.average=0.5", "normalise=true"]),
        (STACKS[1], ["optimizer=sam", NORMED]),
        (STACKS[2], ["optimizer=adam"]),
    ],
)
def test_a_resumed_run_is_the_unbroken_one(tmp_path, stack, overrides):
    given = *SPLIT, "scenario.tasks=3", *stack, *overrides
    job = small(*given, f"output_dir={tmp_path}", "checkpoint_every=1")
    killed_at(job, 4)  # It goes on at a switch, and then between two estimates of LPR.
    killed_at(job, 8)
    broken, whole = job.run(job.prepare()), small_run(*given)
    assert (broken.record["resumed_at"], broken.diverged) == (7, False)
    assert broken.record["weights_sha256"] == whole.record["weights_sha256"]
    np.testing.assert_array_equal(broken.curves.values, whole.curves.values)


def test_a_users_mitigation_resumes_with_the_models_own_parameters(tmp_path):
    job = small(*ROTATED, own("Shrinking"), f"output_dir={tmp_path}", "checkpoint_every=2")
    killed_at(job, 7)
    broken, whole = job.run(job.prepare()).record, small_run(*ROTATED, own("Shrinking")).record
    assert (broken["resumed_at"], broken["weights_sha256"]) == (6, whole["weights_sha256"])


@pytest.mark.parametrize("stack", STACKS[:2])
def test_a_branch_from_a_trunk_is_the_whole_run(tmp_path, stack):
    given = *SPLIT, *stack, "scenario.tasks=3", "branch.task=3"
    stored(tmp_path, *given, "branch.optimizer.lr=0.05")
    branch = stored(tmp_path, *given, "branch.optimizer.lr=0.02")
    whole = small_run(*given, "branch.optimizer.lr=0.02")
    assert len(list(tmp_path.glob(".trunks/*.pt"))) == 1
    assert branch.record["weights_sha256"] == whole.record["weights_sha256"]
    np.testing.assert_array_equal(branch.curves.values, whole.curves.values)


@pytest.mark.parametrize("stack", STACKS)
def test_speed_and_probes_change_nothing(stack):
    given = *SPLIT, *stack, "normalise=true", "optimizer.lr=0.01", "eval.samples=all"
    probed = small_run(*given, "probe=[classes,update]", "probe.classes.every=1", "threads=2")
    assert_alike(probed, small_run(*given, "accelerate=false"))
    by_class = [series[15] for series in probed.readings["classes"].values()]
    assert np.mean(by_class) == pytest.approx(probed.curves.values[-1].mean())


@pytest.mark.parametrize("name", ["ngm", "ncm"])
def test_saved_weights_are_those_that_were_evaluated(tmp_path, name):
    given = "optimizer.lr=0.01", "scenario.angles=[0]", "eval.samples=all", "eval.every=6"
    result = trained(experiment(*given, f"mitigation={name}"))
    torch.save(result.model.state_dict(), path := tmp_path / "weights.pt")
    assert (
        trained(experiment(*given, f"init_weights={path}")).curves.values[0]
        == (result.curves.values[-1])
    )


def test_seeds_are_not_stacked_and_a_sweep_takes_lists(call, tmp_path):
    sweep = "-m", "mitigation=[],[curriculum]", "seed=0,1", "stack=2", "hydra/launcher=basic"
    tiny = "data._target_=targets.blobs", "scenario.steps_per_task=4", "scenario.batch_size=16"
    done = call(train.main, *sweep, *tiny, *ROTATED, "threads=1")
    assert "mitigations need a run of their own" in done.out, done.err
    runs = [store.read_run(folder) for folder in store.find_runs([tmp_path])]
    found = {r.record["weights_sha256"] for r in runs if r.config.get("mitigation")}
    alone = (small_run(*ROTATED, "mitigation=curriculum", f"seed={seed}") for seed in (0, 1))
    assert found == {result.record["weights_sha256"] for result in alone}


@pytest.mark.parametrize("method", ["joint", "gem"])
def test_a_users_mitigation_changes_any_methods_gradient(method):
    given = *ROTATED, f"method={method}"
    halved = small_run(*given, own("Halved"), "optimizer.lr=0.1")
    assert_alike(halved, small_run(*given, "optimizer.lr=0.05"))


def test_a_large_penalty_is_no_divergence():
    assert small_run(*ROTATED, own("Surcharged")).record["diverged_at"] is None


def test_a_readouts_random_numbers_do_not_reach_training():
    given = *ROTATED, "method._target_=remedies.Jittered"
    assert_alike(small_run(*given, own("Gambling")), small_run(*given))


def test_the_order_of_the_list_does_not_count_and_a_run_can_be_typed_again():
    first, second = (small(f"mitigation={names}") for names in ("[lpr,balanced]", "[balanced,lpr]"))
    assert first.folder == second.folder != small().folder == small("mitigation=[]").folder
    composed = config(*STACKS[0], own("Halved"))
    assert config(*overrides_for(composed)) == composed


@pytest.mark.parametrize(
    "name", ["curriculum", "adaptive_curriculum", "balanced", "lpr", "projection", "er_ace", "ncm"]
)
def test_most_need_a_method_that_rehearses(name):
    with pytest.raises(InputError, match="method=joint or method=replay"):
        small("scenario=split_class", "method=agem", f"mitigation={name}").prepare()


PRUNED = "model._target_=targets.altered +model.how=pruned"
LBFGS = "optimizer._target_=torch.optim.LBFGS ~optimizer.momentum"


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("mitigation=[curriculum,adaptive_curriculum]", "both set the new task's weight"),
        ("mitigation=[lpr,ngm]", "without the gain"),
        ("mitigation=er_ace", "new classes"),
        ("mitigation=er_ace scenario=split_task", "new classes in one head"),
        ("mitigation=ngm method=lwf", "works only with method=finetune"),
        ("mitigation=head_start", "bring new classes"),
        ("mitigation=frozen_rows optimizer=schedulefree", "schedule-free"),
        ("mitigation=head_warmup optimizer=adam switch=reset_second", "switch=keep"),
        ("mitigation=ngm probe=all", "probe=angles"),
        (f"mitigation=ngm {PRUNED}", "not pruned"),
        ("mitigation=ncm model._target_=remedies.softened", "straight from a linear layer"),
        ("mitigation=neuronal_decay method=gem", "makes its own gradient"),
        ("mitigation=neuronal_decay model.hidden=[]", "none of the activations"),
        ("mitigation=curriculum method._target_=remedies.Smoothed", "batch.loss"),
        (f"mitigation=balanced {LBFGS}", "true gradient"),
        (
            "mitigation=projection mitigation.projection.reweight=false method=replay "
            "method.alpha=1",
            "method=agem",
        ),
        ("mitigation=curriculum mitigation.curriculum.steps=-1", "curriculum.steps must be at"),
        ("mitigation=projection mitigation.projection.rule=GEM", "rule cannot be"),
        ("mitigation=lpr +mitigation.lpr.strenght=1", "mitigation.lpr.strength"),
        (own("Idle"), "overrides none"),
        (own("Tape"), "is no stability_gap.mitigations.Mitigation"),
    ],
)
def test_what_makes_no_sense_is_refused_before_training(overrides, cause):
    with pytest.raises(InputError, match=cause):
        small(*overrides.split()).prepare()


def test_batches_that_do_not_tell_old_from_new_are_refused():
    with pytest.raises(InputError, match=r"Batch\.of"):
        small_run("mitigation=curriculum", "method._target_=remedies.Unsized")


@pytest.mark.parametrize("mitigation", ["curriculum", "lpr"])
@pytest.mark.parametrize(
    ("method", "cause"),
    [
        (["method._target_=remedies.Forgetful"], "a batch of task 2 names no old task"),
        (["method._target_=remedies.Rare", "+method.every=5"], "no batch of task 2 had any"),
    ],
)
def test_a_method_that_gives_no_old_examples_is_refused(mitigation, method, cause):
    with pytest.raises(InputError, match=cause):
        small_run(f"mitigation={mitigation}", "scenario.angles=[0,50]", "model.hidden=[8]", *method)


def test_a_method_may_leave_old_examples_out_of_some_batches():
    given = "method._target_=remedies.Rare", "+method.every=3", "model.hidden=[8]"
    plain, mitigated = small_run(*given), small_run(*given, "mitigation=curriculum")
    assert plain.record["weights_sha256"] != mitigated.record["weights_sha256"]


@pytest.mark.parametrize("choice", ["mitigation=curriculum", "mitigation=lpr", "method=agem"])
def test_weight_decay_spares_a_parameter_that_no_loss_uses(choice):
    given = "model._target_=remedies.with_a_spare", "model.hidden=[8]", "optimizer=adamw"
    assert small_run(*given, choice).model.spare.tolist() == [1, 1, 1]


def test_er_ace_learns_the_newest_task_and_spares_the_old_one():
    chosen = ("scenario=split_class", "scenario.steps_per_task=40", "scenario.batch_size=32")
    chosen += ("method=replay", "optimizer=adam", "model.hidden=[96]", "eval.samples=200")
    chosen += ("eval.resample=true", "eval.every=4")
    plain, ace = (
        trained(Job(config(*chosen, *more)).prepare()).curves
        for more in ([], ["mitigation=er_ace"])
    )
    assert ace.values[-1, -1] > 40  # Without its share of replay, it stays at 0.
    second_task = (ace.steps > 40) & (ace.steps <= 80)
    assert ace.values[second_task, 0].min() > plain.values[second_task, 0].min()
