"""Users' own parts, which the tests of mitigations name by `_target_`."""

from dataclasses import replace
from itertools import count
from typing import ClassVar

import torch
from torch import nn

from stability_gap import Hook
from stability_gap.methods import Batch, Joint
from stability_gap.mitigations import Mitigation
from stability_gap.models import mlp


class Tape(Hook):
    updates: ClassVar = []

    def on_update(self, context):
        self.updates.append((context.task, context.batch))


def normed(shape, classes, hidden):
    middle = nn.Linear(81, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.3)
    return nn.Sequential(nn.Flatten(), *middle, nn.Linear(12, classes))


def softened(shape, classes, hidden):
    return mlp(shape, classes, hidden).append(nn.LogSoftmax(1))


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
