"""Sort a sweep's runs into finished, failed and pending ones, and launch the pending ones."""

import os
import uuid
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from functools import partial
from pathlib import Path

from stability_gap.config.composer import Composer, SweepEntry
from stability_gap.errors import ConfigError, InputError
from stability_gap.runs import store
from stability_gap.runs.writer import RunWriter, check_writable
from stability_gap.sweeps.launchers import Launcher, LauncherStopped
from stability_gap.sweeps.worker import Failure, Outcome, work
from stability_gap.training.run import Job

Stacks = dict[SweepEntry, list[SweepEntry]]  # Each entry to launch, with all that it makes.
_KILLED = Failure("its process was killed, perhaps for lack of memory")
_NO_RUN = "its files did not arrive, or its worker has other code, packages or data"
_OTHER_CODE = (
    "its worker had other code: yours was edited during the sweep, or differs on that node"
)


class Sweep:
    """Making one checks every run's settings, and raises a `ConfigError` before any starts.

    `only` restricts it to some of the composer's entries.
    """

    def __init__(self, composer: Composer, only: Callable[[SweepEntry], bool] | None = None):
        self.pending: dict[SweepEntry, Job] = {}
        self.failures: dict[SweepEntry, Failure] = {}
        self.unstacked_reasons: set[str] = set()
        self._composer = composer
        self._invocation = uuid.uuid4().hex
        self._jobs: dict[SweepEntry, Job] = {}
        self._by_folder: dict[Path, Job] = {}
        for entry in filter(only, composer.sweep()):
            try:
                self._add(entry)
            except ConfigError:
                raise
            except InputError as error:
                self.failures[entry] = Failure.of(error)
        self.skipped = len(self._jobs) - len(self.pending)
        for folder in {job.folder.parent for job in self.pending.values()}:
            check_writable(folder)

    def _add(self, entry: SweepEntry) -> None:
        job = Job(entry.config, invocation=self._invocation)
        if twin := self._by_folder.get(job.folder):  # Two spellings of one run make it once.
            if twin.settings.data != job.settings.data and twin.origin.inputs != job.origin.inputs:
                raise InputError("Another run of this name has other data. Set data.name for each.")
            return
        job.origin.load_code()  # As it is when the sweep starts.
        if not job.finished():
            self.pending[entry] = job
        self._jobs[entry] = job
        self._by_folder[job.folder] = job

    def launch(self) -> None:
        """Launch until each pending run has finished or failed."""
        stacks = _stacks(self.pending)
        base = Path.cwd()
        launcher = Launcher(self._composer, [job.settings for job in self.pending.values()])
        task = partial(
            work,
            base=base,
            invocation=self._invocation,
            threads=launcher.threads_per_run(len(stacks)),
            sweep_process=None if launcher.is_cluster else os.getpid(),
            more_seeds={
                str(base / self.pending[first].folder): [entry.config["seed"] for entry in others]
                for first, (_, *others) in stacks.items()
                if others
            },
        )
        for first, outcome in _launch_all(launcher, task, self.pending, stacks).items():
            if outcome.unstacked_reason:
                self.unstacked_reasons.add(outcome.unstacked_reason)
            for entry in stacks[first]:
                self._receive(entry, outcome)

    def _receive(self, entry: SweepEntry, outcome: Outcome) -> None:
        job = self.pending[entry]
        files = outcome.files.get(job.folder.name)  # From a cluster that may not share our folder.
        try:
            if files and not job.finished():
                with RunWriter(job.folder, job.config) as writer:
                    job.begin(writer)
                    writer.write_files(files)
            if not (run := job.finished()):
                failure = outcome.failures.get(job.folder.name, outcome.failure)
                self.failures[entry] = failure or Failure(_NO_RUN)
            elif job.origin.code.digest not in (None, run.record.get("code_sha256")):
                self.failures[entry] = Failure(_OTHER_CODE)
        except InputError as error:
            self.failures[entry] = Failure.of(error)

    def finished_runs(self) -> dict[SweepEntry, store.Run]:
        jobs = self._jobs.items()
        return {entry: store.read_run(j.folder) for entry, j in jobs if entry not in self.failures}


def _stacks(jobs: dict[SweepEntry, Job]) -> Stacks:
    """Group the runs that differ only in their seed, up to `stack` at a time."""
    alike: dict[str, list[SweepEntry]] = {}
    for entry in jobs:
        alike.setdefault(repr(entry.config | {"seed": None}), []).append(entry)
    stacks = {}
    for entries in alike.values():
        size = jobs[entries[0]].settings.stack
        for start in range(0, len(entries), size):
            stacks[entries[start]] = entries[start : start + size]
    return stacks


def _launch_all(
    launcher: Launcher, task: Callable[..., Outcome], jobs: dict[SweepEntry, Job], stacks: Stacks
) -> dict[SweepEntry, Outcome]:
    """Launch the stacks, and again those that a killed worker or another sweep has held up."""
    outcomes: dict[SweepEntry, Outcome] = {}
    batches = [(list(stacks), False)]  # With whether its workers wait for another sweep's locks.
    while batches:
        batch, wait = batches.pop()
        try:
            outcomes |= zip(batch, launcher.launch(partial(task, wait=wait), batch), strict=True)
        except LauncherStopped as error:
            advice = "If its job is still queued it goes on; the same command makes what is missing"
            stopped = Failure(f"the launcher stopped waiting ({error}). {advice}")
            outcomes |= dict.fromkeys(batch, Outcome(stopped))
        except BrokenExecutor:
            # A dying worker takes the whole pool down. Trying the runs that were under way one by
            # one finds out which of them killed it.
            left = [e for e in batch if not all(jobs[part].finished() for part in stacks[e])]
            if len(batch) == 1:
                outcomes |= dict.fromkeys(left, Outcome(_KILLED))
                continue
            suspects = [e for e in left if jobs[e].folder.exists()] or left[: launcher.workers]
            if rest := [entry for entry in left if entry not in suspects]:
                batches.append((rest, wait))
            batches += [([entry], wait) for entry in suspects]
        else:
            if busy := [entry for entry in batch if outcomes[entry].busy]:
                batches.insert(0, (busy, True))
    return outcomes
