"""Pretrained image models of the timm library."""

from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from stability_gap.data.examples import Task
from stability_gap.errors import InputError
from stability_gap.models.classifiers import Preprocessing, resize_head, trained_rows
from stability_gap.models.pretrained import Pretrained, require
from stability_gap.utils.checks import check_int


class Timm(Pretrained):
    """Load a timm model, with its own preprocessing.

    Args:
        id: A name in timm, `owner/name[@revision]` on the hub, or a folder that timm has saved.
        size: The side of the images in pixels, if not the model's own.

    Example:
        stability-gap train model=timm model.id=resnet18.a1_in1k
    """

    def __init__(self, id: str, size: int | None = None) -> None:
        require("timm", "timm", "model=timm")
        super().__init__(id)
        self.size = None if size is None else check_int("model.size", size, 1, 4096)

    def data_arguments(self) -> dict[str, Any]:
        return {"transform": self._preprocessing()}

    def load(self, task: Task) -> nn.Module:
        import timm

        size = self.size if self._config.get("fixed_input_size") else None
        model: Any = timm.create_model(self._name, pretrained=True, img_size=size)
        rows = trained_rows(model.num_classes, self._labels(), task)
        classifier = model.get_classifier()
        if isinstance(classifier, nn.Linear):
            resize_head(classifier, task.classes, rows)
            model.num_classes = task.classes
        elif rows != {row: row for row in range(max(task.classes, model.num_classes))}:
            rows = {}  # A backbone, or a head of another kind, which can only be kept whole.
            model.reset_classifier(task.classes)
        self.has_new_head = not rows
        self._preprocessing().attach(model, task)
        return model

    def location(self) -> str | None:
        return self._config.get("file") or self._config.get("hf_hub_id")

    @property
    def _name(self) -> str:
        """The id with the prefix that tells timm where to look."""
        if Path(self.id).is_dir():
            return f"local-dir:{self.id}"
        return f"hf-hub:{self.id}" if "/" in self.id and ":" not in self.id else self.id

    @cached_property
    def _config(self) -> dict[str, Any]:
        from timm.models import resolve_model_input_args

        try:
            return resolve_model_input_args(self._name)["pretrained_cfg"]
        except KeyError as error:
            raise InputError(f"{self.id} is no timm model. Try model=hf.") from error

    def _labels(self) -> list[str] | None:
        """Return the names of the model's classes. ImageNet's are WordNet ids."""
        from timm.data import ImageNetInfo, infer_imagenet_subset

        if labels := self._config.get("label_names"):
            return list(labels.values() if isinstance(labels, dict) else labels)
        subset = infer_imagenet_subset(self._config)
        return ImageNetInfo(subset).label_names() if subset else None

    def _preprocessing(self) -> Preprocessing:
        from timm.data import create_transform, resolve_data_config

        channels = self._config["input_size"][0]
        changes = {"input_size": (channels, self.size, self.size)} if self.size else {}
        data = resolve_data_config(changes, self._config)
        resize = create_transform(**data, normalize=False)
        return Preprocessing(resize, tuple(data["input_size"]), data["mean"], data["std"])
