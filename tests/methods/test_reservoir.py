"""Reservoir replay and DER++: the buffer by its statistics, and whole runs against a plain loop."""

import copy
from itertools import islice

import numpy as np
import pytest
import torch
from helpers import killed_at, small, small_run, trained
from remedies import Tape, numbered
from torch.nn.functional import cross_entropy, mse_loss
from torch.testing import assert_close

from stability_gap.methods import Reservoir
from stability_gap.methods.reservoir import DISTILLED, INCOMING, LABELLED
from stability_gap.training.state import TrainState

SPLIT = ("scenario=split_class", "scenario.tasks=2", "model.hidden=[8]", "accelerate=false")
DERPP = (*SPLIT, "method=derpp", "method.buffer=24", "method.alpha=0.3")
TAPE = "+hooks.tape._target_=remedies.Tape"


def with_role(batch, role):
    return batch.select(np.flatnonzero(batch.extras["role"] == role))


def taped(*overrides):
    """Return the model before training, the run after it, and its batches."""
    run = small(*overrides, TAPE).prepare()
    start = copy.deepcopy(run.model)
    Tape.updates.clear()
    TrainState(run).train()
    return start, run, [batch for _, batch in Tape.updates]


def test_every_example_so_far_is_equally_likely_to_be_kept():
    tasks = numbered(4, 8)
    kept = np.zeros(12)
    for seed in range(400):
        method = Reservoir(buffer=3)
        rng = np.random.default_rng(seed)
        next(method.batches(tasks[:1], 4, rng))
        method.end_task(None, tasks[:1], rng)
        list(islice(method.batches(tasks, 4, rng), 2))
        kept[[4 * task + row for task, row, _ in method.entries]] += 1 / 400
    assert kept.sum() == pytest.approx(3)
    assert kept == pytest.approx(np.full(12, 3 / 12), abs=0.075)  # 3.5 standard errors.


def test_only_earlier_batches_are_replayed_and_each_example_once():
    (task,) = numbered(40)
    method = Reservoir(buffer=9, samples=6)
    seen = []
    for batch in islice(method.batches([task], 4, np.random.default_rng(0)), 10):
        replayed = with_role(batch, LABELLED).inputs[:, 0].tolist()
        assert len(set(replayed)) == min(len(seen), 6)
        assert set(replayed) <= set(seen)
        seen += with_role(batch, INCOMING).inputs[:, 0].tolist()
    assert sorted(seen) == list(range(40))


def test_derpp_is_a_plain_loop_of_three_passes():
    plain_sgd = "optimizer.lr=0.1", "optimizer.momentum=0"
    model, run, batches = taped(*DERPP, *plain_sgd, "model._target_=remedies.batch_normed")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    stored = {}
    for batch in batches:
        new, distilled, labelled = (with_role(batch, r) for r in (INCOMING, DISTILLED, LABELLED))
        logits = model(new.inputs)
        loss = cross_entropy(logits, new.labels)
        if stored:
            targets = [stored[image.numpy().tobytes()] for image in distilled.inputs]
            loss = loss + 0.3 * mse_loss(model(distilled.inputs), torch.stack(targets))
            loss = loss + 0.5 * cross_entropy(model(labelled.inputs), labelled.labels)
        for image, row in zip(new.inputs, logits.detach(), strict=True):
            stored[image.numpy().tobytes()] = row
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert len(stored) == run.method.seen  # No image came twice, so its bytes identify it.
    assert len(distilled.labels) == len(labelled.labels) > 0
    assert_close(run.model.state_dict(), model.state_dict())


def test_under_sam_the_buffer_gets_each_batch_once_with_the_logits_of_the_first_pass():
    one_step = "scenario.tasks=1", "scenario.steps_per_task=1"
    start, run, (batch,) = taped(*DERPP, *one_step, "optimizer=sam", "optimizer.rho=1")
    assert len(run.method.entries) == run.method.seen == 16
    assert_close(torch.stack([run.method.logits[n] for n in range(16)]), start(batch.inputs))


def test_under_a_ramp_the_buffer_holds_what_was_trained_on():
    _, run, batches = taped(*SPLIT, "method=reservoir", "method.buffer=999", "scenario.ramp=4")
    incoming = [with_role(batch, INCOMING) for batch in batches]
    assert 0 < (incoming[4].labels < 5).sum() < len(incoming[4].labels)
    kept = [run.tasks[task].train.pixels[row] for task, row, _ in run.method.entries]
    assert_close(torch.stack(kept) / 255, torch.cat([part.inputs for part in incoming]).flatten(1))


def test_a_task_in_the_past_fills_the_buffer_with_the_first_models_logits():
    start, run, (batch,) = taped(*DERPP, "scenario.steps_per_task=[0,1]")
    old = with_role(batch, DISTILLED)
    assert (old.labels < 5).tolist() == [True] * len(with_role(batch, INCOMING).labels[:24])
    stored = [run.method.logits[number] for number in old.extras["number"].tolist()]
    assert_close(torch.stack(stored), start(old.inputs))


@pytest.mark.parametrize(
    "overrides",
    [
        DERPP,
        (*DERPP, "mitigation=[curriculum,er_ace,projection]", "mitigation.curriculum.steps=2"),
        (*SPLIT, "method=gem", "method.per_task=20"),
        (*SPLIT, "method=ewc", "method.samples=4", "method.strength=1000"),
    ],
)
def test_accumulation_changes_no_weight(overrides):
    whole, in_parts = small_run(*overrides), small_run(*overrides, "accumulate=3")
    assert_close(in_parts.model.state_dict(), whole.model.state_dict())


def test_a_resume_and_a_branch_keep_the_buffer_and_its_logits(tmp_path):
    given = *DERPP, "optimizer=sam", "data.augment=[crop,flip]", "scenario.ramp=3"
    whole = small_run(*given).record["weights_sha256"]
    job = small(*given, f"output_dir={tmp_path}", "checkpoint_every=1")
    for step in (3, 5, 7):  # It goes on within each task, and at the switch.
        killed_at(job, step)
    record = job.run(job.prepare()).record
    assert (record["resumed_at"], record["weights_sha256"]) == (6, whole)

    changed = small(*given, "branch.task=2", "branch.method.beta=0.2").prepare()
    trained(changed)
    assert changed.method.seen == 4 * 16 + 4 * changed.phases[1].batch_size
    assert changed.method.beta == 0.2
