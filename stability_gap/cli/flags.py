"""The flags that the commands on stored runs share."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stability_gap.analysis.filters import (
    Tasks,
    checked_tasks,
    metric_key,
    parse_filter,
    parse_values,
)
from stability_gap.cli.terminal import command_parser
from stability_gap.errors import InputError
from stability_gap.metrics.definitions import DIRECTION, METRICS, VARIANTS, checked_metrics


def runs_parser(
    command: str, description: str, examples: str, comparing: bool = False
) -> argparse.ArgumentParser:
    parser = command_parser(command, description, examples)
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="searched for runs at any depth")
    add("--variant", choices=VARIANTS, default="equations", help="which definition of the metrics")
    add("--where", action="append", default=[], metavar="KEY=A,B", help="keep only these runs")
    add("--task", metavar="A,B", help="measure only these tasks, counted from 1")
    add("--metrics", metavar="A,B", help=f"'all', or some of {', '.join(METRICS)}")
    if comparing:
        text = "compare every configuration with this one, and not with each other"
        add("--baseline", action="append", default=[], metavar="KEY=VALUE", help=text)
    return parser


def add_best_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--best", action="store_true", help="keep each optimizer's best setting")
    text = "what --best ranks by (default: ACC). A gap wins only if the accuracy clears the bar"
    parser.add_argument("--by", type=metric_key, choices=DIRECTION, help=text)


def best_metric(options: argparse.Namespace) -> str | None:
    return options.by or ("ACC" if options.best else None)


def add_layout_flags(parser: argparse.ArgumentParser) -> None:
    text = "the table's columns in order: settings, metrics, n and more, each with any heading"
    parser.add_argument("--columns", metavar="A,B=HEADING", help=text)
    parser.add_argument(
        "--name",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "SETTINGS"),
        help="name the configuration with these settings, such as 'optimizer=sgd method=replay'",
    )


def chosen_columns(options: argparse.Namespace) -> dict[str, str | None] | None:
    """Read `--columns a,b=Heading`. A comma within brackets is part of a heading."""
    if options.columns is None:
        return None
    if options.metrics:
        raise InputError("--columns lists the metrics too. Leave out --metrics.")
    comma_outside_brackets = r",(?![^(\[]*[)\]])"
    parts = [part.partition("=") for part in re.split(comma_outside_brackets, options.columns)]
    columns = {key.strip(): heading.strip() if equals else None for key, equals, heading in parts}
    if len(columns) < len(parts):
        raise InputError("--columns names a column twice.")
    return columns


def chosen_names(options: argparse.Namespace) -> dict[str, dict[str, list[Any]]]:
    """Read each `--name NAME 'key=value key=value'`."""
    names = {
        name: filters(re.split(r"\s+(?=[^\s=]+=)", text.strip())) for name, text in options.name
    }
    if len(names) < len(options.name):
        raise InputError("--name gives a name twice. List its values once, as in key=a,b.")
    return names


def metric_names(text: str | None) -> list[str] | None:
    if text is None:
        return None
    names = list(METRICS) if text == "all" else [name.strip() for name in text.split(",")]
    return checked_metrics(map(metric_key, names))


def task_numbers(text: str | None) -> Tasks:
    return None if text is None else checked_tasks(parse_values(text))


def filters(texts: Sequence[str]) -> dict[str, list[Any]]:
    where = dict(map(parse_filter, texts))
    if len(where) < len(texts):
        raise InputError("A filter names a key twice. List its values once, as in key=a,b.")
    return where
