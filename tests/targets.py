"""Models and optimizers that tests name by `_target_`."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn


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
