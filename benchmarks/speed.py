"""Time the yardstick, a default run and a sweep one after another on the same cores."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from stability_gap.analysis.tables import align
from stability_gap.machine import cores, cpu_name


class Cost(NamedTuple):
    seconds: float
    gigabytes: float
    output: str


def measure(*arguments: str) -> Cost:
    """Wall time of a whole Python command, and the peak memory of its largest process."""
    print("python", *arguments, file=sys.stderr)
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if os.waitstatus_to_exitcode(status):
            sys.exit("error: that command failed.")
        output.seek(0)
        unit = 1 if sys.platform == "darwin" else 1024
        return Cost(seconds, usage.ru_maxrss * unit / 1e9, output.read())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", default="rmsprop")
    parser.add_argument("--steps", type=int, default=500, help="updates per task")
    parser.add_argument("--runs", type=int, default=2 * cores(), help="seeds in the sweep")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:

        def train(name: str, steps: int, *more: str) -> Cost:
            settings = f"optimizer={options.optimizer}", f"scenario.steps_per_task={steps}"
            folder = f"output_dir='{Path(scratch, name).as_posix()}'"
            return measure("-m", "stability_gap.train", *settings, folder, *more)

        train("warm-up", 1)  # Compiles the kernels, if no run has yet.
        script = str(Path(__file__).with_name("yardstick.py"))
        flags = f"--optimizer={options.optimizer}", f"--steps={options.steps}"
        yardstick = measure(script, *flags, f"--threads={cores()}")
        single = train("single", options.steps)
        record = json.loads(next(Path(scratch, "single").glob("*/run.json")).read_text())
        sweep = train("sweep", options.steps, f"seed=range({options.runs})", "--multirun")

    bare = float(yardstick.output.split()[-1])
    rows = [["", "seconds", "times as fast", "peak GB"]]
    for name, seconds, baseline, memory in (
        ("yardstick, whole command", yardstick.seconds, yardstick.seconds, yardstick.gigabytes),
        ("one run, whole command", single.seconds, yardstick.seconds, single.gigabytes),
        (f"sweep of {options.runs}, per run", sweep.seconds / options.runs, yardstick.seconds, 0),
        ("yardstick, without start-up", bare, bare, 0),
        ("one run, without start-up", record["wall_time_s"], bare, 0),
    ):
        peak = f"{memory:.2f}" if memory else ""
        rows.append([name, f"{seconds:.1f}", f"{baseline / seconds:.2f}", peak])
    print(f"\n{cpu_name()}, {cores()} cores, {record['hardware']['instructions']}", end=", ")
    print(f"torch {record['versions']['torch']}, {record['engine']} engine, {options.optimizer}\n")
    print(align(rows, left=[0]))


if __name__ == "__main__":
    main()
