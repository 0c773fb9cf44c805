"""Run a job under a progress bar."""

import sys
from typing import TYPE_CHECKING

from tqdm import tqdm

from stability_gap.runs import store
from stability_gap.runs.writer import Busy
from stability_gap.training.run import Job

if TYPE_CHECKING:
    from stability_gap.training.build import Experiment


def run_with_progress(job: Job, experiment: "Experiment", show: bool = True) -> store.Run:
    phases = experiment.phases

    def work(step: int) -> int:
        """Batches and evaluations grow with the tasks seen, so the bar counts work, not steps."""
        return sum((p.task + 1) * min(max(step - p.start, 0), p.length) for p in phases)

    with tqdm(
        total=work(phases[-1].stop),
        disable=not show,
        smoothing=0,
        mininterval=0.1 if sys.stderr.isatty() else 5,
        bar_format="{l_bar}{bar}| [{elapsed} gone, {remaining} left]",
    ) as bar:

        def progress(step: int) -> None:
            seen = sum(phase.start < step for phase in phases)
            bar.set_description_str(f"task {seen}/{len(phases)}, step {step}", refresh=False)
            bar.update(work(step) - bar.n)

        try:
            return job.run(experiment, progress, wait=False)
        except Busy:
            bar.write("Another process is making this run. Waiting for it.", file=sys.stderr)
            return job.run(experiment, progress)
