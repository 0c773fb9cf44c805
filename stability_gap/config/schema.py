"""Every key of a run, each with its default, its check and its part in the run's identity.

A new key is one line here, and a row in docs/configuration.md. Its default must be what older
runs behaved as. Only a key that is `ALWAYS` in the identity can get another default later.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stability_gap.config import branches, values
from stability_gap.config.fields import REQUIRED, Identity, declared, group, parse, section, setting
from stability_gap.config.targets import TargetConfig
from stability_gap.config.values import above, integer, one_of, optional
from stability_gap.errors import ConfigError, InputError
from stability_gap.utils.checks import check_bool, check_mapping

ALWAYS = Identity.ALWAYS
NEVER = Identity.NEVER
NUMBERED_GPUS = tuple(f"cuda:{number}" for number in range(16))
EVAL_SCHEDULES = ("regular", "near_switch", "light")
AUGMENTATIONS = ("crop", "flip", "resized_crop")
TEST_SHARE = 0.2
_DEVICE = one_of("cpu", "cuda", "mps", "auto", *NUMBERED_GPUS)
_SWITCH = one_of("keep", "reset", "reset_first", "reset_second")
_JOINT = {"name": "joint", "_target_": "stability_gap.methods.Joint"}
_MNIST = {"name": "mnist", "_target_": "stability_gap.data.embedded_mnist"}


@dataclass(frozen=True)
class EvalConfig:
    every: int = setting(1, integer(1), ALWAYS)
    schedule: str = setting("regular", one_of(*EVAL_SCHEDULES))
    new_every: int | None = setting(None, optional(integer(1)))
    samples: int | None = setting(3000, values.sample_count, ALWAYS)  # None is the whole set.
    resample: bool = setting(False, check_bool, ALWAYS)
    split: str = setting("test", one_of("test", "validation"))
    engine: str = setting("auto", one_of("auto", "reference"), NEVER)
    average: float | None = setting(None, optional(above(0, below=1)))


@dataclass(frozen=True)
class ScheduleConfig:
    warmup: int = setting(0, integer(0))
    decay: str = setting("none", one_of("none", "linear", "cosine"))
    restart: bool = setting(True, check_bool)  # False lays one schedule over the whole run.


@dataclass(frozen=True)
class BranchConfig:
    """Where a branch starts and stops. Any other key below `branch` is a changed setting."""

    task: int | None = setting(None, optional(integer(2)))  # Counted from 1.
    steps: int | None = setting(None, optional(integer(1)))
    seed: int | None = setting(None, optional(integer(0)))
    settings: "Settings | None" = None  # Those that hold from the start of `task` on.


_NO_BRANCH = dict.fromkeys(declared(BranchConfig)) | branches.UNCHANGED


def _branch(key: str, value: Any) -> BranchConfig:
    given = check_mapping(key, value)
    own = {name: given[name] for name in declared(BranchConfig) if name in given}
    return parse(BranchConfig, own, f"{key}.")


@dataclass(frozen=True)
class ScenarioConfig:
    tasks: TargetConfig  # Gets the group's other keys.
    steps_per_task: int | tuple[int, ...] = setting(REQUIRED, values.step_counts, ALWAYS)
    batch_size: int = setting(REQUIRED, integer(1), ALWAYS)
    growing: bool = setting(True, check_bool)
    control: bool = setting(False, check_bool)
    epochs: int | tuple[int, ...] | None = setting(None, optional(values.step_counts))
    ramp: int = setting(0, integer(0))

    @property
    def by_domain(self) -> bool:
        return self.tasks.target == "stability_gap.scenarios.domains"


def _scenario(key: str, value: Any) -> ScenarioConfig:
    arguments = check_mapping(key, value)
    own = {name: arguments.pop(name) for name in declared(ScenarioConfig) if name in arguments}
    return parse(ScenarioConfig, own, f"{key}.", tasks=values.scenario_target(key, arguments))


def _augmentations(key: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise ConfigError(f"{key} must be a list, as in '{key}=[crop,flip]', not {value!r}.")
    return tuple(one_of(*AUGMENTATIONS)(f"Each of {key}", name) for name in value)


@dataclass(frozen=True)
class DataKeys:
    """The keys that any dataset has, and those that say where or how it is held."""

    augment: tuple[str, ...] = setting([], _augmentations)
    test_share: float = setting(TEST_SHARE, above(0, below=1))
    root: str | None = setting(None, values.anything, NEVER)
    download: bool = setting(True, values.anything, NEVER)
    in_memory: bool | None = setting(None, values.anything, NEVER)


@dataclass(frozen=True)
class DataConfig(TargetConfig):
    """A dataset's function with its arguments, and the keys that the run applies to its result."""

    augment: tuple[str, ...] = ()
    test_share: float = TEST_SHARE


OWN_DATA_KEYS = ("augment", "test_share")


def _data(key: str, value: Any) -> DataConfig:
    arguments = check_mapping(key, value)
    own = {name: arguments.pop(name) for name in OWN_DATA_KEYS if name in arguments}
    keys = parse(DataKeys, own, f"{key}.")
    target = values.named_target(key, arguments)
    return DataConfig(**vars(target), augment=keys.augment, test_share=keys.test_share)


@dataclass(frozen=True)
class Settings:
    seed: int = setting(0, integer(0), ALWAYS)
    init_seed: int | None = setting(None, optional(integer(0)))
    init_weights: Path | None = setting(None, optional(values.path))

    output_dir: Path = setting("outputs", values.path, NEVER)
    overwrite: bool = setting(False, check_bool, NEVER)
    save_weights: bool = setting(False, check_bool, NEVER)
    checkpoint_every: int | None = setting(None, optional(integer(1)), NEVER)

    device: str = setting("cpu", _DEVICE, NEVER, is_group=True)
    threads: int | None = setting(None, optional(integer(1, 1024)), NEVER)
    accelerate: bool = setting(True, check_bool, NEVER)
    stack: int = setting(1, integer(1), NEVER)

    switch: str = setting("keep", _SWITCH)
    schedule: ScheduleConfig = section(ScheduleConfig)
    clip: float | None = setting(None, optional(above(0)))
    normalise: bool = setting(False, check_bool)
    freeze: tuple[str, ...] = setting([], values.patterns)
    freeze_batch_norm: bool = setting(False, check_bool)
    lr_factors: dict[str, float] = setting({}, values.factors)
    accumulate: int = setting(1, integer(1))
    precision: str = setting("fp32", one_of("fp32", "bf16"))
    branch: BranchConfig = setting(_NO_BRANCH, _branch)
    eval: EvalConfig = section(EvalConfig)
    hooks: dict[str, TargetConfig] = setting({}, values.targets)

    optimizer: TargetConfig = group(values.optimizer)
    model: TargetConfig = group(values.model)
    adapter: TargetConfig | None = group(optional(values.target), None)
    scenario: ScenarioConfig = group(_scenario, schema=ScenarioConfig)
    method: TargetConfig = group(values.named_target, _JOINT)
    data: DataConfig = group(_data, _MNIST, DataKeys)
    mitigation: dict[str, TargetConfig] = group(values.targets, {})
    probe: dict[str, TargetConfig] = group(values.targets, {})

    @property
    def runs_user_code(self) -> bool:
        """Whether a part that sees the model or the tasks comes from outside the package."""
        parts = [self.model, self.scenario.tasks, self.method]
        parts += [*self.mitigation.values(), *self.probe.values()]
        parts += [self.adapter] if self.adapter else []
        in_branch = self.branch.settings is not None and self.branch.settings.runs_user_code
        return in_branch or bool(self.hooks) or not all(part.is_builtin for part in parts)


@dataclass(frozen=True)
class UpdateConfig:
    """How gradients become updates during one task."""

    optimizer: TargetConfig
    switch: str = "keep"
    warmup: int = 0
    decay: str = "none"
    clip: float | None = None
    lr_factors: tuple[tuple[str, float], ...] = ()


def update_config(settings: Settings) -> UpdateConfig:
    """Return what the updater needs of a run's settings, or of a branch's."""
    return UpdateConfig(
        optimizer=settings.optimizer,
        switch=settings.switch,
        warmup=settings.schedule.warmup,
        decay=settings.schedule.decay,
        clip=settings.clip,
        lr_factors=tuple(sorted(settings.lr_factors.items())),
    )


def parse_settings(config: Mapping[str, Any]) -> Settings:
    """Check a composed config. Raises `InputError` for the first thing that is wrong."""
    settings = parse(Settings, config)
    if settings.branch.task is None:
        if given := branches.given_keys(config):
            raise ConfigError(f"branch.{min(given)} needs branch.task, the task that it starts at.")
        return settings
    branches.check_changes(config)
    try:
        changed = parse(Settings, branches.branch_config(config))
    except InputError as error:
        raise type(error)(f"In the branch: {error}") from None
    return replace(settings, branch=replace(settings.branch, settings=changed))
