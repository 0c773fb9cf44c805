"""Many runs: skip the finished ones, launch the rest, and account for every one."""

import os
import shlex
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from stability_gap.errors import InputError, ShapeError
from stability_gap.job import Job
from stability_gap.machine import cores, free_memory
from stability_gap.runs import store
from stability_gap.worker import Outcome, work

WORKER_MEMORY = 1_500_000_000


@dataclass(frozen=True, eq=False)
class Entry:
    """One run of a sweep: the overrides that ask for it, and the config that they give."""

    overrides: tuple[str, ...]
    config: dict[str, Any]


# Applies a function to the config of each entry, on a number of workers.
Launch = Callable[[Callable[[dict[str, Any]], Outcome], Sequence[Entry], int], list[Outcome]]


def run_sweep(entries: Sequence[Entry], launch: Launch, workers: int | None) -> bool:
    """Returns whether every run finished. A `ShapeError` is raised before any run starts."""
    jobs: dict[Entry, Job] = {}
    failures: dict[Entry, str] = {}
    todo, folders = [], set()
    for entry in entries:
        try:
            job = Job(entry.config)
            if job.folder not in folders:  # Two spellings of one run make it once.
                folders.add(job.folder)
                todo += [] if job.finished() else [entry]
                jobs[entry] = job
        except ShapeError:
            raise
        except InputError as error:
            failures[entry] = str(error)
    total, before = len(jobs) + len(failures), len(jobs) - len(todo)
    for folder in {jobs[entry].folder.parent for entry in todo}:
        store.check_writable(folder)

    if todo:
        pending = {entry: jobs[entry] for entry in todo}
        with _progress([job.folder for job in pending.values()], before):
            failures |= _complete(pending, launch, workers)
    runs = {entry: job.finished() for entry, job in jobs.items() if entry not in failures}
    failures |= {entry: "its files did not arrive" for entry, run in runs.items() if not run}
    finished = {entry: run for entry, run in runs.items() if run}
    print(
        f"{len(finished)} of {total} runs finished: {len(finished) - before} new, "
        f"{before} skipped as done before, {len(failures)} failed."
    )
    _report(finished, failures)
    return not failures


def _report(finished: dict[Entry, store.Run], failures: dict[Entry, str]) -> None:
    for reason in sorted({run.record.get("fallback") or "" for run in finished.values()} - {""}):
        print(f"Runs fell back to the reference engine: {reason}.")
    for entry, run in finished.items():
        if run.diverged:
            print(f"diverged: {' '.join(entry.overrides)}")
    if roots := sorted({str(run.folder.parent) for run in finished.values()}):
        print(f"For a table: python -m stability_gap.aggregate {shlex.join(roots)}")
    for entry, error in failures.items():
        print(f"failed: {' '.join(entry.overrides)}: {error}", file=sys.stderr)


def _complete(jobs: dict[Entry, Job], launch: Launch, workers: int | None) -> dict[Entry, str]:
    """Launch until each job has finished or failed, and return the failures."""
    if workers is None:
        asked = max(job.settings.threads or 1 for job in jobs.values())
        workers = max(1, min(cores() // asked, free_memory() // WORKER_MEMORY))
    threads = max(1, cores() // min(workers, len(jobs)))
    task = partial(work, base=Path.cwd(), threads=threads, sweep=os.getpid())
    failures: dict[Entry, str] = {}
    batches = [(list(jobs), False)]
    while batches:
        batch, wait = batches.pop()
        try:
            outcomes = dict(
                zip(batch, launch(partial(task, wait=wait), batch, workers), strict=True)
            )
        except BrokenExecutor:
            # A dying worker takes the whole pool down. Trying the runs that were under way one by
            # one finds out which of them killed it.
            left = [entry for entry in batch if not jobs[entry].finished()]
            if len(batch) == 1:
                failures |= dict.fromkeys(
                    left, "its process was killed, perhaps for lack of memory"
                )
                continue
            suspects = [entry for entry in left if jobs[entry].folder.exists()] or left[:workers]
            rest = [entry for entry in left if entry not in suspects]
            batches += [(rest, wait)] * bool(rest) + [([entry], wait) for entry in suspects]
            continue
        failures |= {entry: outcome.error for entry, outcome in outcomes.items() if outcome.error}
        if busy := [entry for entry, outcome in outcomes.items() if outcome.busy]:
            batches.insert(0, (busy, True))
    return failures


@contextmanager
def _progress(folders: Sequence[Path], before: int) -> Iterator[None]:
    """One bar for all workers. It watches the folders, so it needs nothing from the launcher."""
    stop = threading.Event()
    bar = tqdm(
        total=before + len(folders),
        initial=before,
        unit="run",
        smoothing=0,
        bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt} runs [{elapsed} gone, {remaining} left]",
    )

    def count() -> None:
        done = before + sum((folder / store.RECORD).exists() for folder in folders)
        if done != bar.n or sys.stderr.isatty():
            bar.n = done
            bar.refresh()

    def watch() -> None:
        while not stop.wait(1):
            count()

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        count()
        bar.close()
