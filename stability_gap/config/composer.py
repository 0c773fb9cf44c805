"""Compose configs and call launchers. Only this and `sweep_loader` use Hydra's private parts.

Hydra's public `compose` needs a global state that a user's own Hydra application already holds,
and its basic sweeper stops at the first failure and knows nothing of finished runs.
"""

import math
import shlex
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import hydra
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from tqdm import tqdm

from stability_gap.config import job_secrets
from stability_gap.config.fields import defaults
from stability_gap.config.overrides import CONF
from stability_gap.config.schema import NUMBERED_GPUS, Settings
from stability_gap.config.secrets import Mask
from stability_gap.config.sweep_loader import SweepLoader
from stability_gap.config.typed_overrides import (
    arguments,
    is_argument,
    load_with_arguments,
    quote_path,
    unknown_key,
)
from stability_gap.config.values import LIST_GROUPS, flatten
from stability_gap.errors import InputError, suggest

MAX_RUNS = 100_000  # Of one sweep.
_LAUNCHER_EXTRAS = {"ray": "ray", "submitit_slurm": "slurm", "submitit_local": "slurm"}


@dataclass(frozen=True, eq=False)
class SweepEntry:
    """One run of a sweep: the overrides that ask for it, and the config that they give."""

    overrides: tuple[str, ...]
    config: dict[str, Any]


def argument_parser() -> ArgumentParser:
    return get_args_parser()


def answer_hydra_flags(words: Sequence[str]) -> None:
    """Let Hydra answer `--help`, `--cfg`, `--info` or `--shell-completion`."""
    _register_schema()
    # Hydra reads sys.argv, and its shell completion needs a program without subcommands.
    original = sys.argv
    sys.argv = ["stability-gap-train", *words]
    try:
        hydra.main(str(CONF), "config", version_base="1.3")(_to_dict)()
    finally:
        sys.argv = original


def compose(overrides: Sequence[str], config_dir: str | Path | None = None) -> dict[str, Any]:
    """Return one run's config, apart from any Hydra application that this process is running."""
    Plugins.instance()  # They register their configs once, which must happen in the real store.
    store = ConfigStore.instance()
    versions = hydra.version.VersionBase.instance()
    repo = store.repo
    version = versions.version_base
    # Hydra would merge the application's stored `config` or `optimizer/adam` into our files.
    store.repo = {name: repo[name] for name in ("hydra", "_dummy_empty_config_.yaml")}
    try:
        composer = Composer(overrides, config_dir=config_dir)
        if composer.is_sweep:
            raise InputError("These settings are a sweep. Start it with `stability-gap train`.")
        return composer.single()
    finally:
        store.repo = repo
        versions.version_base = version


class Composer:
    """Turn overrides into the config of one run, or into those of a sweep."""

    def __init__(
        self,
        overrides: Sequence[str],
        multirun: bool = False,
        config_dir: str | Path | None = None,
        config_path: str | Path | None = None,
        config_name: str | None = None,
    ) -> None:
        hydra.version.setbase("1.3")
        setup_globals()
        _register_schema()
        search_path = create_config_search_path(str(_existing_folder(config_path or CONF)))
        if config_dir:
            extra = f"file://{_existing_folder(config_dir)}"
            search_path.prepend("command-line", extra, anchor=SearchPathQuery(provider="schema"))
        self._loader = ConfigLoaderImpl(search_path)
        self._parser = OverridesParser.create(config_loader=self._loader)
        self._name = config_name or "config"
        for override in overrides:
            if override.lstrip("+").startswith(("hydra.run.dir=", "hydra.sweep.dir=")):
                raise InputError(f"Set output_dir instead of {override.partition('=')[0]}.")
        self._typed = list(overrides)
        self._quoted = [quote_path(override, is_sweep=True) for override in overrides]
        load = partial(self._loader.load_configuration, self._name, run_mode=RunMode.MULTIRUN)
        with self._short_errors(self._quoted):
            _check_one_option(self._parser.parse_overrides(self._quoted))
            # `overrides` are as Hydra's own command line needs them.
            self._master, self.overrides, self._added = load_with_arguments(load, self._quoted)
        by_config = self._master.get("grid") or self._master.hydra.mode == RunMode.MULTIRUN
        self.is_sweep = bool(multirun or by_config)

    @property
    def hydra_config(self) -> DictConfig:
        """Hydra's own settings. Changes to them reach the next `launch`."""
        return self._master.hydra

    def single(self) -> dict[str, Any]:
        """Return the config of a single run. Refuse overrides that ask for a sweep."""
        overrides = [quote_path(override, is_sweep=False) for override in self._typed]
        with self._short_errors(overrides):
            for override in self._parser.parse_overrides(overrides):
                if override.is_sweep_override():
                    key, _, values = str(override.input_line).partition("=")
                    hint = f" For a list, write '{key}=[{values}]'." if "(" not in values else ""
                    raise InputError(f"{key} has several values. To sweep, add --multirun.{hint}")
            config = _to_dict(self._master)
        self._check_added(config, self._added, overrides)
        return config

    def sweep(self) -> list[SweepEntry]:
        """Return the overrides and the config of each of the sweep's runs."""
        loader = SweepLoader(self._loader, self._master)
        with tqdm(self._expand(), "Checking settings", delay=2, leave=False, disable=None) as jobs:
            entries = [self._sweep_entry(loader, job) for job in jobs]
        if not entries:
            raise InputError("The sweep is empty: one of its ranges has no values.")
        return entries

    def _sweep_entry(self, loader: SweepLoader, job: list[str]) -> SweepEntry:
        with self._short_errors(job):
            loaded, words, added = load_with_arguments(partial(self._load_run, loader), job)
            config = _to_dict(loaded)
        self._check_added(config, added, job)
        return SweepEntry(tuple(words), config)

    def _load_run(self, loader: SweepLoader, job: list[str]) -> DictConfig:
        try:
            if (config := loader.load_run(job)) is not None:
                _to_dict(config)  # It may refer to Hydra's own settings, which this one lacks.
                return config
        except Exception as error:
            if unknown_key(error):
                raise
        return self._loader.load_sweep_config(
            self._master, job
        )  # Hydra's own path reports any error.

    def _check_added(self, config: dict[str, Any], keys: list[str], typed: Sequence[str]) -> None:
        """Refuse a key that was given a plus for the user, but is no argument of its `_target_`."""
        for key in keys:
            if not is_argument(config, key):
                siblings = arguments(config, key.rpartition(".")[0])
                raise InputError(self._unknown_key_message(key, typed, siblings))

    def _expand(self) -> list[list[str]]:
        """List each run's overrides.

        Each line of `grid` is expanded into the product of its values. An override on the command
        line replaces the line's own for that key.
        """
        sweeper = self._master.hydra.sweeper
        if not sweeper._target_.endswith(BasicSweeper.__name__):
            raise InputError("Only hydra/sweeper=basic is supported.")
        shared = [f"{key}={value}" for key, value in (sweeper.params or {}).items()]
        as_typed = dict(zip(self.overrides, self._quoted, strict=True))
        task = OmegaConf.to_container(self._master.hydra.overrides.task) or []
        typed = [as_typed[str(word)] for word in task]
        jobs: list[list[str]] = []
        for line in self._master.get("grid") or [""]:
            in_file = [quote_path(word, is_sweep=True) for word in shared + shlex.split(str(line))]
            words = [*in_file, *typed]
            with self._short_errors(words):
                by_key = {o.get_key_element(): o for o in self._parser.parse_overrides(words)}
                _check_one_option(by_key.values())
                counts = [_count_values(override) for override in by_key.values()]
                if max(counts, default=1) > MAX_RUNS or len(jobs) + math.prod(counts) > MAX_RUNS:
                    raise InputError(f"A sweep may have at most {MAX_RUNS:,} runs. Split this one.")
                jobs += BasicSweeper.split_arguments(list(by_key.values()), None)[0]
        return jobs

    def launch(
        self,
        work: Callable[[dict[str, Any]], Any],
        entries: Sequence[SweepEntry],
        joblib_options: dict[str, Any],
        mask: Mask,
    ) -> list[Any]:
        """Apply `work` to each entry's config through the launcher, and return the results.

        The launcher may write jobs and results to disk, so it never sees the secrets of `mask`.
        """
        launcher = Plugins.instance().instantiate_launcher(
            hydra_context=HydraContext(self._loader, Callbacks(self._master)),
            task_function=partial(_run_job, work),
            config=job_secrets.masked_config(self._master, mask),
        )
        if hasattr(launcher, "joblib"):  # The arguments of `joblib.Parallel`.
            launcher.joblib.update(joblib_options)
        jobs = [
            job_secrets.masked_overrides(entry.overrides, entry.config, mask) for entry in entries
        ]
        with job_secrets.in_environment(mask):
            return [job.return_value for job in launcher.launch(jobs, initial_job_idx=0)]

    @contextmanager
    def _short_errors(self, overrides: Sequence[str]) -> Iterator[None]:
        """Replace Hydra's long errors by a short one with the nearest valid name."""
        try:
            yield
        except (HydraException, OmegaConfBaseException) as error:
            message = str(error).strip()
            if isinstance(error, MissingConfigException) and error.options:
                message = _unknown_option_message(error.missing_cfg_file or "", error.options)
            elif key := unknown_key(error):
                message = self._unknown_key_message(key, overrides)
            elif isinstance(error, MissingMandatoryValue):
                message = f"{error.full_key} has no default. Give it, as in {error.full_key}=..."
            elif override := getattr(error, "override", None):
                message = _unreadable_override_message(override, message)
            raise InputError(message.splitlines()[0]) from None

    def _unknown_key_message(
        self, key: str, overrides: Sequence[str], more: Sequence[str] = ()
    ) -> str:
        if key.startswith("hydra"):
            return f"There is no setting '{key}'. --cfg hydra lists Hydra's own."
        if key.startswith(("branch.optimizer.", "hooks.")):
            return f"There is no setting '{key}'. Write +{key}=... to add it."
        groups = self._loader.list_groups("")
        chosen = [o for o in overrides if o.partition("=")[0] in groups and "," not in o]
        config = self._loader.load_configuration(self._name, chosen, RunMode.RUN)
        hint = suggest(key, [*flatten(_to_dict(config, resolve=False)), *groups, *more])
        if key.startswith("optimizer."):
            return (
                f"optimizer={config.optimizer.name} has no setting '{key}'. "
                f"{hint} Write +{key}=... to pass one more argument."
            )
        return f"There is no setting '{key}'. {hint}"


def _register_schema() -> None:
    """Give Hydra the schema's defaults, which conf/config.yaml starts from.

    They are plain values, since a typed node would convert what the schema's checks must see.
    """
    store = ConfigStore.instance()
    store.store("stability_gap_schema", defaults(Settings))
    for name in NUMBERED_GPUS:
        store.store(name, {"device": name}, group="device", package="_global_")


def _to_dict(config: DictConfig, resolve: bool = True) -> dict[str, Any]:
    keys = [str(key) for key in config if key not in ("hydra", "grid")]
    view = config if len(keys) == len(config) else OmegaConf.masked_copy(config, keys)
    plain = OmegaConf.to_container(view, resolve=resolve, throw_on_missing=resolve)
    return cast(dict[str, Any], plain)


def _run_job(work: Callable[[dict[str, Any]], Any], config: DictConfig) -> Any:
    return work(job_secrets.reveal_in_job(config, _to_dict(config)))


def _check_one_option(overrides: Iterable[Override]) -> None:
    """Refuse a list for a group that takes one option. Hydra would merge the options' files."""
    for override in overrides:
        group = override.key_or_group.removeprefix("branch.")
        is_group = (CONF / group).is_dir() or group == "hydra/launcher"
        if not is_group or group in LIST_GROUPS or override.is_delete():
            continue
        choices = getattr(override.value(), "list", [override.value()])
        if any(isinstance(choice, list) and len(choice) != 1 for choice in choices):
            key = override.get_key_element()
            raise InputError(
                f"{group} takes one option, not a list. For a run with each, write "
                f"--multirun {key}=A,B without brackets."
            )


def _count_values(override: Override) -> float:
    """Count the values that an override sweeps over, without listing a range."""
    if not (override.is_sweep_override() and override.is_discrete_sweep()):
        return 1
    sweep = override.value()
    if not isinstance(sweep, RangeSweep):
        return len(list(override.sweep_iterator()))
    if sweep.start is None or sweep.stop is None or not sweep.step:
        raise InputError(
            f"The range of {override.key_or_group} needs two ends and a step other than 0."
        )
    count = (sweep.stop - sweep.start) / sweep.step
    return max(0, math.ceil(count)) if math.isfinite(count) else math.inf


def _unknown_option_message(path: str, options: Sequence[str]) -> str:
    group, _, option = path.rpartition("/")
    if group == "hydra/launcher" and option in _LAUNCHER_EXTRAS:
        extra = _LAUNCHER_EXTRAS[option]
        return f"This launcher needs an extra: pip install '.[{extra}]' in a clone."
    return f"There is no {group} '{option}'. {suggest(option, options)}"


def _unreadable_override_message(override: str, message: str) -> str:
    key, equals, text = override.partition("=")
    start = f"Cannot read {override!r} as key=value"
    if "while evaluating" in message and "Unknown function" not in message:
        return f"{start}: {message}"  # Such as a range with wrong arguments.
    quoted = shlex.quote(f'{key}="{text}"')
    return f"{start}. If the value is text, write {quoted}." if equals else f"{start}."


def _existing_folder(path: str | Path) -> Path:
    if not Path(path).is_dir():
        raise InputError(f"The config folder {path} does not exist.")
    return Path(path).resolve()
