"""One run in the terminal: a progress bar, then its verdict, its files and a plot."""

import shlex
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from stability_gap.cli.terminal import PROGRAM
from stability_gap.config.secrets import without_secrets
from stability_gap.errors import printable
from stability_gap.metrics.verdicts import conclude, judge
from stability_gap.reporting.brief import summarise_briefly
from stability_gap.reporting.guard import describe_guard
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

_FILES = (store.PLOT, store.SUMMARY, store.CURVES, store.RECORD, store.PROBES, store.WEIGHTS)


def run_single(
    config: Mapping[str, Any], details: bool, tolerance: float | None, words: Sequence[str] | None
) -> None:
    """Train one run unless it is stored, and print its verdict. `words` are its typed settings."""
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
    _print_if_too_few_examples(run, job.settings.eval.samples, tolerance)
    if words is not None and not (run.diverged or job.settings.scenario.control):
        _print_next_step(run, words, job.settings.branch.task)


def _print_plan(job: Job, experiment: "Experiment") -> None:
    settings = experiment.settings
    phases = experiment.phases
    if (job.folder / store.RECORD).exists() and settings.save_weights and not settings.overwrite:
        print("This run has finished before, but without its weights, so it is trained again.")
    if names := experiment.tasks[0].class_names:
        print(printable(f"{len(names)} classes: {textwrap.shorten(', '.join(names), 200)}"))
    if phases[0].update.optimizer.target != phases[-1].update.optimizer.target:
        task = settings.branch.task
        print(f"At task {task}, another class of optimizer begins, with an empty state.")
    fallback = f" (no fast path, as {experiment.fallback})" if experiment.fallback else ""
    print(
        f"Training on {experiment.device}, threads: {experiment.threads}, "
        f"engine: {experiment.engine.name}{fallback}"
    )
    schedule = experiment.schedule
    least = min(schedule.samples)
    most = max(schedule.samples)
    examples = f"{most:,}" if least == most else f"{least:,} to {most:,}"
    if list(schedule.samples) == list(schedule.sizes):
        examples = f"all {examples}"
    new_every = phases[-1].settings.eval.new_every
    print(
        f"A task is evaluated on {examples} test examples, at {len(schedule.steps) - 1:,} of "
        f"{phases[-1].stop:,} steps"
        + (f", but only every {new_every:,} steps while it trains" if new_every else ""),
        flush=True,
    )
    _print_pretrained_plan(experiment)


def _print_pretrained_plan(experiment: "Experiment") -> None:
    """Say what a pretrained model's run will cost, and how fast a new head learns."""
    from stability_gap.evaluation.cost import describe_cost  # These import torch.
    from stability_gap.models.pretrained import is_pretrained
    from stability_gap.utils.hardware import torch_settings

    if not is_pretrained(experiment.settings.model):
        return
    if factor := experiment.phases[0].default_factors.get("head"):
        print(f"The head is new, and learns {factor:.3g} times as fast. lr_factors changes that.")
    trained = sum(phase.length * phase.batch_size for phase in experiment.phases)
    with torch_settings(experiment.threads, experiment.device):
        test = experiment.tasks[0].test
        print(describe_cost(experiment.model, test, experiment.schedule, trained), flush=True)


def _print_if_too_few_examples(
    run: store.Run, samples: int | None, tolerance: float | None
) -> None:
    most = max(run.record.get("test_sizes") or [0])
    is_part = samples is not None and samples < most
    if is_part and conclude(judge(run.curves, tolerance=tolerance)) == "undecided":
        print(f"To decide it, raise eval.samples from {samples:,}, up to all {most:,}.")


def _print_result(run: store.Run, details: bool, tolerance: float | None) -> None:
    measured = run.curves, sampling_of(run.record, run.curves.tasks), run.record["diverged_at"]
    write = summarise if details else summarise_briefly
    if run.record.get("resumed_at"):
        print(f"It resumed from its checkpoint at step {run.record['resumed_at']}.")
    print(f"\n{write(*measured, tolerance)}\n")
    if guard := run.record.get("guard"):
        print(f"{describe_guard(guard, run.curves.score)}\n")
    if run.diverged:
        print("Try a lower optimizer.lr.")
    print(f"The run is in {run.folder}", flush=True)
    if not (run.folder / store.SUMMARY).exists():
        with suppress(OSError):  # A stored run may be read-only, and --details says the same.
            write_atomically(run.folder / store.SUMMARY, f"{summarise(*measured)}\n")
    if not (run.folder / store.PLOT).exists():
        _save_plot(run)
    print(f"  {', '.join(name for name in _FILES if (run.folder / name).exists())}")


def _print_next_step(run: store.Run, words: Sequence[str], branch_task: int | None) -> None:
    """If the run has a gap, give the command that looks for the cause of the deepest."""
    gaps = [
        verdict
        for verdict in judge(run.curves)
        if conclude([verdict]) in ("gap", "gap and forgetting")
        and branch_task in (None, verdict.during)
    ]
    if not gaps:
        return
    task = max(gaps, key=lambda verdict: verdict.depth).during
    flags = ["--task", str(task)] if task > 2 else []
    print(
        f"For the gap's cause: {shlex.join([PROGRAM, 'diagnose', *without_secrets(words), *flags])}"
    )


def _save_plot(run: store.Run) -> None:
    from stability_gap.reporting.plots import plot_run, save  # Matplotlib is slow to import.

    title = run.folder.name.rpartition("_")[0]
    save(plot_run(run.curves, title, run.probes), run.folder / store.PLOT)
