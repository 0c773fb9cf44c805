"""The time and memory of whole commands."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

# The thesis's evaluation, which the yardsticks do too.
THESIS_EVAL = "eval.samples=2048", "eval.resample=true"


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    gigabytes: float
    output: str


def measure(*arguments: str) -> Cost:
    """Wall time of a Python command, and the peak memory of its largest process."""
    print("python", *(word.strip().partition("\n")[0] for word in arguments), file=sys.stderr)
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if os.waitstatus_to_exitcode(status):
            sys.exit("error: that command failed.")
        output.seek(0)
        unit = 1 if sys.platform == "darwin" else 1024
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return Cost(seconds, cpu_seconds, usage.ru_maxrss * unit / 1e9, output.read())


def output_dir(folder: str) -> str:
    return f"output_dir='{Path(folder).as_posix()}'"


def train(*overrides: str) -> tuple[Cost, dict[str, Any]]:
    """The cost of training into an empty folder, and the run.json of one of its runs."""
    with tempfile.TemporaryDirectory() as scratch:
        cost = measure("-m", "stability_gap.train", *overrides, output_dir(scratch))
        return cost, json.loads(next(Path(scratch).glob("*/run.json")).read_text())


def seconds_to_first_run(*overrides: str) -> float:
    """Start a sweep, and stop it as soon as one of its runs begins to train."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        arguments = "-m", "stability_gap.train", "--multirun", *overrides, output_dir(scratch)
        print("python", *arguments, file=sys.stderr)
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], start_new_session=True)
        try:
            while not any(Path(scratch).glob("*/*.json")):
                if process.poll() is not None:
                    sys.exit("error: that command failed.")
                time.sleep(0.1)
            return time.perf_counter() - start
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
                process.wait()


def script(name: str, *arguments: str) -> tuple[Cost, float]:
    """The cost of a baseline, and the seconds without start-up that it prints last."""
    cost = measure(str(Path(__file__).with_name(name)), *arguments)
    return cost, float(cost.output.split()[-1])
