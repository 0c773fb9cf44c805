"""The tables of the leaderboard."""

from collections.abc import Sequence

from stability_gap.analysis.accuracy_bar import Bar, shortfalls
from stability_gap.analysis.statistics import Interval, bootstrap_interval
from stability_gap.leaderboard import rule
from stability_gap.leaderboard.plan import Plan, key_of
from stability_gap.leaderboard.standings import Result, Standings
from stability_gap.reporting.comparison_tables import with_interval
from stability_gap.reporting.tables import UNDEFINED, Cell, Number, Table


def interval(result: Result, metric: str) -> Interval:
    return bootstrap_interval([seed.values[metric] for seed in result.seeds])


def ranking(standings: Standings) -> Table:
    rows: list[list[Cell]] = []
    remarks = []
    for place, result in enumerate(standings.results, 1):
        rank = str(place) if rule.qualifies(result.scores, standings.bar) else "–"
        values = [
            with_interval(interval(result, metric), metric, 0 if metric == "area" else 2)
            for metric in rule.METRICS
        ]
        cost = Number(result.cost.ratio) if result.cost else UNDEFINED
        rows.append([rank, result.entry.name, result.entry.optimizer, *values, cost])
        remarks.append("; ".join(_remarks(result, standings.bar)))
    header = ["Rank", "Entry", "Optimizer", *rule.METRICS, "Cost"]
    return Table(header, rows).with_remarks("Remarks", remarks)


def _remarks(result: Result, bar: Bar) -> list[str]:
    remarks = ["yours"] if result.is_users else []
    if result.chosen.trial.other_readout:
        remarks.append("other readout")
    for fault in result.scores.faults:
        remarks.append(f"{sum(fault in seed.faults for seed in result.seeds)} {fault}")
    if low := shortfalls(result.scores.values, bar):
        remarks.append(f"low {', '.join(low)}")
    return remarks


def choices(results: Sequence[Result]) -> Table:
    """Tabulate each entry's chosen values of the keys that it has tuned."""
    cells = {(r.entry.name, r.entry.optimizer): _choice(r) for r in results}
    names, optimizers = (sorted(set(column)) for column in zip(*cells, strict=True))
    rows = [[name, *(cells.get((name, o), "") for o in optimizers)] for name in names]
    return Table(["Chosen trial", *optimizers], rows)


def _choice(result: Result) -> str:
    tuned = [word for word in result.chosen.trial.overrides if word not in result.entry.sweep]
    words = (f"{key_of(word).rpartition('.')[2]} {word.partition('=')[2]}" for word in tuned)
    return ", ".join(words) or "not tuned"


def scenarios(plan: Plan) -> Table:
    rows = [["all", plan.shared, ""]] if plan.shared else []
    rows += [
        [name, scenario.overrides, ", ".join(f"{o} {lr:g}" for o, lr in scenario.lr.items())]
        for name, scenario in plan.scenarios.items()
    ]
    return Table(["Scenario", "Overrides", "Middle learning rate"], rows)


def entries(plan: Plan) -> Table:
    rows = [
        [name, recipe.sweep, ", ".join(f"{rate:g}" for rate in recipe.rates or plan.rates)]
        for name, recipe in plan.entries.items()
    ]
    only = [", ".join(recipe.scenarios) for recipe in plan.entries.values()]
    table = Table(["Entry", "Sweep", "Multiples of the middle rate"], rows)
    return table.with_remarks("Only on", only)
