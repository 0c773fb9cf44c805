"""Time both engines on the last evaluation of a run, at the weights that the run starts from.

Takes the overrides of `stability-gap train`. Prints the seconds of the reference engine and ours.
"""

import statistics
import sys
import time

import torch

from stability_gap.cli.terminal import command_line
from stability_gap.config.composer import compose
from stability_gap.errors import InputError
from stability_gap.evaluation.reference import ReferenceEngine
from stability_gap.training.run import Job
from stability_gap.training.single_run import _keep_freed_memory
from stability_gap.utils.hardware import use_threads

LEAST_SECONDS = 4  # The engines take turns for at least this long.


@torch.no_grad()
def main() -> None:
    run = Job(compose(sys.argv[1:])).prepare()
    use_threads(run.threads)
    _keep_freed_memory()
    model, last = run.model.eval(), run.bounds[-1]
    picks = [run.schedule.images(0, last, task) for task in run.schedule.tasks_at(last)]
    engines = ReferenceEngine(run.engine.tests), run.engine
    for engine in engines:  # Moves the pixels, and has oneDNN generate its code.
        engine.predict(model, [pick[:128] for pick in picks])
    times: dict[ReferenceEngine, list[float]] = {engine: [] for engine in engines}
    while sum(map(sum, times.values())) < LEAST_SECONDS:
        for engine in engines:
            start = time.perf_counter()
            engine.predict(model, picks)
            times[engine].append(time.perf_counter() - start)
    if run.fallback:
        raise InputError(f"This run does not use the tuned engine, as {run.fallback}.")
    print(*map(statistics.median, times.values()))


if __name__ == "__main__":
    with command_line():
        main()
