"""Estimate before it starts how long a run of a costly model will take."""

import time

import numpy as np
from torch import nn

from stability_gap.data.batches import Source
from stability_gap.evaluation.schedule import EvalSchedule
from stability_gap.metrics.scores import ACCURACY
from stability_gap.models.inspection import examples_per_pass
from stability_gap.utils.isolation import eval_mode, isolated

PASSES_PER_UPDATE = 3  # A backward pass costs about two forward passes.
_TIMED_EXAMPLES = 8
_FEW_EXAMPLES = 500


def describe_cost(model: nn.Module, test: Source, schedule: EvalSchedule, trained: int) -> str:
    """Time one small pass, and scale it to all evaluations and to `trained` training examples.

    A run with a frozen backbone is quicker than this says.
    """
    rows = np.arange(min(len(test), examples_per_pass(model, test, _TIMED_EXAMPLES)))
    with isolated(model), eval_mode(model):
        for _ in range(2):  # The first pass also prepares the kernels.
            began = time.perf_counter()
            float(test.objective.evaluate(model, test.fetch(rows, None))[0])
    seconds_per_pass = (time.perf_counter() - began) / len(rows)
    tasks = (task for step in schedule.rows for task in schedule.tasks_at(step))
    evaluated = sum(schedule.samples[task] for task in tasks)
    passes = evaluated + PASSES_PER_UPDATE * trained
    text = (
        f"It may take about {max(passes * seconds_per_pass / 60, 1):,.0f} min here, "
        f"{evaluated / passes:.0%} of that to evaluate. eval.samples, scenario.steps_per_task and "
        "scenario.order set the cost."
    )
    fewest = min(schedule.samples)
    if test.objective.score == ACCURACY and fewest < _FEW_EXAMPLES:
        text += f"\nOne test example is {100 / fewest:.1f} points, so a small gap stays undecided."
    return text
