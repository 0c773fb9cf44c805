"""Refuse a run that would not fit into memory, before it allocates."""

from collections.abc import Sequence

import torch
from torch import nn

from stability_gap.data.examples import Task
from stability_gap.errors import InputError
from stability_gap.evaluation.evaluator import BACKLOG
from stability_gap.evaluation.reference import BATCH
from stability_gap.machine import free_memory
from stability_gap.settings import Settings


def check_memory(
    settings: Settings,
    outline: nn.Module,
    tasks: Sequence[Task],
    helpers: int,
    device: torch.device,
) -> None:
    """`outline` is the model on the meta device. The byte counts are generous estimates."""
    weights = 4 * sum(p.numel() for p in outline.parameters())
    pixels = tasks[0].train.pixels.shape[1]
    units = pixels + sum(m.out_features for m in outline.modules() if isinstance(m, nn.Linear))
    steps = len(tasks) * settings.steps_per_task
    images = len(tasks) * settings.batch_size + (helpers + 1) * BATCH // 2
    # Weights, gradients, two moments and a temporary; then the copies under evaluation.
    on_device = {
        "the model (model.hidden)": weights * (5 + BACKLOG * helpers + 2),
        "a batch (scenario.batch_size, model.hidden)": 16 * units * images,
        "the tasks (scenario.angles)": sum(
            2 * pixels * len(t.test) + 16 * len(t.train) for t in tasks
        ),
    }
    on_host = {
        "the curves (scenario.steps_per_task, eval.every)": (
            8 * steps
            + 80 * (steps // settings.evaluation.every + 2 * len(tasks)) * (len(tasks) + 1)
        )
    }
    if device.type == "cuda":
        _check(on_device, torch.cuda.mem_get_info(device)[0], "GPU memory")
        _check(on_host, free_memory(), "memory")
    else:
        _check(on_device | on_host, free_memory(), "memory")


def _check(needs: dict[str, int], free: int, kind: str) -> None:
    if sum(needs.values()) > free:
        largest = max(needs, key=lambda part: needs[part])
        raise InputError(
            f"This run needs about {sum(needs.values()) / 1e9:,.1f} GB of {kind}, but only "
            f"{free / 1e9:,.1f} GB are free. The largest part is {largest}."
        )
