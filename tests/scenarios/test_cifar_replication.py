"""The CIFAR experiments train as their authors describe, and their page claims only what ran."""

import copy

import numpy as np
import pytest
import torch
from helpers import curves_of, trained
from torch.nn.functional import cross_entropy

from stability_gap.config.composer import Composer
from stability_gap.config.identity import folder_name
from stability_gap.errors import InputError
from stability_gap.runs.corrections import REVISION
from stability_gap.runs.writer import RunWriter
from stability_gap.training.run import Job
from stability_gap.training.tasks import open_batches
from studies.replications.comparisons import compare

CIFAR = "rodriguez_garcia_cifar"


def test_ngm_is_a_gain_on_a_head_without_momentum_or_bias():
    tiny = "model.width=2", "scenario.steps_per_task=3", "scenario.batch_size=8", "branch.steps=2"
    keys = f"experiment={CIFAR}", *tiny, "seed=0", "threads=1", "accelerate=false"
    config = Composer(keys).sweep()[-1].config
    config["data"] = {"name": "blobs", "_target_": "targets.blobs", "augment": ["crop", "flip"]}
    experiment = Job(config).prepare()
    model = copy.deepcopy(experiment.model)
    *backbone, head = model.parameters()
    assert head.shape == (10, 16)
    groups = [{"params": backbone, "momentum": 0.9}, {"params": [head]}]
    optimizer = torch.optim.SGD(groups, lr=0.01)
    train = [task.train for task in experiment.tasks]
    gain = 1.0
    entropy = 0.0
    for tasks, start, steps in ((1, 0, 3), (2, 3, 2)):
        method = experiment.parts.method
        batches = open_batches(experiment.settings, method, train[:tasks], 8, 0, start)
        for _ in range(steps):
            batch = batches.draw()
            gain = 0.9 * gain + 0.1 + 0.2 * entropy
            logits = gain * model(batch.inputs)
            optimizer.zero_grad()
            cross_entropy(logits, batch.labels).backward()
            optimizer.step()
            entropy = torch.distributions.Categorical(logits=logits).entropy().mean().item()
    result = trained(experiment)
    assert result.curves.steps.tolist() == [0, 2, 3, 4, 5]
    for ours, expected in zip(result.model.parameters(), [*backbone, gain * head], strict=True):
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-3)


def test_each_optimizer_is_compared_with_its_own_published_depth(tmp_path):
    for number, entry in enumerate(Composer([f"experiment={CIFAR}"]).sweep()):
        if number == 6:
            with pytest.raises(InputError, match="one configuration for 'NGM-SGD', not 0"):
                compare(tmp_path, CIFAR)
        old = np.array([10, 50, 95, 70, 90]) + entry.config["seed"] * np.array([0, 0, 0.1, 0, 0])
        with RunWriter(tmp_path / CIFAR / folder_name(entry.config), entry.config) as writer:
            curves = curves_of(old, [0, 50, 90], switches=[2])
            writer.finish(curves, {"diverged_at": None, "revision": REVISION})
    found = compare(tmp_path, CIFAR)
    assert (sum(c.agrees for c in found), len(found)) == (3, 6)
    depths = [c for c in found if c.measure == "depth"]
    distances = {c.configuration: round(c.ours.mean - c.published.mean, 1) for c in depths}
    assert distances == {"NGM-SGD": 0.4, "SGD with momentum": -21.0, "Adam": -65.1}
