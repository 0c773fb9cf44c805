"""`stability-gap plot DIR...`: figures and a LaTeX table for a paper."""

import argparse
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stability_gap.analysis.collect import Problem, collect_diagnoses, note
from stability_gap.analysis.filters import metric_key
from stability_gap.cli import flags
from stability_gap.cli.terminal import command_line, warn
from stability_gap.errors import InputError, suggest
from stability_gap.metrics.definitions import METRICS
from stability_gap.reporting.figures.diagnosis import plot_diagnosis
from stability_gap.reporting.figures.frame import Drawing, framed
from stability_gap.reporting.figures.heatmap import draw_heatmap
from stability_gap.reporting.figures.mean_curves import (
    choose_series,
    draw_curves,
    draw_probe,
    draw_switch,
)
from stability_gap.reporting.figures.selection import CannotDraw, Selection, select
from stability_gap.reporting.figures.tradeoff import draw_tradeoff
from stability_gap.reporting.plots import COLUMN_WIDTH, PAGE_WIDTH, rendered
from stability_gap.reporting.summary_table import render_tables, short_columns
from stability_gap.utils.files import write_outputs

EXAMPLES = """\
stability-gap plot outputs
stability-gap plot outputs --kind switch --steps 50 --name SGD optimizer=sgd --out paper
stability-gap plot outputs --kind heatmap --x optimizer.lr --y optimizer.momentum --metric ACC
stability-gap plot outputs --best --width page --columns configuration,ACC=Accuracy,depth
"""
KINDS = ("curves", "switch", "tradeoff", "heatmap", "probes", "diagnosis", "table")
FILE_FORMATS = ("pdf", "svg", "png")
_WIDTHS = {"column": COLUMN_WIDTH, "page": PAGE_WIDTH}
_LEAST_INCHES = 1.5
_MOST_INCHES = 20
_LONGEST_NAME = 60  # Of a probe's file, in characters.


def _parser() -> argparse.ArgumentParser:
    description = "Write figures and a LaTeX table of stored runs, sized for a paper."
    parser = flags.runs_parser("plot", description, EXAMPLES)
    flags.add_best_flags(parser)
    flags.add_layout_flags(parser)

    add = parser.add_argument_group("files").add_argument
    add("--out", type=Path, default=Path("figures"), metavar="DIR", help="default: figures")
    text = f"some of {', '.join(KINDS)} (default: all that the runs allow)"
    add("--kind", type=_some_of(KINDS), action="extend", metavar="A,B", help=text)
    text = f"some of {', '.join(FILE_FORMATS)} (default: pdf,svg)"
    add("--format", type=_some_of(FILE_FORMATS), default="pdf,svg", metavar="A,B", help=text)
    text = f"or column ({COLUMN_WIDTH}, the default), or page ({PAGE_WIDTH:g})"
    add("--width", type=_inches, default="column", metavar="INCHES", help=text)
    add("--height", type=_inches, metavar="INCHES", help="without the legend")

    add = parser.add_argument_group("switch").add_argument
    add("--new-task", type=int, metavar="N", help="align at its start (default: the next task)")
    add("--steps", type=int, metavar="N", help="the updates to show after the switch")
    add("--absolute", action="store_true", help="draw the score, and not its change")

    add = parser.add_argument_group("tradeoff and heatmap").add_argument
    text = "on the vertical axis, and in the cells (default: depth)"
    add("--metric", type=metric_key, choices=METRICS, metavar="METRIC", help=text)
    text = "on the horizontal axis (default: ACC)"
    add("--against", type=metric_key, choices=METRICS, default="ACC", metavar="METRIC", help=text)
    add("--x", type=_comma_list, default=(), metavar="KEY", help="the settings of the columns")
    add("--y", type=_comma_list, default=(), metavar="KEY", help="the settings of the rows")

    text = "draw the series with these words in their name (default: the first of each quantity)"
    parser.add_argument_group("probes").add_argument("--probe", metavar="WORDS", help=text)
    return parser


def _comma_list(text: str) -> tuple[str, ...]:
    return tuple(word.strip() for word in text.split(","))


def _some_of(choices: Sequence[str]) -> Callable[[str], tuple[str, ...]]:
    def read(text: str) -> tuple[str, ...]:
        for word in _comma_list(text):
            if word not in choices:
                raise argparse.ArgumentTypeError(f"'{word}' is unknown. {suggest(word, choices)}")
        return _comma_list(text)

    return read


def _inches(text: str) -> float:
    if text in _WIDTHS:
        return _WIDTHS[text]
    if not (text.replace(".", "", 1).isdecimal() and _LEAST_INCHES <= float(text) <= _MOST_INCHES):
        raise argparse.ArgumentTypeError(
            f"'{text}' is not a number of inches from {_LEAST_INCHES} to {_MOST_INCHES}"
        )
    return float(text)


def _plan_figures(
    options: argparse.Namespace, runs: Selection
) -> dict[str, Callable[[Axes], Drawing]]:
    """Return how to draw each wanted figure, by the name of its files. `--task` is in that name."""
    kinds = options.kind or KINDS
    plan: dict[str, Callable[[Axes], Drawing]] = {}
    for task in runs.summary.tasks or [1]:
        suffix = f"_task{task}" if runs.summary.tasks else ""
        if "curves" in kinds:
            plan[f"curves{suffix}"] = partial(draw_curves, selection=runs, task=task)
        if "switch" in kinds:
            plan[f"switch{suffix}"] = partial(
                draw_switch,
                selection=runs,
                task=task,
                new_task=options.new_task,
                steps=options.steps,
                relative=not options.absolute,
            )
    if "tradeoff" in kinds:
        plan["tradeoff"] = partial(
            draw_tradeoff, selection=runs, metric=options.metric or "depth", against=options.against
        )
    if "heatmap" in kinds:
        plan["heatmap"] = partial(
            draw_heatmap, selection=runs, metric=options.metric, x=options.x, y=options.y
        )
    if "probes" in kinds:
        series = choose_series(runs, options.probe)
        if options.kind and not series:
            raise InputError("Cannot draw probes. These runs have none.")
        for name in series:
            stem = "_".join(re.findall(r"\w+", f"probe {name.lower()}"))[:_LONGEST_NAME]
            stem += f"_{len(plan)}" if stem in plan else ""
            plan[stem] = partial(draw_probe, selection=runs, name=name)
    return plan


def _draw_figures(
    options: argparse.Namespace, runs: Selection
) -> tuple[dict[str, Figure], list[Problem]]:
    """Draw the figures. One that the runs do not allow is skipped, unless `--kind` asks for it."""
    figures = {}
    notes: list[Problem] = []
    for name, draw in _plan_figures(options, runs).items():
        try:
            axes, own_notes = framed(draw, width=options.width, height=options.height)
        except CannotDraw as reason:
            if options.kind:
                raise InputError(f"Cannot draw {name}. {reason}") from reason
            notes.append(note(f"{name} is not drawn. {reason}"))
            old = (options.out / f"{name}.{form}" for form in FILE_FORMATS)
            notes += [note(f"{path} is left from earlier") for path in old if path.exists()]
        else:
            figures[name] = axes.figure.figure
            notes += own_notes
    if "diagnosis" in (options.kind or KINDS):
        records, unreadable = collect_diagnoses(options.folders)
        if options.kind and not records:
            cause = "Cannot draw a diagnosis. These folders hold none."
            raise InputError("\n".join([cause, *map(str, unreadable)]))
        notes += unreadable
        for number, (folder, record) in enumerate(records.items(), 1):
            name = "diagnosis" if len(records) == 1 else f"diagnosis_{number}_{folder.name}"
            figures[name] = plot_diagnosis(record)
    return figures, notes


def main(argv: list[str] | None = None) -> None:
    options = _parser().parse_intermixed_args(argv)
    with command_line():
        columns = flags.chosen_columns(options)
        names = flags.chosen_names(options)
        metrics = flags.metric_names(options.metrics)
        tasks = flags.task_numbers(options.task)
        where = flags.filters(options.where)
        best = flags.best_metric(options)
        runs = select(options.folders, options.variant, where, best, tasks, names)
        figures, notes = _draw_figures(options, runs)
        files: dict[Path, str | bytes] = {
            options.out / f"{name}.{form}": rendered(figure, form)
            for name, figure in figures.items()
            for form in options.format
        }
        if "table" in (options.kind or KINDS):
            shown = columns or short_columns(runs.summary, metrics)
            table, table_notes = render_tables(runs.summary, "latex", shown, names)
            files[options.out / "table.tex"] = table
            notes += table_notes
        write_outputs(files)
        for path in files:
            print(path)
        warn(dict.fromkeys(runs.summary.problems + notes))


if __name__ == "__main__":
    main()
