"""A user's own data, from folders of images or from an .npz file."""

import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stability_gap.data.folders import list_images, read_picture, survey
from stability_gap.data.idx import Pairs
from stability_gap.errors import InputError, RunWarning
from stability_gap.utils.checks import check_int
from stability_gap.utils.machine import check_data_fit

_NAMES = {"x": ("x", "images", "data", "inputs"), "y": ("y", "labels", "targets")}


def npz(path: str) -> Pairs:
    """Read a dataset from an .npz file. Nothing is unpickled.

    Args:
        path: A file with the arrays `x_train`, `y_train`, `x_test` and `y_test`.

    Returns:
        The training and the test pair of inputs and labels, as they are stored.

    Example:
        (images, labels), (test_images, test_labels) = npz("digits.npz")
    """
    file = Path(str(path)).expanduser()
    try:
        with zipfile.ZipFile(file) as archive:
            names = [_member(file, archive, k, part) for part in ("train", "test") for k in _NAMES]
            check_data_fit(file, sum(archive.getinfo(name).file_size for name in names))
            found = [_read_array(archive, name) for name in names]
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read data.path={file}: {error.strerror or error}.") from error
    except Exception as error:  # A damaged archive or header can raise anything.
        raise InputError(f"{file} is cut off, or no .npz file of a dataset: {error}") from error
    return (found[0], found[1]), (found[2], found[3])


def _member(file: Path, archive: zipfile.ZipFile, kind: str, part: str) -> str:
    wanted = {name for word in _NAMES[kind] for name in (f"{word}_{part}", f"{part}_{word}")}
    found = [name for name in archive.namelist() if name.removesuffix(".npy").lower() in wanted]
    if len(found) != 1:
        keys = ", ".join(name.removesuffix(".npy") for name in archive.namelist()[:20])
        raise InputError(f"{file} needs one array {kind}_{part}, and has {keys or 'none'}.")
    return found[0]


def _read_array(archive: zipfile.ZipFile, name: str) -> Any:
    """Read a member to its end, which `np.load` does not: only there is its checksum tested."""
    with archive.open(name) as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):
            raise ValueError(f"{name} is longer than its header says.")
    return array


def image_folder(path: str, size: int | None = None) -> Pairs:
    """Read a dataset from folders of images.

    Args:
        path: A folder with the images in `train/CLASS/` and `test/CLASS/`.
        size: Crop each image to a square and scale it to this side. Without it, all images must
            have one size.

    Returns:
        The training and the test pair of images and labels. The images are uint8
        [examples, channels, height, width], with one channel if all are grey, and else three.

    Example:
        (images, labels), (test_images, test_labels) = image_folder("pets", size=32)
    """
    root = Path(str(path)).expanduser()
    if not root.is_dir():
        raise InputError(f"data.path={root} is not a folder.")
    size = None if size is None else check_int("data.size", size, 1, 4096)
    listing = list_images(root)
    files = listing.images
    found = survey(files)
    shape = read_picture(files[0], size, found.background).shape
    check_data_fit(root, shape[0] * shape[1] * shape[2] * len(files))
    pairs = []
    for part in (listing.train, listing.test):
        labelled = [(file, label) for label, group in enumerate(part.values()) for file in group]
        images = np.empty((len(labelled), *shape), np.uint8)
        for row, (file, _) in enumerate(labelled):
            if (picture := read_picture(file, size, found.background)).shape != shape:
                raise InputError(f"{file} differs in size from {files[0]}. Set data.size.")
            images[row] = picture
        pairs.append((np.moveaxis(images, 3, 1), np.array([label for _, label in labelled])))
    if all((images == images[:, :1]).all() for images, _ in pairs):  # All are grey.
        pairs = [(images[:, :1], labels) for images, labels in pairs]
    _warn("Left out, since they are not known to be images", listing.left_out)
    _warn("Only the first frame or page is read", found.animated)
    _warn("Hardly visible against the background behind transparent parts", found.faint)
    return pairs[0], pairs[1]


def _warn(what: str, files: Sequence[Path]) -> None:
    if files:
        more = f" and {len(files) - 3} more" if len(files) > 3 else ""
        warnings.warn(f"{what}: {', '.join(map(str, files[:3]))}{more}.", RunWarning, stacklevel=3)
