"""Users' own parts, which tests name by `_target_`."""

import os
import signal
import time
from dataclasses import replace
from pathlib import Path
from types import MethodType
from typing import ClassVar

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from stability_gap import Hook
from stability_gap.data import Task
from stability_gap.data.batches import Source
from stability_gap.methods import Batch, Joint, Method
from stability_gap.models import mlp
from stability_gap.probes.base import Probe


class Jitter(nn.Module):
    """Draws random numbers in eval mode too."""

    def forward(self, values):
        return values + 0.01 * torch.randn_like(values)


def stochastic(shape, classes, hidden):
    middle = [nn.Linear(784, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.5), Jitter()]
    return nn.Sequential(nn.Flatten(), *middle, nn.Linear(32, classes))


class Troubled(torch.optim.SGD):
    """At lr 0.5 it waits for a file `go`; at 0.6 it kills its process; at 0.7 it raises."""

    def __init__(self, params, lr, momentum, after=0):
        super().__init__(params, lr=lr, momentum=momentum)
        self.after = after

    def step(self):
        lr = self.defaults["lr"]
        self.after -= 1
        while lr == 0.5 and self.after < 0 and not Path("go").exists():
            Path(f"waiting-{os.getpid()}").touch()
            time.sleep(0.05)
        if lr == 0.6:
            os.kill(os.getpid(), signal.SIGKILL)
        if lr == 0.7:
            raise RuntimeError("out of luck")
        return super().step()


def three_classes(shape, classes, hidden):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 3))


def blobs(size=9, channels=1):
    """Ten classes of small images, each a pattern under noise."""
    rng = torch.Generator().manual_seed(0)
    patterns = torch.rand(10, channels, size, size, generator=rng) < 0.4

    def part(count):
        labels = torch.arange(count) % 10
        noise = torch.randint(56, (count, channels, size, size), generator=rng)
        return (200 * patterns[labels] + noise).to(torch.uint8), labels

    return part(400), part(100)


class Closed(torch.optim.SGD):
    def step(self, closure):
        return super().step(closure)


def lazy_and_wide(shape, classes, hidden):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(12), nn.BatchNorm1d(12).eval())


def masked_forward(layer, inputs):
    return nn.functional.linear(inputs, layer.weight * (layer.weight > 0), layer.bias)


def broken_forward(inputs):
    raise ValueError("a slip")


class Positive(nn.Module):
    def forward(self, weight):
        return weight.relu()


class Gate(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("open", torch.rand(width) < 0.5)

    def forward(self, values):
        return values * self.open


class Ramp(nn.Module):
    """Opens with the training passes that it counts."""

    def __init__(self, passes):
        super().__init__()
        self.passes = nn.Buffer(passes) if torch.is_tensor(passes) else passes

    def forward(self, values):
        self.passes = self.passes + self.training
        return values * self.passes


def altered(shape, classes, hidden, how):
    """A perceptron, changed in one of the ways that a list of its layers does not show."""
    model = mlp(shape, classes, [96, 96, 96])
    layer = model[3]
    match how:
        case "shared_layer":
            model[5] = layer
        case "shared_weight":
            model[5].weight = layer.weight
        case "method":
            layer.forward = MethodType(masked_forward, layer)
        case "closure":
            layer.forward = lambda inputs: masked_forward(layer, inputs)
        case "whole_forward":
            original = model.forward
            model.forward = lambda inputs: 2 * original(inputs)
        case "forward_hook":
            layer.register_forward_hook(lambda module, inputs, out: out - module.bias)
        case "backward_hook":
            layer.register_full_backward_hook(lambda module, inputs, out: (0 * inputs[0],))
        case "gradient_hook":
            layer.weight.register_hook(lambda gradient: 0 * gradient)
        case "pruned":
            prune.l1_unstructured(layer, "weight", 0.7)
        case "parametrised":
            parametrize.register_parametrization(layer, "weight", Positive())
        case "random_buffer":
            model.insert(4, Gate(96))
        case "listed":
            layers = list(model)
            model.forward = lambda inputs: nn.Sequential(*layers)(inputs)
        case "keeps_activations":
            model.kept = []
            layer.register_forward_hook(lambda module, inputs, out: model.kept.append(out))
            model(torch.zeros(1, *shape))
        case "counter":
            model.insert(4, Ramp(0))
        case "counting_buffer":
            model.insert(4, Ramp(torch.zeros(())))
        case "broken":
            layer.forward = broken_forward
    return model


class NumpyNoise(nn.Module):
    """Keeps a generator, which is no plain attribute."""

    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def forward(self, values):
        return values + self.rng.random() if self.training else values


def with_own_generator(shape, classes, hidden):
    return mlp(shape, classes, hidden).append(NumpyNoise())


def with_activation(shape, classes, hidden, activation):
    return mlp(shape, classes, []).append(activation)


def shuffled(data, angles):
    """Each task after the first has a permutation from the global generator."""
    return [data, *(data.moved(torch.randperm(81)) for _ in angles[1:])]


def blobs_in(root):
    return blobs(size=len(root))


def broken_scenario(data, angles):
    return [][0]


class Shifted(Joint):
    """A constant changes no gradient. From the first switch on, it is a large penalty."""

    def __init__(self, offset):
        self.offset = offset

    def loss(self, model, batch):
        return super().loss(model, batch) + self.offset

    def end_task(self, model, tasks, rng):
        super().end_task(model, tasks, rng)
        self.offset = 1000


class GradientPenalty(Joint):
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return loss + sum(gradient.square().sum() for gradient in gradients)


class Reservoir(Method):
    """Its generator fills a buffer, holds on to it, and draws by its size."""

    def __init__(self):
        self.buffer, self.losses = [], 0

    def batches(self, tasks, size, rng):
        buffer = self.buffer
        for batch in super().batches(tasks, size, rng):
            buffer.append((batch.inputs, batch.labels))
            inputs, labels = buffer[rng.integers(len(self.buffer))]
            yield Batch(torch.cat([batch.inputs, inputs]), torch.cat([batch.labels, labels]))

    def loss(self, model, batch):
        self.losses += 1
        return super().loss(model, batch) / self.losses


class Noisy(Method):
    def batches(self, tasks, size, rng):
        for batch in super().batches(tasks, size, rng):
            yield replace(batch, inputs=batch.inputs + torch.rand_like(batch.inputs))


class Shuffling(Method):
    """Draws from torch's global generator: a scale when it is made, and an order per task."""

    def __init__(self):
        self.scale = 1 + torch.rand(())

    def batches(self, tasks, size, rng):
        for rows in torch.randperm(len(tasks[-1])).split(size):
            batch = Batch.of(tasks[-1:], [rows.numpy()])
            yield replace(batch, inputs=self.scale * batch.inputs)


class Adaptive(Method):
    """Its batches follow its losses, which no replay can find again."""

    def __init__(self):
        self.last = torch.ones(())

    def batches(self, tasks, size, rng):
        for batch in super().batches(tasks, size, rng):
            yield replace(batch, inputs=batch.inputs * self.last.item())

    def loss(self, model, batch):
        self.last = super().loss(model, batch)
        return self.last


class Decaying(Method):
    """Holds the model's own parameters."""

    def __init__(self):
        self.parameters = []

    def end_task(self, model, tasks, rng):
        self.parameters = list(model.parameters())

    def loss(self, model, batch):
        return super().loss(model, batch) + sum(p.square().sum() for p in self.parameters)


class QuietUnits(Method):
    """Penalises the activations that a hook has collected since the last update."""

    def __init__(self):
        self.collected = None

    def loss(self, model, batch):
        if self.collected is None:
            self.collected = collected = []
            model[1].register_forward_hook(lambda module, inputs, out: collected.append(out))
        loss = super().loss(model, batch) + sum(out.square().mean() for out in self.collected)
        self.collected.clear()
        return loss


class Halving(torch.optim.SGD):
    """Counts its steps outside its state, and halves its learning rate after the third."""

    steps = 0

    def step(self):
        super().step()
        self.steps += 1
        if self.steps == 3:
            self.param_groups[0]["lr"] /= 2


class NewHead(Hook):
    def on_task_end(self, context):
        context.model[-1] = nn.Linear(context.model[-1].in_features, 10)


class NoDropout(Hook):
    def on_task_start(self, context):
        if context.task == 2:
            context.model[2].eval()
            context.model[4].p = 0.0


class Relabelling(Method):
    def batches(self, tasks, size, rng):
        tasks[-1].labels.zero_()
        return super().batches(tasks, size, rng)


class Unlucky(Method):
    def end_task(self, model, tasks, rng):
        if rng.bit_generator.seed_seq.entropy == 1:
            raise ZeroDivisionError("not this seed")


class Diary(Hook):
    events: ClassVar = []

    def on_task_start(self, context):
        self.events.append(("start", context.task, context.step))

    def on_update(self, context):
        self.events.append((len(context.batch.labels), context.task, context.step))

    def on_task_end(self, context):
        self.events.append(("end", context.task, context.step))


class Shrink(Hook):
    """Shrinks the weights at the end of each task, more each time."""

    def __init__(self, factor):
        self.factor = factor

    def on_task_end(self, context):
        self.factor *= self.factor
        for parameter in context.model.parameters():
            parameter.data *= self.factor


class Silence(Hook):
    """From the start of the first or a later task on, the model answers 0 to everything."""

    def __init__(self, task=1):
        self.task = task

    def on_task_start(self, context):
        if context.task == self.task:
            context.model[-1].register_forward_hook(lambda module, inputs, out: 0 * out)


class CountSteps(Hook):
    seen: ClassVar = []

    def on_task_start(self, context):
        if context.task == 1:
            context.optimizer.register_step_post_hook(lambda o, *given: self.seen.append(type(o)))


class Careless(Hook):
    def on_update(self, context):
        Path("no such file").read_text()


class TensorProbe(Probe):
    def measure(self, context):
        yield "half", torch.tensor(context.step), torch.tensor(0.5)


class Ascend(Hook):
    """Begins each task with a step along the last gradient."""

    def on_task_start(self, context):
        for parameter in context.model.parameters():
            if parameter.grad is not None:
                parameter.data += parameter.grad


class Unfreeze(Hook):
    """The first layer trains only from the second task on."""

    def on_task_start(self, context):
        context.model[1].requires_grad_(context.task > 1)


class LoggingIn(Method):
    """Keeps its password, and says it in an error at seed 1."""

    def __init__(self, password):
        self.headers = [f"Login {password}"]

    def end_task(self, model, tasks, rng):
        assert self.headers == ["Login sesame"]
        if rng.bit_generator.seed_seq.entropy == 1:
            raise OSError(f"{self.headers[0]} was refused")


def named(data, angles):
    return [replace(data, name=f"{angle} degrees" if angle else None) for angle in angles]


def pretrained(shape, classes, hidden):
    model = mlp(shape, classes, hidden)
    weights = {name: torch.ones(p.shape, device="cpu") for name, p in model.named_parameters()}
    model.load_state_dict(weights)
    return model


class Pairs(Source):
    """Two numbers by name, labelled by which is larger. Training adds noise to the first."""

    shape = (2,)
    noises: ClassVar = []  # One per training fetch.

    def __init__(self, seed):
        self.values = torch.randn(200, 2, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.values)

    def fetch(self, rows, rng):
        left, right = self.values[rows].T
        labels = (left > right).long()
        if rng is not None:
            self.noises.append(rng.normal(scale=0.01))
            left = left + self.noises[-1]
        return Batch({"left": left, "right": right}, labels)

    def digest(self):
        return str(self.values.tolist())


def pairs(data, angles):
    return [Task(Pairs(2 * task), Pairs(2 * task + 1), 2) for task in range(len(angles))]


class Comparer(nn.Module):
    def __init__(self, shape, classes, hidden):
        super().__init__()
        self.linear = nn.Linear(2, classes)

    def forward(self, right, left):
        return self.linear(torch.stack([left, right], 1))


class RandomRows(Method):
    def batches(self, tasks, size, rng):
        while True:
            yield Batch.of(tasks[-1:], [rng.choice(len(tasks[-1]), size)])
