"""Which machines, data and models the kernels are made for."""

import platform
import sys
from collections.abc import Sequence

import torch
from torch import nn

from stability_gap.accel.kernels import MAX_INPUTS
from stability_gap.data.examples import Task
from stability_gap.models.inspection import not_a_plain_perceptron
from stability_gap.models.normalising import Normalise, split_normalising

MAX_OFFSET = 8  # Of a normalised channel's mean, in spreads.


def unsupported_reason(model: nn.Module, tasks: Sequence[Task]) -> str | None:
    """Say why the kernels cannot serve a run, or return None."""
    if (device := tasks[0].test.labels.device.type) != "cpu":
        return f"the device is {device}"
    if reason := not_a_plain_perceptron(model):
        return reason
    if any(m.in_features > MAX_INPUTS for m in model.modules() if isinstance(m, nn.Linear)):
        return f"a layer is wider than {MAX_INPUTS}"
    if not all(task.train.in_memory and task.test.in_memory for task in tasks):
        return "the images are decoded for each batch"
    if any(task.test.pixels.dtype != torch.uint8 for task in tasks):
        return "the images are floats, not bytes"
    if (normalise := split_normalising(model)[0]) and not _can_fold(normalise):
        return "a normalised channel hardly varies"
    if sys.platform == "win32":
        return "the kernels are not built for Windows"
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return f"the kernels are for x86 CPUs, and this is {platform.machine()}"
    return None


def _can_fold(normalise: Normalise) -> bool:
    """The kernels take the mean off after multiplying, which cancels digits where it is large.

    A constant channel has been given a spread of 1, which bytes never reach. Its weights' gradients
    would then be rounding noise instead of 0, and an adaptive optimizer would follow them.
    """
    limit = torch.where(normalise.spread < 1, MAX_OFFSET * normalise.spread, 0)
    return bool((normalise.mean.abs() <= limit).all())
