"""The peak memory of a run on a folder of images, and on one that is ten times as large."""

import tempfile
from pathlib import Path

import numpy as np
from commands import train
from PIL import Image

SIZE = 224
RUN = (
    *("scenario=domains", "scenario.steps_per_task=5", "eval.samples=32", "model.hidden=[16]"),
    *("data=folder", f"data.size={SIZE}", "accelerate=false", "threads=1"),
)


def write_folder(root: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for number in range(count):
        folder = root / f"domain{number % 2}" / f"class{number // 2 % 2}"
        folder.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(16, 16, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")


def main() -> None:
    for count in (400, 4000):
        with tempfile.TemporaryDirectory() as root:
            write_folder(Path(root), count)
            as_needed, _ = train(*RUN, f"data.path={root}")
            held, _ = train(*RUN, f"data.path={root}", "data.in_memory=true")
        print(
            f"{count} images of {SIZE} pixels: {as_needed.gigabytes:.2f} GB when decoded as "
            f"needed, {held.gigabytes:.2f} GB when held."
        )


if __name__ == "__main__":
    main()
