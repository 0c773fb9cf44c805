"""Ramps, augmentation, epochs and more data: what each update is really trained on."""

import numpy as np
import pytest
import torch
from helpers import config, killed_at, small, small_run, trained
from torch.nn.functional import pad

from stability_gap import InputError
from stability_gap.config.schema import parse_settings
from stability_gap.data import Examples, Task
from stability_gap.methods import Batch, Finetune, Joint, Method
from stability_gap.scenarios import more_data
from stability_gap.training.tasks import open_batches, task_steps

PLAIN = ("accelerate=false", "model.hidden=[8]", "scenario.angles=[0,90]", "eval.every=100")


def numbered(start, count):
    """Examples whose one input is their number. Their label is its thousands."""
    numbers = torch.arange(start, start + count)
    return Examples(numbers[:, None].float(), numbers // 1000, (1,))


TASKS = [numbered(0, 1000), numbered(1000, 1000), numbered(2000, 1000)]


def batches(method, tasks, size, count, *keys, seed=0, skip=0):
    stream = open_batches(parse_settings(config(*keys)), method, tasks, size, seed, 0)
    stream.skip(skip)
    return [stream.draw() for _ in range(count)]


class Weighted(Method):
    """Two examples of the first task and 100 of the newest, each weighted by its number."""

    def batches(self, tasks, size, rng):
        rows = [np.arange(2), np.arange(100)]
        while True:
            yield Batch.of([tasks[0], tasks[-1]], rows, [0.0, 1.0, *range(2000, 2100)])


class ByHand(Method):
    def batches(self, tasks, size, rng):
        while True:
            yield tasks[-1].fetch(np.arange(size), None)


def test_the_new_tasks_share_rises_linearly_and_the_previous_task_fills_in():
    drawn = batches(Finetune(), TASKS, 1000, 6, "scenario.ramp=4")
    counts = [batch.labels.bincount(minlength=3).tolist() for batch in drawn]
    assert counts == [[0, 1000 - new, new] for new in (250, 500, 750, 1000, 1000, 1000)]
    assert [batch.sizes for batch in drawn[2:4]] == [(250, 750), (1000,)]
    arrived = [set(batch.inputs[batch.labels == 2, 0].tolist()) for batch in drawn]
    assert arrived[0] < arrived[1] < arrived[2] < arrived[3]


def test_under_a_ramp_sizes_tell_the_tasks_and_other_examples_stay():
    plain = batches(Joint(), TASKS, 300, 8)
    for hard, soft in zip(plain, batches(Joint(), TASKS, 300, 8, "scenario.ramp=8"), strict=True):
        assert torch.equal(soft.labels, torch.arange(3).repeat_interleave(torch.tensor(soft.sizes)))
        old = sum(hard.sizes[:2])
        assert torch.equal(soft.inputs[:old], hard.inputs[:old])
        assert len(soft.labels) == 300
    assert torch.equal(soft.inputs, hard.inputs)


def test_weights_stay_with_their_examples_under_a_ramp():
    (batch,) = batches(Weighted(), TASKS, 0, 1, "scenario.ramp=2")
    assert batch.sizes[0] == 2
    assert 30 < batch.sizes[1] == 100 - batch.sizes[2] < 70
    stayed = batch.labels != 1
    assert torch.equal(batch.weights[stayed], batch.inputs[stayed, 0])


@pytest.mark.parametrize("key", ["scenario.ramp=2", "data.augment=[flip]"])
def test_a_method_that_would_pass_them_by_is_refused(key):
    images = Examples(torch.zeros(4, 4), torch.zeros(4), (1, 2, 2))
    with pytest.raises(InputError, match=r"Batch\.of"):
        batches(ByHand(), [images, images], 2, 1, key)


def test_each_image_gets_its_own_crop_and_flip_by_seed_and_step():
    image = torch.arange(1.0, 257).view(1, 16, 16)
    copies = Examples(image.flatten().repeat(400, 1), torch.zeros(400), (1, 16, 16))
    key = "data.augment=[crop,flip]"
    first, second = batches(Finetune(), [copies], 400, 2, key)
    crops = pad(image, (2, 2, 2, 2)).unfold(1, 16, 1).unfold(2, 16, 1).reshape(25, 1, 16, 16)
    assert torch.equal(first.inputs.unique(dim=0), torch.cat([crops, crops.flip(3)]).unique(dim=0))
    assert not torch.equal(first.inputs, second.inputs)
    assert torch.equal(batches(Finetune(), [copies], 400, 1, key, skip=1)[0].inputs, second.inputs)
    assert not torch.equal(
        batches(Finetune(), [copies], 400, 1, key, seed=1)[0].inputs, first.inputs
    )


def test_augmentation_changes_the_training_and_not_the_evaluation():
    key = "data.augment=[crop,flip,resized_crop]"
    frozen = [small_run(*PLAIN, "optimizer.lr=0", *keys).curves.values for keys in ([], [key])]
    np.testing.assert_array_equal(*frozen)
    weights = {small_run(*PLAIN, *keys).record["weights_sha256"] for keys in ([], [key])}
    assert len(weights) == 2


@pytest.mark.parametrize(
    "keys",
    [
        ("method=replay", "mitigation=[curriculum,projection]"),
        ("method=derpp", "mitigation=balanced"),
        ("branch.task=2", "branch.scenario.ramp=3", "branch.method=finetune"),
    ],
)
def test_a_run_resumes_within_a_ramp(tmp_path, keys):
    given = *PLAIN, "scenario.ramp=4", "data.augment=[crop]", "checkpoint_every=3", *keys
    unbroken = trained(small(*given).prepare())
    job = small(*given, f"output_dir={tmp_path}")
    killed_at(job, 7)
    record = job.run(job.prepare()).record
    assert (record["resumed_at"], record["switches"]) == (6, [4])
    assert record["weights_sha256"] == unbroken.record["weights_sha256"]


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        (("method=finetune", "scenario.growing=false", "scenario.epochs=1"), [7, 3]),
        (("method=replay", "scenario.growing=false", "scenario.epochs=[0,10]"), [0, 30]),
        (("method=joint", "scenario.growing=false", "scenario.epochs=2"), [14, 22]),
        (("method=joint", "scenario.epochs=1"), [7, 5]),
    ],
)
def test_an_epoch_is_the_whole_batches_of_the_methods_pool(keys, steps):
    tasks = [Task(part, part, 2) for part in (numbered(0, 1000), numbered(1000, 500))]
    assert task_steps(parse_settings(config(*keys)), tasks) == steps


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (("scenario.ramp=501",), "ramp of 501 steps outlasts a task of 500"),
        (("scenario.epochs=1", "scenario.steps_per_task=[0,5]"), "not both"),
        (("scenario.epochs=[1,1,1]",), "3 values for 2 tasks"),
        (("data.augment=[flip]",), "needs images"),
        (("data.augment=[flop]",), "Did you mean 'flip'"),
    ],
)
def test_refusals(keys, cause):
    with pytest.raises(InputError, match=cause):
        task_steps(parse_settings(config(*keys)), [Task(TASKS[0], TASKS[0], 2)] * 2)


def test_more_data_divides_each_class_and_keeps_the_test_set():
    data = Task(numbered(200, 1200), numbered(0, 10), 2)
    tasks = more_data(data, [3, 1], 0)
    assert [task.train.labels.bincount().tolist() for task in tasks] == [[600, 300], [200, 100]]
    assert torch.equal(
        torch.cat([task.train.pixels for task in tasks]).sort(0)[0], data.train.pixels
    )
    assert all(task.test is data.test for task in tasks)
    assert not torch.equal(more_data(data, [3, 1], 1)[0].train.pixels, tasks[0].train.pixels)
    assert small_run("scenario=more_data", *PLAIN[:2], "scenario.ramp=2").curves.switches == (4,)
