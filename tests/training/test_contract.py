"""What holds for every optimizer, scenario, method and model, alone and mixed."""

import numpy as np
import pytest
import torch
from helpers import killed_at, options, small, small_run, trained

from stability_gap.runs import store

NARROW = {
    "mlp": ["model.hidden=[80]"],
    "mlp3": ["model.hidden=[12,12,12]"],
    "cnn": ["model.channels=[4,4]", "model.hidden=[12]"],
    "resnet18": ["model.width=2"],
}
FEW = {
    "rotated_mnist": "scenario.angles=[0,50,100]",
    **dict.fromkeys(("rotated", "permuted", "split_class", "split_task"), "scenario.tasks=3"),
    "more_data": "scenario.shares=[40,30,30]",
}
# Pretrained models and domains need files, and are tested where those are made.
GROUPS = {
    "optimizer": [name for name in options("optimizer") if name != "adamw_pretrained"],
    "scenario": sorted(FEW),
    "method": options("method"),
    "model": sorted(NARROW),
}
DEFAULT = {"optimizer": "sgd", "scenario": "rotated_mnist", "method": "joint", "model": "mlp"}
EXTRAS = [
    ["schedule.warmup=2", "clip=0.5"],
    ["eval.average=0.5", "scenario.growing=false"],
    ["switch=reset", "normalise=true"],
    ["lr_factors={head:2}", "freeze_batch_norm=true", "accumulate=2"],
    ["precision=bf16", "freeze=[*.bias]", "schedule.warmup=6", "schedule.restart=false"],
]


def overrides(chosen):
    words = [f"{group}={name}" for group, name in chosen.items()]
    words += ["method.samples=8"] * (chosen["method"] == "ewc")
    return (*words, *NARROW[chosen["model"]], FEW[chosen["scenario"]])


ALONE = {
    name: overrides(DEFAULT | {group: name}) for group, names in GROUPS.items() for name in names
}
MIXED = {
    f"mixed {i}": (
        *overrides({group: names[i % len(names)] for group, names in GROUPS.items()}),
        *EXTRAS[i % len(EXTRAS)],
    )
    for i in range(len(GROUPS["optimizer"]))
}
OTHERS = {
    "two points and batch norm": overrides(
        DEFAULT | {"optimizer": "schedulefree", "model": "resnet18"}
    ),
    "closure and batch norm": overrides(DEFAULT | {"optimizer": "sam", "model": "resnet18"}),
    "one moment": (*ALONE["adam"], "switch=reset_first", "schedule.decay=cosine"),
    "branch": (*ALONE["adam"], "branch.task=2", "optimizer@branch.optimizer=schedulefree"),
    "L-BFGS": (*ALONE["adagrad"], "optimizer._target_=torch.optim.LBFGS", "+optimizer.max_iter=3"),
    "plain PyTorch": (*ALONE["rmsprop"], "accelerate=false", "method=replay"),
    "probes": (*ALONE["mlp3"], "probe=all", "probe.angles.every=1", "probe.path.every=1"),
}
CASES = {"default": ALONE["sgd"]} | MIXED | OTHERS  # Each option is in some mixed case.


@pytest.mark.parametrize("case", CASES)
def test_the_contract(tmp_path, case):
    """It trains, measuring leaves it alone, and it resumes from anywhere to the same run."""
    whole = small(*CASES[case]).prepare()
    first = torch.cat([p.detach().flatten() for p in whole.model.parameters()])
    result = trained(whole)
    last = torch.cat([p.detach().flatten() for p in whole.model.parameters()])
    assert last.isfinite().all() and not torch.equal(first, last)
    assert result.curves.bounds == (0, 4, 8, 12)
    assert np.isfinite(result.curves.values).sum(0).tolist() == [13, 9, 5]

    job = small(*CASES[case], f"output_dir={tmp_path}", "eval.every=3", "checkpoint_every=2")
    for step in (5, 7):  # The checkpoints lie at a switch, and within a task.
        killed_at(job, step)
    run = job.run(job.prepare(), lambda step: None)
    assert run.record["resumed_at"] == 6
    assert run.record["weights_sha256"] == result.record["weights_sha256"]
    np.testing.assert_array_equal(run.curves.values, result.curves.values[run.curves.steps])
    for readings in (run.probes, result.readings):
        readings.pop("learning rate", None)  # It is kept for the evaluated steps.
    assert run.probes == result.readings
    assert not (run.folder / store.CHECKPOINT).exists()


@pytest.mark.parametrize(
    "case", [name for name in ALONE if name not in ("resnet18", "mlp3", "cnn")]
)
def test_each_part_learns_its_first_task(case):
    longer = "scenario.steps_per_task=[80,1,1]", "eval.every=80"
    curves = small_run(*ALONE[case], *longer).curves
    assert curves.values[curves.steps == 80, 0] > curves.values[0, 0] + 20


@pytest.mark.parametrize(("model", "size"), [("resnet18", 1_094_750), ("cnn", 268_650)])
def test_models_have_their_sizes_on_cifar(model, size):
    """The slim ResNet-18 has 1.09 million parameters, and the CNN 448 + 4640 + 262272 + 1290."""
    run = small(f"model={model}", "+data.size=32", "+data.channels=3").prepare()
    assert sum(p.numel() for p in run.model.parameters()) == size


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_a_task_incremental_model_chooses_among_the_tasks_classes(engine):
    run = small("scenario=split_task", f"eval.engine={engine}", "optimizer.lr=0").prepare()
    curves = trained(run).curves
    for task, data in enumerate(run.tasks):
        logits = run.model(data.test.pixels / 255)[:, 2 * task : 2 * task + 2]
        right = logits.argmax(1) + 2 * task == data.test.labels
        assert curves.values[-1, task] == 100 * right.sum() / 20


def test_inputs_can_be_standardised():
    """MNIST's well-known mean and standard deviation."""
    run = small("normalise=true", "data._target_=stability_gap.data.embedded_mnist").prepare()
    assert [float(x) for x in run.model[0].buffers()] == pytest.approx([0.1307, 0.3081], abs=1e-4)


def test_a_users_model_may_be_lazy_have_spare_outputs_and_keep_layers_in_eval_mode():
    run = small("model._target_=targets.lazy_and_wide").prepare()
    assert trained(run).record["diverged_at"] is None
    assert run.model[2].num_batches_tracked == 0


@pytest.mark.parametrize("name", sorted(set(GROUPS["optimizer"]) - {"schedulefree"}))
def test_every_optimizer_follows_the_schedule(name):
    """Halfway down a cosine, an update from the same state is half as long."""
    given = *ALONE[name], "probe=update", "scenario.steps_per_task=[4,2,1]", "branch.task=2"
    plain, decayed = (
        small_run(*given, f"branch.schedule.decay={decay}").readings["update"]
        for decay in ("none", "cosine")
    )
    assert decayed["all layers"][6] == pytest.approx(plain["all layers"][6] / 2, rel=1e-3)
