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
    """Train and store the job's run. If another process is at it, wait for that one."""
    phases = experiment.phases
    seconds_between_lines = 0.1 if sys.stderr.isatty() else 5
    with tqdm(
        total=phases[-1].stop, unit="step", disable=not show, mininterval=seconds_between_lines
    ) as bar:

        def progress(step: int) -> None:
            started = sum(phase.start < step for phase in phases)
            bar.set_description(f"Task {started}/{len(phases)}", refresh=False)
            bar.update(step - bar.n)

        try:
            return job.run(experiment, progress, wait=False)
        except Busy:
            bar.write("Another process is making this run. Waiting for it.", file=sys.stderr)
            return job.run(experiment, progress)
