"""One run from its configuration to its folder, unless the folder already holds it."""

import gc
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stability_gap.config.identity import folder_name, identity
from stability_gap.config.schema import Settings, parse
from stability_gap.data import embedded
from stability_gap.data.fingerprint import fingerprint
from stability_gap.errors import InputError
from stability_gap.runs import store
from stability_gap.runs.corrections import REVISION
from stability_gap.runs.writer import RunWriter

if TYPE_CHECKING:
    from stability_gap.training.build import Experiment, Result
    from stability_gap.training.trainer import CheckpointPaths

Progress = Callable[[int], None]
TRUNKS = ".trunks"


class Job:
    """Relative paths start at `base`, since a worker may have another working directory."""

    def __init__(self, config: Mapping[str, Any], base: Path = Path()) -> None:
        self.config = config
        self.settings = parse(config)
        self.folder = base / self.settings.output_dir / folder_name(config)
        data, self._data_path = self.settings.data, None
        if data.ours:
            paths = {
                key: base / Path(str(value)).expanduser()
                for key, value in data.arguments.items()
                if key in ("path", "root") and value is not None
            }
            arguments = data.arguments | {key: str(path) for key, path in paths.items()}
            self.settings = replace(self.settings, data=replace(data, arguments=arguments))
            self._data_path = paths.get("path")

    @cached_property
    def _data_digest(self) -> str | None:
        return None if self._data_path is None else fingerprint(self._data_path)

    def finished(self) -> store.Run | None:
        """The stored run, or None if it has to be made. What is not ours is never replaced."""
        try:
            run = store.read_run(self.folder)
        except store.UnreadableRun as problem:
            if problem.kind == "newer format":
                raise
            return None
        if identity(run.config) != identity(self.config):
            raise InputError(f"{self.folder} holds a run with other settings. Move it elsewhere.")
        if self._data_digest not in (None, run.record.get("data_sha256")):
            raise InputError(
                f"{self._data_path} has changed since the run in {self.folder} was made. "
                "Give the new data another data.name."
            )
        return run

    def prepare(self, threads: int | None = None, copies: int = 1) -> "Experiment":
        """Raises `InputError` for a run that cannot work. `threads` applies if none is set.

        The memory must hold `copies` of it.
        """
        if "torch" not in sys.modules:
            _start_up(self.settings)
        from stability_gap.training.build import Experiment

        return Experiment(replace(self.settings, threads=self.settings.threads or threads), copies)

    def run(self, experiment: "Experiment", progress: Progress, wait: bool = True) -> store.Run:
        """Without `wait`, raises `store.Busy` while another process makes the same run."""
        with RunWriter(self.folder, self.config, wait) as writer:
            if run := self.finished():
                return run
            writer.begin()
            start = time.perf_counter()
            result = experiment.run(progress, self._shelf(experiment))
            self.write(writer, result, time.perf_counter() - start)
        return store.read_run(self.folder)

    def write(self, writer: RunWriter, result: "Result", seconds: float) -> None:
        record: Any = {"diverged_at": result.diverged_at, **result.provenance}
        record |= {"data_sha256": self._data_digest} if self._data_digest else {}
        record |= {"wall_time_s": round(seconds, 2), "revision": REVISION}
        writer.finish(result.curves, record, result.readings)

    def _shelf(self, experiment: "Experiment") -> "CheckpointPaths":
        """Branches share a trunk if they agree in all else, down to the hardware."""
        from stability_gap.training.trainer import CheckpointPaths

        trunk = None
        if branch := self.settings.branch:
            shared = {"task": branch.task, "conditions": experiment.conditions()}
            name = folder_name({**self.config, "branch": shared})
            trunk = self.folder.with_name(TRUNKS) / f"{name}.pt"
        return CheckpointPaths(self.folder / store.CHECKPOINT, trunk, self._data_digest or "")


def _start_up(settings: Settings) -> None:
    """Import torch, which takes seconds, of which the garbage collector would take a fifth."""
    if settings.data.target.endswith(embedded.embedded_mnist.__name__):
        embedded.read_ahead()
    gc.disable()
    try:
        import_module("stability_gap.training.build")
        gc.freeze()
    finally:
        gc.enable()
