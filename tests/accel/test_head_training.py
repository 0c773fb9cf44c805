"""A frozen backbone runs once per example, and the run is the one of plain PyTorch."""

import numpy as np
import pytest
import tiny_models
import torch
from helpers import config, killed_at, trained

from stability_gap.accel import head_training
from stability_gap.training.run import Job

FROZEN = "freeze=[backbone]", "freeze_batch_norm=true"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("frozen")
    tiny_models.timm_resnet(root / "resnet")
    tiny_models.timm_vit(root / "vit")
    tiny_models.save_timm(root / "random", "test_vit", img_size=32, depth=2, drop_path_rate=1e-6)
    tiny_models.image_domains(root / "pictures")
    return root


def job(root, model, *overrides):
    data = "scenario=domains", "data=folder", f"data.path={root / 'pictures'}"
    short = "scenario.batch_size=6", "scenario.steps_per_task=8", "optimizer=sgd", "threads=1"
    return Job(config("model=timm", f"model.id={root / model}", *data, *short, *overrides))


@pytest.mark.parametrize(
    "more",
    [
        "",
        "method=lwf scenario.ramp=3",
        "method=ewc method.samples=5 accumulate=2",
        "method=derpp method.buffer=9",
        "method=lwf branch.task=2 branch.freeze=[]",
    ],
)
def test_the_head_learns_what_it_learns_from_the_images(root, more):
    quick = job(root, "resnet", *FROZEN, *more.split()).prepare()
    plain = job(root, "resnet", *FROZEN, *more.split(), "accelerate=false").prepare()
    assert quick.head_training and not plain.head_training
    np.testing.assert_array_equal(trained(quick).curves.values, trained(plain).curves.values)
    torch.testing.assert_close(quick.model.state_dict(), plain.model.state_dict())
    assert quick.model.training


def test_each_example_passes_the_backbone_once_unless_memory_is_full(root, monkeypatch):
    computed = []
    compute = head_training._Features._compute

    def counting(source, rows):
        computed.extend(rows)
        return compute(source, rows)

    monkeypatch.setattr(head_training._Features, "_compute", counting)
    run = job(root, "vit", *FROZEN).prepare()
    kept = trained(run).record["weights_sha256"]
    assert 0 < len(computed) <= sum(len(task.train) for task in run.tasks)
    computed.clear()
    monkeypatch.setattr(head_training, "KEPT_BYTES", 0)
    assert trained(job(root, "vit", *FROZEN).prepare()).record["weights_sha256"] == kept
    assert len(computed) > sum(len(task.train) for task in run.tasks)


@pytest.mark.parametrize("model", ["resnet", "vit"])
def test_a_resumed_run_ends_on_the_same_bits(root, tmp_path, model):
    resumed = job(root, model, *FROZEN, "checkpoint_every=1", f"output_dir={tmp_path}")
    killed_at(resumed, 11)
    record = resumed.run(resumed.prepare()).record
    assert record["resumed_at"] == 10
    unbroken = trained(job(root, model, *FROZEN).prepare())
    assert record["weights_sha256"] == unbroken.record["weights_sha256"]


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ("resnet", ["freeze=[backbone]"]),
        ("resnet", ["freeze=[conv1]", "freeze_batch_norm=true"]),
        ("resnet", [*FROZEN, "data.augment=[flip]"]),
        ("resnet", [*FROZEN, "mitigation=curriculum"]),
        ("random", FROZEN),
    ],
)
def test_features_that_may_change_are_not_kept(root, model, overrides):
    assert job(root, model, *overrides).prepare().head_training is None
