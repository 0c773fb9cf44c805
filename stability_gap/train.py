"""`python -m stability_gap.train`: compose settings with Hydra, then make one run or a sweep.

Hydra's basic sweeper stops at the first failure and knows nothing of finished runs, so this module
expands a sweep itself and hands what is left to do to one of Hydra's launchers.
"""

import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import hydra
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from tqdm import tqdm

from stability_gap.cli.single import run_single
from stability_gap.cli.terminal import command_line
from stability_gap.config.identity import flatten
from stability_gap.config.overrides import CONF
from stability_gap.errors import InputError, suggest
from stability_gap.sweeps import clusters
from stability_gap.sweeps.dispatch import Entry
from stability_gap.sweeps.sweep import run_sweep
from stability_gap.sweeps.worker import Outcome


def _plain(config: DictConfig) -> dict[str, Any]:
    keys = [str(key) for key in config if key not in ("hydra", "grid")]
    view = OmegaConf.masked_copy(config, keys)
    return cast(dict[str, Any], OmegaConf.to_container(view, resolve=True, throw_on_missing=True))


def _task(work: Callable[[dict[str, Any]], Outcome], config: DictConfig) -> Outcome:
    return work(_plain(config))


class Command:
    """A command line, as Hydra reads it."""

    def __init__(self, arguments: Namespace) -> None:
        hydra.version.setbase("1.3")
        setup_globals()
        search_path = create_config_search_path(str(_folder(arguments.config_path or CONF)))
        if arguments.config_dir:
            extra = f"file://{_folder(arguments.config_dir)}"
            search_path.prepend("command-line", extra, anchor=SearchPathQuery(provider="schema"))
        self._loader = ConfigLoaderImpl(search_path)
        self._name = arguments.config_name or "config"
        self._overrides: list[str] = arguments.overrides
        for override in self._overrides:
            if override.lstrip("+").startswith(("hydra.run.dir=", "hydra.sweep.dir=")):
                raise InputError(f"Set output_dir instead of {override.partition('=')[0]}.")
        self._parser = OverridesParser.create(config_loader=self._loader)
        self._master = self._compose(self._overrides, RunMode.MULTIRUN)
        self.is_sweep = bool(
            arguments.multirun
            or self._master.get("grid")
            or self._master.hydra.mode == RunMode.MULTIRUN
        )

    def single(self) -> dict[str, Any]:
        with self._explained(self._overrides):
            for override in self._parser.parse_overrides(self._overrides):
                if override.is_sweep_override():
                    key, _, values = str(override.input_line).partition("=")
                    hint = f" For a list, write '{key}=[{values}]'." if "(" not in values else ""
                    raise InputError(f"{key} has several values. To sweep, add --multirun.{hint}")
            return _plain(self._master)

    def sweep(self) -> list[Entry]:
        """Each line of `grid` is a product of its own, and the command line wins over it."""
        sweeper = self._master.hydra.sweeper
        if not sweeper._target_.endswith(BasicSweeper.__name__):
            raise InputError("Only hydra/sweeper=basic is supported.")
        shared = [f"{key}={value}" for key, value in (sweeper.params or {}).items()]
        typed = list(OmegaConf.to_container(self._master.hydra.overrides.task) or [])
        jobs = []
        for line in self._master.get("grid") or [""]:
            words = [*shared, *shlex.split(str(line)), *map(str, typed)]
            with self._explained(words):
                jobs += BasicSweeper.split_arguments(self._parser.parse_overrides(words), None)[0]
        entries = []
        with tqdm(jobs, "Checking settings", delay=2, leave=False, disable=None) as checking:
            for job in checking:
                with self._explained(job):
                    config = self._loader.load_sweep_config(self._master, job)
                    entries.append(Entry(tuple(job), _plain(config)))
        if not entries:
            raise InputError("The sweep is empty: one of its ranges has no values.")
        return entries

    @property
    def workers(self) -> int | None:
        """Parallel runs on this machine, where the user or the launcher fixes their number."""
        launcher = self._master.hydra.launcher
        if "n_jobs" not in launcher:
            return 1
        return launcher.n_jobs if launcher.n_jobs > 0 else None

    @property
    def reserved(self) -> int | None:
        return clusters.reserved_cores(self._master.hydra.launcher)

    def launch(
        self, work: Callable[[dict[str, Any]], Outcome], entries: Sequence[Entry], workers: int
    ) -> list[Outcome]:
        master = self._master.copy()
        master.hydra.sweep.dir = str(Path(str(entries[0].config["output_dir"])).expanduser())
        if "n_jobs" in master.hydra.launcher:
            master.hydra.launcher.n_jobs, master.hydra.launcher.batch_size = workers, "1"
        threads = max(entry.config["threads"] or 1 for entry in entries)
        clusters.fit(master.hydra, int(threads), any(e.config["device"] == "cuda" for e in entries))
        launcher = Plugins.instance().instantiate_launcher(
            hydra_context=HydraContext(config_loader=self._loader, callbacks=Callbacks(master)),
            task_function=partial(_task, work),
            config=master,
        )
        jobs = [list(entry.overrides) for entry in entries]
        with clusters.explained(master.hydra.launcher):
            return [job.return_value for job in launcher.launch(jobs, initial_job_idx=0)]

    def _compose(self, overrides: list[str], mode: RunMode) -> DictConfig:
        with self._explained(overrides):
            return self._loader.load_configuration(self._name, overrides, mode)

    @contextmanager
    def _explained(self, overrides: Sequence[str]) -> Iterator[None]:
        """Replace Hydra's long errors by a short one with the nearest valid name."""
        try:
            yield
        except (HydraException, OmegaConfBaseException) as error:
            message = str(error).strip()
            missing = getattr(error, "missing_cfg_file", None)
            if isinstance(error, MissingConfigException) and missing and error.options:
                group, _, option = missing.rpartition("/")
                message = f"There is no {group} '{option}'. {suggest(option, error.options)}"
                if group == "hydra/launcher" and option in clusters.EXTRAS:
                    extra = clusters.EXTRAS[option]
                    message = f"This launcher needs an extra: pip install '.[{extra}]' in a clone."
            elif unknown := re.search(r"Could not override '([^']*)'", message):
                message = self._unknown_key(unknown[1], overrides)
            elif isinstance(error, MissingMandatoryValue):
                message = f"{error.full_key} has no default. Give it, as in {error.full_key}=..."
            elif getattr(error, "override", None):
                message = f"Cannot read {error.override!r} as key=value: {message}"  # type: ignore
            raise InputError(message.splitlines()[0]) from None

    def _unknown_key(self, key: str, overrides: Sequence[str]) -> str:
        groups = self._loader.list_groups("")
        chosen = [o for o in overrides if o.partition("=")[0] in groups and "," not in o]
        config = self._loader.load_configuration(self._name, chosen, RunMode.RUN)
        if key.startswith("hydra"):
            return f"There is no setting '{key}'. --cfg hydra lists Hydra's own."
        known = [*flatten(_plain(config)), *groups]
        if key.startswith("branch.optimizer."):
            return f"Write +{key}=... to change more than the learning rate in a branch."
        if key.startswith("optimizer."):
            return (
                f"optimizer={config.optimizer.name} has no setting '{key}'. "
                f"{suggest(key, known)} Write +{key}=... to pass one more argument."
            )
        return f"There is no setting '{key}'. {suggest(key, known)}"


def _folder(path: str | Path) -> Path:
    if not Path(path).is_dir():
        raise InputError(f"The config folder {path} does not exist.")
    return Path(path).resolve()


def parse_arguments(argv: list[str] | None = None) -> Namespace:
    return get_args_parser().parse_intermixed_args(argv)


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    asks = ("help", "hydra_help", "cfg", "info", "shell_completion")
    if any(getattr(arguments, name) for name in asks):
        hydra.main(str(CONF), "config", version_base="1.3")(_plain)()
        return
    with command_line():
        command = Command(arguments)
        if not command.is_sweep:
            run_single(command.single())
        elif not run_sweep(command.sweep(), command.launch, command.workers, command.reserved):
            sys.exit(1)


if __name__ == "__main__":
    # Workers must find `_task` under this module's real name: joblib cannot import `__main__`.
    from stability_gap import train

    train.main()
