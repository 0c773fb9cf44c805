"""Fit a pretrained image classifier to a task: to its images, and its head to the classes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn

from stability_gap.data.examples import Task
from stability_gap.errors import InputError


@dataclass(frozen=True)
class Preprocessing:
    """A model's own preprocessing, in two parts, between which training images are augmented.

    A dataset calls this object on each image that it decodes. The model then normalises.

    Attributes:
        resize: The library's resizing and cropping, which gives bytes of `shape`.
        shape: The channels, height and width that the model takes.
        mean: What is subtracted from each channel's values of 0 to 1.
        deviation: What they are then divided by.
    """

    resize: Callable[[Image], Tensor]
    shape: tuple[int, ...]
    mean: Sequence[float]
    deviation: Sequence[float]

    def __call__(self, image: Image) -> Tensor:
        return self.resize(image.convert("L" if self.shape[0] == 1 else "RGB"))

    def attach(self, model: nn.Module, task: Task) -> None:
        """Make the model take the task's images, whose values run from 0 to 1."""
        images = task.train
        if len(images.shape) != 3 or images.shape[0] not in (1, 3):
            raise InputError(
                "This model takes grey or colour images, but the data have examples of shape "
                f"{list(images.shape)}."
            )
        some = images.fetch(np.arange(min(8, len(images))), None).inputs
        if some.min() < 0 or some.max() > 1:
            raise InputError(
                "A pretrained model normalises the images itself. Give bytes, or values of 0 to 1."
            )
        vars(model)["resized_shape"] = self.shape
        model.register_forward_pre_hook(self._before_forward)

    def prepare(self, images: Tensor) -> Tensor:
        """Normalise a batch, and first resize it unless it has the model's shape."""
        from torchvision.transforms.functional import to_pil_image  # Slow to import.

        if images.shape[1:] != self.shape:
            as_bytes = images.mul(255).round().byte().cpu()
            images = torch.stack([self(to_pil_image(image)) for image in as_bytes]).to(images) / 255
        mean = images.new_tensor(self.mean).view(-1, 1, 1)
        deviation = images.new_tensor(self.deviation).view(-1, 1, 1)
        return (images - mean) / deviation

    def _before_forward(self, model: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(map(self.prepare, inputs))


def trained_rows(outputs: int, labels: Sequence[str] | None, task: Task) -> dict[int, int]:
    """Return the row of a pretrained head for each class of the task that the head has learnt.

    Names decide, if the labels include all the task's classes or the reverse. Where either side has
    no names, the rows are the classes in order, if they are as many.
    """
    names = task.class_names
    if not (names and labels):
        return {row: row for row in range(outputs)} if outputs == task.classes else {}
    if not (set(names) <= set(labels) or set(labels) <= set(names)):
        return {}
    return {number: labels.index(name) for number, name in enumerate(names) if name in labels}


@torch.no_grad()
def resize_head(layer: nn.Linear, classes: int, rows: dict[int, int]) -> None:
    """Give the layer a row per class: its own row `rows[class]`, or else a new, random one."""
    resized = nn.Linear(layer.in_features, classes, bias=layer.bias is not None)
    for name, parameter in resized.named_parameters():
        parameter[list(rows)] = getattr(layer, name)[list(rows.values())]
        setattr(layer, name, parameter)
    layer.out_features = classes
