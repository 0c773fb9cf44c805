"""What a launcher's worker does with one run of a sweep, or with a stack of its seeds."""

import os
import tempfile
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import psutil

from stability_gap.config.secrets import Mask
from stability_gap.config.targets import user_traceback
from stability_gap.errors import InputError, describe, short_warnings
from stability_gap.runs.writer import Busy, RunWriter, check_writable, read_files
from stability_gap.training.run import Job


@dataclass(frozen=True)
class Failure:
    message: str
    traceback: str | None = None

    @classmethod
    def of(cls, error: Exception) -> Self:
        """Keep the traceback, unless the message says all that a user needs."""
        if isinstance(error, InputError | OSError):
            return cls(describe(error), user_traceback(error))
        return cls(describe(error), "".join(traceback.format_exception(error)))

    def masked(self, mask: Mask) -> Self:
        return type(self)(mask.hide(self.message), mask.hide(self.traceback))


@dataclass
class Outcome:
    failure: Failure | None = None  # Of all its runs that have not finished.
    failures: dict[str, Failure] = field(default_factory=dict)  # Of single ones, by folder name.
    busy: bool = False  # Another sweep is making one of the runs.
    unstacked_reason: str | None = None
    files: dict[str, dict[str, bytes]] = field(default_factory=dict)  # By folder name.


def start_worker(sweep_process: int) -> None:
    """Exit with the sweep. joblib's workers would outlive it, and hold on to its runs and cores."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            sweep = psutil.Process(sweep_process)
            while sweep.is_running() and sweep.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def work(
    config: dict[str, Any],
    *,
    base: Path,
    invocation: str,
    threads: int,
    wait: bool,
    sweep_process: int | None,
    more_seeds: Mapping[str, Sequence[int]],
) -> Outcome:
    """Make one run, and those of the `more_seeds` that are listed under its folder.

    `sweep_process` is None if the sweep is on another machine, which then gets the files sent.
    A failure is returned, not raised, so that it stops no other run.
    """
    outcome = Outcome()
    try:
        with ExitStack() as stack, short_warnings():
            jobs = [Job(config, base, invocation)]
            seeds = more_seeds.get(str(jobs[0].folder), ())
            jobs += [Job(config | {"seed": seed}, base, invocation) for seed in seeds]
            if sweep_process is None:
                _find_writable_folder(jobs, stack)
            _make([job for job in jobs if not job.finished()], threads, wait, outcome)
            if sweep_process is None:
                outcome.files = {j.folder.name: read_files(j.folder) for j in jobs if j.finished()}
    except Exception as error:
        outcome.failure = Failure.of(error)
    mask = Mask.of(config)  # A launcher may store the outcome.
    outcome.failure = outcome.failure and outcome.failure.masked(mask)
    outcome.failures = {name: failure.masked(mask) for name, failure in outcome.failures.items()}
    return outcome


def _find_writable_folder(jobs: Sequence[Job], stack: ExitStack) -> None:
    """Work in a temporary folder, on a node that cannot write to the sweep's."""
    try:
        check_writable(jobs[0].folder.parent)
    except InputError:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for job in jobs:
            job.folder = scratch / job.folder.name


def _make(jobs: Sequence[Job], threads: int, wait: bool, outcome: Outcome) -> None:
    if len(jobs) > 1:
        try:
            outcome.unstacked_reason = _make_stacked(jobs, threads, wait)
        except Busy:
            outcome.busy = True
            return
        except Exception as error:
            outcome.unstacked_reason = f"their stack failed ({describe(error)})"
        if outcome.unstacked_reason is None:
            return
    for job in jobs:
        try:
            job.run(job.prepare(threads), wait=wait)
        except Busy:
            outcome.busy = True
        except Exception as error:
            outcome.failures[job.folder.name] = Failure.of(error)


def _make_stacked(jobs: Sequence[Job], threads: int, wait: bool) -> str | None:
    """Train the seeds as one model, or return why they cannot be."""
    from stability_gap.training.stacking import rules
    from stability_gap.training.stacking.stacked_run import train_stack

    if reason := rules.unsupported_reason(jobs[0].prepare(threads)):
        return reason
    with ExitStack() as stack:
        writers = {
            job: stack.enter_context(RunWriter(job.folder, job.config, wait))
            for job in sorted(jobs, key=lambda job: job.folder)  # In one order, against deadlocks.
        }
        if not (jobs := [job for job in jobs if not job.finished()]):
            return None
        experiments = [job.prepare(threads, len(jobs)) for job in jobs]
        if reason := rules.disagreement(experiments):
            return reason
        for job in jobs:
            job.begin(writers[job])
        start = time.perf_counter()
        results = train_stack(experiments)
        seconds = (time.perf_counter() - start) / len(jobs)
        for job, result in zip(jobs, results, strict=True):
            job.write(writers[job], result, seconds)
    return None
