"""Tune entries, train each one's chosen trial on the result's seeds, and time it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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
        planned = self._planned(entry)
        trials = self._still_valid(entry, planned)
        runs = self._sweep(
            self.board.plan.tuning(entry),
            self.scratch,
            only=lambda trial: _trial_name(trial.config) not in trials,
        )
        for run in runs:
            name = _trial_name(run.config)
            trials[name] = _trial(entry, planned[name], run)
        self.board.write_trials(entry, [trials[name] for name in planned])
        return self.board.trials(entry)

    def is_tuned(self, entry: Entry) -> bool:
        """Say whether the stored trials are the planned ones, from today's code and data."""
        planned = self._planned(entry)
        stored = [trial.run for trial in self.board.trials(entry)]
        return stored == list(planned) == list(self._still_valid(entry, planned))

    def _planned(self, entry: Entry) -> dict[str, SweepEntry]:
        trials = planned_trials(self.board.plan, entry, self.config_dir)
        return {_trial_name(trial.config): trial for trial in trials}

    def _still_valid(self, entry: Entry, planned: dict[str, SweepEntry]) -> dict[str, Trial]:
        """Return the stored trials that are planned, and are from today's code and data."""
        _, stored = self.board.stored_tuning(entry)
        return {
            trial.run: replace(trial, overrides=_own_overrides(entry, planned[trial.run]))
            for trial in stored
            if trial.run in planned
            and not Job(planned[trial.run].config).origin.change_since(
                trial.origin, self.board.tuned_at(entry)
            )
        }

    def _sweep(
        self,
        overrides: Sequence[str],
        folder: Path,
        only: Callable[[SweepEntry], bool] | None = None,
    ) -> list[Run]:
        where = [f"output_dir={typed(str(folder))}", "threads=1"]
        if self.workers:
            where.append(f"hydra.launcher.n_jobs={self.workers}")
        sweep = Sweep(Composer([*overrides, *where], True, self.config_dir), only)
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


def _own_overrides(entry: Entry, planned: SweepEntry) -> tuple[str, ...]:
    keys = set(map(key_of, entry.sweep))
    return tuple(word for word in planned.overrides if key_of(word) in keys)


def _trial(entry: Entry, planned: SweepEntry, run: Run) -> Trial:
    overrides = _own_overrides(entry, planned)
    scores = {variant: rule.scores_of(run, variant) for variant in VARIANTS}
    origin = {key: value for key, value in run.record.items() if key in _ORIGIN}
    return Trial(_trial_name(run.config), overrides, has_other_readout(run.config), scores, origin)
