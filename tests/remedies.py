"""Users' own parts, which the tests of methods and mitigations name by `_target_`."""

from dataclasses import replace
from itertools import count
from typing import ClassVar

import torch
from torch import nn

from stability_gap import Hook
from stability_gap.data import Examples
from stability_gap.data.batches import Source
from stability_gap.methods import Batch, Joint
from stability_gap.mitigations import Mitigation
from stability_gap.models import mlp
from stability_gap.scenarios import split


def numbered(*sizes):
    """Tasks whose one input counts through all of their examples."""
    parts = torch.arange(float(sum(sizes)))[:, None].split(sizes)
    return [Examples(part, torch.zeros(len(part), dtype=torch.long), (1,)) for part in parts]


class Tape(Hook):
    updates: ClassVar = []

    def on_update(self, context):
        self.updates.append((context.task, context.batch))


def normed(shape, classes, hidden):
    middle = nn.Linear(81, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.3)
    return nn.Sequential(nn.Flatten(), *middle, nn.Linear(12, classes))


def batch_normed(shape, classes, hidden):
    middle = nn.Linear(81, 12), nn.BatchNorm1d(12), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *middle, nn.Linear(12, classes))


def softened(shape, classes, hidden):
    return mlp(shape, classes, hidden).append(nn.LogSoftmax(1))


class Dicts(Source):
    """Some examples, known only by `fetch`, whose inputs are a dict."""

    def __init__(self, examples):
        self.examples = examples
        self.shape = examples.shape

    def __len__(self):
        return len(self.examples)

    def fetch(self, rows, rng):
        batch = self.examples.fetch(rows, rng)
        return replace(batch, inputs={"pixels": batch.inputs})

    def digest(self):
        return self.examples.digest()


def as_dicts(data, tasks, incremental, order_seed):
    made = split(data, tasks, incremental, order_seed)
    return [replace(task, train=Dicts(task.train), test=Dicts(task.test)) for task in made]


class ByName(nn.Module):
    def __init__(self, shape, classes, hidden):
        super().__init__()
        self.network = mlp(shape, classes, hidden)

    def forward(self, *, pixels):
        return self.network(pixels)


class Halved(Mitigation):
    def transform(self, gradient, context):
        return gradient / 2


class Shrinking(Mitigation):
    """A penalty on the model's own parameters, which it holds on to."""

    def __init__(self):
        self.held = []

    def loss(self, compute, context):
        self.held = self.held or list(context.model.parameters())
        return compute() + 0.1 * sum(parameter.square().sum() for parameter in self.held)


class Surcharged(Mitigation):
    def loss(self, compute, context):
        return compute() + 1000 * (context.task > 1)


class Gambling(Mitigation):
    def readout(self, model, examples):
        torch.rand(1)


class Unbatched(Mitigation):
    def batch(self, batch, context):
        return replace(batch, inputs=batch.inputs.flip(0))


class Idle(Mitigation):
    pass


class Smoothed(Joint):
    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch.inputs), batch.labels, label_smoothing=0.1)


class Jittered(Joint):
    def loss(self, model, batch):
        return batch.loss(model(batch.inputs + torch.rand_like(batch.inputs)))


class Forgetful(Joint):
    """It claims to rehearse, and draws from the newest task alone."""

    def pool(self, tasks):
        return tasks[-1:]


class Rare(Joint):
    """Only each `every`-th batch has old examples."""

    def __init__(self, every):
        self.every = every

    def batches(self, tasks, size, rng):
        for number in count(1):
            old = [rng.choice(len(task), 2 * (number % self.every == 0)) for task in tasks[:-1]]
            yield Batch.of(tasks, [*old, rng.choice(len(tasks[-1]), size)])


def with_a_spare(shape, classes, hidden):
    """No loss uses the parameter `spare`."""
    model = mlp(shape, classes, hidden)
    model.spare = nn.Parameter(torch.ones(3))
    return model


class Unsized(Joint):
    def batches(self, tasks, size, rng):
        return (Batch(b.inputs, b.labels) for b in super().batches(tasks, size, rng))
