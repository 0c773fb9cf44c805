"""Time our runs and their baselines one after another on the same cores, beside the targets."""

import argparse
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from commands import script, train
from numpy._core._multiarray_umath import __cpu_features__
from speed_round import Round, Timing

from stability_gap.data.published import fashion_mnist
from stability_gap.errors import InputError
from stability_gap.reporting.tables import align
from stability_gap.utils.machine import cores, cpu_name

VNNI, AVX2, AVX512 = COLUMNS = "AVX-512 with VNNI", "AVX2 only", "AVX-512 without VNNI"
MOST_GIGABYTES, MOST_SECONDS = 1.5, 20  # Of one run; until a sweep's first run.


class Row(NamedTuple):
    label: str
    against: str = ""
    targets: tuple[float, ...] = ()  # As times as fast, for each of `COLUMNS`.


ROWS = {  # By their methods of `Round`.
    "yardstick": Row("yardstick"),
    "default": Row("one run", "yardstick", (5.5, 4.5, 3.5)),
    "sweep": Row("sweep, per run", "yardstick", (7, 5, 4)),
    "normalise": Row("normalise=true", "yardstick", (4, 3.5, 2.5)),
    "fashion": Row("data=fashion_mnist", "yardstick", (3, 2.5, 2)),
    "cnn": Row("evaluation of cnn", "reference engine", (4, 3.5, 3)),
    "resnet18": Row("evaluation of resnet18", "reference engine", (4, 1.8, 1.5)),
    "rare": Row("eval.every=500", "plain loop, as rare", (1, 1, 1)),
    "plain": Row("accelerate=false", "yardstick", (1, 1, 1)),
    "start": Row("first run of 2,000"),
}
NOTES = f"""\
Runs are whole commands, and evaluate as the yardstick does: on 2,048 images drawn afresh.
A round has one yardstick, on raw MNIST, for all rows that name it: its dense arithmetic does not
depend on the pixels' values.
Evaluation is of 4 × 2,048 images on one core, at the weights of a short run with batches of 32.
One run may take {MOST_GIGABYTES} GB, and a sweep {MOST_SECONDS} s until its first run."""


def cpu_column() -> str | None:
    if __cpu_features__.get("AVX512F"):
        return VNNI if __cpu_features__["AVX512VNNI"] else AVX512
    return AVX2 if __cpu_features__.get("AVX2") else None


def table(rounds: Sequence[dict[str, Timing]]) -> str:
    """Show each figure's median, and the largest peak memory. Ratios are taken within rounds."""
    column, notes = cpu_column(), set[str]()
    lines = [
        ["", "against", "its seconds", "seconds", "times as fast", "target", "rounds", "peak GB"]
    ]
    for name in rounds[0]:
        row, timings = ROWS[name], [timings[name] for timings in rounds]
        ratios = [t.baseline / t.seconds for t in timings if t.baseline]
        lines.append(
            [
                row.label,
                row.against,
                _median([t.baseline for t in timings]),
                _median([t.seconds for t in timings]),
                _median(ratios),
                f"{row.targets[COLUMNS.index(column)]:g}" if column and row.targets else "",
                " ".join(f"{value:.2f}" for value in ratios or [t.seconds for t in timings]),
                _median([max(t.gigabytes or 0 for t in timings)]),
            ]
        )
        notes |= {f"{row.label} fell back, as {t.fallback}." for t in timings if t.fallback}
    return "\n".join([align(lines, left=[0, 1]), *sorted(notes)])


def _median(values: Sequence[float | None]) -> str:
    known = [value for value in values if value]
    return f"{statistics.median(known):.2f}" if known else ""


def _has_fashion_mnist() -> bool:
    try:
        fashion_mnist(download=False)
    except InputError:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", default="rmsprop")
    parser.add_argument("--steps", type=int, default=500, help="updates per task")
    parser.add_argument("--plain-steps", type=int, help="fewer, for accelerate=false alone")
    parser.add_argument("--runs", type=int, default=2 * cores(), help="seeds in the sweep")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--limits", action="store_true", help="add the arithmetic limit")
    options = parser.parse_args()
    if options.limits and "default" not in options.rows:
        parser.error("--limits needs the row 'default'")
    if "fashion" in options.rows and not _has_fashion_mnist():
        print("Fashion-MNIST is not at hand. Any run with data=fashion_mnist fetches it.")
        options.rows.remove("fashion")

    # Compiles the kernels, if no run has yet.
    _, record = train(f"optimizer={options.optimizer}", "scenario.steps_per_task=1")
    machine = f"{cpu_name()}, {cores()} cores, column: {cpu_column() or 'none'}"
    print(f"{machine}, torch {record['versions']['torch']}, {options.optimizer}", flush=True)
    rounds, plain_steps = [], options.plain_steps or options.steps
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(1, options.rounds + 1):
            this = Round(options.optimizer, options.steps, plain_steps, options.runs, Path(scratch))
            rounds.append({name: getattr(this, name)() for name in options.rows})
            print(f"\nRound {number}\n{table(rounds[-1:])}", flush=True)
    print(f"\nMedians, on {machine}\n{table(rounds)}\n\n{NOTES}")
    if plain_steps != options.steps:
        print(
            f"accelerate=false and its yardstick had {plain_steps} steps: more of it is start-up."
        )
    bare = {name: _median([t[name].bare_seconds for t in rounds]) for name in options.rows}
    for name in sorted(bare.keys() & {"yardstick", "default"}):
        print(f"Without start-up, {ROWS[name].label}: {bare[name]} s.", flush=True)
    if options.limits:
        limits, _ = script("limits.py", options.optimizer, str(options.steps), bare["default"])
        print(limits.output, end="")


if __name__ == "__main__":
    main()
