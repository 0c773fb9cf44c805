"""The callbacks and the remedies in real trainers on a GPU, against the CPU's plain loops."""

import copy

import numpy as np
import pytest
import torch
from gpu.test_loops_on_a_gpu import NEW, OLD, loss_on, normed, trained, update
from integrations import test_remedies as remedied
from integrations import test_transformers as recorded
from integrations.test_remedies import fresh_accelerate  # noqa: F401
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, default_collate

from stability_gap import Recorder
from stability_gap.integrations.lightning import GapCallback
from stability_gap.runs import store

GPU = "cuda"
# Each precision's arguments for Hugging Face and for Lightning, and its relative error.
PRECISIONS = {
    "fp32": ({}, "32-true", 1e-3),
    "bf16": ({"bf16": True}, "bf16-mixed", 0.1),
    "fp16": ({"fp16": True}, "16-mixed", 0.1),
}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_hugging_face_records_each_update_and_trains_as_without_us(tmp_path, precision):
    arguments, _, tolerance = PRECISIONS[precision]
    callback = recorded.gap(tmp_path)
    copies = recorded.Copies()
    reached = []
    for watcher in (callback, copies):
        trainer = recorded.make_trainer(tmp_path, watcher, use_cpu=False, **arguments)
        trainer.train()
        assert trainer.model.device.type == GPU
        reached.append(recorded.weights(trainer))
    assert reached[0] == reached[1]
    losses = copies.losses("old")
    updated = np.diff(losses, prepend=0) != 0  # A scaler skips the updates that overflow.
    curves = store.read_run(callback.folder).curves
    np.testing.assert_allclose(curves.values[:, 0], losses[updated], tolerance / 10)


def assert_moved_alike(found, wanted, start, tolerance):
    assert (found.cpu() - wanted).norm() < tolerance * (wanted - start).norm()


@pytest.mark.parametrize(("precision", "budget"), [("fp32", 0.05), ("bf16", None), ("fp16", None)])
def test_hugging_faces_remedies_give_the_weights_of_a_plain_loop(tmp_path, precision, budget):
    arguments, _, tolerance = PRECISIONS[precision]
    model = remedied.language_model(lora=True)
    start = remedied.weights(model)
    data = remedied.NEW, remedied.OLD, remedied.text_loss, budget, remedied.PROBE
    wanted = remedied.by_hand(copy.deepcopy(model), *data)
    trainer = remedied.hugging_face(tmp_path, model, use_cpu=False, **arguments)
    if trainer.accelerator.scaler:
        trainer.accelerator.scaler._init_scale = 256.0  # So that no update overflows.
    remedied.remedies(trainer, remedied.OLD, remedied.PROBE, budget)
    trainer.train()
    assert_moved_alike(remedied.weights(model), wanted, start, tolerance)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_lightning_records_a_guarded_run_within_its_budget(tmp_path, precision):
    _, name, tolerance = PRECISIONS[precision]
    module = remedied.Module()
    start = remedied.weights(module)
    old = DataLoader(remedied.OLD_POINTS, 6)
    callback = GapCallback(
        [old], output_dir=tmp_path, score="loss", forward=lambda model, x, task: model.net(2 * x)
    )
    remedied.fit(module, 0.02, accelerator=GPU, devices=1, precision=name, callbacks=[callback])
    losses = store.read_run(callback.folder).curves.values[:, 0]
    last = remedied.point_loss(module, default_collate(remedied.OLD_POINTS)).item()
    assert losses[-1] == pytest.approx(last, tolerance)
    assert losses[0] < losses.max() <= losses[0] + 0.02 * (1 + tolerance)
    if precision == "fp32":
        wanted = remedied.points_by_hand(0.02)
        assert_moved_alike(remedied.weights(module), wanted, start, tolerance)


def test_a_sharded_model_is_recorded_over_nccl(tmp_path, monkeypatch):
    """One GPU allows only one rank, but NCCL still refuses whatever is not on the GPU."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/ranks", world_size=1, rank=0)
    try:
        model = fully_shard(trained(normed, GPU)[0])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with Recorder(model, output_dir=tmp_path, score="loss", budget=100) as recorder:
            recorder.start_task(OLD)
            recorder.start_task(NEW, steps=3)
            for _ in range(3):
                update(model, optimizer, NEW)
                recorder.step()
        last = loss_on(model.eval(), OLD).item()
    finally:
        torch.distributed.destroy_process_group()
    assert store.read_run(recorder.folder).curves.values[-1, 0] == pytest.approx(last, 1e-5)
