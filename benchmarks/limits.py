"""Time both engines on the whole test set, and a run against the machine's arithmetic.

Takes an optimizer, the steps per task, and the seconds that such a run took without start-up.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from stability_gap.config.composer import compose
from stability_gap.data.examples import as_inputs
from stability_gap.evaluation.reference import ReferenceEngine
from stability_gap.training.run import Job
from stability_gap.training.single_run import train
from stability_gap.utils.machine import cores

SAMPLES, BATCH = 2048, 128


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    optimizer, steps, taken = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
    overrides = f"optimizer={optimizer}", f"scenario.steps_per_task={steps}", f"eval.every={steps}"
    run = Job(compose(overrides)).prepare()
    every = max(1, steps // 20)
    dense, needed = np.zeros(2), np.zeros(2)  # Operations of evaluation and of training.

    @torch.no_grad()
    def count(step: int) -> None:
        for task in (
            range(step // steps + 1) if step % every == every // 2 and step < 4 * steps else ()
        ):
            values = as_inputs(run.tasks[task].test.take(torch.arange(200)))
            for number, layer in enumerate(run.model.children()):
                if isinstance(layer, torch.nn.Linear):
                    # Training makes the output, the weights' gradient, and the inputs' gradient.
                    images = every * np.array([SAMPLES, BATCH * (2 if number == 1 else 3)])
                    dense[:] += 2 * layer.weight.numel() * images
                    needed[:] += (
                        2 * layer.weight.numel() * images * float((values != 0).double().mean())
                    )
                values = layer(values)

    train(run, count)
    torch.set_num_threads(1)
    picks, reference = [np.arange(10_000)] * 4, ReferenceEngine(run.engine.tests)
    with torch.no_grad():
        pairs = [
            [seconds(partial(e.predict, run.model, picks)) for e in (reference, run.engine)]
            for _ in range(8)
        ]
    slow, fast = map(statistics.median, zip(*pairs[1:], strict=True))
    print(f"Four whole test sets on one core: reference {1e3 * slow:.0f} ms", end=", ")
    print(f"{run.engine.name} {1e3 * fast:.0f} ms, {slow / fast:.2f} times as fast.")

    torch.set_num_threads(cores())
    square = torch.rand(2048, 2048)
    peak = 2 * 2048**3 / min(seconds(lambda: square @ square) for _ in range(12))
    least = (needed[0] / 4 + needed[1]) / peak  # A register holds four times as many bytes.
    print(
        f"Best float32 matrix product: {peak / 1e9:.0f} GFLOP/s. At that rate, the run's", end=" "
    )
    print(f"{dense.sum() / 1e12:.1f} dense TFLOP take {dense.sum() / peak:.1f} s.")
    print(
        f"Without zeros they are {needed.sum() / 1e12:.1f}, and with evaluation in 8 bits take",
        end=" ",
    )
    print(f"{least:.1f} s. The run takes that times {taken / least:.2f}")


if __name__ == "__main__":
    main()
