"""The flags that the commands on stored runs share."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stability_gap.analysis.filters import Tasks, checked_tasks, parse_filter, parse_values
from stability_gap.cli.parser import command_parser
from stability_gap.errors import InputError
from stability_gap.metrics.definitions import LEVELS, METRICS, VARIANTS, checked_metrics


def runs_parser(
    command: str, description: str, examples: str, comparing: bool = False
) -> argparse.ArgumentParser:
    parser = command_parser(command, description, examples)
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="searched for runs at any depth")
    add("--variant", choices=VARIANTS, default="thesis", help="which definition of the metrics")
    add("--where", action="append", default=[], metavar="KEY=A,B", help="keep only these runs")
    add("--task", metavar="A,B", help="measure only these tasks, counted from 1")
    add("--metrics", metavar="A,B", help=f"'all', or some of {', '.join(METRICS)}")
    if comparing:
        text = "compare every configuration with this one, and not with each other"
        add("--baseline", action="append", default=[], metavar="KEY=VALUE", help=text)
    return parser


def metric_key(name: str) -> str:
    """Accept a metric under its heading in a loss's table too, such as `final` for ACC."""
    return {shown: key for key, shown in LEVELS.items()}.get(name, name)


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
