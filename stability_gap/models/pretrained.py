"""What a run needs of a pretrained model: its preprocessing, its network and its digest.

The network is the library's own module, so its parameters keep their names. Hooks make it an
ordinary model of ours, which takes a batch's inputs and gives a tensor of logits.
"""

import hashlib
import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from stability_gap.config.schema import Settings
from stability_gap.config.targets import TargetConfig, instantiate
from stability_gap.data.examples import Task
from stability_gap.errors import ConfigError, InputError
from stability_gap.models.inspection import head

HEAD_FACTOR = 10  # A new head learns so many times as fast as the pretrained weights,
HEAD_RATE = 1e-3  # as far as its learning rate stays within this.


class Pretrained(ABC):
    """A model of some library, by its id on the hub or by its folder. Nothing is loaded yet.

    Attributes:
        has_new_head: Whether `load` has found no trained output for any of the task's classes.
    """

    has_new_head = False

    def __init__(self, id: str) -> None:
        if not isinstance(id, str) or not id:
            raise ConfigError(f"model.id must be a model's name or a folder, not {id!r}.")
        if id.startswith((".", "/", "~")) and not Path(id).is_dir():
            raise InputError(f"model.id={id} is not a folder.")
        self.id = id

    @abstractmethod
    def data_arguments(self) -> dict[str, Any]:
        """Return what a dataset needs to make the model's inputs: `transform` or `tokenizer`."""

    @abstractmethod
    def load(self, task: Task) -> nn.Module:
        """Return the network with its pretrained weights, and with an output per class."""

    def location(self) -> str | None:
        """Return the folder of the weights, or their `repository[@revision]` on the hub."""
        return self.id

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Name the model in the library's errors, which are of many kinds."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            cause = " ".join(str(error).split())
            if "trust_remote_code" in cause:
                cause = "It needs code of its own, and we run none that comes with a model."
            raise InputError(f"Cannot load model.id={self.id}: {cause}") from error


def require(package: str, extra: str, setting: str) -> None:
    """Refuse a setting whose library is missing, with the command that installs it."""
    if importlib.util.find_spec(package) is None:
        raise InputError(f"{setting} needs {package}: pip install '.[{extra}]' in a clone.")


def is_pretrained(model: TargetConfig) -> bool:
    return model.is_builtin and "id" in model.arguments


def data_arguments(model: TargetConfig) -> dict[str, Any]:
    """Return the `transform` or the `tokenizer` of a pretrained model, and nothing for another."""
    if not is_pretrained(model):
        return {}
    pretrained = instantiate(model)
    with pretrained.reading():
        return pretrained.data_arguments()


def load(settings: Settings, first: Task) -> nn.Module:
    """Return a run's pretrained network in training mode, or refuse what does not suit it."""
    if settings.normalise:
        raise InputError("A pretrained model has its own normalisation. Leave out normalise=true.")
    pretrained = instantiate(settings.model)
    with pretrained.reading():
        network = pretrained.load(first)
    lengths = settings.scenario.epochs or settings.scenario.steps_per_task
    is_first_task_past = isinstance(lengths, tuple) and lengths[0] == 0
    has_new_head = pretrained.has_new_head and not settings.init_weights
    if is_first_task_past and has_new_head:
        raise InputError(
            f"The first task has 0 steps, but {pretrained.id} has not learnt its classes, so the "
            "head is new and would only guess. Give that task some steps. To train only the head "
            "in them, add 'freeze=[backbone]' branch.task=2 'branch.freeze=[]'."
        )
    vars(network)["has_random_head"] = has_new_head  # A fork copies it with the network.
    return network.train()


def default_lr_factors(settings: Settings, model: nn.Module) -> dict[str, float]:
    """Return the factors of a run that sets none: a new head would crawl at a fine-tuning rate."""
    rate = settings.optimizer.arguments.get("lr")
    is_new = is_pretrained(settings.model) and vars(model).get("has_random_head")
    if settings.lr_factors or not is_new or not rate or rate >= HEAD_RATE:
        return {}
    try:
        head(model)
    except InputError:  # Such as two heads, or a convolution.
        return {}
    return {"head": min(HEAD_FACTOR, HEAD_RATE / rate)}


def digest(model: TargetConfig) -> str | None:
    """Return the SHA-256 of a pretrained model's files, or None if they are not on this machine."""
    if not is_pretrained(model):
        return None
    try:
        pretrained = instantiate(model)
        with pretrained.reading():
            files = _files(pretrained.location())
    except InputError:
        return None
    total = hashlib.sha256()
    for file in files:
        with file.open("rb") as content:
            total.update(file.name.encode() + hashlib.file_digest(content, "sha256").digest())
    return total.hexdigest() if files else None


def _files(location: str | None) -> list[Path]:
    """List a folder's files, or a download's weights: what else is downloaded varies with use."""
    from huggingface_hub import snapshot_download

    if location is None:
        return []
    if Path(location).is_dir():
        files = Path(location).glob("[!.]*")
        return sorted(file for file in files if file.is_file() and file.suffix != ".md")
    repository, _, revision = location.partition("@")
    snapshot = snapshot_download(
        repository, revision=revision or None, allow_patterns=[], local_files_only=True
    )
    return sorted(Path(snapshot).glob("*.safetensors")) or sorted(Path(snapshot).glob("*.bin"))
