"""Time a short run, and the same in Avalanche."""

import argparse

from commands import script, train

from stability_gap.reporting.tables import align


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", default="rmsprop")
    parser.add_argument("--steps", type=int, default=25, help="updates per task")
    options = parser.parse_args()
    name, steps = options.optimizer, options.steps

    train("scenario.steps_per_task=1")  # Compiles the kernels, if no run has yet.
    theirs, their_bare = script("in_avalanche.py", f"--optimizer={name}", f"--steps={steps}")
    given = f"optimizer={name}", f"scenario.steps_per_task={steps}"
    ours, record = train(*given, "eval.samples=2048", "eval.resample=false")
    seconds = {
        "whole command": (theirs.seconds, ours.seconds),
        "without start-up": (their_bare, record["wall_time_s"]),
    }
    rows = [["", "Avalanche", "ours", "times as fast"]]
    rows += [[row, f"{a:.1f} s", f"{b:.1f} s", f"{a / b:.2f}"] for row, (a, b) in seconds.items()]
    rows.append(["peak memory", f"{theirs.gigabytes:.2f} GB", f"{ours.gigabytes:.2f} GB", ""])
    print(f"\n{align(rows, left=[0])}")


if __name__ == "__main__":
    main()
