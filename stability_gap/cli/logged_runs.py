"""What `stability-gap measure` does: read logs, print their metrics, store and plot them."""

import argparse
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from stability_gap.analysis.conditions import with_direction
from stability_gap.cli.terminal import warn
from stability_gap.errors import InputError, printable, suggest
from stability_gap.logs.assemble import LoggedRun, read_control, read_runs
from stability_gap.logs.keeping import keep
from stability_gap.logs.series import Choices, Layout, Unsettled, about
from stability_gap.metrics.arrays import checked_sampling, window_records
from stability_gap.metrics.budget import Breach, find_breaches
from stability_gap.metrics.controls import control_values
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.noise import Sampling, measure_curves
from stability_gap.metrics.scores import ACCURACY, SCORES, Score
from stability_gap.reporting import tables
from stability_gap.reporting.brief import summarise_briefly
from stability_gap.reporting.summary import cautions, summarise
from stability_gap.reporting.verdicts import verdict_records
from stability_gap.runs import store
from stability_gap.runs.measuring import control_curves, sampling_of
from stability_gap.utils.files import check_outputs, write_outputs

BREACH_STATUS = 3  # 1 is a failure of the system, and 2 is bad input.


@dataclass(frozen=True)
class _Measured:
    """A logged run, with what the flags add to it."""

    run: LoggedRun
    sampling: list[Sampling] | None
    control: Curves | None
    breaches: list[Breach]


def measure_logs(options: argparse.Namespace, arguments: Sequence[str]) -> list[Breach]:
    """Carry out the command, whose `arguments` were parsed into `options`. Return any breaches."""
    _check(options)
    sampling = None
    if options.samples is not None:
        sampling = checked_sampling(options.samples, options.test_size)
    names = (f.name for f in fields(Choices) if f.name not in ("score", "notes"))
    choices = Choices(score=_score(options), **{name: getattr(options, name) for name in names})
    try:
        runs = read_runs(options.paths, choices)
        measured = [_measured(run, sampling, choices, options) for run in runs]
        plots = {} if options.no_plot else _plot_paths(measured, options.plot)
        check_outputs(plots)
        if options.format == "text":
            _print_text(measured, options)
        else:
            _print_records(measured, options)
            choices.notes.extend(line for run in runs for line in _describe(run))
    except Unsettled as error:
        commands = (["stability-gap", "measure", *arguments, *flags] for flags in error.readings)
        lines = [str(error), *(f"  {shlex.join(command)}" for command in commands)]
        raise InputError("\n".join(map(printable, lines))) from None
    finally:  # What was decided so far can explain a refusal.
        warn(f"note: {note}" for note in dict.fromkeys(choices.notes))
    if options.store:
        command = shlex.join(["python", "-m", "stability_gap.measure", *arguments])
        folders = keep(runs, options.store, options.name, options.seed, sampling, command)
        warn(f"The run is in {folder}" for folder in folders)
    if plots:
        _plot(plots)
    warn(f"breach: {one.run.title}: {breach}" for one in measured for breach in one.breaches)
    return [breach for one in measured for breach in one.breaches]


def _measured(
    run: LoggedRun, sampling: Sampling | None, choices: Choices, options: argparse.Namespace
) -> _Measured:
    curves = run.curves
    if sampling is not None and curves.score != ACCURACY:
        raise InputError("--samples is for accuracies, whose noise follows from their values.")
    stored = _stored(run)
    per_task = None
    if stored:
        run = replace(run, curves=replace(curves, plan=stored.curves.plan))
        per_task = sampling_of(stored.record, curves.tasks)
    if sampling is not None:
        per_task = [sampling] * curves.tasks
    control = None if options.control is None else _control(run, options.control, choices)
    breaches = []
    if options.budget is not None:
        with about(run.title):
            breaches = find_breaches(curves, options.budget, run.diverged_at)
    return _Measured(run, per_task, control, breaches)


def _stored(run: LoggedRun) -> store.Run | None:
    """Return the finished run whose whole curves.csv this is, if it is one."""
    if run.reading.layout != Layout.OURS or run.path.name != store.CURVES:
        return None
    with suppress(store.UnreadableRun):
        stored = store.read_run(run.path.parent)
        return stored if stored.curves.bounds == run.curves.bounds else None
    return None


def _control(run: LoggedRun, path: Path, choices: Choices) -> Curves:
    """Read the control of `run`. A log needs only the old tasks' columns, under the same names."""
    with about("--control"):
        if path.resolve() in (run.path.resolve(), run.path.resolve().parent):
            raise InputError("a run cannot be its own control.")
        folder = path.parent if path.name == store.CURVES else path
        if (folder / store.RECORD).exists():
            control = store.read_run(folder)
            stored = _stored(run)
            curves = control_curves(stored, control) if stored else control.curves
            diverged = control.diverged
        else:
            logged = read_control(path, run, choices)
            curves = logged.curves
            diverged = logged.diverged_at is not None
        if diverged:
            raise InputError("it has diverged.")
        control_values(run.curves, curves)  # It refuses before anything is printed.
    return curves


def _check(options: argparse.Namespace) -> None:
    if options.plot and options.plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"--plot must end in .png, .pdf or .svg, not {options.plot}.")
    if not options.store and (options.name or options.seed is not None):
        raise InputError("--name and --seed label stored runs. Add --store DIR.")
    if options.every == 0 or abs(options.offset or 0) > 10**12:
        raise InputError("--every must be at least 1, and --offset a number of steps.")
    if (options.tolerance or options.control) and options.format == "csv":
        raise InputError("--tolerance and --control are for the verdicts, which CSV does not have.")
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


def _print_text(measured: Sequence[_Measured], options: argparse.Namespace) -> None:
    summary = summarise if options.details else summarise_briefly
    for one in measured:
        run = one.run
        tasks, how = _describe(run)
        print(printable(f"{run.title}: {tasks}"), printable(how), sep="\n")
        facts = (run.curves, one.sampling, run.diverged_at)
        print(f"\n{summary(*facts, options.tolerance, options.variant, one.control)}\n")
    if not options.details:
        print("--details prints all metrics, and those of each switch.")


def _print_records(measured: Sequence[_Measured], options: argparse.Namespace) -> None:
    variant = options.variant
    records = []
    for one in measured:
        run = one.run
        metrics = measure_curves(run.curves, one.sampling, variant)
        warn(f"note: {caution}" for caution in cautions(run.curves, metrics, run.diverged_at))
        record: dict[str, Any] = {"run": run.title} if len(measured) > 1 else {}
        record |= metrics.record
        record["variant"] = variant
        record["switches"] = tuple(step // run.reading.step_scale for step in run.curves.switches)
        record["task_names"] = run.curves.names
        if options.format == "json":
            record["by_window"] = window_records(metrics)
            record["verdicts"] = verdict_records(
                run.curves, variant, run.diverged_at, options.tolerance, one.control
            )
            if options.budget is not None:
                record["breaches"] = [breach.record() for breach in one.breaches]
        record |= asdict(run.reading)
        record["score"] = run.curves.score.name
        record["higher_is_better"] = run.curves.score.higher_is_better
        record["score_unit"] = run.curves.score.unit
        record["diverged_at"] = run.diverged_at
        records.append(record)
    if options.format == "json":
        print(tables.to_json(records if len(records) > 1 else records[0]), end="")
    else:
        print(tables.to_csv(records), end="")


def _plot_paths(measured: Sequence[_Measured], wanted: Path | None) -> dict[Path, _Measured]:
    """Return the runs by the file of their plot. Several runs' files are numbered."""
    plots = {}
    for number, one in enumerate(measured, 1):
        stem = re.sub(r"[^\w.-]+", "_", one.run.label)[:60].strip(".-") or "log"
        path = wanted or Path(f"{stem}.gap.png")
        if len(measured) > 1:
            path = path.with_name(f"{number}_{path.name}")
        plots[path] = one
    return plots


def _plot(plots: Mapping[Path, _Measured]) -> None:
    from stability_gap.reporting.plots import plot_run, rendered  # Matplotlib is slow to import.

    images = {}
    for path, one in plots.items():
        figure = plot_run(one.run.curves, printable(one.run.label)[:90], control=one.control)
        images[path] = rendered(figure, path.suffix[1:].lower())
    write_outputs(images)
    warn(f"The plot is in {path}" for path in plots)
