"""Check a resolved configuration and turn it into typed settings. Imports no torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from stability_gap.errors import ConfigError, InputError
from stability_gap.utils.checks import (
    check_bool,
    check_choice,
    check_float,
    check_int,
    check_numbers,
    is_number,
    section,
)

POLICIES = ("keep", "reset", "reset_first", "reset_second")
DEFAULT_SAMPLES = 2048
_KEYS = (
    *("seed", "init_seed", "output_dir", "threads", "device"),
    *("eval", "optimizer", "model", "scenario"),
)
# A config file written for an earlier release lacks these.
_OPTIONAL: dict[str, Any] = {
    "method": {"name": "joint", "_target_": "stability_gap.methods.Joint"},
    "data": {"name": "mnist", "_target_": "stability_gap.data.embedded_mnist"},
    "switch": "keep",
    "schedule": {},
    "clip": None,
    "normalise": False,
    "branch": {},
    "probe": {},
    "checkpoint_every": None,
    "stack": 1,
}
_EVAL_KEYS = ("every", "samples", "resample", "split", "engine")
_SCHEDULE = {"warmup": 0, "decay": "none"}
_UNCHANGED: dict[str, Any] = {
    "task": None,
    "switch": None,
    "clip": None,
    "optimizer": {},
    "schedule": {},
}
_MAX_THREADS, _MAX_TASKS = 1024, 10_000


@dataclass(frozen=True)
class TargetConfig:
    """A callable by its import path, with keyword arguments."""

    group: str
    target: str
    arguments: dict[str, Any]

    @property
    def ours(self) -> bool:
        return self.target.startswith("stability_gap.")


@dataclass(frozen=True)
class Evaluation:
    every: int = 1
    samples: int | None = DEFAULT_SAMPLES  # None is the whole set.
    resample: bool = True
    split: str = "test"
    engine: str = "auto"
    average: float | None = None


@dataclass(frozen=True)
class Training:
    """How gradients become updates."""

    optimizer: TargetConfig
    switch: str = "keep"
    warmup: int = 0
    decay: str = "none"
    clip: float | None = None


@dataclass(frozen=True)
class Branch:
    task: int  # Counted from 1. From its start on, `training` applies.
    training: Training


@dataclass(frozen=True)
class Phase:
    """One task's training, from step `start` to step `stop`."""

    start: int
    stop: int
    batch_size: int

    @property
    def length(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Settings:
    seed: int
    init_seed: int
    output_dir: Path
    threads: int | None
    device: str
    checkpoint_every: int | None
    stack: int
    steps_per_task: int | tuple[int, ...]
    batch_size: int
    growing: bool
    control: bool
    normalise: bool
    training: Training
    branch: Branch | None
    model: TargetConfig
    scenario: TargetConfig
    method: TargetConfig
    data: TargetConfig
    probes: dict[str, TargetConfig]
    evaluation: Evaluation

    def phases(self, tasks: int) -> list[Phase]:
        steps = self.steps_per_task
        lengths = (steps,) * tasks if isinstance(steps, int) else steps
        if len(lengths) != tasks:
            raise InputError(
                f"scenario.steps_per_task has {len(lengths)} values for {tasks} tasks."
            )
        if self.branch and self.branch.task > tasks:
            raise InputError(f"branch.task is {self.branch.task}, but there are {tasks} tasks.")
        for seen, length in enumerate(lengths, 1):
            if (warmup := self.training_of(seen).warmup) > length:
                raise InputError(f"A warm-up of {warmup} steps outlasts a task of {length}.")
        return [
            Phase(start, stop, self.batch_size * (seen if self.growing else 1))
            for seen, (start, stop) in enumerate(pairwise(accumulate(lengths, initial=0)), 1)
        ]

    def training_of(self, task: int) -> Training:
        return self.branch.training if self.branch and task >= self.branch.task else self.training


def _recipe(group: str, arguments: dict[str, Any]) -> TargetConfig:
    target = arguments.pop("_target_", None)
    if not isinstance(target, str):
        raise ConfigError(f"{group}._target_ must be the import path of a class or function.")
    for key, value in arguments.items():
        for number in value if isinstance(value, list) else [value]:
            if is_number(number) and not math.isfinite(number):
                raise InputError(f"{group}.{key} must be finite, not {value}.")
    return TargetConfig(group, target, arguments)


def _named(group: str, value: Any) -> dict[str, Any]:
    arguments = section(group, value)
    if not isinstance(arguments.pop("name", None), str):
        raise ConfigError(f"{group}.name must be text: it is the label in tables.")
    return arguments


def _optimizer(group: str, value: Any) -> TargetConfig:
    arguments = _named(group, value)
    if "betas" in arguments:
        betas = check_numbers(f"{group}.betas", arguments["betas"], "[0.9,0.99]")
        if len(betas) != 2 and str(arguments.get("_target_")).startswith("torch.optim."):
            raise ConfigError(f"{group}.betas needs two numbers: '{group}.betas=[0.9,0.99]'.")
        arguments["betas"] = [float(beta) for beta in betas]  # torch refuses an int beside a float.
    check_bool(f"{group}.nesterov", arguments.get("nesterov", False))
    for key in ("lr", "momentum", "alpha"):
        number = arguments.get(key, 0)
        if not is_number(number):
            raise ConfigError(f"{group}.{key} must be a number, not {number!r}.")
        if number < 0:
            raise InputError(f"{group}.{key} must not be negative, but is {number}.")
    return _recipe(group, arguments)


def _training(keys: Mapping[str, Any], prefix: str = "") -> Training:
    schedule = section(f"{prefix}schedule", keys["schedule"], (), _SCHEDULE)
    clip = keys["clip"]
    return Training(
        optimizer=_optimizer(f"{prefix}optimizer", keys["optimizer"]),
        switch=check_choice(f"{prefix}switch", keys["switch"], *POLICIES),
        warmup=check_int(f"{prefix}schedule.warmup", schedule["warmup"], 0),
        decay=check_choice(
            f"{prefix}schedule.decay", schedule["decay"], "none", "linear", "cosine"
        ),
        clip=None if clip is None else check_float(f"{prefix}clip", clip, 0, ends=False),
    )


def _branch(top: Mapping[str, Any]) -> Branch | None:
    """What the branch leaves at null goes on as before it."""
    keys = section("branch", top["branch"], (), _UNCHANGED)
    changes = {key: keys[key] for key in ("switch", "clip") if keys[key] is not None}
    for group in ("optimizer", "schedule"):
        given = {k: v for k, v in section(f"branch.{group}", keys[group]).items() if v is not None}
        if given:
            changes[group] = given if "_target_" in given else {**top[group], **given}
    if keys["task"] is None:
        if changes:
            raise ConfigError(
                f"branch.{min(changes)} needs branch.task, the task that it starts at."
            )
        return None
    return Branch(
        check_int("branch.task", keys["task"], 2), _training({**top, **changes}, "branch.")
    )


def _model(arguments: dict[str, Any]) -> TargetConfig:
    if "hidden" in arguments:
        widths = check_numbers("model.hidden", arguments["hidden"], "[400,400]")
        arguments["hidden"] = [check_int("Each width in model.hidden", w, 1, 2**30) for w in widths]
    return _recipe("model", arguments)


def _scenario(arguments: dict[str, Any]) -> TargetConfig:
    if "angles" in arguments and not check_numbers(
        "scenario.angles", arguments["angles"], "[0,50]"
    ):
        raise InputError("scenario.angles is empty. Give one angle per task, such as [0,50].")
    if str(arguments.get("_target_")).startswith("stability_gap.") and "tasks" in arguments:
        arguments["tasks"] = check_int("scenario.tasks", arguments["tasks"], 1, _MAX_TASKS)
    return _recipe("scenario", arguments)


def _steps(value: Any) -> int | tuple[int, ...]:
    if isinstance(value, list):
        return tuple(check_int("Each of scenario.steps_per_task", steps, 1) for steps in value)
    return check_int("scenario.steps_per_task", value, 1)


def _evaluation(keys: dict[str, Any]) -> Evaluation:
    samples, average = keys["samples"], keys["average"]
    return Evaluation(
        every=check_int("eval.every", keys["every"], 1),
        samples=None if samples == "all" else check_int("eval.samples", samples, 1),
        resample=check_bool("eval.resample", keys["resample"]),
        split=check_choice("eval.split", keys["split"], "test", "validation"),
        engine=check_choice("eval.engine", keys["engine"], "auto", "reference"),
        average=None if average is None else check_float("eval.average", average, 0, 1, ends=False),
    )


def parse(config: Mapping[str, Any]) -> Settings:
    """Raises `ConfigError` or `InputError` for the first thing that is wrong."""
    top = section("", config, _KEYS, _OPTIONAL)
    scenario = section("scenario", top["scenario"])
    seed = check_int("seed", top["seed"], 0)
    folder, threads, every = top["output_dir"], top["threads"], top["checkpoint_every"]
    if not (isinstance(folder, str) or is_number(folder)) or folder == "":
        raise ConfigError(f"output_dir must be a folder's path, not {folder!r}.")
    return Settings(
        seed=seed,
        init_seed=seed if top["init_seed"] is None else check_int("init_seed", top["init_seed"], 0),
        output_dir=Path(str(folder)).expanduser(),
        threads=None if threads is None else check_int("threads", threads, 1, _MAX_THREADS),
        device=check_choice("device", top["device"], "cpu", "cuda", "mps", "auto"),
        checkpoint_every=None if every is None else check_int("checkpoint_every", every, 1),
        stack=check_int("stack", top["stack"], 1),
        steps_per_task=_steps(scenario.pop("steps_per_task", None)),
        batch_size=check_int("scenario.batch_size", scenario.pop("batch_size", None), 1),
        growing=check_bool("scenario.growing", scenario.pop("growing", True)),
        control=check_bool("scenario.control", scenario.pop("control", False)),
        normalise=check_bool("normalise", top["normalise"]),
        training=_training(top),
        branch=_branch(top),
        model=_model(section("model", top["model"])),
        scenario=_scenario(scenario),
        method=_recipe("method", _named("method", top["method"])),
        data=_recipe("data", _named("data", top["data"])),
        probes={
            name: _recipe(f"probe.{name}", section(f"probe.{name}", keys))
            for name, keys in section("probe", top["probe"]).items()
        },
        evaluation=_evaluation(section("eval", top["eval"], _EVAL_KEYS, {"average": None})),
    )
