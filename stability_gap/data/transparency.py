"""Choose one background for all of a dataset's transparent images, on which they can be seen."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

BACKGROUNDS = (255, 0, 128)  # White, black and grey. Of equally good ones, the first is taken.
_CONTRAST = 32  # A colour that is nearer than this to the background hardly shows.


def on_background(image: "Image", background: int) -> "Image":
    """Return an RGBA image in front of the grey level `background`, as RGB."""
    from PIL import Image

    ground = Image.new("RGBA", image.size, (background, background, background, 255))
    return Image.alpha_composite(ground, image).convert("RGB")


class BackgroundChoice:
    """Count, image by image, what each background would hide."""

    def __init__(self) -> None:
        self._faint: dict[int, list[Path]] = {background: [] for background in BACKGROUNDS}
        self._merged: Counter[int] = Counter()  # Images with a part in the background's colour.
        self._as_stored = set(BACKGROUNDS)  # Those that the images have under their alpha already.

    def add(self, path: Path, image: "Image") -> None:
        """Take in an RGBA image."""
        stored = image.convert("RGB").tobytes()
        red, green, blue, alpha = np.moveaxis(np.asarray(image), 2, 0)
        darkest = np.minimum(np.minimum(red, green), blue)
        lightest = np.maximum(np.maximum(red, green), blue)
        drawn = alpha.sum()
        for background in BACKGROUNDS:
            is_near = (darkest > background - _CONTRAST) & (lightest < background + _CONTRAST)
            if alpha[is_near].sum() > drawn / 2:
                self._faint[background].append(path)
            if alpha[(darkest == background) & (lightest == background)].sum() > drawn / 10:
                self._merged[background] += 1
        self._as_stored = {
            background
            for background in self._as_stored
            if on_background(image, background).tobytes() == stored
        }

    def best(self) -> tuple[int | None, list[Path]]:
        """Return the background, or None if dropping alpha gives it, and the images faint on it."""

        def cost(background: int) -> tuple[int, int, bool]:
            changes_images = background not in self._as_stored
            return len(self._faint[background]), self._merged[background], changes_images

        best = min(BACKGROUNDS, key=cost)
        return None if best in self._as_stored else best, self._faint[best]
