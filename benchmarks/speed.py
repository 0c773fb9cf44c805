"""Time our runs and their baselines one after another on the same cores."""

import argparse
import statistics
import tempfile

from commands import measure, script, train

from stability_gap.reporting.tables import align
from stability_gap.utils.machine import cores, cpu_name

# The training command, ended as its first update returns.
FIRST_UPDATE = """
import os, sys
from stability_gap import train
from stability_gap.training import run as job
run = job.Job.run
job.Job.run = lambda self, made, _, wait: run(self, made, lambda step: step and os._exit(0), wait)
train.main(sys.argv[1:])
"""


def _row(name: str, seconds: float, baseline: float, memory: float = 0) -> list[str]:
    return [name, f"{seconds:.1f}", f"{baseline / seconds:.2f}", f"{memory:.2f}" if memory else ""]


def _start_up(optimizer: str) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        pairs = [
            (
                measure("-c", "import os, torch; os._exit(0)").seconds,
                measure("-c", FIRST_UPDATE, optimizer, f"output_dir='{scratch}'").seconds,
            )
            for _ in range(5)
        ]
    torch, ours = map(statistics.median, zip(*pairs, strict=True))
    return f"To the first update: {ours:.2f} s. Importing torch: {torch:.2f} s. Medians of 5."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", default="rmsprop")
    parser.add_argument("--steps", type=int, default=500, help="updates per task")
    parser.add_argument("--short", type=int, default=25, help="the same, beside Avalanche")
    parser.add_argument("--runs", type=int, default=2 * cores(), help="seeds in the sweep")
    parser.add_argument("--rounds", type=int, default=3, help="of the yardstick and one run")
    options = parser.parse_args()
    ours, theirs = f"optimizer={options.optimizer}", f"--optimizer={options.optimizer}"
    steps = f"scenario.steps_per_task={options.steps}"

    train(ours, "scenario.steps_per_task=1")  # Compiles the kernels, if no run has yet.
    # Machines drift, so the two take turns, and the round with the median ratio is shown.
    baseline = "yardstick.py", theirs, f"--steps={options.steps}", f"--threads={cores()}"
    rounds = [(*script(*baseline), *train(ours, steps)) for _ in range(options.rounds)]
    rounds.sort(key=lambda costs: costs[0].seconds / costs[2].seconds)
    yardstick, bare, single, record = rounds[(len(rounds) - 1) // 2]
    ratios = ", ".join(f"{slow.seconds / fast.seconds:.2f}" for slow, _, fast, _ in rounds)
    sweep, _ = train(ours, steps, f"seed=range({options.runs})", "--multirun")
    avalanche, its_bare = script("in_avalanche.py", theirs, f"--steps={options.short}")
    short, brief = train(ours, f"scenario.steps_per_task={options.short}", "eval.resample=false")
    start_up = _start_up(ours)
    limits, _ = script(
        "limits.py", options.optimizer, str(options.steps), str(record["wall_time_s"])
    )

    rows = [
        ["", "seconds", "times as fast", "peak GB"],
        _row("yardstick, whole command", yardstick.seconds, yardstick.seconds, yardstick.gigabytes),
        _row("one run, whole command", single.seconds, yardstick.seconds, single.gigabytes),
        _row(f"sweep of {options.runs}, per run", sweep.seconds / options.runs, yardstick.seconds),
        _row("yardstick, without start-up", bare, bare),
        _row("one run, without start-up", record["wall_time_s"], bare),
        _row(
            "short: Avalanche, whole command",
            avalanche.seconds,
            avalanche.seconds,
            avalanche.gigabytes,
        ),
        _row("short: ours, whole command", short.seconds, avalanche.seconds, short.gigabytes),
        _row("short: Avalanche, without start-up", its_bare, its_bare),
        _row("short: ours, without start-up", brief["wall_time_s"], its_bare),
    ]
    print(f"\n{cpu_name()}, {cores()} cores, {record['hardware']['instructions']}", end=", ")
    print(f"torch {record['versions']['torch']}, {record['engine']} engine, {options.optimizer}\n")
    print(f"{align(rows, left=[0])}\n\nOne run against the yardstick, in each round: {ratios}.")
    print(f"{start_up}\n{limits.output}", end="")


if __name__ == "__main__":
    main()
