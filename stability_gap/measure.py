"""`python -m stability_gap.measure FILE...`: metrics and a plot for curves logged elsewhere."""

import argparse
import json
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from stability_gap.cli.terminal import command_line, warn
from stability_gap.errors import InputError, printable
from stability_gap.logs.assemble import FILES, LoggedRun, read_runs
from stability_gap.logs.keeping import keep
from stability_gap.logs.series import Choices
from stability_gap.logs.values import REPEATS, UNITS
from stability_gap.metrics.arrays import checked_sampling, window_records
from stability_gap.metrics.definitions import VARIANTS
from stability_gap.metrics.noise import Sampling, measure_curves
from stability_gap.reporting import tables
from stability_gap.reporting.summary import cautions, summarise
from stability_gap.runs.store import without_nan


def _count(text: str) -> int:
    if not re.fullmatch(r"\d{1,12}", text.strip()):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 0 on")
    return int(text)


def _switches(text: str) -> tuple[int, ...]:
    steps = tuple(map(_count, text.strip("[] ").split(","))) if text != "none" else ()
    if list(steps) != sorted(set(steps)) or 0 in steps:
        raise argparse.ArgumentTypeError("they must increase, and the first task's 0 is left out")
    return steps


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m stability_gap.measure",
        description="Measure the stability gap in CSV, .xlsx, .npy or TensorBoard logs.",
        allow_abbrev=False,
    )
    parser.add_argument("paths", nargs="+", type=Path, metavar="FILE")
    add = parser.add_argument_group("reading").add_argument
    add("--switches", type=_switches, metavar="A,B", help="where task 2, 3, ... start, or 'none'")
    add("--columns", type=_names, default=(), metavar="A,B", help="the tasks; * matches any text")
    add("--step-column", metavar="NAME")
    add("--every", type=_count, metavar="N", help="steps between rows, in a log without steps")
    add("--offset", type=int, default=0, metavar="N", help="added to every logged step")
    add("--end", type=_count, metavar="STEP", help="where the last task ends")
    add("--unit", choices=UNITS)
    add("--repeats", choices=REPEATS, help="which value of a repeated step counts")
    add("--files", choices=FILES, help="what files with one curve each are")
    add("--partial", action="store_true", help="only the first tasks were logged")
    add = parser.add_argument_group("noise floor").add_argument
    add("--samples", type=_count, metavar="N", help="images drawn afresh for each evaluation")
    add("--test-size", type=_count, metavar="N", help="images that they are drawn from")
    add = parser.add_argument_group("output").add_argument
    add("--format", choices=("text", "json", "csv"), default="text")
    add("--variant", choices=VARIANTS, default="thesis", help="for JSON and CSV; text has both")
    add("--plot", type=Path, metavar="FILE", help=".png, .pdf or .svg (default: NAME.gap.png)")
    add("--no-plot", action="store_true")
    add("--store", type=Path, metavar="DIR", help="keep each run there, for the aggregator")
    add("--name", help="the configuration that the stored runs are seeds of")
    add("--seed", type=_count, help="the first stored run's seed")
    return parser


def _sampling(options: argparse.Namespace) -> Sampling | None:
    if options.samples is None and options.test_size is not None:
        raise InputError("--test-size needs --samples.")
    return None if options.samples is None else checked_sampling(options.samples, options.test_size)


def _check(options: argparse.Namespace) -> None:
    if options.plot and options.plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"--plot must end in .png, .pdf or .svg, unlike {options.plot}.")
    if not options.store and (options.name or options.seed is not None):
        raise InputError("--name and --seed label stored runs. Add --store DIR.")
    if options.every == 0 or abs(options.offset) > 10**12:
        raise InputError("--every must be at least 1, and --offset a number of steps.")


def _print(runs: Sequence[LoggedRun], sampling: Sampling | None, form: str, variant: str) -> None:
    records: list[dict[str, Any]] = []
    for run in runs:
        each = None if sampling is None else [sampling] * run.curves.tasks
        if form == "text":
            print(printable(f"{run.title}: the tasks are {', '.join(run.tasks)}"))
            print(f"\n{summarise(run.curves, each)}\n")
            continue
        metrics = measure_curves(run.curves, each, variant)
        warn(f"note: {caution}" for caution in cautions(run.curves, [metrics]))
        record: dict[str, Any] = metrics.overall | metrics.counts | metrics.floor
        record |= {"variant": variant, "switches": run.curves.switches}
        if len(runs) > 1:
            record = {"run": run.title} | record
        records.append(record | ({"by_window": window_records(metrics)} if form == "json" else {}))
    if form == "json":
        print(json.dumps(without_nan(records if len(records) > 1 else records[0]), indent=1))
    elif form == "csv":
        print(tables.to_csv(records), end="")


def _plot(runs: Sequence[LoggedRun], wanted: Path | None) -> None:
    from stability_gap.reporting.plots import (
        plot_run,
        save,  # Matplotlib is slow to import.
    )

    for number, run in enumerate(runs, 1):
        stem = re.sub(r"[^\w.-]+", "_", run.label)[:60].strip(".-") or "log"
        path = wanted or Path(f"{stem}.gap.png")
        if len(runs) > 1:
            path = path.with_name(f"{number}_{path.name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        save(plot_run(run.curves, printable(run.label)[:90]), path)
        warn([f"The plot is in {path}"])


def main(argv: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if argv is None else argv
    options = _parser().parse_intermixed_args(arguments)
    with command_line():
        _check(options)
        sampling = _sampling(options)
        flags = {f.name: getattr(options, f.name) for f in fields(Choices) if f.name != "notes"}
        choices = Choices(**flags)
        runs = read_runs(options.paths, choices)
        _print(runs, sampling, options.format, options.variant)
        if options.format != "text":
            choices.notes.extend(f"the tasks are {', '.join(run.tasks)}" for run in runs)
        warn(f"note: {note}" for note in dict.fromkeys(choices.notes))
        if options.store:
            command = shlex.join(["python", "-m", "stability_gap.measure", *arguments])
            folders = keep(runs, options.store, options.name, options.seed, sampling, command)
            warn(f"The run is in {folder}" for folder in folders)
        if not options.no_plot:
            _plot(runs, options.plot)


if __name__ == "__main__":
    main()
