"""Hold examples out of training: for testing where the data have no split, and for validation."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from stability_gap.config.schema import TEST_SHARE
from stability_gap.data.examples import Examples, LazyPixels, Task
from stability_gap.data.fingerprint import short_hash
from stability_gap.data.text import Text, without_trained_text
from stability_gap.errors import InputError
from stability_gap.objectives.classification import Classification

_VALIDATE_EVERY = 6  # One training example in this many is held out.


def content_hashes(examples: Examples) -> NDArray[np.uint64]:
    """Return a number per example, which only its copies share."""
    pixels = examples.pixels
    if isinstance(pixels, LazyPixels):
        return pixels.hashes[pixels.rows]
    return np.array([short_hash(row.tobytes()) for row in pixels.numpy()], np.uint64)


def with_test_sets(domains: Mapping[str, Task], share: float) -> dict[str, Task]:
    """Give each domain whose `test` is None this share of each of its classes to test on.

    The images with the lowest hashes are taken, at least one and never all. So the choice depends
    on no seed, name or order, and a new image moves at most one other. All copies of an image
    end up on one side, in every domain.
    """
    unsplit = {name: task for name, task in domains.items() if task.test is None}
    if not unsplit and share != TEST_SHARE:
        raise InputError("These data are split already, so data.test_share has no effect.")
    hashes = {name: content_hashes(task.train) for name, task in unsplit.items()}
    held_out = []
    for name, task in unsplit.items():
        labels = task.train.labels.numpy()
        for label in np.unique(labels):
            distinct = np.unique(hashes[name][labels == label])
            count = min(max(round(share * len(distinct)), 1), len(distinct) - 1)
            held_out.append(distinct[:count])
    split = {
        name: _divided(task, np.isin(hashes[name], np.concatenate(held_out)))
        for name, task in unsplit.items()
    }
    return dict(domains) | split


def with_validation_set(task: Task, tail: bool) -> Task:
    """Let a sixth of the training examples take the place of the test set.

    Users' data are often sorted by class, so that sixth is spread evenly over the classes. It is
    the last sixth with `tail`, and for data without classes.
    """
    count = len(task.train)
    is_held_out = np.arange(count) >= count - count // _VALIDATE_EVERY
    if not tail and isinstance(task.train.objective, Classification):
        by_class = task.train.class_labels().argsort(stable=True).numpy()
        is_held_out[by_class] = np.arange(count) % _VALIDATE_EVERY == 0
    return _divided(task, is_held_out)


def without_trained_examples(domains: Mapping[str, Task]) -> dict[str, Task]:
    """Drop each held-out image or row of text of which any domain trains on a copy."""
    tasks = list(domains.values())
    if all(isinstance(task.train, Text) for task in tasks):
        tasks = without_trained_text(tasks)
    elif all(isinstance(task.train, Examples) for task in tasks):
        trained = np.concatenate([content_hashes(task.train) for task in tasks])
        for number, task in enumerate(tasks):
            is_new = ~np.isin(content_hashes(task.test), trained)
            tasks[number] = replace(task, test=task.test.subset(np.flatnonzero(is_new)))
    return dict(zip(domains, tasks, strict=True))


def _divided(task: Task, is_held_out: NDArray[np.bool_]) -> Task:
    train = task.train.subset(np.flatnonzero(~is_held_out))
    test = task.train.subset(np.flatnonzero(is_held_out))
    return replace(task, train=train, test=test)
