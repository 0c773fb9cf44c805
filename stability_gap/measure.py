"""`stability-gap measure FILE...`: metrics and a plot for curves logged elsewhere."""

import argparse
import math
import re
import sys
from contextlib import suppress
from pathlib import Path

from stability_gap.cli.logged_runs import BREACH_STATUS, measure_logs
from stability_gap.cli.terminal import command_line, command_parser
from stability_gap.logs.assemble import FILES
from stability_gap.logs.matrices import ROWS
from stability_gap.logs.timeline import REPEATS
from stability_gap.logs.values import NANS, UNITS
from stability_gap.metrics.budget import Budget
from stability_gap.metrics.definitions import VARIANTS

EXAMPLES = """\
stability-gap measure my_log.csv --switches 500,1000
stability-gap measure my_log.csv --switches 500,1000 --score loss --format json
stability-gap measure my_log.csv --switches 500,1000 --store outputs --name mine
stability-gap measure outputs/MY_RUN --control outputs/MY_CONTROL
stability-gap measure my_log.csv --switches 500 --budget 1 --no-plot
"""


def _count(text: str) -> int:
    if not re.fullmatch(r"\d{1,12}", text.strip()):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 0 on")
    return int(text)


def _size(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"'{text}' is not a number above 0")


def _budget(text: str) -> Budget:
    """Read one number, or a number per task as in `english=0.1,2=1`."""
    parts = [part.strip().rpartition("=") for part in text.split(",")]
    with suppress(ValueError):
        if "=" not in text:
            return float(text)
        return {int(task) if task.isdecimal() else task: float(size) for task, _, size in parts}
    raise argparse.ArgumentTypeError(f"'{text}' is neither a number nor TASK=NUMBER,TASK=NUMBER")


def _switches(text: str) -> tuple[int, ...]:
    steps = tuple(map(_count, text.strip("[] ").split(","))) if text != "none" else ()
    if list(steps) != [0] * steps.count(0) + sorted(set(steps) - {0}):
        raise argparse.ArgumentTypeError("they must increase, and only 0 may be repeated")
    return steps


def _with_switches_joined(arguments: list[str]) -> list[str]:
    """Turn `--switches 0 300` into `--switches 0,300`. A file may follow that flag too."""
    joined: list[str] = []
    for word in arguments:
        is_step = re.fullmatch(r"\d{1,12},?", word) and not Path(word).exists()
        if is_step and joined[-2:-1] == ["--switches"]:
            joined[-1] = f"{joined[-1].rstrip(',')},{word}"
        else:
            joined.append(word)
    return joined


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


def _parser() -> argparse.ArgumentParser:
    description = "Measure the gap in CSV, .xlsx, .npy, JSON or TensorBoard logs, or a stored run."
    parser = command_parser("measure", description, EXAMPLES)
    parser.add_argument("paths", nargs="+", type=Path, metavar="FILE")
    add = parser.add_argument_group("reading").add_argument
    add("--switches", type=_switches, metavar="A,B", help="where task 2, 3, ... start, or 'none'")
    add("--columns", type=_names, default=(), metavar="A,B", help="the tasks; * matches any text")
    add("--step-column", metavar="NAME", help="the column of steps")
    add("--task-column", metavar="NAME", help="the column that says which task a row evaluates")
    add("--run-columns", type=_names, default=(), metavar="A,B", help="those that tell runs apart")
    add("--every", type=_count, metavar="N", help="steps between rows, in a log without steps")
    add("--offset", type=int, metavar="N", help="added to every step (default: by the layout)")
    add("--end", type=_count, metavar="STEP", help="where the last task ends")
    add("--unit", choices=UNITS, help="what accuracies are logged in")
    add("--rows", choices=ROWS, help="what the rows of an array or a task matrix are")
    add("--repeats", choices=REPEATS, help="which value of a repeated step counts")
    add("--files", choices=FILES, help="what several files are to each other")
    add("--partial", action="store_true", help="only the first tasks were logged")
    score = parser.add_argument_group("score")
    add = score.add_argument
    add("--score", metavar="NAME", help="accuracy (the default), loss, perplexity, or your own")
    add("--score-unit", metavar="UNIT", help="such as cm; it labels the values and scales nothing")
    add("--nan", choices=NANS, help="what a logged NaN means (default: diverged)")
    add = score.add_mutually_exclusive_group().add_argument
    add("--higher-is-better", action="store_const", const=True, help="for a score of your own")
    add("--lower-is-better", action="store_const", const=False, dest="higher_is_better")
    add = parser.add_argument_group("noise floor").add_argument
    add("--samples", type=_count, metavar="N", help="images drawn afresh for each evaluation")
    add("--test-size", type=_count, metavar="N", help="images that they are drawn from")
    add = parser.add_argument_group("verdict").add_argument
    add("--tolerance", type=_size, metavar="X", help="the gap that 'no gap' must rule out")
    add("--control", type=Path, metavar="FILE", help="judge the difference from this log or run")
    text = f"exit with {BREACH_STATUS} if an old task loses more. By task: english=0.1,2=1"
    add("--budget", type=_budget, metavar="X", help=text)
    add = parser.add_argument_group("output").add_argument
    add("--format", choices=("text", "json", "csv"), default="text")
    add("--variant", choices=VARIANTS, default="equations", help="of the metrics and the verdict")
    add("--details", action="store_true", help="text with all metrics, windows and variants")
    add("--plot", type=Path, metavar="FILE", help=".png, .pdf or .svg (default: NAME.gap.png)")
    add("--no-plot", action="store_true")
    add("--store", type=Path, metavar="DIR", help="keep each run there, for the aggregator")
    add("--name", help="the configuration that the stored runs are seeds of")
    add("--seed", type=_count, help="the first stored run's seed")
    return parser


def main(argv: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if argv is None else argv
    options = _parser().parse_intermixed_args(_with_switches_joined(arguments))
    with command_line():
        breaches = measure_logs(options, arguments)
    if breaches:
        sys.exit(BREACH_STATUS)


if __name__ == "__main__":
    main()
