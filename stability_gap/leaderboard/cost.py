"""The CPU time of training, as a multiple of plain training's.

A machine's speed drifts, so all runs are in one process and take turns every few updates.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from stability_gap.leaderboard.storage import Cost
from stability_gap.training.build import Experiment
from stability_gap.training.run import Job
from stability_gap.training.state import TrainState
from stability_gap.utils.hardware import torch_settings
from stability_gap.utils.machine import cpu_name

TURN = 10  # Updates.
Config = Mapping[str, Any]


def measure_costs(plain: Config, others: Sequence[Config]) -> list[Cost]:
    """Train each config to its end on one thread, without evaluating or storing it."""
    experiments = [Job(config).prepare(threads=1) for config in (plain, *others)]
    updates = experiments[0].bounds[-1]
    trainings = [_train(experiment) for experiment in experiments]
    seconds = [0.0] * len(trainings)
    with torch_settings(threads=1):
        for warm_up in (plain, *others):  # The first update of its kind imports and compiles.
            next(_train(Job(warm_up).prepare(threads=1)))
        for _ in range(0, updates + 1, TURN):
            for number, training in enumerate(trainings):
                start = time.process_time()
                list(islice(training, TURN))
                seconds[number] += time.process_time() - start
    plain_ms = round(1000 * seconds[0] / updates, 2)
    return [Cost(round(own / seconds[0], 3), plain_ms, cpu_name()) for own in seconds[1:]]


def _train(experiment: Experiment) -> Iterator[None]:
    """Make an update whenever asked for one."""
    state = TrainState(experiment)
    for _ in range(experiment.bounds[-1]):
        state.update()
        yield
