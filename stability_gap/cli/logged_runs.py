"""What `stability_gap.measure` does: read logs, print their metrics, store and plot them."""

import argparse
import json
import math
import re
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from stability_gap.cli.terminal import warn
from stability_gap.errors import InputError, printable
from stability_gap.logs.assemble import LoggedRun, read_runs
from stability_gap.logs.keeping import keep
from stability_gap.logs.series import Choices
from stability_gap.metrics.arrays import checked_sampling, window_records
from stability_gap.metrics.definitions import METRICS, VARIANTS, added_last
from stability_gap.metrics.noise import Sampling, measure_curves
from stability_gap.reporting import tables
from stability_gap.reporting.summary import cautions, summarise
from stability_gap.runs.store import without_nan

# A loss is measured as 100 minus the loss, which leaves only times and differences meaningful.
_LOSS_METRICS = [name for name in METRICS if name in ("FORG", "TBP", "GD", "depth", "area")]


def measure_logs(options: argparse.Namespace, command: str) -> None:
    """Carry out the command with the parsed `options`. A stored run records `command`."""
    _check(options)
    sampling = None
    if options.samples is not None:
        sampling = checked_sampling(options.samples, options.test_size)
    choices = Choices(
        **{f.name: getattr(options, f.name) for f in fields(Choices) if f.name != "notes"}
    )
    try:
        runs = read_runs(options.paths, choices)
        if options.format == "text":
            _print_text(runs, sampling)
        else:
            _print_records(runs, sampling, options.format, options.variant)
            choices.notes.extend(line for run in runs for line in _describe(run))
    finally:  # What was decided so far can explain a refusal.
        warn(f"note: {note}" for note in dict.fromkeys(choices.notes))
    if options.store:
        warn(keep(runs, options.store, options.name, options.seed, sampling, command))
    if not options.no_plot and options.score != "loss":
        _plot(runs, options.plot)


def _check(options: argparse.Namespace) -> None:
    if options.plot and options.plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"--plot must end in .png, .pdf or .svg, unlike {options.plot}.")
    if not options.store and (options.name or options.seed is not None):
        raise InputError("--name and --seed label stored runs. Add --store DIR.")
    if options.every == 0 or abs(options.offset or 0) > 10**12:
        raise InputError("--every must be at least 1, and --offset a number of steps.")
    if options.samples is None and options.test_size is not None:
        raise InputError("--test-size needs --samples.")
    for flag in ("store", "plot", "samples", "unit"):
        if options.score == "loss" and getattr(options, flag) is not None:
            raise InputError(f"--{flag} is for accuracies, and does not go with --score loss.")


def _describe(run: LoggedRun) -> tuple[str, str]:
    """Say which columns were taken, and how they were read."""
    reading = run.reading
    steps = f"'{reading.step_column}'" if reading.step_column else "none (rows are counted)"
    return (
        f"the tasks are {', '.join(reading.columns)}",
        f"layout {reading.layout}, step column {steps}, unit {reading.unit}, "
        f"offset {reading.offset}",
    )


def _per_task(run: LoggedRun, sampling: Sampling | None) -> list[Sampling] | None:
    return None if sampling is None else [sampling] * run.curves.tasks


def _print_text(runs: Sequence[LoggedRun], sampling: Sampling | None) -> None:
    for run in runs:
        tasks, how = _describe(run)
        print(printable(f"{run.title}: {tasks}"), printable(how), sep="\n")
        if run.reading.unit == "loss":
            print(f"\n{_summarise_loss(run)}\n")
        else:
            print(f"\n{summarise(run.curves, _per_task(run, sampling))}\n")


def _summarise_loss(run: LoggedRun) -> str:
    measured = [measure_curves(run.curves, None, variant) for variant in VARIANTS]
    rows = [["metric", *VARIANTS]]
    for name in _LOSS_METRICS:
        values = [metrics.overall[name] for metrics in measured]
        rows.append([name, *(tables.UNDEFINED if math.isnan(v) else f"{v:z.4f}" for v in values)])
    never = ["{never_recovered} of {windows}".format(**metrics.counts) for metrics in measured]
    rows.append(["never recovered", *never])
    sign = "TBP is in steps. The others are in the loss's unit, and positive where it rose."
    return "\n\n".join([tables.align(rows, left=(0,)), sign, *cautions(run.curves, measured)])


def _print_records(
    runs: Sequence[LoggedRun], sampling: Sampling | None, form: str, variant: str
) -> None:
    records = []
    for run in runs:
        metrics = measure_curves(run.curves, _per_task(run, sampling), variant)
        warn(f"note: {caution}" for caution in cautions(run.curves, [metrics]))
        record: dict[str, Any] = {"run": run.title} if len(runs) > 1 else {}
        is_loss = run.reading.unit == "loss"
        if is_loss:
            record |= {name: metrics.overall[name] for name in _LOSS_METRICS} | metrics.counts
        else:
            record |= metrics.overall | metrics.counts | metrics.floor
        switches = tuple(switch // run.reading.step_scale for switch in run.curves.switches)
        record |= {"variant": variant, "switches": switches}
        if form == "json" and not is_loss:
            record["by_window"] = window_records(metrics)
        records.append(added_last(record) | asdict(run.reading))
    if form == "json":
        print(json.dumps(without_nan(records if len(records) > 1 else records[0]), indent=1))
    else:
        print(tables.to_csv(records), end="")


def _plot(runs: Sequence[LoggedRun], wanted: Path | None) -> None:
    from stability_gap.reporting.plots import plot_run, save  # Matplotlib is slow to import.

    for number, run in enumerate(runs, 1):
        stem = re.sub(r"[^\w.-]+", "_", run.label)[:60].strip(".-") or "log"
        path = wanted or Path(f"{stem}.gap.png")
        if len(runs) > 1:
            path = path.with_name(f"{number}_{path.name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        save(plot_run(run.curves, printable(run.label)[:90]), path)
        warn([f"The plot is in {path}"])
