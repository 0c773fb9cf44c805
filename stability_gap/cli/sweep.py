"""A sweep in the terminal: one progress bar, and then an account of every run."""

import shlex
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from stability_gap.cli.terminal import warn
from stability_gap.config.composer import Composer, SweepEntry
from stability_gap.config.secrets import without_secrets
from stability_gap.runs import store
from stability_gap.sweeps.sweep import Sweep


def run_sweep(composer: Composer) -> bool:
    """Train the sweep's missing runs, report on all, and return whether all have finished."""
    sweep = Sweep(composer)
    if sweep.pending:
        with _progress_bar([job.folder for job in sweep.pending.values()], sweep.skipped):
            sweep.launch()
    finished = sweep.finished_runs()
    failures = sweep.failures
    for reason in sorted(sweep.unstacked_reasons):
        print(f"Seeds trained one by one: {reason}.")
    print(
        f"{len(finished)} of {len(finished) + len(failures)} runs finished: "
        f"{len(finished) - sweep.skipped} new, {sweep.skipped} skipped as done before, "
        f"{len(failures)} failed."
    )
    for reason in sorted({run.record.get("fallback") or "" for run in finished.values()} - {""}):
        print(f"Runs took no fast path, as {reason}.")
    if any(map(_has_small_test_sets, finished.values())):
        print("Tasks with fewer test examples than eval.samples were evaluated on all.")
    for entry, run in finished.items():
        if run.diverged:
            print(f"diverged: {_label(entry)}")
    if roots := sorted({str(run.folder.parent) for run in finished.values()}):
        print(f"For a table: stability-gap aggregate {shlex.join(roots)}")
        print(f"For the curves: stability-gap report {shlex.join(roots)}")
    for trace in dict.fromkeys(failure.traceback or "" for failure in failures.values()):
        warn(trace.splitlines())
    warn(f"failed: {_label(entry)}: {why.message}" for entry, why in failures.items())
    return not failures


def _label(entry: SweepEntry) -> str:
    """Name a run by its overrides, without secrets: a cluster keeps the output in a log."""
    return without_secrets(" ".join(entry.overrides))


def _has_small_test_sets(run: store.Run) -> bool:
    samples = run.config["eval"]["samples"]
    return samples != "all" and any(size < samples for size in run.record.get("test_sizes", ()))


@contextmanager
def _progress_bar(folders: Sequence[Path], skipped: int) -> Iterator[None]:
    """Show one bar for all workers. It watches the folders, and needs nothing from the launcher."""
    stop = threading.Event()
    before = {folder: _record_mtime(folder) for folder in folders}
    bar = tqdm(total=skipped + len(folders), initial=skipped, unit="run", smoothing=0)

    def count() -> None:
        done = skipped + sum(_record_mtime(f) not in (None, before[f]) for f in folders)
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


def _record_mtime(folder: Path) -> int | None:
    try:
        return (folder / store.RECORD).stat().st_mtime_ns
    except OSError:
        return None
