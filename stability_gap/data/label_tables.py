"""Labels in CSV files, with a row per image."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from stability_gap.errors import InputError

TRAIN = ("train", "training")
TEST = ("test", "val", "valid", "validation", "testing")  # The first with labels is taken.
_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan")  # As R, Excel and NumPy write it.


class Entry(NamedTuple):
    """An image. `domain` and `split` are empty where the dataset has none."""

    path: Path
    label: str = ""
    domain: str = ""
    split: str = ""


class NoLabels(InputError):
    """A table labels no images, such as the list of a competition's test images."""


def read_tables(
    root: Path,
    tables: Sequence[Path],
    images: Sequence[Path],
    label_column: str | None,
    needs_domains: bool,
) -> list[Entry]:
    """Return the `images` that the `tables` label. Their split is "train", "test" or empty."""
    by_name = defaultdict(list)
    for image in images:
        for name in {image.name, image.stem}:
            by_name[name].append(image)
    entries: dict[Path, Entry] = {}
    problems = []
    for table in tables:
        if "submission" in table.name.lower():  # A competition's template has made-up labels.
            continue
        try:
            for entry in _read_table(root, table, by_name, label_column, needs_domains):
                if entries.setdefault(entry.path, entry) != entry:
                    raise InputError(f"{table} lists {entry.path} again, in another way.")
        except NoLabels as problem:
            problems.append(problem)
    if not entries:
        raise problems[0] if problems else InputError(f"{root} holds no CSV file with labels.")
    present = {entry.split for entry in entries.values()}
    test = next((name for name in TEST if name in present), None)
    renamed = dict.fromkeys(TRAIN, "train") | {"": "", test: "test"}
    kept = (entry for entry in entries.values() if entry.split in renamed)
    return sorted(entry._replace(split=renamed[entry.split]) for entry in kept)


def _read_rows(table: Path) -> list[tuple[int, list[str]]]:
    """Return the rows that are not empty, each with the number of its line."""
    try:
        text = table.read_text("utf-8-sig")
        reader = csv.reader(io.StringIO(text), delimiter=max(",;\t", key=text.count))
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"Cannot read {table} ({error}). Save it as CSV in UTF-8.") from error
    return [(line, row) for line, row in rows if any(row)]


def _read_table(
    root: Path,
    table: Path,
    by_name: dict[str, list[Path]],
    label_column: str | None,
    needs_domains: bool,
) -> Iterable[Entry]:
    numbered = _read_rows(table)
    width = max((len(row) for _, row in numbered), default=0)
    rows = [row + [""] * (width - len(row)) for _, row in numbered]
    names_image = [[_as_path(cell).name in by_name for cell in row] for row in rows]
    first = next((number for number, found in enumerate(names_image) if any(found)), None)
    if first is None:
        raise NoLabels(f"No column of {table} names the images in {root}.")
    wanted = ("label", "class") if label_column is None else (str(label_column).lower(),)
    above = [[cell.lower() for cell in row] for row in rows[:first]]
    # The header is the row that names the labels, or else any row just above the first image.
    first = next((n for n, row in enumerate(above, 1) if set(row) & set(wanted)), first)
    header = above[first - 1] if first else [""] * width
    body = rows[first:]
    header = _with_split_column(header, body)
    file_column = _file_column(header, body, names_image[first:])
    named_columns = [header.index(name) for name in wanted if name in header]
    others = _other_columns(header, body, file_column) if label_column is None else []
    if not named_columns and len(others) != 1:
        raise NoLabels(
            f"{table} has no column '{wanted[0]}'. Set data.label_column to one of its columns: "
            f"{', '.join(filter(None, header)) or 'they have no names'}."
        )
    labels = (named_columns or others)[0]
    for (line, _), row in zip(numbered[first:], body, strict=True):
        cells = dict(zip(header, row, strict=True))
        place = f"Line {line} of {table}"
        split = cells.get("split", "").lower() or _split_in(table.relative_to(root).parts)
        if split not in ("", *TRAIN, *TEST):
            raise InputError(f"{place} has the split '{split}'. Use train, val or test.")
        named = _as_path(row[file_column])
        image = _find_image(root, table, named, by_name.get(named.name, []), split, place)
        folders = image.relative_to(root).parts[:-1]
        split = split or _split_in(folders)
        label = re.sub(r"^(\d+)\.0+$", r"\1", row[labels])  # pandas may write 1 as 1.0.
        if label in _MISSING and split in TEST:
            continue
        if label in _MISSING:
            raise InputError(f"{place} has no label.")
        outside_splits = [name for name in folders if not _split_in([name])]
        domain = cells.get("domain") or (outside_splits[0] if outside_splits else "")
        if needs_domains and not domain:
            raise InputError(f"{place} has no domain. Give it in a column named domain.")
        yield Entry(image, label, domain if needs_domains else "", split)


def _with_split_column(header: list[str], body: list[list[str]]) -> list[str]:
    """Call a column "split" if it holds only names of splits, as `set` or `Usage` may."""
    for column in range(len(header)):
        words = {row[column].lower() for row in body} - {""}
        if "split" not in header and words <= {*TRAIN, *TEST} and len(words) > 1:
            return [*header[:column], "split", *header[column + 1 :]]
    return header


def _as_path(cell: str) -> PurePosixPath:
    return PurePosixPath(cell.replace("\\", "/"))


def _split_in(names: Sequence[str]) -> str:
    """Return the split that one of these names has as a word, as `train_images` has, or ""."""
    words = re.findall("[a-z]+", " ".join(names).lower())
    return next((word for word in words if word in (*TRAIN, *TEST)), "")


def _file_column(header: list[str], body: list[list[str]], names_image: list[list[bool]]) -> int:
    """Return the column that names the most images. A column that counts rows may name as many."""

    def rank(column: int) -> tuple[int, bool, bool]:
        cells = {row[column] for row, found in zip(body, names_image, strict=True) if found[column]}
        return len(cells), not all(map(str.isdecimal, cells)), bool(header[column])

    return max(range(len(header)), key=rank)


def _other_columns(header: list[str], body: list[list[str]], file_column: int) -> list[int]:
    """Return the columns that may hold the labels. One without a name beside named ones may not."""
    return [
        column
        for column, name in enumerate(header)
        if column != file_column and name not in ("split", "domain")
        if (name or not any(header)) and any(row[column] for row in body)
    ]


def _find_image(
    root: Path, table: Path, named: PurePosixPath, candidates: list[Path], split: str, place: str
) -> Path:
    """Return the one image of that name which agrees with the row's folders and its split."""

    def agrees(image: Path) -> bool:
        folders = image.relative_to(root).parts[:-1]
        pairs = zip(reversed(named.parent.parts), reversed(folders), strict=False)
        is_other_side = split in TRAIN and _split_in(folders) in TEST
        return all(given in (actual, "..") for given, actual in pairs) and not is_other_side

    found = list(filter(agrees, candidates))
    for is_nearer in (
        lambda image: image.is_relative_to(table.parent),
        lambda image: _split_in(image.relative_to(root).parts[:-1]) == split,
        lambda image: image.parent == table.parent / named.parent,
    ):
        found = list(filter(is_nearer, found)) or found
    if not found:
        raise InputError(f"{place} names '{named}', but there is no such image.")
    if len(found) > 1:
        raise InputError(f"{place} may mean {found[0]} or {found[1]}. Give the image's path.")
    return found[0]
