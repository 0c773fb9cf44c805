"""A user's own data: an .npz file, a folder of images, or a list of datasets."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stability_gap.data import published
from stability_gap.data.embedded import embedded_mnist
from stability_gap.data.idx import Pairs
from stability_gap.errors import ConfigError, InputError
from stability_gap.utils.checks import check_choice
from stability_gap.utils.machine import check_data_fit

_NAMES = {"x": ("x", "images", "data", "inputs"), "y": ("y", "labels", "targets")}
_PUBLISHED = ("fashion_mnist", "kmnist", "cifar10", "cifar100")


def npz(path: str) -> Any:
    """Read a dataset from an .npz file. Nothing is unpickled.

    Args:
        path: A file with the arrays `x_train`, `y_train`, `x_test` and `y_test`, or `x` and `y`.

    Returns:
        The training and the test pair of inputs and labels as they are stored, or the one pair.

    Example:
        (images, labels), (test_images, test_labels) = npz("digits.npz")
    """
    file = Path(str(path)).expanduser()
    try:
        with zipfile.ZipFile(file) as archive:
            is_split = any("train" in name.lower() for name in archive.namelist())
            parts = ("train", "test") if is_split else ("",)
            names = [_member(file, archive, kind, part) for part in parts for kind in _NAMES]
            check_data_fit(file, sum(archive.getinfo(name).file_size for name in names))
            found = [_read_array(archive, name) for name in names]
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read data.path={file}: {error.strerror or error}.") from error
    except Exception as error:  # A damaged archive or header can raise anything.
        raise InputError(f"{file} is cut off, or no .npz file of a dataset: {error}") from error
    return (tuple(found[:2]), tuple(found[2:])) if is_split else tuple(found)


def _member(file: Path, archive: zipfile.ZipFile, kind: str, part: str) -> str:
    names = (name for word in _NAMES[kind] for name in (f"{word}_{part}", f"{part}_{word}"))
    wanted = {name.strip("_") for name in names}
    found = [name for name in archive.namelist() if name.removesuffix(".npy").lower() in wanted]
    if len(found) != 1:
        keys = ", ".join(name.removesuffix(".npy") for name in archive.namelist()[:20])
        array = f"{kind}_{part}" if part else f"{kind} or {kind}_train"
        raise InputError(f"{file} needs one array {array}, and has {keys or 'none'}.")
    return found[0]


def _read_array(archive: zipfile.ZipFile, name: str) -> Any:
    """Read a member to its end, which `np.load` does not: only there is its checksum tested."""
    with archive.open(name) as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):
            raise ValueError(f"{name} is longer than its header says.")
    return array


def image_folder(
    path: str,
    size: int | None = None,
    layout: str | None = None,
    label_column: str | None = None,
    in_memory: bool | None = None,
) -> Pairs:
    """Read a folder of images into arrays. A run reads it by `images.read_folder` instead.

    Args:
        path: A folder with a folder of images per class, or with their labels in a CSV file.
        size: Crop each image to a square and scale it to this side. Without it, all images must
            have one size.
        layout: What the levels of folders are: "class", "domain/class" or "class/domain".
        label_column: The column of the CSV file that holds the labels.
        in_memory: Whether a run holds all images, rather than decoding them for each batch.

    Returns:
        The training and the test pair of images and labels, of all domains together. The images
        are uint8 [examples, channels, height, width], with one channel if all are grey.

    Example:
        (images, labels), (test_images, test_labels) = image_folder("pets", size=32)
    """
    from stability_gap.data.images import read_folder  # It imports torch.

    (task,) = read_folder(path, size, layout, label_column, in_memory=True).values()
    train, test = (
        (part.pixels.view(-1, *part.shape).numpy(), part.labels.numpy())
        for part in (task.train, task.test)
    )
    return train, test


def dataset_list(
    datasets: Sequence[str], root: str | None = None, download: bool = True
) -> dict[str, Any]:
    """Read several datasets, as the domains of one.

    Args:
        datasets: Names such as "mnist" or "cifar10", and paths of .npz files.
        root: Where the published datasets lie. See `fashion_mnist`.
        download: Whether to fetch those if they are missing.

    Returns:
        Each dataset under its name, or under the stem of its file.

    Example:
        stability-gap train scenario=domains data=list 'data.datasets=[mnist,fashion_mnist]'
    """
    stems = {Path(str(name)).stem for name in datasets} if isinstance(datasets, list) else set()
    if not stems or len(stems) < len(datasets):
        raise ConfigError("data.datasets must list different names, as in [mnist,mine.npz].")
    found = {}
    for name in map(str, datasets):
        if name.endswith(".npz"):
            found[Path(name).stem] = npz(name)
        elif check_choice("Each of data.datasets", name, "mnist", *_PUBLISHED) == "mnist":
            found[name] = embedded_mnist()
        else:
            found[name] = getattr(published, name)(root, download)
    return found
