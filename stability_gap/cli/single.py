"""One run in the terminal: a progress bar, then its metrics, its files and a plot."""

import sys
from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from stability_gap.cli.plotter import PLOT, plot, plotter
from stability_gap.reporting.summary import summarise
from stability_gap.runs import store
from stability_gap.runs.measuring import sampling_of
from stability_gap.runs.writer import Busy, check_writable
from stability_gap.training.run import Job

if TYPE_CHECKING:
    from stability_gap.training.build import Experiment


def run_single(config: Mapping[str, Any]) -> None:
    job = Job(config)
    if run := job.finished():
        print(
            "This run has finished before, so nothing was trained: here is the stored result.\n"
            "To compute it again, choose another output_dir."
        )
        _show(run, plot)
    else:
        with plotter() as draw:
            _show(_train(job), draw)


def _show(run: store.Run, draw: Callable[[store.Run], None]) -> None:
    print(f"\n{summarise(run.curves, sampling_of(run.record, run.curves.tasks))}\n")
    if run.record.get("resumed_at"):
        print(f"It resumed from its checkpoint at step {run.record['resumed_at']}.\n")
    if run.diverged:
        print(
            f"DIVERGED at step {run.record['diverged_at']}: these numbers describe a broken "
            "network. Try a lower optimizer.lr.\n"
        )
    print(f"The run is in {run.folder}\n  {store.CURVES}  accuracy by step and task")
    print(f"  {store.RECORD}    settings, metrics and versions")
    if run.probes:
        print(f"  {store.PROBES}  the probes' readings")
    draw(run)
    print(f"  {PLOT}  the plot")


def _train(job: Job) -> store.Run:
    experiment = job.prepare()
    check_writable(job.folder.parent)
    fallback = f" (fell back, as {experiment.fallback})" if experiment.fallback else ""
    print(
        f"Training on {experiment.device.type}, threads: {experiment.threads}, "
        f"engine: {experiment.engine.name}{fallback}",
        flush=True,
    )
    _announce(experiment)
    # Batches and evaluations grow with the tasks seen, so the bar counts work instead of steps.
    phases = experiment.phases

    def work(step: int) -> int:
        return sum(n * min(max(step - p.start, 0), p.length) for n, p in enumerate(phases, 1))

    with tqdm(
        total=work(phases[-1].stop),
        smoothing=0,
        mininterval=0.1 if sys.stderr.isatty() else 5,
        bar_format="{l_bar}{bar}| [{elapsed} gone, {remaining} left]",
    ) as bar:

        def progress(step: int) -> None:
            if step:
                seen = bisect_left(experiment.bounds, step)
                bar.set_description_str(f"task {seen}/{len(phases)}, step {step}", refresh=False)
                bar.update(work(step) - bar.n)

        try:
            return job.run(experiment, progress, wait=False)
        except Busy:
            bar.write("Another process is making this run. Waiting for it.", file=sys.stderr)
            return job.run(experiment, progress)


def _announce(experiment: "Experiment") -> None:
    settings, branch = experiment.settings, experiment.settings.branch
    smallest = min(len(task.test) for task in experiment.tasks)
    if smallest < (samples := settings.evaluation.samples or 0):
        print(f"Tasks with under {samples} images, down to {smallest}, are evaluated on all.")
    if branch and branch.training.optimizer.target != settings.training.optimizer.target:
        print(f"At task {branch.task}, another class of optimizer begins, with an empty state.")
