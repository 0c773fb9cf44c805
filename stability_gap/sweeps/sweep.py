"""Many runs: skip the finished ones, launch the rest, and account for every one."""

import shlex
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from stability_gap.errors import ConfigError, InputError
from stability_gap.runs import store
from stability_gap.runs.writer import check_writable
from stability_gap.sweeps.dispatch import Entry, Launch, complete
from stability_gap.training.run import Job


def run_sweep(
    entries: Sequence[Entry], launch: Launch, workers: int | None, reserved: int | None = None
) -> bool:
    """Returns whether every run finished. A `ConfigError` is raised before any run starts.

    `reserved` are the cores of each run on a cluster, and None means this machine.
    """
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
        except ConfigError:
            raise
        except InputError as error:
            failures[entry] = str(error)
    total, before = len(jobs) + len(failures), len(jobs) - len(todo)
    for folder in {jobs[entry].folder.parent for entry in todo}:
        check_writable(folder)

    if todo:
        pending = {entry: jobs[entry] for entry in todo}
        with _progress([job.folder for job in pending.values()], before):
            failures |= complete(pending, launch, workers, reserved)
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
