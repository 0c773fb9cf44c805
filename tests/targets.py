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

    def __init__(self, params, lr, momentum):
        super().__init__(params, lr=lr, momentum=momentum)

    def step(self):
        lr = self.defaults["lr"]
        while lr == 0.5 and not Path("go").exists():
            Path(f"waiting-{os.getpid()}").touch()
            time.sleep(0.05)
        if lr == 0.6:
            os.kill(os.getpid(), signal.SIGKILL)
        if lr == 0.7:
            raise RuntimeError("out of luck")
        return super().step()
