"""One run in the terminal: a progress bar, then its verdict, its files and a plot."""

import textwrap
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from stability_gap.reporting.brief import WIDTH, summarise_briefly
from stability_gap.reporting.summary import summarise
from stability_gap.runs import store
from stability_gap.runs.measuring import sampling_of
from stability_gap.runs.migrations import advice_for_user_code
from stability_gap.runs.writer import check_writable
from stability_gap.training.progress import run_with_progress
from stability_gap.training.run import Job
from stability_gap.utils.files import write_atomically

if TYPE_CHECKING:
    from stability_gap.training.build import Experiment

_FILES = {
    store.PLOT: "the plot",
    store.SUMMARY: "all metrics, as --details prints them",
    store.CURVES: "every evaluation",
    store.RECORD: "settings and metrics",
    store.PROBES: "probes",
    store.WEIGHTS: "the model",
}


def run_single(config: Mapping[str, Any], details: bool, tolerance: float | None) -> None:
    """Train one run unless it is stored, and print its verdict."""
    job = Job(config)
    if run := job.finished():
        print("This run has finished before, so nothing was trained. overwrite=true redoes it.")
        if job.settings.runs_user_code and (advice := advice_for_user_code(run.record)):
            print(advice)
    else:
        experiment = job.prepare()
        check_writable(job.folder.parent)
        _print_plan(job, experiment)
        fallback = experiment.fallback
        run = run_with_progress(job, experiment)
        if experiment.fallback != fallback:
            print(f"It went on in plain PyTorch, as {experiment.fallback}.")
    _print_result(run, details, tolerance)


def _print_plan(job: Job, experiment: "Experiment") -> None:
    settings = experiment.settings
    phases = experiment.phases
    if (job.folder / store.RECORD).exists() and settings.save_weights and not settings.overwrite:
        print("This run has finished before, but without its weights, so it is trained again.")
    smallest = min(experiment.schedule.sizes)
    if smallest < (samples := settings.eval.samples or 0):
        print(f"Tasks with under {samples} images, down to {smallest}, are evaluated on all.")
    if phases[0].update.optimizer.target != phases[-1].update.optimizer.target:
        task = settings.branch.task
        print(f"At task {task}, another class of optimizer begins, with an empty state.")
    fallback = f" (fell back, as {experiment.fallback})" if experiment.fallback else ""
    print(
        f"Training on {experiment.device}, threads: {experiment.threads}, "
        f"engine: {experiment.engine.name}{fallback}",
        flush=True,
    )


def _print_result(run: store.Run, details: bool, tolerance: float | None) -> None:
    measured = run.curves, sampling_of(run.record, run.curves.tasks), run.record["diverged_at"]
    write = summarise if details else summarise_briefly
    if run.record.get("resumed_at"):
        print(f"It resumed from its checkpoint at step {run.record['resumed_at']}.")
    print(f"\n{write(*measured, tolerance)}\n")
    if run.diverged:
        print("Try a lower optimizer.lr.")
    print(f"The run is in {run.folder}", flush=True)
    if not (run.folder / store.SUMMARY).exists():
        with suppress(OSError):  # A stored run may be read-only, and --details says the same.
            write_atomically(run.folder / store.SUMMARY, f"{summarise(*measured)}\n")
    if not (run.folder / store.PLOT).exists():
        _save_plot(run)
    files = [f"{name} ({what})" for name, what in _FILES.items() if (run.folder / name).exists()]
    print(textwrap.indent(textwrap.fill(", ".join(files), WIDTH - 2), "  "))


def _save_plot(run: store.Run) -> None:
    from stability_gap.reporting.plots import plot_run, save  # Matplotlib is slow to import.

    title = run.folder.name.rpartition("_")[0]
    save(plot_run(run.curves, title, run.probes), run.folder / store.PLOT)
