"""What a launcher's worker does with one run of a sweep, or with a stack of its seeds."""

import os
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from stability_gap.errors import InputError, describe
from stability_gap.runs.writer import Busy, RunWriter, check_writable, read_files
from stability_gap.training.run import Job

Config = dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    error: str | None = None
    busy: bool = False  # Another sweep is making this run.
    unstacked: str | None = None  # Why its seeds trained one by one.
    files: dict[str, dict[str, bytes]] = field(default_factory=dict)  # By the run's name.


@cache
def _exit_with(parent: int) -> None:
    """joblib's workers outlive a killed sweep, and would hold on to its runs and cores."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def work(
    config: Config,
    *,
    base: Path,
    threads: int,
    wait: bool,
    sweep: int | None,
    seeds: Mapping[str, Sequence[int]],
) -> Outcome:
    """Make one run, and those of the further `seeds` that are listed under its folder.

    `sweep` is the sweep's process, or None if it is on another machine, which then gets the files
    sent. A failure is returned, not raised, so that it stops no other run.
    """
    if os.getppid() == sweep:
        _exit_with(sweep)
    try:
        with ExitStack() as stack:
            jobs = [Job(config, base)]
            jobs += [Job(config | {"seed": s}, base) for s in seeds.get(str(jobs[0].folder), ())]
            if sweep is None:
                _find_room(jobs, stack)
            unstacked = _make([job for job in jobs if not job.finished()], threads, wait)
            sent = jobs if sweep is None else []
            files = {job.folder.name: read_files(job.folder) for job in sent}
            return Outcome(unstacked=unstacked, files=files)
    except Busy:
        return Outcome(busy=True)
    except Exception as error:
        return Outcome(error=describe(error))


def _find_room(jobs: Sequence[Job], stack: ExitStack) -> None:
    """A node that cannot write to the sweep's folder works in a temporary one."""
    try:
        check_writable(jobs[0].folder.parent)
    except InputError:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for job in jobs:
            job.folder = scratch / job.folder.name


def _make(jobs: Sequence[Job], threads: int, wait: bool) -> str | None:
    reason = None
    if len(jobs) > 1:
        from stability_gap.training.stacking.rules import obstacle

        if (reason := obstacle(jobs[0].prepare(threads))) is None:
            _make_stacked(jobs, threads, wait)
            return None
    for job in jobs:
        job.run(job.prepare(threads), lambda step: None, wait)
    return reason


def _make_stacked(jobs: Sequence[Job], threads: int, wait: bool) -> None:
    from stability_gap.training.stacking.training import StackedRuns

    with ExitStack() as stack:
        writers = {
            job: stack.enter_context(RunWriter(job.folder, job.config, wait))
            for job in sorted(jobs, key=lambda job: job.folder)  # In one order, against deadlocks.
        }
        if not (jobs := [job for job in jobs if not job.finished()]):
            return
        for job in jobs:
            writers[job].begin()
        start = time.perf_counter()
        results = StackedRuns([job.prepare(threads, len(jobs)) for job in jobs]).run()
        seconds = (time.perf_counter() - start) / len(jobs)
        for job, result in zip(jobs, results, strict=True):
            job.write(writers[job], result, seconds)
