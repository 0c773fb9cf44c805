"""Launch again what a killed worker or another sweep has held up."""

from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from functools import partial

from stability_gap.config.composer import SweepEntry
from stability_gap.sweeps.launchers import Launcher, LauncherStopped
from stability_gap.sweeps.worker import Failure, Outcome
from stability_gap.training.run import Job

Stacks = dict[SweepEntry, list[SweepEntry]]  # Each entry to launch, with all that it makes.
_KILLED = Failure("its process was killed, perhaps for lack of memory")


def launch_all(
    launcher: Launcher, task: Callable[..., Outcome], jobs: dict[SweepEntry, Job], stacks: Stacks
) -> dict[SweepEntry, Outcome]:
    """Return an outcome for each stack that may not have finished."""
    outcomes: dict[SweepEntry, Outcome] = {}
    batches = [(list(stacks), False)]  # With whether its workers wait for another sweep's locks.
    while batches:
        batch, wait = batches.pop()
        try:
            outcomes |= zip(batch, launcher.launch(partial(task, wait=wait), batch), strict=True)
        except LauncherStopped as error:
            advice = "If its job is still queued it goes on; the same command makes what is missing"
            stopped = Failure(f"the launcher stopped waiting ({error}). {advice}")
            outcomes |= dict.fromkeys(batch, Outcome(stopped))
        except BrokenExecutor:
            # A dying worker takes the whole pool down. Trying the runs that were under way one by
            # one finds out which of them killed it.
            left = [e for e in batch if not all(jobs[part].finished() for part in stacks[e])]
            if len(batch) == 1:
                outcomes |= dict.fromkeys(left, Outcome(_KILLED))
                continue
            suspects = [e for e in left if jobs[e].folder.exists()] or left[: launcher.workers]
            if rest := [entry for entry in left if entry not in suspects]:
                batches.append((rest, wait))
            batches += [([entry], wait) for entry in suspects]
        else:
            if busy := [entry for entry in batch if outcomes[entry].busy]:
                batches.insert(0, (busy, True))
    return outcomes
