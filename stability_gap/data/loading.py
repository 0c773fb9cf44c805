"""Load the dataset that the settings name, and check what it returns."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from stability_gap.config.schema import TEST_SHARE, DataConfig
from stability_gap.config.targets import instantiate
from stability_gap.data.arrays import doubts_about, to_examples
from stability_gap.data.batches import Source
from stability_gap.data.datasets import examples_of
from stability_gap.data.examples import Examples, Task
from stability_gap.data.holdout import (
    with_test_sets,
    with_validation_set,
    without_trained_examples,
)
from stability_gap.data.images import read_folder
from stability_gap.data.own import image_folder
from stability_gap.data.published import lacks_checksums
from stability_gap.errors import InputError, RunWarning
from stability_gap.objectives.classification import Classification

MNIST = DataConfig("data", "stability_gap.data.embedded_mnist", {})
Domains = dict[str, Task]  # A dataset without domains has one, under an empty name.
_last: dict[tuple[str, str, torch.device], Domains] = {}


def load(config: DataConfig, split: str, device: torch.device) -> Task:
    """Load a dataset that has no domains."""
    return load_domains(config, split, device, True, {})[""]


def load_domains(
    config: DataConfig, split: str, device: torch.device, shared: bool, offered: Mapping[str, Any]
) -> Domains:
    """Load a dataset.

    Args:
        config: The dataset's settings.
        split: With "validation", a sixth of the training data takes the place of the test data.
        device: Where the batches are to lie.
        shared: Whether nobody writes into the data, so that a sweep's runs can have one copy.
        offered: Further arguments of `read_folder`. Any dataset gets a pretrained model's
            `transform` or `tokenizer` from among them, if it has an argument of that name.
    """
    key = (repr(config), split, device)
    if shared and key in _last:
        return _last[key]
    _last.clear()

    source = str(config.arguments.get("path") or config.arguments.get("root") or config.target)

    def call(dataset: Callable[..., Any], **arguments: Any) -> Domains:
        names = inspect.signature(dataset).parameters.keys() & {"transform", "tokenizer"}
        if "tokenizer" in offered.keys() - names and config.is_builtin:
            raise InputError("model.id is a language model, so it needs data=text.")
        if dataset is image_folder:
            given = {name: value for name, value in arguments.items() if value is not None}
            tasks = read_folder(**{**offered, **given}, test_share=config.test_share)
            return make_domains(tasks, source)
        loaded = dataset(**({name: offered[name] for name in names & offered.keys()} | arguments))
        return make_domains(loaded, source, config.test_share, offered.get("transform"))

    domains: Domains = instantiate(config, call=call)
    if split == "validation":
        tail = config.target == MNIST.target
        domains = {name: with_validation_set(task, tail) for name, task in domains.items()}
        if "" not in domains:  # The stored runs on a single dataset have the whole sixth.
            domains = without_trained_examples(domains)
    domains = {name: task.to(device) for name, task in domains.items()}
    may_change = config.arguments.keys() & {"path", "files"} or lacks_checksums(config)
    if shared and config.is_builtin and not may_change:
        _last[key] = domains
    return domains


def make_domains(
    given: Any, source: str, test_share: float = TEST_SHARE, transform: Any = None
) -> Domains:
    """Check what a dataset has returned. What is doubtful gets a `RunWarning`.

    Args:
        given: One domain, or a dict or list of them. A domain is a `Task`, `(train, test)`, or one
            part. A part is `(images, labels)`, a torch `Dataset` or a `Source`.
        source: The file or function that it comes from, which each message then names.
        test_share: What is held out of a domain that has only one part.
        transform: A pretrained model's resizing, for a `Dataset` of Pillow's images.

    Returns:
        A task per domain, on the CPU.

    Example:
        task = make_domains(npz("digits.npz"), "digits.npz")[""]
    """
    try:
        domains = {name: _to_task(name, one, transform) for name, one in _by_name(given).items()}
        domains = _with_classes(with_test_sets(domains, test_share))
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    for task in domains.values():
        if isinstance(task.train, Examples) and task.train.in_memory and len(task.train):
            for doubt in doubts_about(task.train):
                warnings.warn(f"{source}: {doubt}", RunWarning, stacklevel=2)
    return domains


def _by_name(given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping) and given:
        if {"train", "test"} <= given.keys():
            return {"": (given["train"], given["test"])}
        return {str(name): domain for name, domain in given.items()}
    if isinstance(given, list) and given and all(map(_is_whole_domain, given)):
        names = [getattr(one, "name", None) or f"dataset {n}" for n, one in enumerate(given, 1)]
        if len(set(names)) < len(names):
            raise InputError(f"The domains need different names, but have {', '.join(names)}.")
        return dict(zip(names, given, strict=True))
    return {"": tuple(given) if isinstance(given, Iterator) else given}


def _is_whole_domain(item: Any) -> bool:
    """Say whether an item of a list is a domain, and not a half of `[train, test]` as arrays."""
    return isinstance(item, Task | Dataset) or (_is_pair(item) and _is_part(item[1]))


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


def _is_part(value: Any) -> bool:
    """Say whether this holds examples, and not a training and a test part."""
    if not _is_pair(value):
        return isinstance(value, Dataset | Source)
    labels = value[1]
    return not _is_part(labels) and not np.isscalar(labels)


def _to_task(name: str, domain: Any, transform: Any) -> Task:
    """Return the domain as a task. Its `classes` may still be 0, and its `test` None."""
    if isinstance(domain, Task):
        if not all(isinstance(part, Source) for part in (domain.train, domain.test)):
            raise InputError("A Task holds two sources. Wrap a torch Dataset in DatasetSource.")
        return replace(domain, name=name or domain.name)
    parts = [domain] if _is_part(domain) else domain
    if not (isinstance(parts, list | tuple) and len(parts) in (1, 2)):
        raise InputError("A dataset must return (images, labels), (images, labels).")
    train = _to_source("training", parts[0], transform)
    test = _to_source("test", parts[1], transform) if len(parts) == 2 else None
    if test is None and not isinstance(train, Examples):
        raise InputError("A Source needs a second one to be tested on: return (train, test).")
    if isinstance(train, Examples) and isinstance(test, Examples):
        kinds = [f"{list(part.shape)} of {part.pixels.dtype}" for part in (train, test)]
        if kinds[0] != kinds[1]:
            raise InputError("The training images are {}, but the test images {}.".format(*kinds))
    class_names = _common_names([_class_names(part) for part in parts])
    return Task(train, test, 0, name or None, class_names)


def _to_source(word: str, part: Any, transform: Any) -> Source:
    if isinstance(part, Source):
        return part
    if isinstance(part, Dataset):
        return examples_of(word, part, transform)
    if not _is_pair(part):
        raise InputError("A dataset must return (images, labels), (images, labels).")
    return to_examples(word, *part)


def _class_names(part: Any) -> tuple[str, ...] | None:
    """Return the names that a dataset of torchvision has for its labels."""
    if getattr(part, "target_transform", None) or not hasattr(part, "class_to_idx"):
        return None
    return tuple(map(str, part.class_to_idx))


def _common_names(namings: Sequence[tuple[str, ...] | None]) -> tuple[str, ...] | None:
    """Return the class names if all agree. Refuse a name that stands for two numbers."""
    numbers: dict[str, int] = {}
    for names in filter(None, namings):
        for number, name in enumerate(names):
            if numbers.setdefault(name, number) != number:
                raise InputError(
                    f"The class '{name}' is number {numbers[name]} in one dataset and {number} in "
                    "another. Give all datasets the same classes."
                )
    return namings[0] if len(set(namings)) == 1 else None


def _with_classes(domains: Domains) -> Domains:
    """Give all domains one number of classes, which their labels tell unless a task has it."""
    tasks = list(domains.values())
    classes = max(task.classes for task in tasks)
    if not all(task.classes for task in tasks):
        classes = _count_classes(tasks)
    if classes < 2:
        raise InputError(f"There must be two classes or more, not only {tasks[0].class_names}.")
    names = _common_names([task.class_names for task in tasks])
    names = names if names and len(names) == classes else None
    return {key: replace(t, classes=classes, class_names=names) for key, t in domains.items()}


def _count_classes(tasks: Sequence[Task]) -> int:
    if not all(isinstance(task.train.objective, Classification) for task in tasks):
        raise InputError("Return Task(train, test, classes) for sources of your own objective.")
    present = np.unique(torch.cat([task.train.class_labels() for task in tasks])).tolist()
    if present != list(range(len(present))) or len(present) < 2:
        more = ", ..." if len(present) > 12 else ""
        raise InputError(
            "The training labels must be 0, 1, 2, ... without a hole, but they are "
            f"{', '.join(map(str, present[:12]))}{more}."
        )
    tested = torch.cat([task.test.class_labels() for task in tasks])
    if (unknown := tested[tested >= len(present)]).numel():
        raise InputError(
            f"The test label {unknown.max()} does not occur among the training labels."
        )
    return len(present)
