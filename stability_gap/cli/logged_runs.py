"""What `stability-gap measure` does: read logs, print their metrics, store and plot them."""

import argparse
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from stability_gap.analysis.conditions import with_direction
from stability_gap.cli.terminal import warn
from stability_gap.errors import InputError, printable, suggest
from stability_gap.logs.assemble import LoggedRun, read_runs
from stability_gap.logs.keeping import keep
from stability_gap.logs.series import Choices, Unsettled
from stability_gap.metrics.arrays import checked_sampling, window_records
from stability_gap.metrics.noise import Sampling, measure_curves
from stability_gap.metrics.scores import ACCURACY, SCORES, Score
from stability_gap.reporting import tables
from stability_gap.reporting.brief import summarise_briefly
from stability_gap.reporting.summary import cautions, summarise
from stability_gap.reporting.verdicts import verdict_records
from stability_gap.runs.store import without_nan
from stability_gap.utils.files import check_outputs, write_outputs


def measure_logs(options: argparse.Namespace, arguments: Sequence[str]) -> None:
    """Carry out the command, whose `arguments` were parsed into `options`."""
    _check(options)
    sampling = None
    if options.samples is not None:
        sampling = checked_sampling(options.samples, options.test_size)
    names = (f.name for f in fields(Choices) if f.name not in ("score", "notes"))
    choices = Choices(score=_score(options), **{name: getattr(options, name) for name in names})
    try:
        runs = read_runs(options.paths, choices)
        if sampling is not None and runs[0].curves.score != ACCURACY:
            raise InputError("--samples is for accuracies, whose noise follows from their values.")
        plots = {} if options.no_plot else _plot_paths(runs, options.plot)
        check_outputs(plots)
        if options.format == "text":
            _print_text(runs, sampling, options)
        else:
            _print_records(runs, sampling, options)
            choices.notes.extend(line for run in runs for line in _describe(run))
    except Unsettled as error:
        commands = (["stability-gap", "measure", *arguments, *flags] for flags in error.readings)
        lines = [str(error), *(f"  {shlex.join(command)}" for command in commands)]
        raise InputError("\n".join(map(printable, lines))) from None
    finally:  # What was decided so far can explain a refusal.
        warn(f"note: {note}" for note in dict.fromkeys(choices.notes))
    if options.store:
        command = shlex.join(["python", "-m", "stability_gap.measure", *arguments])
        warn(keep(runs, options.store, options.name, options.seed, sampling, command))
    if plots:
        _plot(plots)


def _check(options: argparse.Namespace) -> None:
    if options.plot and options.plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"--plot must end in .png, .pdf or .svg, not {options.plot}.")
    if not options.store and (options.name or options.seed is not None):
        raise InputError("--name and --seed label stored runs. Add --store DIR.")
    if options.every == 0 or abs(options.offset or 0) > 10**12:
        raise InputError("--every must be at least 1, and --offset a number of steps.")
    if options.tolerance is not None and options.format == "csv":
        raise InputError("--tolerance is for the verdicts, which only text and JSON have.")
    if options.samples is None and options.test_size is not None:
        raise InputError("--test-size needs --samples.")


def _score(options: argparse.Namespace) -> Score | None:
    """Return the score that the flags describe, or None if they name none."""
    name = options.score
    higher = options.higher_is_better
    unit = options.score_unit
    if name is None:
        if higher is not None or unit is not None:
            raise InputError("A direction or a --score-unit needs the score's name. Add --score.")
        return None
    known = SCORES.get(name.lower())
    if known is None:
        if higher is None:
            raise InputError(
                f"The direction of --score {name} is unknown. {suggest(name, SCORES)} For a score "
                "of your own, add --higher-is-better or --lower-is-better."
            )
        return Score(name, higher_is_better=higher, unit=unit or "")
    if higher not in (None, known.higher_is_better):
        raise InputError(
            f"--score {name} is known: {with_direction(known)}. Leave out the direction, or give "
            "your score another name."
        )
    if known == ACCURACY and unit not in (None, ACCURACY.unit):
        raise InputError("Accuracies are measured in %. Say what the log has with --unit.")
    return known if unit is None else replace(known, unit=unit)


def _describe(run: LoggedRun) -> tuple[str, str]:
    """Say which columns were taken, and how they were read."""
    reading = run.reading
    score = run.curves.score
    what = f"unit {reading.unit}" if score == ACCURACY else f"score {with_direction(score)}"
    steps = f"'{reading.step_column}'" if reading.step_column else "none (rows are counted)"
    return (
        f"the tasks are {', '.join(reading.columns)}",
        f"layout {reading.layout}, step column {steps}, {what}, offset {reading.offset}",
    )


def _divergence(run: LoggedRun) -> str:
    return (
        f"DIVERGED at step {run.diverged_at}: these numbers leave out any value that was not "
        "finite, and so can understate the damage."
    )


def _per_task(run: LoggedRun, sampling: Sampling | None) -> list[Sampling] | None:
    return None if sampling is None else [sampling] * run.curves.tasks


def _print_text(
    runs: Sequence[LoggedRun], sampling: Sampling | None, options: argparse.Namespace
) -> None:
    details = options.details
    summary = summarise if details else summarise_briefly
    for run in runs:
        tasks, how = _describe(run)
        print(printable(f"{run.title}: {tasks}"), printable(how), sep="\n")
        if run.diverged_at is not None and details:  # The brief summary opens with it.
            print(_divergence(run))
        text = summary(
            run.curves,
            _per_task(run, sampling),
            run.diverged_at,
            tolerance=options.tolerance,
            variant=options.variant,
        )
        print(f"\n{text}\n")
    if not details:
        print("--details prints all metrics, and those of each switch.")


def _print_records(
    runs: Sequence[LoggedRun], sampling: Sampling | None, options: argparse.Namespace
) -> None:
    variant = options.variant
    records = []
    for run in runs:
        metrics = measure_curves(run.curves, _per_task(run, sampling), variant)
        warn(f"note: {caution}" for caution in cautions(run.curves, metrics))
        if run.diverged_at is not None:
            warn([f"{run.title}: {_divergence(run)}"])
        record: dict[str, Any] = {"run": run.title} if len(runs) > 1 else {}
        record |= metrics.record
        record["variant"] = variant
        record["switches"] = tuple(step // run.reading.step_scale for step in run.curves.switches)
        record["task_names"] = run.curves.names
        if options.format == "json":
            record["by_window"] = window_records(metrics)
            record["verdicts"] = verdict_records(
                run.curves, variant, run.diverged_at, options.tolerance
            )
        record |= asdict(run.reading)
        record["score"] = run.curves.score.name
        record["higher_is_better"] = run.curves.score.higher_is_better
        record["score_unit"] = run.curves.score.unit
        record["diverged_at"] = run.diverged_at
        records.append(record)
    if options.format == "json":
        print(json.dumps(without_nan(records if len(records) > 1 else records[0]), indent=1))
    else:
        print(tables.to_csv(records), end="")


def _plot_paths(runs: Sequence[LoggedRun], wanted: Path | None) -> dict[Path, LoggedRun]:
    """Return the runs by the file of their plot. Several runs' files are numbered."""
    plots = {}
    for number, run in enumerate(runs, 1):
        stem = re.sub(r"[^\w.-]+", "_", run.label)[:60].strip(".-") or "log"
        path = wanted or Path(f"{stem}.gap.png")
        if len(runs) > 1:
            path = path.with_name(f"{number}_{path.name}")
        plots[path] = run
    return plots


def _plot(plots: Mapping[Path, LoggedRun]) -> None:
    from stability_gap.reporting.plots import plot_run, rendered  # Matplotlib is slow to import.

    images = {}
    for path, run in plots.items():
        figure = plot_run(run.curves, printable(run.label)[:90])
        images[path] = rendered(figure, path.suffix[1:].lower())
    write_outputs(images)
    warn(f"The plot is in {path}" for path in plots)
