"""The leaderboard's page, with its tables and figures.

page.md has the prose for any plan, and built_in.md adds what holds only for our own plan.
"""

import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from stability_gap.analysis.ranking import Bar, shortfalls
from stability_gap.analysis.statistics import Interval, bootstrap_interval
from stability_gap.leaderboard import rule
from stability_gap.leaderboard.plan import Plan, key_of, load_plan
from stability_gap.leaderboard.standings import Result, Standings
from stability_gap.reporting.comparison_tables import with_interval
from stability_gap.reporting.plots import FONT, new_figure, rendered, style_axes
from stability_gap.reporting.styles import OPTIMIZER_COLOURS, PALETTE
from stability_gap.reporting.tables import (
    UNDEFINED,
    Cell,
    Number,
    Parts,
    Table,
    fill,
    markdown_text,
    to_markdown,
)
from stability_gap.utils.files import write_outputs

PAGE = "leaderboard.md"
_LINK_TO_MANUAL = re.compile(r"\[([^][\\]+)\]\([\w./-]+\.md[^)]*\)")
_MARKERS = "os^vD<>PX*phdH"


def render(plan: Plan, boards: Mapping[str, Standings], flags: Sequence[str] = ()) -> str:
    """Return the page. `flags` are those that its commands need to find this leaderboard."""
    results = [result for standings in boards.values() for result in standings.results]
    cpus = sorted({result.cost.cpu for result in results if result.cost})
    optimizers = (e.optimizer for name in plan.scenarios for e in plan.own_entries(name))
    is_built_in = plan == load_plan()
    has_config_dir = any(flag.startswith("--config-dir=") for flag in flags)
    parts: Parts = {
        "optimizers": _listed(f"`{optimizer}`" for optimizer in optimizers),
        "scenario_count": f"{len(boards)} scenario{'s' if len(boards) > 1 else ''}",
        "scenario": next(iter(plan.scenarios)),
        "flags": "".join(f" {shlex.quote(flag)}" for flag in flags),
        "config_dir": "" if has_config_dir else " --config-dir my_conf",
        "rankings": "\n\n".join(_section(plan, *item) for item in boards.items()),
        "variants": _variants(results),
        "scenarios": _scenarios_table(plan),
        "entries": _entries_table(plan),
        "budget": str(plan.budget),
        "tuning_seed": str(plan.tuning_seed),
        "result_seeds": ", ".join(map(str, plan.result_seeds)),
        "margins": ", ".join(f"{points:g} for {level}" for level, points in plan.margins.items()),
        "cpus": markdown_text(_listed(cpus)) or "no CPU yet",
        "notes": fill(Path(__file__).with_name("built_in.md"), {}) if is_built_in else "",
    }
    page = fill(Path(__file__).with_name("page.md"), parts).rstrip() + "\n"
    return page if is_built_in else _LINK_TO_MANUAL.sub(r"\1", page)  # It lies elsewhere.


def _listed(words: Iterable[str]) -> str:
    *first, last = list(dict.fromkeys(words)) or [""]
    return f"{', '.join(first)} and {last}" if first else last


def _variants(results: Sequence[Result]) -> str:
    """Say in which variant of the metrics the trials were chosen."""
    earlier = [result.entry for result in results if result.chosen.variant != rule.VARIANT]
    if not earlier:
        return f"Both are scored in the variant `{rule.VARIANT}`."
    which = "" if len(earlier) == len(results) else f" of {_listed(map(str, earlier))}"
    return (
        f"The rankings are in the variant\n`{rule.VARIANT}`. The trials{markdown_text(which)} were "
        "chosen in the variant `thesis`, against a bar in that variant, because stored trials\n"
        "have only those scores. One choice never mixes the two."
    )


def _section(plan: Plan, scenario: str, standings: Standings) -> str:
    blocks = [f"## {markdown_text(plan.scenarios[scenario].title)}"]
    if not standings.results:
        return f"{blocks[0]}\n\nIts runs are not complete. The command `run` makes them."
    bar = ", ".join(f"{level} {least:.2f}" for level, least in standings.bar.items())
    blocks += [
        f"![Depth against final and anytime accuracy]({_image(scenario)})",
        f"The bar: {bar}.",
        to_markdown(ranking_table(standings)).rstrip(),
        to_markdown(_choices_table(standings.results)).rstrip(),
    ]
    if standings.missing:
        names = (f"`{entry.name}` with `{entry.optimizer}`" for entry in standings.missing)
        blocks.append(f"Incomplete or outdated, and so left out: {', '.join(names)}.")
    return "\n\n".join(blocks)


def _image(scenario: str) -> str:
    return f"images/leaderboard_{scenario}.png"


def output_paths(plan: Plan, out: Path) -> list[Path]:
    return [out / PAGE, *(out / _image(scenario) for scenario in plan.scenarios)]


def write_page(
    plan: Plan, boards: Mapping[str, Standings], out: Path, flags: Sequence[str] = ()
) -> None:
    files: dict[Path, str | bytes] = {out / PAGE: render(plan, boards, flags)}
    for scenario, standings in boards.items():
        if standings.results:
            figure = _draw_ranking(standings, list(plan.entries))
            files[out / _image(scenario)] = rendered(figure, "png")
    write_outputs(files)


def _interval(result: Result, metric: str) -> Interval:
    return bootstrap_interval([seed.values[metric] for seed in result.seeds])


def ranking_table(standings: Standings) -> Table:
    rows: list[list[Cell]] = []
    remarks = []
    for place, result in enumerate(standings.results, 1):
        rank = str(place) if rule.qualifies(result.scores, standings.bar) else "–"
        values = [
            with_interval(_interval(result, metric), metric, 0 if metric == "area" else 2)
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


def _choices_table(results: Sequence[Result]) -> Table:
    """Tabulate each entry's chosen values of the keys that it has tuned."""
    cells = {(r.entry.name, r.entry.optimizer): _choice(r) for r in results}
    names, optimizers = (sorted(set(column)) for column in zip(*cells, strict=True))
    rows = [[name, *(cells.get((name, o), "") for o in optimizers)] for name in names]
    return Table(["Chosen trial", *optimizers], rows)


def _choice(result: Result) -> str:
    tuned = [word for word in result.chosen.trial.overrides if word not in result.entry.sweep]
    words = (f"{key_of(word).rpartition('.')[2]} {word.partition('=')[2]}" for word in tuned)
    return ", ".join(words) or "not tuned"


def _scenarios_table(plan: Plan) -> Table:
    rows = [["all", plan.shared, ""]] if plan.shared else []
    rows += [
        [name, scenario.overrides, ", ".join(f"{o} {lr:g}" for o, lr in scenario.lr.items())]
        for name, scenario in plan.scenarios.items()
    ]
    return Table(["Scenario", "Overrides", "Middle learning rate"], rows)


def _entries_table(plan: Plan) -> Table:
    rows = [
        [name, recipe.sweep, ", ".join(f"{rate:g}" for rate in recipe.rates or plan.rates)]
        for name, recipe in plan.entries.items()
    ]
    only = [", ".join(recipe.scenarios) for recipe in plan.entries.values()]
    table = Table(["Entry", "Sweep", "Multiples of the middle rate"], rows)
    return table.with_remarks("Only on", only)


def _draw_ranking(standings: Standings, names: list[str]) -> Figure:
    """Draw depth against accuracy for the results without faults.

    `names` are the plan's entries, which get the same markers in every scenario.
    """
    results = [result for result in standings.results if not result.scores.faults]
    present = dict.fromkeys(result.entry.name for result in results)
    markers = dict(zip(dict.fromkeys(names) | present, cycle(_MARKERS)))
    optimizers = sorted({result.entry.optimizer for result in results})
    taken = [OPTIMIZER_COLOURS.get(name) for name in optimizers]
    spare = cycle(colour for colour in reversed(PALETTE) if colour not in taken)
    colours = {name: OPTIMIZER_COLOURS.get(name) or next(spare) for name in optimizers}
    figure = new_figure(3.9)
    panels = figure.subplots(1, 2, sharey=True)
    for axes, level in zip(panels, ("ACC", "anytime-ACC"), strict=True):
        for result in results:
            accuracy = _interval(result, level)
            depth = _interval(result, "depth")
            colour = colours[result.entry.optimizer]
            axes.vlines(accuracy.mean, depth.low, depth.high, colour, linewidth=0.5, alpha=0.4)
            axes.plot(
                accuracy.mean,
                depth.mean,
                markers[result.entry.name],
                color=colour,
                markersize=5,
                markerfacecolor=colour if rule.qualifies(result.scores, standings.bar) else "none",
            )
        axes.axvline(standings.bar[level], color="0.35", linestyle=":", linewidth=0.9)
        style_axes(axes, x=f"{level} (%)", y="Depth (points)" if level == "ACC" else "")
    for name in (name for name in markers if name in present):
        panels[0].plot([], [], markers[name], color="0.4", markersize=5, label=name)
    for name, colour in colours.items():
        panels[0].plot([], [], color=colour, linewidth=4, label=name)
    panels[0].set_yscale("symlog", linthresh=1, linscale=0.5)
    panels[0].set_yticks([0, 0.5, 1, 2, 5, 10, 20, 50])
    panels[0].yaxis.set_major_formatter(ScalarFormatter())
    depths = [result.scores.values["depth"] for result in results]
    depths += filter(math.isfinite, (_interval(result, "depth").high for result in results))
    panels[0].set_ylim(min(0, min(depths) - 0.2), 1.2 * max(*depths, 1))
    figure.legend(loc="outside lower center", ncols=5, fontsize=FONT - 1, frameon=False)
    return figure
