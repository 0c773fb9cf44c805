"""Hand a sweep's unfinished runs to a launcher, until each has finished or failed."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from stability_gap.runs.writer import RunWriter
from stability_gap.sweeps.clusters import LauncherStopped
from stability_gap.sweeps.worker import Outcome, work
from stability_gap.training.run import Job
from stability_gap.utils.machine import cores, free_memory

WORKER_MEMORY = 1_500_000_000


@dataclass(frozen=True, eq=False)
class Entry:
    """One run of a sweep: the overrides that ask for it, and the config that they give."""

    overrides: tuple[str, ...]
    config: dict[str, Any]


# Applies a function to the config of each entry, on a number of workers.
Launch = Callable[[Callable[[dict[str, Any]], Outcome], Sequence[Entry], int], list[Outcome]]


def _stacks(jobs: dict[Entry, Job]) -> dict[Entry, list[Entry]]:
    """The entries to launch, each with the up to `stack` that it makes, itself first."""
    alike: dict[str, list[Entry]] = {}
    for entry in jobs:
        alike.setdefault(repr(entry.config | {"seed": None}), []).append(entry)
    return {
        entries[start]: entries[start : start + jobs[entries[0]].settings.stack]
        for entries in alike.values()
        for start in range(0, len(entries), jobs[entries[0]].settings.stack)
    }


def _receive(jobs: Sequence[Job], outcome: Outcome) -> None:
    """Store what a cluster has sent, where it does not share our folder."""
    for job in jobs:
        if (files := outcome.files.get(job.folder.name)) and not job.finished():
            with RunWriter(job.folder, job.config) as writer:
                writer.begin()
                writer.write_files(files)


def complete(
    jobs: dict[Entry, Job], launch: Launch, workers: int | None, reserved: int | None
) -> dict[Entry, str]:
    """Launch until each job has finished or failed, and return the failures."""
    stacks, base = _stacks(jobs), Path.cwd()
    if workers is None:
        asked = max(job.settings.threads or 1 for job in jobs.values())
        workers = max(1, min(cores() // asked, free_memory() // WORKER_MEMORY))
    threads = reserved or max(1, cores() // min(workers, len(stacks)))
    seeds = {
        str(base / jobs[first].folder): [other.config["seed"] for other in others]
        for first, (_, *others) in stacks.items()
        if others
    }
    process = None if reserved else os.getpid()
    task = partial(work, base=base, threads=threads, sweep=process, seeds=seeds)
    outcomes = _launch_all(jobs, stacks, partial(_launch, launch, task, workers), workers)
    for first, outcome in outcomes.items():
        _receive([jobs[entry] for entry in stacks[first]], outcome)
    for reason in sorted({outcome.unstacked or "" for outcome in outcomes.values()} - {""}):
        print(f"Seeds trained one by one: {reason}.")
    return {
        entry: outcome.error
        for first, outcome in outcomes.items()
        for entry in stacks[first]
        if outcome.error and not jobs[entry].finished()
    }


def _launch(
    launch: Launch, task: Callable[..., Outcome], workers: int, batch: list[Entry], wait: bool
) -> list[Outcome]:
    try:
        return launch(partial(task, wait=wait), batch, workers)
    except LauncherStopped as error:
        advice = "If its job is still queued it goes on; the same command makes what is missing"
        return [Outcome(error=f"the launcher stopped waiting ({error}). {advice}")] * len(batch)


def _launch_all(
    jobs: dict[Entry, Job],
    stacks: dict[Entry, list[Entry]],
    launch: Callable[[list[Entry], bool], list[Outcome]],
    workers: int,
) -> dict[Entry, Outcome]:
    outcomes: dict[Entry, Outcome] = {}
    batches = [(list(stacks), False)]
    while batches:
        batch, wait = batches.pop()
        try:
            outcomes |= zip(batch, launch(batch, wait), strict=True)
        except BrokenExecutor:
            # A dying worker takes the whole pool down. Trying the runs that were under way one by
            # one finds out which of them killed it.
            left = [e for e in batch if not all(jobs[part].finished() for part in stacks[e])]
            if len(batch) == 1:
                killed = Outcome(error="its process was killed, perhaps for lack of memory")
                outcomes |= dict.fromkeys(left, killed)
                continue
            suspects = [entry for entry in left if jobs[entry].folder.exists()] or left[:workers]
            rest = [entry for entry in left if entry not in suspects]
            batches += [(rest, wait)] * bool(rest) + [([entry], wait) for entry in suspects]
            continue
        if busy := [entry for entry in batch if outcomes[entry].busy]:
            batches.insert(0, (busy, True))
    return outcomes
