"""Tune entries, train each one's chosen trial on the result's seeds, and time it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stability_gap.cli.terminal import warn
from stability_gap.config.composer import Composer, SweepEntry, compose
from stability_gap.config.identity import folder_name
from stability_gap.config.overrides import typed
from stability_gap.leaderboard import rule
from stability_gap.leaderboard.admission import has_other_readout, planned_trials
from stability_gap.leaderboard.cost import measure_costs
from stability_gap.leaderboard.plan import PLAIN, Entry, key_of
from stability_gap.leaderboard.standings import choose, plain_trials
from stability_gap.leaderboard.storage import Board, Trial
from stability_gap.metrics.definitions import VARIANTS
from stability_gap.runs.corrections import latest_correction
from stability_gap.runs.store import Run
from stability_gap.sweeps.sweep import Sweep
from stability_gap.training.run import Job

# What a trial keeps of its run's record, to tell later whether the code or the data has changed.
_ORIGIN = ("code_sha256", "data_sha256", "tasks_sha256", "init_weights_sha256", "versions")


@dataclass(frozen=True)
class Campaign:
    """The training of a board's entries. Each step skips what is already stored.

    The runs of the tuning trials go to `scratch`.
    """

    board: Board
    scratch: Path
    workers: int | None = None
    config_dir: Path | None = None

    def run_plan(self, scenario: str) -> None:
        entries = self.board.plan.own_entries(scenario)
        for entry in entries:
            if entry.name == PLAIN:
                self._tune(entry)
        self.run(entries, plain_trials(self.board, scenario))

    def run(self, entries: Sequence[Entry], plain: Sequence[Trial]) -> None:
        """Complete some entries of one scenario, where the `plain` trials set the bar."""
        chosen = {}
        for number, entry in enumerate(entries, 1):
            print(f"{number} of {len(entries)}: {entry}", flush=True)
            best = choose(self.board, self._tune(entry), plain).trial
            chosen[entry] = best
            overrides = self.board.plan.result(entry, best.overrides)
            self._sweep(overrides, self.board.folder(entry) / best.id)
        timed = self.board.costs()
        untimed: dict[str, dict[Entry, Trial]] = {}  # By the optimizer.
        for entry, trial in chosen.items():
            if trial.id not in timed:
                untimed.setdefault(entry.optimizer, {})[entry] = trial
        for trials in untimed.values():
            self._measure_costs(trials)

    def _tune(self, entry: Entry) -> list[Trial]:
        if self.is_tuned(entry):
            return self.board.trials(entry)
        planned = planned_trials(self.board.plan, entry, self.config_dir)
        runs = self._sweep(self.board.plan.tuning(entry), self.scratch)
        by_name = {_trial_name(run.config): run for run in runs}
        trials = [_trial(entry, trial, by_name[_trial_name(trial.config)]) for trial in planned]
        self.board.write_trials(entry, trials)
        return trials

    def is_tuned(self, entry: Entry) -> bool:
        """Say whether the stored trials are the planned ones, from today's code and data."""
        stored = self.board.trials(entry)
        planned = planned_trials(self.board.plan, entry, self.config_dir)
        if [trial.run for trial in stored] != [_trial_name(trial.config) for trial in planned]:
            return False
        return not any(
            Job(wanted.config).origin.change_since(trial.origin, self.board.tuned_at(entry))
            for trial, wanted in zip(stored, planned, strict=True)
        )

    def _sweep(self, overrides: Sequence[str], folder: Path) -> list[Run]:
        where = [f"output_dir={typed(str(folder))}", "threads=1"]
        if self.workers:
            where.append(f"hydra.launcher.n_jobs={self.workers}")
        sweep = Sweep(Composer([*overrides, *where], True, self.config_dir))
        if sweep.pending:
            sweep.launch()
        for failed, failure in sweep.failures.items():
            warn((failure.traceback or "").splitlines())
            raise ChildProcessError(f"{' '.join(failed.overrides)} failed: {failure.message}")
        return list(sweep.finished_runs().values())

    def _measure_costs(self, chosen: dict[Entry, Trial]) -> None:
        """Time trials of one scenario and optimizer, beside that optimizer alone."""
        entry, trial = next(iter(chosen.items()))
        print(f"Timing {entry.optimizer} on {entry.scenario}", flush=True)
        protocol = self.board.plan.protocol(entry.scenario)
        bare = [word for word in trial.overrides if key_of(word) in ("optimizer", "optimizer.lr")]
        plain = compose([*protocol, *bare], self.config_dir)
        others = [compose([*protocol, *own.overrides], self.config_dir) for own in chosen.values()]
        ids = [own.id for own in chosen.values()]
        self.board.add_costs(dict(zip(ids, measure_costs(plain, others), strict=True)))


def _trial_name(config: dict[str, Any]) -> str:
    return f"{folder_name(config)} revision {latest_correction(config)[0]}"


def _trial(entry: Entry, planned: SweepEntry, run: Run) -> Trial:
    keys = set(map(key_of, entry.sweep))
    overrides = tuple(word for word in planned.overrides if key_of(word) in keys)
    scores = {variant: rule.scores_of(run, variant) for variant in VARIANTS}
    origin = {key: value for key, value in run.record.items() if key in _ORIGIN}
    return Trial(_trial_name(run.config), overrides, has_other_readout(run.config), scores, origin)
