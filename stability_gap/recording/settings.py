"""What a user tells the recorder: checked, and as plain values for `run.json`."""

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from stability_gap.config.identity import folder_name
from stability_gap.config.schema import EVAL_SCHEDULES
from stability_gap.errors import InputError, RunWarning
from stability_gap.evaluation.steps import StepRule
from stability_gap.metrics.scores import ACCURACY
from stability_gap.recording.batches import with_class_numbers
from stability_gap.recording.scoring import recordable
from stability_gap.recording.testset import (
    Collate,
    TestSet,
    Transform,
    read_batches,
    why_incomplete,
)
from stability_gap.utils.checks import check_choice, check_int
from stability_gap.utils.streams import Stream, generator

_RESERVED = ("source", "name", "seed", "eval", "bounds")


class RecorderSettings:
    """The arguments of `Recorder`, which describes them, and what follows from them alone."""

    def __init__(
        self,
        *,
        output_dir: str | os.PathLike[str],
        name: str,
        seed: int,
        settings: Mapping[str, Any] | None,
        every: int,
        samples: int | None,
        batch_size: int | None,
        score: Any,
        schedule: str,
    ) -> None:
        self.seed, every = check_int("seed", seed, 0), check_int("every", every, 1)
        self.samples = None if samples is None else check_int("samples", samples, 1)
        self.batch_size = None if batch_size is None else check_int("batch_size", batch_size, 1)
        self.score = recordable(score)
        self.rule = StepRule(check_choice("schedule", schedule, *EVAL_SCHEDULES), every)
        evaluation: dict[str, Any] = {
            "every": every,
            "samples": self.samples or "all",
            "resample": False,
        }
        # A default is left out, so that a run keeps the name that earlier releases gave it.
        if schedule != "regular":
            evaluation["schedule"] = schedule
        if self.score != ACCURACY:
            evaluation["score"] = self.score.to_config()
        self.config: dict[str, Any] = _plain(settings or {}) | {
            "source": "recorder",
            "name": str(name),
            "seed": self.seed,
            "eval": evaluation,
        }
        self.folder = Path(output_dir).expanduser().absolute() / folder_name(self.config)

    def read(
        self,
        data: Any,
        task: int,
        collate: Collate | None = None,
        transform: Transform | None = None,
    ) -> TestSet:
        """Read a task's test data, or raise `InputError`."""
        if isinstance(data, TestSet):
            return data
        if data is None and task > 0:
            return TestSet([])
        if problem := why_incomplete(data):
            warnings.warn(f"Task {task + 1}'s test loader {problem}.", RunWarning, stacklevel=3)
        rng = generator(self.seed, Stream.EVALUATION, task)
        batches = read_batches(data, self.samples, self.batch_size, rng, collate, transform)
        return TestSet(batches if self.score.function else list(map(with_class_numbers, batches)))


def _plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy that holds only JSON's types, or raise `InputError`."""
    for key in _RESERVED:
        if key in settings:
            raise InputError(f"settings cannot hold '{key}', which the recorder sets itself.")
    try:
        return json.loads(json.dumps(dict(settings), allow_nan=False, default=_convert))
    except (TypeError, ValueError) as error:
        raise InputError(f"settings must hold finite numbers, text and lists: {error}") from error


def _convert(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"{type(value).__name__} is none of these")
