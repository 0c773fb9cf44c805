"""Text files as tasks for a language model, each cut into rows of equally many tokens."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from stability_gap.data.batches import Batch, Rows, Source
from stability_gap.data.examples import Task
from stability_gap.data.fingerprint import array_digest
from stability_gap.errors import ConfigError, InputError
from stability_gap.objectives import LanguageModelling
from stability_gap.utils.checks import check_int

DEFAULT_LENGTH = 64
STRETCHES = 100  # A file is cut into about so many stretches of rows,
HOLD_OUT_EVERY = 10  # and every tenth is held out.
_PIECE = 2**20  # Characters. A tokenizer takes some hundred times the memory of its text.
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)
Tokens = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Text(Source):
    """Rows of tokens [examples, length], which are their own labels."""

    tokens: Tensor
    has_start: bool = False  # Whether each row begins with a special token.
    objective = LanguageModelling()

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(self.tokens.shape[1:])

    def __len__(self) -> int:
        return len(self.tokens)

    def fetch(self, rows: Rows, rng: np.random.Generator | None) -> Batch:
        tokens = self.tokens[torch.from_numpy(rows)].long()
        return Batch(tokens, tokens, objective=self.objective)

    def digest(self) -> str:
        return array_digest([self.tokens.numpy(force=True)])

    def subset(self, rows: Rows) -> "Text":
        return replace(self, tokens=self.tokens[torch.from_numpy(rows)])

    def text_tokens(self) -> Tokens:
        """Return the rows without their special token."""
        return self.tokens[:, int(self.has_start) :].numpy()


def text_files(files: list[str], length: int | None = None, *, tokenizer: Any = None) -> list[Task]:
    """Read a task from each file, and hold out a tenth of it for testing.

    Args:
        files: UTF-8 text. A task has the name of its file.
        length: The tokens in an example. By default 64, or as many as the model takes.
        tokenizer: The model's, which the run gives.

    Returns:
        The tasks, in the order of the files.

    Example:
        stability-gap train model=hf model.id=gpt2 scenario=domains data=text 'data.files=[a,b]'
    """
    if tokenizer is None:
        raise InputError("data=text needs a causal language model: model=hf model.id=...")
    if not isinstance(files, list) or not files:
        raise ConfigError("data.files must be a list, as in 'data.files=[en.txt,de.txt]'.")
    if length is None:
        length = min(DEFAULT_LENGTH, tokenizer.model_max_length)
    length = check_int("data.length", length, 2, tokenizer.model_max_length)
    # Some models expect a special token at the start of every text.
    has_start = tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]

    def source(rows: Tokens) -> Text:
        tokens = torch.from_numpy(rows)
        if has_start:
            tokens = pad(tokens, (1, 0), value=tokenizer.bos_token_id)
        return Text(tokens, has_start)

    paths = [Path(str(file)) for file in files]
    tasks = []
    for path, name in zip(paths, _task_names(paths), strict=True):
        train, test = _split(_read_rows(path, tokenizer, length - has_start))
        tasks.append(Task(source(train), source(test), len(tokenizer), name))
    return without_trained_text(tasks)


def without_trained_text(tasks: Sequence[Task[Text]]) -> list[Task]:
    """Drop each held-out row that the training text of any task contains, at any position."""
    trained = np.concatenate([task.train.text_tokens().ravel() for task in tasks])
    length = tasks[0].test.text_tokens().shape[1]
    trained_passages = _passage_hashes(trained, length)
    cleaned = []
    for task in tasks:
        passages = _passage_hashes(task.test.text_tokens(), length)[:, 0]
        new_rows = np.flatnonzero(~np.isin(passages, trained_passages))
        if not len(new_rows):
            raise InputError(
                f"All held-out text of '{task.name}' also occurs in the training text, so its "
                "loss would measure memorising. Remove what the file repeats of itself or of "
                "another file."
            )
        cleaned.append(replace(task, test=task.test.subset(new_rows)))
    return cleaned


def _task_names(paths: list[Path]) -> list[str]:
    """Name each file by its stem, or by as much of its path as tells it from the others."""
    names = [path.stem for path in paths]
    if len(set(names)) < len(names):
        shared = os.path.commonpath([path.absolute().parent for path in paths])
        names = [path.absolute().relative_to(shared).as_posix() for path in paths]
    if len(set(names)) < len(names):
        raise InputError("data.files lists a file twice. For a control, set scenario.control=true.")
    return names


def _read_rows(path: Path, tokenizer: Any, length: int) -> Tokens:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path} of data.files: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text, from byte {error.start} on. Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise InputError(f"{path} has null bytes, as UTF-16 and binary files do. Save it as UTF-8.")
    pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
    encoded = (tokenizer(piece, add_special_tokens=False, verbose=False) for piece in pieces)
    tokens = np.fromiter(chain.from_iterable(piece["input_ids"] for piece in encoded), np.int32)
    if len(tokens) < HOLD_OUT_EVERY * length:
        raise InputError(
            f"{path} has {len(tokens)} tokens, which are too few to hold out a tenth. It needs at "
            f"least {HOLD_OUT_EVERY * length}, or a smaller data.length."
        )
    return tokens[: len(tokens) - len(tokens) % length].reshape(-1, length)


def _split(rows: Tokens) -> tuple[Tokens, Tokens]:
    """Return the training and test rows. Whole stretches keep most neighbours on the same side."""
    stretch = np.arange(len(rows)) // max(1, len(rows) // STRETCHES)
    is_test = (stretch + 1) % HOLD_OUT_EVERY == 0
    return rows[~is_test], rows[is_test]


def _passage_hashes(tokens: Tokens, length: int) -> NDArray[np.uint64]:
    """Hash the `length` tokens from each position on, along the last axis."""
    passages = np.lib.stride_tricks.sliding_window_view(tokens.view(np.uint32), length, axis=-1)
    hashes = np.zeros(passages.shape[:-1], np.uint64)
    for position in range(length):
        hashes *= _HASH_FACTOR
        hashes += passages[..., position]
    return hashes
