"""The time of each probe, as a share of the same run's time without probes, on one core."""

import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from commands import THESIS_EVAL

from stability_gap.config.composer import compose
from stability_gap.reporting.tables import align
from stability_gap.training.run import Job
from stability_gap.training.single_run import train


def main() -> None:
    overrides = ["probe=all", "threads=1", "scenario.steps_per_task=100", *THESIS_EVAL]
    run = Job(compose([*overrides, *sys.argv[1:]])).prepare()
    spent = dict.fromkeys(run.probes, 0.0)

    def timed(name: str, measure: Callable[[Any], Iterator[Any]]) -> Callable[[Any], list[Any]]:
        def wrapper(context: Any) -> list[Any]:
            start = time.process_time()
            readings = list(measure(context))
            spent[name] += time.process_time() - start
            return readings

        return wrapper

    for name, probe in run.probes.items():
        vars(probe)["measure"] = timed(name, probe.measure)
    start = time.process_time()
    train(run)
    rest = time.process_time() - start - sum(spent.values())
    rows = [[name, f"{seconds:.1f}", f"{seconds / rest:.0%}"] for name, seconds in spent.items()]
    print(align([["", "seconds", "adds"], ["the run itself", f"{rest:.1f}", ""], *rows], left=[0]))


if __name__ == "__main__":
    main()
