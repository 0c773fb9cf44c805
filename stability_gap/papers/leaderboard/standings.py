"""A scenario's ranking, from what is stored."""

from collections.abc import Sequence
from dataclasses import dataclass

from stability_gap.papers.leaderboard import rule
from stability_gap.papers.leaderboard.plan import PLAIN, Entry
from stability_gap.papers.leaderboard.storage import Board, Cost, Trial


@dataclass(frozen=True)
class Result:
    entry: Entry
    trials: int
    chosen: Trial
    seeds: list[rule.Scores]
    cost: Cost | None
    is_users: bool

    @property
    def scores(self) -> rule.Scores:
        return rule.pooled(self.seeds)


@dataclass(frozen=True)
class Standings:
    results: list[Result]  # The best first. None until the plain entries are complete.
    missing: list[Entry]
    bar: rule.Bar


def tuning_bar(board: Board, scenario: str) -> rule.Bar | None:
    """Return the bar on the validation data, or None while a plain entry has no trials."""
    plain = [board.trials(e) for e in board.plan.own_entries(scenario) if e.name == PLAIN]
    if not all(plain):
        return None
    return rule.bar_of((trial for trials in plain for trial in trials), board.plan.margins)


def standings(ours: Board, users: Board, scenario: str) -> Standings:
    entries = [(ours, entry) for entry in ours.plan.own_entries(scenario)]
    entries += [(users, entry) for entry in users.stored_entries(scenario)]
    bar = tuning_bar(ours, scenario)
    found = {e: _result(board, e, bar, board is users) if bar else None for board, e in entries}
    missing = [entry for entry, result in found.items() if not result]
    if any(entry.name == PLAIN for entry in missing):
        return Standings([], list(found), {})
    results: Sequence[Result] = [result for result in found.values() if result]
    bar = rule.bar_of((r for r in results if r.entry.name == PLAIN), ours.plan.margins)
    return Standings(rule.ranked(results, bar), missing, bar)


def _result(board: Board, entry: Entry, bar: rule.Bar, is_users: bool) -> Result | None:
    trials = rule.ranked(board.trials(entry), bar)
    if not trials or not (runs := board.runs(entry, trials[0])):
        return None
    seeds = [rule.scores_of(run) for run in runs]
    return Result(entry, len(trials), trials[0], seeds, board.costs().get(trials[0].id), is_users)
