"""Time the training command up to its first update, beside the import of torch."""

import statistics
import sys
import tempfile

from commands import measure, output_dir, train

# The training command, ended as its first update returns.
FIRST_UPDATE = """
import os, sys
from stability_gap import train
from stability_gap.training import run as job
run = job.Job.run
job.Job.run = lambda self, made, _, wait: run(self, made, lambda step: step and os._exit(0), wait)
train.main(sys.argv[1:])
"""


def main() -> None:
    train("scenario.steps_per_task=1")  # Compiles the kernels, if no run has yet.
    with tempfile.TemporaryDirectory() as scratch:
        overrides = "optimizer=rmsprop", *sys.argv[1:], output_dir(scratch)
        pairs = [
            (
                measure("-c", "import os, torch; os._exit(0)").seconds,
                measure("-c", FIRST_UPDATE, *overrides).seconds,
            )
            for _ in range(5)
        ]
    torch, ours = map(statistics.median, zip(*pairs, strict=True))
    print(f"To the first update: {ours:.2f} s. Importing torch: {torch:.2f} s. Medians of 5.")


if __name__ == "__main__":
    main()
