"""Tell images from other files, and decode them with Pillow."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps

from stability_gap.errors import InputError

# A file with one of these endings must be an image. One with an unknown ending may be.
IMAGE_ENDINGS = {
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".j2k", ".avif", ".webp"),
    *(".bmp", ".dib", ".gif", ".tif", ".tiff", ".tga", ".pcx", ".qoi"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
}
_REFUSED_ENDINGS = {  # Of a camera's raw file, Pillow would read only the preview.
    *(".heic", ".heif", ".jxl", ".svg", ".eps", ".exr", ".hdr", ".dcm", ".nii", ".npy"),
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"),
}
_TEXT_ENDINGS = {".txt", ".md", ".csv", ".json", ".xml", ".xmp", ".yaml", ".yml", ".db", ".ini"}
_BACKUP_ENDINGS = (".bak", ".orig", ".tmp", ".part", ".crdownload", "~")
# Pillow opens these formats, but has no decoder for them, or starts another program.
_UNDECODED_FORMATS = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")
_BACKGROUNDS = (255, 0, 128)  # White, black and grey. Of equally good ones, the first is taken.
_MIN_CONTRAST = 32  # A colour that is nearer than this to the background hardly shows.


@dataclass(frozen=True)
class Survey:
    """What has to be known about all of a dataset's images before any is read."""

    background: int | None  # A grey level, or None if dropping the alpha channel gives it.
    faint: list[Path]  # The images that hardly show against the background.
    animated: list[Path]  # The images with further frames or pages.


def images_among(files: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Return the images among these files, and the files of unknown kinds that are left out."""
    left_out = []
    images = [file for file in files if file.suffix.lower() in IMAGE_ENDINGS]
    known_endings = IMAGE_ENDINGS | _TEXT_ENDINGS
    unknown = [file for file in files if file.suffix.lower() not in known_endings]
    stems = {image.with_suffix("") for image in images} if unknown else set()
    for file in unknown:
        is_copy = file.with_suffix("") in stems or file.name.endswith(_BACKUP_ENDINGS)
        if not is_copy and file.suffix.lower() in _REFUSED_ENDINGS:
            raise InputError(
                f"{file} is in a format that is not read. Convert such files to PNG or JPEG, or "
                "move them out of the folder."
            )
        if not is_copy and _is_image(file):
            images.append(file)
        else:
            left_out.append(file)
    return sorted(images), left_out


@cache
def _decoded_formats() -> list[str]:
    Image.preinit()  # Registers the common formats, which are then tried first.
    Image.init()
    return [name for name in Image.ID if name not in _UNDECODED_FORMATS]


@contextmanager
def _open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Open an image, and turn any error in decoding it into an `InputError` that names the file."""
    try:
        if not path.is_file():  # Reading a pipe would never end.
            raise InputError(f"{path} is no regular file, or a link to nothing.")
        with Image.open(path, formats=_decoded_formats()) as image:
            yield image
    except InputError:
        raise
    except Exception as error:  # A decoder can raise anything on a damaged file.
        cause = str(error) or type(error).__name__
        raise InputError(f"{path} is cut off, or no readable image: {cause}") from error


def _is_image(path: Path) -> bool:
    try:
        with _open_image(path) as image:
            return image.format != "ICO"  # The icon of the folder.
    except InputError:
        return False


def read_picture(path: Path, background: int | None) -> Image.Image:
    """Return the image upright and as RGB, with this grey level behind any transparent parts."""
    with _open_image(path) as stored:
        ImageOps.exif_transpose(stored, in_place=True)
        image = _to_8_bits(stored, path)
        if background is not None and image.mode == "RGBA":
            image = _on_background(image, background)
        return image.convert("RGB")


def survey(paths: Sequence[Path]) -> Survey:
    """Check all images, and choose one background for those with transparent parts.

    Raises:
        InputError: If a file is no image, or 16-bit images would all turn black in 8 bits.
    """
    animated = []
    transparent = []
    with_16_bits = []
    brightest = 0
    for path in paths:
        with _open_image(path) as stored:
            _check_tiff_is_whole(stored, path)
            # A camera's MPO file is a JPEG with a preview as its second frame.
            if stored.format != "MPO" and getattr(stored, "is_animated", False):
                animated.append(path)
            if stored.has_transparency_data:
                transparent.append(path)
            if _has_16_bits(stored) and brightest < 256:
                with_16_bits.append(path)
                brightest = max(brightest, int(np.asarray(stored).max()))
    if 0 < brightest < 256:
        raise InputError(
            f"{with_16_bits[0]} and the other 16-bit images have no value above {brightest} of "
            "65535, so they would be read as black. Save them with 8 bits, or scale them to the "
            "full range."
        )
    background, faint = _choose_background(transparent)
    return Survey(background, faint, animated)


def _choose_background(paths: Sequence[Path]) -> tuple[int | None, list[Path]]:
    """Return the grey level that hides the fewest images, and the images that are faint on it.

    The level is None if the images already store it under their transparent parts.
    """
    faint: dict[int, list[Path]] = {level: [] for level in _BACKGROUNDS}
    partly_hidden: Counter[int] = Counter()  # Images with a part in exactly that grey.
    changes_pixels = dict.fromkeys(_BACKGROUNDS, False)
    for path in paths:
        with _open_image(path) as stored:
            image = _to_8_bits(stored, path)
        if image.mode != "RGBA":
            continue
        red, green, blue, alpha = np.moveaxis(np.asarray(image), 2, 0)
        darkest = np.minimum(np.minimum(red, green), blue)
        lightest = np.maximum(np.maximum(red, green), blue)
        for level in _BACKGROUNDS:
            is_near = (darkest > level - _MIN_CONTRAST) & (lightest < level + _MIN_CONTRAST)
            if alpha[is_near].sum() > alpha.sum() / 2:
                faint[level].append(path)
            if alpha[(darkest == level) & (lightest == level)].sum() > alpha.sum() / 10:
                partly_hidden[level] += 1
            if not changes_pixels[level]:
                composed = _on_background(image, level)
                changes_pixels[level] = composed.tobytes() != image.convert("RGB").tobytes()
    best = min(
        _BACKGROUNDS,
        key=lambda level: (len(faint[level]), partly_hidden[level], changes_pixels[level]),
    )
    return (best if changes_pixels[best] else None), faint[best]


def _on_background(image: Image.Image, level: int) -> Image.Image:
    background = Image.new("RGBA", image.size, (level, level, level, 255))
    return Image.alpha_composite(background, image).convert("RGB")


def _check_tiff_is_whole(stored: ImageFile.ImageFile, path: Path) -> None:
    """Refuse a TIFF file with pixels for only a part of its size. Pillow leaves the rest black."""
    if stored.format == "TIFF":
        boxes = (strip[1] for strip in stored.tile if strip[1])
        covered = sum((right - left) * (bottom - top) for left, top, right, bottom in boxes)
        if covered < stored.width * stored.height:
            raise InputError(f"{path} is damaged: it holds fewer pixels than its header says.")


def _has_16_bits(image: Image.Image) -> bool:
    # Pillow opens a PGM file of 9 to 16 bits in its 32-bit mode, with values up to 65535.
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")


def _to_8_bits(stored: Image.Image, path: Path) -> Image.Image:
    """Return the image as RGBA if a part of it is transparent, and else as RGB."""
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
    alpha = pixels[..., 3]
    colours = pixels[..., :3]
    # Some programs leave the fourth channel of an ordinary picture at 0.
    alpha_is_unused = not alpha.any() and (colours != colours[0, 0]).any()
    return image.convert("RGB") if alpha_is_unused or alpha.min() == 255 else image
