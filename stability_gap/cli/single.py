"""One run in the terminal: a progress bar, then its metrics, its files and a plot."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from stability_gap.cli.plotter import plot, plotter
from stability_gap.reporting.summary import summarise
from stability_gap.runs import store
from stability_gap.runs.measuring import sampling_of
from stability_gap.runs.writer import check_writable
from stability_gap.training.progress import run_with_progress
from stability_gap.training.run import Job

if TYPE_CHECKING:
    from stability_gap.training.build import Experiment


def run_single(config: Mapping[str, Any]) -> None:
    job = Job(config)
    if run := job.finished():
        print(
            "This run has finished before, so nothing was trained: here is the stored result.\n"
            "To train it again, add overwrite=true."
        )
        if "revision" not in run.record and job.settings.runs_user_code:
            print(
                "Do so if your code changes the model's hooks or attributes during the run: the "
                "release that made it evaluated a copy without those changes."
            )
        _show(run, plot)
        return
    with plotter() as draw:
        experiment = job.prepare()
        check_writable(job.folder.parent)
        _announce(job, experiment)
        fallback = experiment.fallback
        run = run_with_progress(job, experiment)
        if experiment.fallback != fallback:
            print(f"It went on in plain PyTorch, as {experiment.fallback}.")
        _show(run, draw)


def _announce(job: Job, experiment: "Experiment") -> None:
    settings, phases = experiment.settings, experiment.phases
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


def _show(run: store.Run, draw: Callable[[store.Run], None]) -> None:
    sampling = sampling_of(run.record, run.curves.tasks)
    print(f"\n{summarise(run.curves, sampling, run.record['diverged_at'])}\n")
    if run.record.get("resumed_at"):
        print(f"It resumed from its checkpoint at step {run.record['resumed_at']}.\n")
    if run.diverged:
        print(f"DIVERGED at step {run.record['diverged_at']}. Try a lower optimizer.lr.\n")
    print(f"The run is in {run.folder}\n  {store.CURVES}  accuracy by step and task")
    print(f"  {store.RECORD}    settings, metrics and versions")
    if run.probes:
        print(f"  {store.PROBES}  the probes' readings")
    if (run.folder / store.WEIGHTS).exists():
        print(f"  {store.WEIGHTS}  the model's state dict")
    draw(run)
    print(f"  {store.PLOT}  the plot")
