"""List a folder's images, each with its class, its domain and its split.

torchvision's `ImageFolder` does not serve here. It takes hidden folders for classes, and its walk
follows links in circles, which `is_valid_file` cannot stop. It knows no domains, splits or tables.
"""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stability_gap.data.label_tables import TEST, TRAIN, Entry, NoLabels, read_tables
from stability_gap.data.pictures import IMAGE_ENDINGS, images_among
from stability_gap.errors import InputError

LAYOUTS = ("class", "domain/class", "class/domain")
_HIDDEN_PREFIXES = (".", "__MACOSX", "@eaDir")  # The last holds a Synology's thumbnails.


@dataclass
class Listing:
    """A dataset's images, and what has been passed over."""

    entries: list[Entry] = field(default_factory=list)
    left_out: list[Path] = field(default_factory=list)  # Files that are not known to be images.
    unlabelled: list[Path] = field(default_factory=list)  # Images and folders without a class.
    is_plain: bool = False  # Whether all lie in train/CLASS and test/CLASS.


def in_order(names: Iterable[str]) -> list[str]:
    """Sort distinct names. Those that are numbers come first, in numeric order."""
    return sorted(set(names), key=lambda name: (int(name) if name.isdecimal() else math.inf, name))


def list_images(root: Path, layout: str | None = None, label_column: str | None = None) -> Listing:
    """List the images by their folders, or by CSV files where the folders give no classes.

    Args:
        root: The dataset's folder.
        layout: One of `LAYOUTS`. None is "class", but refuses a folder that has another reading.
        label_column: Take the classes from this column of the CSV files, whatever the folders are.
    """
    levels = (layout or "class").split("/")
    try:
        if label_column is not None:
            return _by_tables(root, levels, label_column)
        try:
            listing = _by_folders(root, levels)
        except InputError as problem:
            if not _tables(root, 3):
                raise
            try:
                return _by_tables(root, levels, None)
            except NoLabels as other_problem:
                raise InputError(f"{problem} {other_problem}") from None
        if len({entry.label for entry in listing.entries}) < 2 and _tables(root, 3):
            return _by_tables(root, levels, None)
        if layout is None:
            _check_no_table_disagrees(root, listing.entries)
            _check_no_domains(listing.entries, root)
        return listing
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error


def walk(folder: Path, visited: list[Path] | None = None) -> Iterator[Path]:
    """Yield the visible files below `folder`. Skip a link into or above a `visited` folder."""
    visited = visited or [folder.resolve()]
    for path in _visible_entries(folder):
        if not path.is_dir():
            yield path
            continue
        if path.is_symlink():
            target = path.resolve()
            if any(target.is_relative_to(seen) or seen.is_relative_to(target) for seen in visited):
                continue
            visited.append(target)
        yield from walk(path, visited)


def _visible_entries(folder: Path) -> list[Path]:
    names = sorted(os.listdir(folder))
    return [folder / name for name in names if not name.startswith(_HIDDEN_PREFIXES)]


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in _visible_entries(folder) if path.is_dir()]


def _by_folders(root: Path, levels: Sequence[str]) -> Listing:
    listing = Listing()
    _add_level(listing, Entry(root), levels)
    listing.is_plain = {entry.split for entry in listing.entries} == {"train", "test"}
    return listing


def _add_level(listing: Listing, place: Entry, levels: Sequence[str]) -> None:
    """Add the images below the folder `place.path`, whose folders are the `levels` that remain."""
    folder = place.path
    if not levels:
        files = list(walk(folder))
        images, left_out = images_among(files)
        if not images:
            example = f", only files such as {files[0].name}" if files else ""
            raise InputError(f"{folder} holds no images{example}.")
        listing.entries += [place._replace(path=image) for image in images]
        listing.left_out += left_out
    elif not place.split and (splits := _find_splits(listing, folder)):
        for split, path in splits.items():
            _add_level(listing, place._replace(path=path, split=split), levels)
    else:
        for path in _folders_of(folder, levels):
            named = {"label" if levels[0] == "class" else "domain": path.name}
            _add_level(listing, place._replace(path=path, **named), levels[1:])


def _folders_of(folder: Path, levels: Sequence[str]) -> list[Path]:
    """Return the folders of a level. Nothing else there may be an image."""
    for path in _visible_entries(folder):
        if not path.exists():
            raise InputError(f"{path} is a link to nothing.")
        if path.suffix.lower() in IMAGE_ENDINGS and not path.is_dir():
            raise InputError(
                f"{path} has no {levels[0]}: it lies outside the folders. Give each {levels[0]} a "
                f"folder in {folder}, or list the images in a CSV file with a column {levels[0]}."
            )
    if not (folders := _subfolders(folder)):
        raise InputError(f"{folder} needs a folder for each {levels[0]}, and holds none.")
    return folders


def _find_splits(listing: Listing, folder: Path) -> dict[str, Path]:
    """Return the training folder and the first test folder that has classes, if there are any."""
    folders = _subfolders(folder)
    trains = _named(folders, TRAIN)
    tests = _named(folders, TEST)
    if not trains:
        return {}
    inner = {path.name for path in _subfolders(trains[0])}
    if not (tests or inner):  # A class, as among vehicles.
        return {}
    for test in tests:
        names = {path.name for path in _subfolders(test)}
        if len(names) > 1 or names & inner:
            return {"train": trains[0], "test": test}
        listing.unlabelled.append(test)
    listing.unlabelled += [path for path in folders if path not in (trains[0], *tests)]
    return {"train": trains[0]}


def _named(folders: Sequence[Path], names: Sequence[str]) -> list[Path]:
    """Return the folders that have these names in any letter case, in the order of the names."""
    found = []
    for name in names:
        matches = [folder for folder in folders if folder.name.lower() == name]
        if len(matches) > 1:
            raise InputError(
                f"Both {matches[0]} and {matches[1]} exist. Merge them, or remove one."
            )
        found += matches
    return found


def _tables(root: Path, depth: int) -> list[Path]:
    """Return the CSV files in the first `depth` levels of folders."""
    tables = [path for path in _visible_entries(root) if path.suffix.lower() == ".csv"]
    for folder in _subfolders(root) if depth > 1 else ():
        tables += _tables(folder, depth - 1)
    return tables


def _by_tables(root: Path, levels: Sequence[str], label_column: str | None) -> Listing:
    images, left_out = images_among(list(walk(root)))
    entries = read_tables(root, _tables(root, 3), images, label_column, "domain" in levels)
    return Listing(entries, left_out, sorted(set(images) - {entry.path for entry in entries}))


def _check_no_table_disagrees(root: Path, entries: Sequence[Entry]) -> None:
    """Refuse to take folders for the classes while a table's labels cut across them."""
    by_folder = {entry.path: entry.label for entry in entries}
    for column in ("label", "class"):
        try:
            rows = read_tables(root, _tables(root, 2), list(by_folder), column, False)
        except InputError:
            continue
        pairs = {(by_folder[row.path], row.label) for row in rows}
        if len(pairs) > len({folder for folder, _ in pairs}):
            raise InputError(
                f"The folders in {root} and its CSV file give different classes. Set "
                f"data.label_column={column} for those of the file, or data.layout=class."
            )


def _check_no_domains(entries: Sequence[Entry], root: Path) -> None:
    """Refuse `DOMAIN/CLASS/image`, which would silently train the model to tell domains apart."""
    inner = set()  # Each class with each of its folders, or with "" for an image outside them.
    for entry in entries:
        below_class = entry.path.parts[len(root.parts) + bool(entry.split) + 1 : -1]
        inner.add((entry.label, below_class[0] if below_class else ""))
    inner = {(label, name) for label, name in inner if (label, "") not in inner}
    counts = Counter(name for _, name in inner)
    shared = in_order(name for name, count in counts.items() if count > 1)
    if len(shared) > 1:
        outer = in_order(label for label, name in inner if name in shared)
        raise InputError(
            f"The classes in {root} are unclear: its folders ({', '.join(outer[:5])}) hold the "
            f"same folders ({', '.join(shared[:5])}). If the outer ones are domains, set "
            "scenario=domains, or data.layout=domain/class to pool them. If the outer ones are "
            "the classes, set data.layout=class."
        )
