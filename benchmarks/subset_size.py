"""How far a fixed subset of the test set moves the mean `depth` of five seeds, by its size.

Each run is trained once, and notes which test images are right at each step. Subsets are then
replayed on those notes, which are kept in outputs/subset_size. Training takes half an hour.
With --price, it times the default evaluation beside the thesis's instead.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from commands import THESIS_EVAL, train
from numpy.typing import NDArray

from stability_gap import gap_metrics
from stability_gap.config.composer import compose
from stability_gap.evaluation.schedule import EvalSchedule
from stability_gap.metrics.windows import SPAN
from stability_gap.reporting.tables import Cell, Table, to_markdown
from stability_gap.training.build import Experiment
from stability_gap.training.run import Job
from stability_gap.training.state import TrainState
from stability_gap.utils.hardware import torch_settings

CLOSED_GAP = "optimizer=soap optimizer.lr=0.0012 mitigation=[curriculum]"
RUNS = {
    "closed_gap": (f"{CLOSED_GAP} mitigation.curriculum.steps=250", range(5, 10)),
    "RMSprop": ("optimizer=rmsprop", range(5)),
}
SIZES = (1000, 2000, 3000, 4000, 5000, 6000)
DRAWS = 200
GOAL = 0.25  # Points.
NOTES = Path("outputs", "subset_size")


def note_answers(experiment: Experiment) -> NDArray[np.bool_]:
    """Train, and return [task, step, image]: whether it is right, where `depth` reads that."""
    switches, tests = experiment.bounds[1:-1], experiment.engine.tests
    right = np.zeros((len(switches), experiment.bounds[-1] + 1, len(tests[0])), bool)
    state = TrainState(experiment)
    for step in range(1, experiment.bounds[-1] + 1):
        state.update()
        picks = [np.arange(len(tests[0])) for switch in switches if step > switch - SPAN]
        with torch.no_grad():
            guesses = experiment.engine.predict(experiment.model, picks) if picks else []
        for task, guess in enumerate(guesses):
            right[task, step] = (guess == tests[task].labels).numpy()
    return right


def depths(right: NDArray[np.bool_], schedule: EvalSchedule, seeds: list[int]) -> list[float]:
    """Return the `depth` on the test images that each of these seeds would choose."""
    switches = schedule.bounds[1:-1]
    accuracy = np.full((len(seeds), right.shape[1], len(switches) + 1), np.nan)
    for task, switch in enumerate(switches):
        chosen = np.zeros((len(seeds), right.shape[2]), np.float32)
        for row, seed in zip(chosen, seeds, strict=True):
            row[schedule.images(seed, 0, task)] = 1
        steps = slice(switch - SPAN + 1, None)
        counts = chosen @ right[task, steps].T.astype(np.float32)
        accuracy[:, steps, task] = 100 * counts.astype(float) / schedule.samples[task]
    return [gap_metrics(curves, switches)["depth"] for curves in accuracy]


def replay(name: str, overrides: str, seed: int) -> dict[int | None, list[float]]:
    """Return a run's depths by size: on its own seed's subset, and then on `DRAWS` others."""
    config = compose([*overrides.split(), f"seed={seed}", "eval.resample=false"])
    experiment = Job(config).prepare(threads=1)
    if not (path := NOTES / f"{name}_{seed}.npz").exists():
        with torch_settings(threads=1):
            answers = note_answers(experiment)
        NOTES.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(path, right=answers)
    right, own = np.load(path)["right"], experiment.schedule
    seeds = [seed, *range(1000 * (seed + 1), 1000 * (seed + 1) + DRAWS)]
    found: dict[int | None, list[float]] = {}
    for size in (*SIZES, None):
        schedule = EvalSchedule(replace(own.config, samples=size), own.bounds, own.sizes)
        found[size] = depths(right, schedule, seeds if size else seeds[:1])
    return found


def print_price(rounds: int = 3) -> None:
    """Take turns between the two commands on one thread, and compare their CPU times."""
    train("scenario.steps_per_task=1")  # Compiles the kernels, if no run has yet.
    run = "optimizer=rmsprop", "threads=1"
    for _ in range(rounds):
        thesis = train(*run, *THESIS_EVAL)[0].cpu_seconds
        cost, record = train(*run)
        depth = record["metrics"]["equations"]["depth"]
        print(
            f"The default takes {cost.cpu_seconds:.1f} s, {cost.cpu_seconds / thesis:.2f} times "
            f"the thesis's {thesis:.1f} s. Its depth is {depth:.3f}.",
            flush=True,
        )


def print_errors() -> None:
    for name, (overrides, seeds) in RUNS.items():
        runs = [replay(name, overrides, seed) for seed in seeds]
        whole = np.mean([run[None] for run in runs])
        rows: list[list[Cell]] = []
        for size in SIZES:
            errors: Any = np.mean([run[size] for run in runs], axis=0) - whole
            own, others = errors[0], errors[1:]
            spread = f"{others.mean():+.2f} ± {others.std(ddof=1):.2f}"
            rows.append([str(size), f"{own:+.2f}", spread, f"{np.mean(abs(others) <= GOAL):.1%}"])
        header = ["Images", "The seeds' own subsets", "Other subsets", f"Within {GOAL}"]
        print(f"{name}: depth {whole:.2f} on the whole set\n\n{to_markdown(Table(header, rows))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--price", action="store_true")
    if parser.parse_args().price:
        print_price()
    else:
        print_errors()


if __name__ == "__main__":
    main()
