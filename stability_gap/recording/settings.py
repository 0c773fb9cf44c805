"""What a user tells the recorder: checked, and as plain values for `run.json`."""

import copy
import json
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import nn

from stability_gap.config.identity import folder_name
from stability_gap.config.schema import EVAL_SCHEDULES
from stability_gap.config.secrets import without_secrets
from stability_gap.errors import InputError, RunWarning
from stability_gap.evaluation.batches import with_class_numbers, with_ignored
from stability_gap.evaluation.scoring import checked_score
from stability_gap.evaluation.steps import StepRule
from stability_gap.evaluation.testset import Batching, TestSet, TestSetReader, why_incomplete
from stability_gap.metrics.scores import ACCURACY
from stability_gap.recording.saved import State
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
        ignore_index: int | None,
    ) -> None:
        every = check_int("every", every, 1)
        self.seed = check_int("seed", seed, 0)
        self.samples = None if samples is None else check_int("samples", samples, 1)
        self.batch_size = None if batch_size is None else check_int("batch_size", batch_size, 1)
        self.score = checked_score(score, needs_function=False)
        self.rule = StepRule(check_choice("schedule", schedule, *EVAL_SCHEDULES), every)
        self.evaluation: dict[str, Any] = {
            "every": every,
            "samples": self.samples or "all",
            "resample": False,
        }
        # A default is left out, so that a run keeps the name that earlier releases gave it.
        if schedule != "regular":
            self.evaluation["schedule"] = schedule
        if self.score != ACCURACY:
            self.evaluation["score"] = self.score.to_config()
        if ignore_index is not None:
            self.evaluation["ignore_index"] = check_int("ignore_index", ignore_index, -(2**63))
        self._given = _plain(settings or {}) | {"source": "recorder", "name": str(name)}
        self.trainer: dict[str, Any] = {}
        self.config = self._config(without_secrets(self._given), self.trainer)
        self.folder = Path(output_dir).expanduser().absolute() / folder_name(self.config)

    def names(self, trainer: Mapping[str, Any]) -> list[str]:
        """Return this run's name under a trainer's settings, and its name in a state of format 1.

        The latter is a digest of any secrets too.
        """
        given = (without_secrets(self._given), self._given)
        return [folder_name(self._config(settings, trainer)) for settings in given]

    def has_made(self, state: State) -> bool:
        """Say whether `state` is of a run with this name, seed and settings."""
        return state["run"] in self.names(state["trainer"])

    def with_trainer(self, trainer: Mapping[str, Any], state: State | None = None) -> Self:
        """Add a trainer's settings. A run that goes on from its own `state` keeps its name."""
        other = copy.copy(self)
        other.trainer = without_secrets(trainer)
        other.config = self._config(without_secrets(self._given), other.trainer)
        name = folder_name(other.config)
        if state and state["trainer"] == other.trainer and self.has_made(state):
            name = state["run"]
        other.folder = self.folder.with_name(name)
        return other

    def read(
        self, data: Any, task: int, model: nn.Module, batching: Batching | None = None
    ) -> TestSet:
        """Read a task's test data, or raise `InputError`."""
        if isinstance(data, TestSet):
            return data
        if data is None and task > 0:
            return TestSet([])
        checked_score(self.score)
        if problem := why_incomplete(data):
            warnings.warn(f"Task {task + 1}'s test loader {problem}.", RunWarning, stacklevel=3)
        devices = {parameter.device for parameter in model.parameters()}
        reader = TestSetReader(self.samples, self.batch_size, batching or Batching(), devices)
        test = reader.read(data, task, generator(self.seed, Stream.EVALUATION, task))
        batches = test.batches
        if "ignore_index" in self.evaluation:
            batches = [with_ignored(batch, self.evaluation["ignore_index"]) for batch in batches]
        if not self.score.function:
            batches = list(map(with_class_numbers, batches))
        return replace(test, batches=batches)

    def _config(self, given: dict[str, Any], trainer: Mapping[str, Any]) -> dict[str, Any]:
        config = given | {"seed": self.seed, "eval": self.evaluation}
        key = "trainer_settings" if "trainer" in given else "trainer"
        return config | {key: dict(trainer)} if trainer else config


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
