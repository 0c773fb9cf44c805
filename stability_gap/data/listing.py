"""Find the image files of a dataset that has a folder per class."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from stability_gap.data.pictures import is_image
from stability_gap.errors import InputError

TRAIN, TEST = ("train",), ("test", "val", "valid", "validation")  # An earlier name wins.

# A file with one of these endings must be an image. One with another ending may be.
_IMAGES = {
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".j2k", ".avif", ".webp"),
    *(".bmp", ".dib", ".gif", ".tif", ".tiff", ".tga", ".pcx", ".qoi"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
}
_UNSUPPORTED = {  # Of a camera's raw file, Pillow would read only the preview.
    *(".heic", ".heif", ".jxl", ".svg", ".eps", ".exr", ".hdr", ".dcm", ".nii", ".npy"),
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"),
}
_NOTES = {".txt", ".md", ".csv", ".json", ".xml", ".xmp", ".yaml", ".yml", ".db", ".ini"}
_KNOWN = _IMAGES | _NOTES
_LEFTOVERS = (".bak", ".orig", ".tmp", ".part", ".crdownload", "~")
_HIDDEN = (".", "__MACOSX", "@eaDir")  # The last is where a Synology keeps its thumbnails.


@dataclass
class Listing:
    """The images of each class, in the order of the labels, and the files of unknown kinds."""

    train: dict[str, list[Path]] = field(default_factory=dict)
    test: dict[str, list[Path]] = field(default_factory=dict)
    left_out: list[Path] = field(default_factory=list)

    @property
    def images(self) -> list[Path]:
        return [file for part in (self.train, self.test) for c in part.values() for file in c]


def list_images(root: Path) -> Listing:
    """List `root/train/CLASS/` and `root/test/CLASS/`, or raise `InputError`."""
    listing = Listing()
    try:
        listing.train = _classes(_find_part(root, TRAIN), listing.left_out)
        listing.test = _classes(_find_part(root, TEST), listing.left_out)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if unmatched := listing.train.keys() ^ listing.test.keys():
        raise InputError(
            f"The class '{min(unmatched)}' is in only one of {root}'s train and test folders."
        )
    return listing


def _find_part(root: Path, names: tuple[str, ...]) -> Path:
    """Return the folder in `root` with the first of `names` that exists, in any letter case."""
    folders = [path for path in _visible(root) if path.is_dir()]
    for name in names:
        found = [folder for folder in folders if folder.name.lower() == name]
        if len(found) > 1:
            raise InputError(f"Both {found[0]} and {found[1]} exist. Merge them, or remove one.")
        if found:
            return found[0]
    raise InputError(f"{root} needs a folder {names[0]}, with a folder of images per class.")


def _visible(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(_HIDDEN)]


def _classes(part: Path, left_out: list[Path]) -> dict[str, list[Path]]:
    classes = {}
    for path in _visible(part):
        if path.is_dir():
            classes[path.name] = _images(path, left_out)
        elif not path.exists():
            raise InputError(f"{path} is a link to nothing.")
        elif path.suffix.lower() in _IMAGES:
            raise InputError(f"{path} has no class: it lies outside the classes' folders.")
    if not classes:
        raise InputError(f"{part} holds no folders of classes.")
    order = sorted(classes, key=lambda name: (int(name) if name.isdecimal() else math.inf, name))
    return {name: classes[name] for name in order}


def _images(folder: Path, left_out: list[Path]) -> list[Path]:
    files = list(_files(folder, [folder.resolve()]))
    images = [file for file in files if file.suffix.lower() in _IMAGES]
    unknown = [file for file in files if file.suffix.lower() not in _KNOWN]
    stems = {image.with_suffix("") for image in images} if unknown else set()
    for file in unknown:
        if file.with_suffix("") in stems or file.name.endswith(_LEFTOVERS):  # No further example.
            left_out.append(file)
        elif file.suffix.lower() in _UNSUPPORTED:
            raise InputError(
                f"{file} is in a format that is not read. Convert such files to PNG or JPEG, or "
                "move them out of the class's folder."
            )
        elif is_image(file):
            images.append(file)
        else:
            left_out.append(file)
    if not images:
        example = f", only files such as {files[0].name}" if files else ""
        raise InputError(f"{folder} holds no images{example}.")
    return sorted(images)


def _files(folder: Path, trees: list[Path]) -> Iterator[Path]:
    """Yield the visible files below `folder`. A link is followed unless `trees` overlap with it."""
    for path in _visible(folder):
        if not path.is_dir():
            yield path
        elif not path.is_symlink():
            yield from _files(path, trees)
        else:
            target = path.resolve()
            if not any(target.is_relative_to(t) or t.is_relative_to(target) for t in trees):
                trees.append(target)
                yield from _files(path, trees)
