"""A folder of images as tasks. Each image is checked once, and then decoded as batches need it."""

import math
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor
from tqdm import tqdm

from stability_gap.config.schema import TEST_SHARE
from stability_gap.data.batches import Rows
from stability_gap.data.examples import KEPT_BYTES, Examples, LazyPixels, Task
from stability_gap.data.fingerprint import short_hash
from stability_gap.data.folders import LAYOUTS, in_order, list_images
from stability_gap.data.holdout import with_test_sets
from stability_gap.data.label_tables import Entry
from stability_gap.data.pictures import read_picture, survey
from stability_gap.errors import InputError, RunWarning
from stability_gap.utils.checks import check_bool, check_choice, check_int
from stability_gap.utils.machine import check_data_fit, cores, free_memory

# Small images are held in memory up to a limit, since decoding them would outweigh the model.
SMALL_IMAGE = 3 * 64 * 64
_CHUNK = 16  # Images that a thread decodes in one go.


def read_folder(
    path: str,
    size: int | None = None,
    layout: str | None = None,
    label_column: str | None = None,
    in_memory: bool | None = None,
    *,
    transform: Callable[[Image.Image], Tensor] | None = None,
    by_domain: bool = False,
    test_share: float = TEST_SHARE,
    prefers_memory: bool = False,
) -> dict[str, Task]:
    """Read a folder, with the keys of `image_folder`.

    Args:
        transform: A pretrained model's own resizing, from a picture to bytes [C, H, W].
        by_domain: Whether to keep the domains apart. Otherwise they are pooled.
        test_share: What is held out of a domain that has no test images.
        prefers_memory: Whether to hold the images if they fit, unless `in_memory` says otherwise.

    Returns:
        A task per domain. Without domains there is one, under an empty name.
    """
    root = Path(str(path)).expanduser()
    if not root.is_dir():
        raise InputError(f"data.path={root} is not a folder.")
    if size is not None and transform:
        raise InputError("A pretrained model brings its own size of image. Leave out data.size.")
    if layout is not None:
        check_choice("data.layout", layout, *LAYOUTS)
    listing = list_images(root, layout, label_column)
    _warn("Left out, since they are not known to be images", listing.left_out)
    _warn("Left out, since they have no classes or are no part of a split", listing.unlabelled)
    classes = in_order(entry.label for entry in listing.entries)
    numbers = {name: number for number, name in enumerate(classes)}
    entries = sorted(listing.entries, key=lambda entry: numbers[entry.label])
    _check_classes(root, entries)

    size = None if size is None else check_int("data.size", size, 1, 4096)
    files = _Files([entry.path for entry in entries], size, transform)
    total = len(entries) * math.prod(files.shape)
    if in_memory is None:
        is_small = math.prod(files.shape) <= SMALL_IMAGE and total <= KEPT_BYTES
        in_memory = is_small or (prefers_memory and 2 * total <= free_memory())
    if check_bool("data.in_memory", in_memory):
        check_data_fit(root, total)
    pixels = files.check(in_memory)
    labels = torch.tensor([numbers[entry.label] for entry in entries])
    everything = Examples(pixels, labels, files.shape)  # type: ignore[arg-type]

    domains = np.array([entry.domain if by_domain else "" for entry in entries])
    is_test = np.array([entry.split == "test" for entry in entries])
    tasks = {}
    for name in in_order(domains.tolist()):
        train = everything.subset(np.flatnonzero((domains == name) & ~is_test))
        test = everything.subset(np.flatnonzero((domains == name) & is_test))
        tasks[name] = Task(train, test or None, len(classes), name or None, tuple(classes))  # type: ignore[type-var]
    tasks = with_test_sets(tasks, test_share)
    return {name: _held(task) for name, task in tasks.items()} if in_memory else tasks


def _check_classes(root: Path, entries: Sequence[Entry]) -> None:
    trained = {entry.label for entry in entries if entry.split != "test"}
    tested = {entry.label for entry in entries if entry.split == "test"}
    if unmatched := tested - trained:
        raise InputError(
            f"The class '{min(unmatched)}' is in only one of {root}'s train and test parts."
        )
    if tested:
        _warn(f"These classes of {root} have no test images", in_order(trained - tested))
    present = {(entry.domain, entry.label) for entry in entries}
    domains = in_order(domain for domain, _ in present)
    missing = [f"{c} in {d}" for d in domains for c in in_order(trained) if (d, c) not in present]
    _warn("These classes are missing from a domain", missing)


def _held(task: Task) -> Task:
    train, test = (
        replace(part, pixels=part.pixels.fetch(np.arange(len(part)), None))
        for part in (task.train, task.test)
    )
    return replace(task, train=train, test=test)


class _Files:
    """Image files that are decoded to one `shape`, on all cores."""

    def __init__(
        self,
        paths: Sequence[Path],
        size: int | None,
        transform: Callable[[Image.Image], Tensor] | None,
    ) -> None:
        found = survey(paths)
        _warn("Only the first frame or page is read", found.animated)
        _warn("Hardly visible against the background behind transparent parts", found.faint)
        self._paths = paths
        self._size = size
        self._transform = transform
        self._background = found.background
        self._threads = cores()
        self.shape = self._to_array(read_picture(paths[0], self._background)).shape

    def check(self, hold: bool) -> LazyPixels:
        """Decode every image, so that a damaged one is refused now. With `hold`, keep them.

        If all are grey, `shape` has one channel from here on.
        """
        count = len(self._paths)
        hashes = np.empty(count, np.uint64)
        held = np.empty((count if hold else 0, *self.shape), np.uint8)
        is_grey = not self._transform

        def check_one(row: int) -> None:
            nonlocal is_grey
            picture = read_picture(self._paths[row], self._background)
            hashes[row] = short_hash(picture.tobytes())
            if not (hold or is_grey) and (self._size or self._transform):
                return
            array = self._to_array(picture)
            if array.shape != self.shape:
                first = self._paths[0]
                raise InputError(f"{self._paths[row]} differs in size from {first}. Set data.size.")
            if is_grey and (array != array[0]).any():
                is_grey = False
            if hold:
                held[row] = array

        self._for_each(check_one, count, "Checking images")
        channels = 1 if is_grey else self.shape[0]
        self.shape = (channels, *self.shape[1:])

        def read(rows: Rows, rng: np.random.Generator | None) -> Tensor:
            arrays = held[rows, :channels] if hold else self._decode(rows)
            return torch.from_numpy(arrays).flatten(1)

        return LazyPixels(read, hashes, np.arange(count), torch.uint8, torch.device("cpu"))

    def _decode(self, rows: Rows) -> NDArray[np.uint8]:
        arrays = np.empty((len(rows), *self.shape), np.uint8)

        def decode_one(place: int) -> None:
            picture = read_picture(self._paths[rows[place]], self._background)
            arrays[place] = self._to_array(picture)[: self.shape[0]]

        self._for_each(decode_one, len(rows))
        return arrays

    def _to_array(self, picture: Image.Image) -> NDArray[np.uint8]:
        if self._transform:
            return self._transform(picture).numpy()
        if self._size:
            picture = ImageOps.fit(picture, (self._size, self._size))
        return np.moveaxis(np.asarray(picture), 2, 0)

    def _for_each(self, work: Callable[[int], None], count: int, title: str | None = None) -> None:
        """Call `work` with each number below `count`. A `title` shows a progress bar if slow."""

        def do_chunk(start: int) -> int:
            numbers = range(count)[start : start + _CHUNK]
            for number in numbers:
                work(number)
            return len(numbers)

        bar = tqdm(desc=title, total=count, delay=2, leave=False, disable=None if title else True)
        with ThreadPoolExecutor(self._threads) as pool, bar:
            for done in pool.map(do_chunk, range(0, count, _CHUNK)):
                bar.update(done)


def _warn(what: str, names: Sequence[Any]) -> None:
    if names:
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        warnings.warn(f"{what}: {', '.join(map(str, names[:3]))}{more}.", RunWarning, stacklevel=3)
