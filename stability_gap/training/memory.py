"""Refuse a run that would not fit into memory, before it allocates."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import nn

from stability_gap.config.schema import Settings
from stability_gap.data.examples import Task
from stability_gap.errors import InputError
from stability_gap.evaluation.evaluator import BACKLOG
from stability_gap.evaluation.reference import BATCH, IMAGE_BATCH
from stability_gap.models.perceptron import linear_layers
from stability_gap.training.phases import Phase
from stability_gap.utils.machine import free_memory


def check_memory(
    settings: Settings,
    meta_model: nn.Module,
    tasks: Sequence[Task],
    phases: Sequence[Phase],
    helpers: int,
    copies: int,
) -> None:
    """Raise `InputError` if the run does not fit. The byte counts are generous estimates."""
    device = tasks[0].test.labels.device
    if not (device.type == "cpu" and linear_layers(meta_model)):
        helpers = 0  # Only perceptrons are evaluated on several threads at once.
    weights = 4 * sum(p.numel() for p in meta_model.parameters() if not nn.parameter.is_lazy(p))
    pixels = tasks[0].train.pixels.shape[1]
    steps, units = phases[-1].stop, pixels + _activations(meta_model, tasks[0].train.shape)
    evaluated = BATCH if linear_layers(meta_model) or device.type != "cpu" else IMAGE_BATCH
    images = phases[-1].batch_size + (helpers + 1) * evaluated // 2
    # Weights, gradients, two moments and a temporary; then the copies under evaluation.
    on_device = {
        "the model (model.hidden)": copies * weights * (5 + BACKLOG * helpers + 2),
        "a batch (scenario.batch_size, model.hidden, stack)": 8 * copies * units * images,
        "the tasks (scenario.angles, scenario.tasks)": sum(
            2 * pixels * len(t.test) * t.test.pixels.element_size() + 16 * len(t.train)
            for t in tasks
        ),
    }
    on_host = {
        "the curves (scenario.steps_per_task, eval.every)": (
            8 * steps + 80 * (steps // settings.eval.every + 2 * len(tasks)) * (len(tasks) + 1)
        )
    }
    if device.type == "cuda":
        _check(on_device, torch.cuda.mem_get_info(device)[0], "GPU memory")
        _check(on_host, free_memory(), "memory")
    else:
        _check(on_device | on_host, free_memory(), "memory")


def _activations(meta_model: nn.Module, shape: Sequence[int]) -> int:
    """Count the values that the layers put out for one image."""
    if layers := linear_layers(meta_model):  # A pass on the meta device takes seconds to set up.
        return 2 * sum(layer.out_features for layer in layers)
    sizes = []
    for module in meta_model.modules():
        if not any(module.children()):
            module.register_forward_hook(lambda m, given, out: sizes.append(out.numel() // 2))
    with suppress(Exception), torch.no_grad():  # A model that cannot run is refused later.
        meta_model(torch.zeros(2, *shape, device=next(meta_model.parameters()).device))
    return sum(sizes)


def _check(needs: dict[str, int], free: int, kind: str) -> None:
    if sum(needs.values()) > free:
        largest = max(needs, key=lambda part: needs[part])
        raise InputError(
            f"This run needs about {sum(needs.values()) / 1e9:,.1f} GB of {kind}, but only "
            f"{free / 1e9:,.1f} GB are free. The largest part is {largest}."
        )
