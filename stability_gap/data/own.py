"""A user's own images, from folders or from an .npz file."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from stability_gap.data.idx import Pairs
from stability_gap.errors import InputError
from stability_gap.utils.checks import check_int
from stability_gap.utils.machine import free_memory

_ENDINGS = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
_NAMES = {"x": ("x", "images", "data", "inputs"), "y": ("y", "labels", "targets")}


def _check_room(path: Path, size: int) -> None:
    if 2 * size > free_memory():
        raise InputError(f"{path} holds {size / 1e9:,.1f} GB of data, too much for the memory.")


def npz(path: str) -> Pairs:
    """With the arrays `x_train`, `y_train`, `x_test` and `y_test`. Nothing is unpickled."""
    file = Path(str(path)).expanduser()
    try:
        with zipfile.ZipFile(file) as archive:
            _check_room(file, sum(part.file_size for part in archive.infolist()))
        with np.load(file, allow_pickle=False) as arrays:
            found = [arrays[_key(arrays.files, k, p)] for p in ("train", "test") for k in _NAMES]
    except OSError as error:
        raise InputError(f"Cannot read data.path={file}: {error.strerror or error}.") from error
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{file} is cut off, or no .npz file of a dataset: {error}") from error
    return (found[0], found[1]), (found[2], found[3])


def _key(keys: list[str], kind: str, part: str) -> str:
    wanted = {name for word in _NAMES[kind] for name in (f"{word}_{part}", f"{part}_{word}")}
    found = [key for key in keys if key.lower() in wanted]
    if len(found) != 1:
        raise ValueError(f"it needs one array {kind}_{part}, and has {', '.join(keys)}.")
    return found[0]


def _visible(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX")))


def _image_files(root: Path, *names: str) -> dict[str, list[Path]]:
    """By class."""
    parts = {path.name.lower(): path for path in _visible(root) if path.is_dir()}
    part = next((parts[name] for name in names if name in parts), None)
    if part is None:
        raise InputError(f"{root} needs a folder {names[0]}, with a folder of images per class.")
    classes = {}
    for folder in _visible(part):
        if folder.suffix.lower() in _ENDINGS and folder.is_file():
            raise InputError(f"{folder} has no class: it lies outside the classes' folders.")
        if folder.is_dir():
            files = sorted(p for p in folder.rglob("[!.]*") if p.suffix.lower() in _ENDINGS)
            if not files:
                raise InputError(f"{folder} holds no images.")
            classes[folder.name] = files
    if not classes:
        raise InputError(f"{part} holds no folders of classes.")
    return classes


def _picture(path: Path, size: int | None) -> Any:
    """Uint8 [height, width, 3]."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):  # Pillow would clip these instead of scaling.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            elif image.mode in ("I", "F"):
                raise ValueError("32-bit pixels have no fixed range")
            image = image.convert("RGB")
            return np.asarray(ImageOps.fit(image, (size, size)) if size else image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is cut off, or no readable image: {error}") from error


def image_folder(path: str, size: int | None = None) -> Pairs:
    """`path/train/CLASS/*` and `path/test/CLASS/*`. `size` crops and scales each to a square."""
    root = Path(str(path)).expanduser()
    if not root.is_dir():
        raise InputError(f"data.path={root} is not a folder.")
    size = None if size is None else check_int("data.size", size, 1, 4096)
    train, test = _image_files(root, "train"), _image_files(root, "test", "val")
    for name in sorted(train.keys() ^ test.keys()):
        raise InputError(f"The class '{name}' is in only one of {root}'s train and test folders.")
    order = sorted(train, key=lambda name: (int(name) if name.isdecimal() else np.inf, name))
    files = [[(file, i) for i, name in enumerate(order) for file in c[name]] for c in (train, test)]
    first = _picture(files[0][0][0], size)
    _check_room(root, first.size * sum(map(len, files)))
    pairs = []
    for part in files:
        images = np.empty((len(part), *first.shape), np.uint8)
        for row, (file, _) in enumerate(part):
            if (picture := _picture(file, size)).shape != first.shape:
                raise InputError(f"{file} differs in size from {files[0][0][0]}. Set data.size.")
            images[row] = picture
        pairs.append((np.moveaxis(images, 3, 1), np.array([label for _, label in part])))
    if all((images == images[:, :1]).all() for images, _ in pairs):  # All are grey.
        pairs = [(images[:, :1], labels) for images, labels in pairs]
    return pairs[0], pairs[1]
