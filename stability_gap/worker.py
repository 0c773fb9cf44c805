"""What a launcher's worker does with one run of a sweep."""

import os
import threading
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from stability_gap.job import Job, describe
from stability_gap.runs.store import Busy


@dataclass(frozen=True)
class Outcome:
    error: str | None = None
    busy: bool = False  # Another sweep is making this run.


@cache
def _exit_with(parent: int) -> None:
    """joblib's workers outlive a killed sweep, and would hold on to its runs and cores."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def work(config: dict[str, Any], *, base: Path, threads: int, wait: bool, sweep: int) -> Outcome:
    """Make one run. A failure is returned, not raised, so that it stops no other run."""
    if os.getppid() == sweep:
        _exit_with(sweep)
    try:
        job = Job(config, base)
        if not job.finished():
            job.run(job.prepare(threads), lambda step: None, wait)
    except Busy:
        return Outcome(busy=True)
    except Exception as error:
        return Outcome(error=describe(error))
    return Outcome()
