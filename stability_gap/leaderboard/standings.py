"""A scenario's ranking, from what is stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stability_gap.analysis.ranking import Bar
from stability_gap.config.identity import identity
from stability_gap.errors import InputError
from stability_gap.leaderboard import rule
from stability_gap.leaderboard.admission import is_free
from stability_gap.leaderboard.plan import PLAIN, Entry
from stability_gap.leaderboard.storage import Board, Cost, Trial
from stability_gap.runs.store import Run
from stability_gap.training.run import Job

_DIGESTS = {"code_sha256", "data_sha256", "init_weights_sha256"}


class Choice(NamedTuple):
    """A tuning trial, with its scores in the variant that it is compared in."""

    trial: Trial
    variant: str

    @property
    def scores(self) -> rule.Scores:
        return self.trial.scores[self.variant]


@dataclass(frozen=True)
class Result:
    entry: Entry
    trials: int
    chosen: Choice
    seeds: list[rule.Scores]
    cost: Cost | None
    is_users: bool
    protocol: dict[str, Any]  # The settings of its runs that are no entry's choice.

    @property
    def scores(self) -> rule.Scores:
        return rule.pooled(self.seeds)


@dataclass(frozen=True)
class Standings:
    results: list[Result]  # The best first. None until the plain entries are complete.
    missing: list[Entry]
    bar: Bar


def plain_trials(board: Board, scenario: str) -> list[Trial]:
    """Return the trials that set the bar in tuning, or none while a plain entry lacks its own."""
    plain = [board.trials(e) for e in board.plan.own_entries(scenario) if e.name == PLAIN]
    return [trial for trials in plain for trial in trials] if all(plain) else []


def choose(board: Board, trials: Sequence[Trial], plain: Sequence[Trial]) -> Choice:
    """Return the best of an entry's trials. They and the bar are scored in one variant.

    Trials that were stored in format 1 have scores only in `thesis`, and no curves.
    """
    has_variant = all(rule.VARIANT in trial.scores for trial in (*trials, *plain))
    variant = rule.VARIANT if has_variant else "thesis"
    bar = rule.bar_of((Choice(trial, variant) for trial in plain), board.plan.margins)
    return rule.ranked((Choice(trial, variant) for trial in trials), bar)[0]


def standings(ours: Board, users: Board, scenario: str) -> Standings:
    entries = [(ours, entry) for entry in ours.plan.own_entries(scenario)]
    entries += [(users, entry) for entry in users.stored_entries(scenario)]
    plain = plain_trials(ours, scenario)
    found = {entry: _result(board, entry, plain, board is users) for board, entry in entries}
    # A default or a config file may have changed between two entries, under the same plan.
    first = next(iter(found.values()))
    protocol = first.protocol if first else None
    results = [result for result in found.values() if result and result.protocol == protocol]
    missing = [entry for entry, result in found.items() if result not in results]
    if any(entry.name == PLAIN for entry in missing):
        return Standings([], list(found), {})
    bar = rule.bar_of((r for r in results if r.entry.name == PLAIN), ours.plan.margins)
    return Standings(rule.ranked(results, bar), missing, bar)


def _result(board: Board, entry: Entry, plain: Sequence[Trial], is_users: bool) -> Result | None:
    if not plain or not (trials := board.trials(entry)):
        return None
    chosen = choose(board, trials, plain)
    runs = board.runs(entry, chosen.trial)
    if not runs or any(map(_is_superseded, runs)):
        return None
    seeds = [rule.scores_of(run) for run in runs]
    cost = board.costs().get(chosen.trial.id)
    protocol = {key: value for key, value in identity(runs[0].config).items() if not is_free(key)}
    return Result(entry, len(trials), chosen, seeds, cost, is_users, protocol)


def _is_superseded(run: Run) -> bool:
    """Say whether the user's code or data that made a run has changed since."""
    if not _DIGESTS & run.record.keys():
        return False
    try:
        return Job(run.config).change_since(run) is not None
    except InputError:  # They are not at hand here.
        return False
