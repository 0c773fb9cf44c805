"""Decode image files into 8-bit RGB. Pillow is imported only once an image is opened."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from stability_gap.data.transparency import BackgroundChoice, on_background
from stability_gap.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

# Pillow opens these, but has no decoder for them, or starts another program.
_NO_PICTURES = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")


@dataclass(frozen=True)
class Survey:
    """What has to be known of all of a dataset's images before any is read."""

    background: int | None  # None where the colours that are stored show the pictures already.
    faint: list[Path]  # The images that hardly show against the background.
    animated: list[Path]  # The images with further frames or pages.


@cache
def _formats() -> list[str]:
    from PIL import Image

    Image.preinit()  # The common formats, which are then tried first.
    Image.init()
    return [name for name in Image.ID if name not in _NO_PICTURES]


@contextmanager
def _opened(path: Path) -> Iterator["ImageFile"]:
    from PIL import Image

    try:
        if not path.is_file():  # Reading a pipe would never end.
            raise InputError(f"{path} is no regular file, or a link to nothing.")
        with Image.open(path, formats=_formats()) as image:
            yield image
    except InputError:
        raise
    except Exception as error:  # A decoder can raise anything on a damaged file.
        cause = str(error) or type(error).__name__
        raise InputError(f"{path} is cut off, or no readable image: {cause}") from error


def is_image(path: Path) -> bool:
    """Return whether the file begins as an image does, whatever it is called."""
    try:
        with _opened(path) as image:
            return image.format != "ICO"  # The icon of the folder.
    except InputError:
        return False


def read_picture(path: Path, size: int | None, background: int | None) -> NDArray[np.uint8]:
    """Return the image upright, as [height, width, 3], cropped and scaled to `size` if given."""
    from PIL import ImageOps

    with _opened(path) as stored:
        ImageOps.exif_transpose(stored, in_place=True)
        image = _eight_bits(stored, path)
        if background is not None and image.mode == "RGBA":
            image = on_background(image, background)
        image = image.convert("RGB")
        return np.asarray(ImageOps.fit(image, (size, size)) if size else image)


def survey(paths: Sequence[Path]) -> Survey:
    """Choose one background for all images. Only those that can be transparent are decoded.

    Raises:
        InputError: If a file is no image, or 16-bit images would all turn black in 8 bits.
    """
    choice = BackgroundChoice()
    animated, deep, brightest = [], [], 0
    for path in paths:
        with _opened(path) as stored:
            _check_strips(stored, path)
            # A camera's MPO file is a JPEG with a preview as its second frame.
            if stored.format != "MPO" and getattr(stored, "is_animated", False):
                animated.append(path)
            if _has_16_bits(stored) and brightest < 256:
                deep.append(path)
                brightest = max(brightest, int(np.asarray(stored).max()))
            if stored.has_transparency_data and (image := _eight_bits(stored, path)).mode == "RGBA":
                choice.add(path, image)
    if 0 < brightest < 256:
        raise InputError(
            f"{deep[0]} and the other 16-bit images have no value above {brightest} of 65535, so "
            "they would be read as black. Save them with 8 bits, or scale them to the full range."
        )
    return Survey(*choice.best(), animated)


def _check_strips(stored: "ImageFile", path: Path) -> None:
    """Refuse a TIFF file with pixels for only a part of its size. Pillow leaves the rest black."""
    if stored.format == "TIFF":
        boxes = (strip[1] for strip in stored.tile if strip[1])
        covered = sum((right - left) * (bottom - top) for left, top, right, bottom in boxes)
        if covered < stored.width * stored.height:
            raise InputError(f"{path} is damaged: it holds fewer pixels than its header says.")


def _has_16_bits(image: "Image") -> bool:
    """Pillow widens a PGM file of 9 to 16 bits to the mode of 32, with values up to 65535."""
    return image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")


def _eight_bits(stored: "Image", path: Path) -> "Image":
    """Return the image as RGBA if a part of it is transparent, and else as RGB."""
    from PIL import Image

    image = stored
    if _has_16_bits(stored):  # Pillow would clip these instead of scaling.
        values = np.asarray(stored)
        image = Image.fromarray((values >> 8).astype(np.uint8))
        if "transparency" in stored.info:
            image.putalpha(Image.fromarray(values != stored.info["transparency"]))
    elif stored.mode in ("I", "F"):
        raise InputError(
            f"{path} has signed or 32-bit pixels, which have no fixed range. Save such images "
            "with 8 or 16 unsigned bits, or as floats in an .npz file."
        )
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    pixels = np.asarray(image)
    alpha, colours = pixels[..., 3], pixels[..., :3]
    # Some programs leave the fourth channel of an ordinary picture at 0.
    is_unused = not alpha.any() and (colours != colours[0, 0]).any()
    return image.convert("RGB") if is_unused or alpha.min() == 255 else image
