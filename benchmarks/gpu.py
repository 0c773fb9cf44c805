"""Time a stack of seeds against the yardstick's plain loop on the same device, without start-up."""

import argparse
import time

import torch
import yardstick
from commands import THESIS_EVAL

from stability_gap.cli.terminal import command_line
from stability_gap.config.composer import compose
from stability_gap.training.run import Job
from stability_gap.training.stacking.stacked_run import train_stack


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--optimizer", default="rmsprop")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=500, help="updates per task")
    options = parser.parse_args()

    def stacked(steps: int) -> float:
        given = [f"device={options.device}", f"optimizer={options.optimizer}", *THESIS_EVAL]
        config = compose([*given, f"scenario.steps_per_task={steps}"])
        runs = [Job(config | {"seed": seed}).prepare() for seed in range(options.seeds)]
        start = time.perf_counter()
        train_stack(runs)
        return time.perf_counter() - start

    def plain(steps: int) -> float:
        start = time.perf_counter()
        with torch.device(options.device):
            yardstick.run(options.optimizer, [400, 400], steps)
        return time.perf_counter() - start

    with command_line():
        _, ours = stacked(min(5, options.steps)), stacked(options.steps) / options.seeds
        data = {s: [t.to(options.device) for t in yardstick.rotated(s)] for s in ("train", "t10k")}
        vars(yardstick)["rotated"] = data.__getitem__
        _, theirs = plain(min(5, options.steps)), plain(options.steps)
    print(
        f"Per run: plain {theirs:.2f} s, stacked {ours:.2f} s, {theirs / ours:.1f} times as fast."
    )


if __name__ == "__main__":
    main()
