"""Set the noise floor beside what a trained, frozen network shows under the thesis's protocol."""

import numpy as np
import torch
from commands import THESIS_EVAL

from stability_gap.analysis.pooling import mean_and_se
from stability_gap.config.composer import compose
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import DECIMALS, VARIANTS
from stability_gap.metrics.noise import FLOORED, Sampling, measure_curves
from stability_gap.reporting.tables import Cell, Number, Table, to_markdown
from stability_gap.training.run import Job
from stability_gap.training.single_run import train

SEEDS, TASKS, STEPS, SIZE = 60, 4, 500, 10_000


def main() -> None:
    overrides = ["optimizer=rmsprop", f"eval.every={STEPS}", *THESIS_EVAL]
    experiment = Job(compose(overrides)).prepare()
    train(experiment)
    with torch.no_grad():
        guesses = experiment.engine.predict(experiment.model, [np.arange(SIZE)] * TASKS)
    right = [(g == t.test.labels).numpy() for g, t in zip(guesses, experiment.tasks, strict=True)]

    runs = []
    for seed in range(SEEDS):
        accuracy = np.full((TASKS * STEPS + 1, TASKS), np.nan)
        for task in range(TASKS):
            for step in range(task * STEPS, len(accuracy)):
                rows = experiment.schedule.images(seed, step, task)
                accuracy[step, task] = 100 * right[task][rows].mean()
        switches = tuple(range(STEPS, TASKS * STEPS, STEPS))
        runs.append(Curves(np.arange(len(accuracy)), accuracy, switches))

    table: list[list[Cell]] = []
    for variant in VARIANTS:
        measured = [measure_curves(run, [Sampling(2048, SIZE)] * TASKS, variant) for run in runs]
        for name in FLOORED:
            shown = mean_and_se([m.overall[name] for m in measured])
            floor = mean_and_se([m.floor[f"{name}_floor"] for m in measured])
            cells = Number(shown.mean, shown.se, DECIMALS[name])
            table.append([variant, name, cells, Number(floor.mean, decimals=DECIMALS[name])])
    print(f"True accuracy on the old tasks: {100 * np.mean(right[:-1]):.2f}%, {SEEDS} seeds\n")
    print(to_markdown(Table(["Variant", "Metric", "Frozen network", "Floor"], table)))


if __name__ == "__main__":
    main()
