"""Datasets, and the sources of examples that a run makes of them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stability_gap.data.embedded import embedded_mnist
from stability_gap.data.own import dataset_list, image_folder, npz
from stability_gap.data.published import cifar10, cifar100, fashion_mnist, kmnist

if TYPE_CHECKING:
    from stability_gap.data.batches import Source
    from stability_gap.data.datasets import DatasetSource
    from stability_gap.data.examples import Examples, Task

__all__ = [
    "DatasetSource",
    "Examples",
    "Source",
    "Task",
    "cifar10",
    "cifar100",
    "dataset_list",
    "embedded_mnist",
    "fashion_mnist",
    "image_folder",
    "kmnist",
    "npz",
]
# These modules import torch, and files can be read meanwhile.
_ON_FIRST_USE = {
    "DatasetSource": "datasets",
    "Examples": "examples",
    "Source": "batches",
    "Task": "examples",
}


def __getattr__(name: str) -> Any:
    if name in _ON_FIRST_USE:
        return getattr(import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
