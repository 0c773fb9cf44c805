"""The options of a recording, and the config and the folder that follow from them."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from stability_gap.config.identity import folder_name
from stability_gap.config.schema import EVAL_SCHEDULES
from stability_gap.config.secrets import without_secrets
from stability_gap.errors import InputError
from stability_gap.evaluation.batch_engine import Evaluate
from stability_gap.evaluation.predictions import Forward
from stability_gap.evaluation.scoring import checked_score
from stability_gap.evaluation.steps import StepRule
from stability_gap.metrics.budget import Breach, Budget, check_budget
from stability_gap.metrics.scores import ACCURACY
from stability_gap.recording.state import State
from stability_gap.utils.checks import check_choice, check_int

OnBreach = str | Callable[[Breach], Any]
_RESERVED = ("source", "name", "seed", "eval", "bounds")


@dataclass
class RecorderSettings:
    """The arguments of `Recorder`, which describes them. The last two are not the user's."""

    output_dir: str | os.PathLike[str] = "outputs"
    name: str = "recorded"
    seed: int = 0
    settings: Mapping[str, Any] | None = None
    every: int = 1
    samples: int | None = None
    batch_size: int | None = None
    forward: Forward | None = None
    overwrite: bool = False
    score: Any = "accuracy"
    schedule: str = "regular"
    new_every: int | None = None
    evaluate: Evaluate | None = None
    ignore_index: int | None = None
    budget: Budget | None = None
    on_breach: OnBreach = "warn"
    trainer_settings: dict[str, Any] = field(default_factory=dict)
    kept_name: str | None = None  # The folder's name, if the run has begun under one already.

    def __post_init__(self) -> None:
        self.output_dir = Path(self.output_dir).expanduser().absolute()
        self.seed = check_int("seed", self.seed, 0)
        self.settings = _plain(self.settings or {})
        self.every = check_int("every", self.every, 1)
        self.score = checked_score(self.score, needs_function=False)
        check_choice("schedule", self.schedule, *EVAL_SCHEDULES)
        if self.new_every is not None:
            self.new_every = check_int("new_every", self.new_every, 1)
        self.rule = StepRule(self.schedule, self.every, new_every=self.new_every)
        if self.samples is not None:
            self.samples = check_int("samples", self.samples, 1)
        if self.batch_size is not None:
            self.batch_size = check_int("batch_size", self.batch_size, 1)
        if self.ignore_index is not None:
            self.ignore_index = check_int("ignore_index", self.ignore_index, -(2**63))
        if self.evaluate is not None and not callable(self.evaluate):
            raise InputError("evaluate must be a function from the model to a dict of scores.")
        if not callable(self.on_breach):
            check_choice("on_breach", self.on_breach, "warn", "stop")
        if self.budget is not None:
            check_budget(self.budget)
        elif self.on_breach != "warn":
            raise InputError("on_breach needs a budget, such as budget=1.")
        self.config = without_secrets(self._config(self.trainer_settings))
        self.folder = self.output_dir / (self.kept_name or folder_name(self.config))

    @property
    def evaluation(self) -> dict[str, Any]:
        """The config's `eval`. It leaves out defaults that stored runs do not have."""
        config = {"every": self.every, "samples": self.samples or "all", "resample": False}
        if self.schedule != "regular":
            config["schedule"] = self.schedule
        if self.new_every:
            config["new_every"] = self.new_every
        if self.score != ACCURACY:
            config["score"] = self.score.to_config()
        if self.ignore_index is not None:
            config["ignore_index"] = self.ignore_index
        return config

    def has_made(self, state: State) -> bool:
        """Say whether `state` is of a run with this name, seed and settings."""
        config = self._config(state.trainer)
        # In a state of format 1, the name is a digest of the secrets too.
        return state.run in (folder_name(without_secrets(config)), folder_name(config))

    def with_trainer(self, trainer: Mapping[str, Any], state: State | None) -> Self:
        """Add a trainer's settings. A run that goes on from its own `state` keeps its name."""
        trainer = without_secrets(trainer)
        kept_name = None
        if state and state.trainer == trainer and self.has_made(state):
            kept_name = state.run
        return replace(self, trainer_settings=dict(trainer), kept_name=kept_name)

    def _config(self, trainer: Mapping[str, Any]) -> dict[str, Any]:
        config = dict(self.settings or {})
        trainer_key = "trainer_settings" if "trainer" in config else "trainer"
        config.update(source="recorder", name=str(self.name), seed=self.seed, eval=self.evaluation)
        if trainer:
            config[trainer_key] = dict(trainer)
        return config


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
