"""Depth against accuracy, for one scenario."""

import math
from itertools import cycle

from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from stability_gap.leaderboard import rule
from stability_gap.leaderboard.standings import Standings
from stability_gap.leaderboard.tables import interval
from stability_gap.reporting.plots import FONT, new_figure, style_axes
from stability_gap.reporting.styles import OPTIMIZER_COLOURS, PALETTE

MARKERS = "os^vD<>PX*phdH"


def draw(standings: Standings, names: list[str]) -> Figure:
    """Draw the sound results. `names` are the plan's entries, which keep their markers."""
    results = [result for result in standings.results if not result.scores.faults]
    present = dict.fromkeys(result.entry.name for result in results)
    markers = dict(zip(dict.fromkeys(names) | present, cycle(MARKERS)))
    optimizers = sorted({result.entry.optimizer for result in results})
    taken = [OPTIMIZER_COLOURS.get(name) for name in optimizers]
    spare = cycle(colour for colour in reversed(PALETTE) if colour not in taken)
    colours = {name: OPTIMIZER_COLOURS.get(name) or next(spare) for name in optimizers}
    figure = new_figure(3.9)
    panels = figure.subplots(1, 2, sharey=True)
    for axes, level in zip(panels, ("ACC", "anytime-ACC"), strict=True):
        for result in results:
            x, y = interval(result, level), interval(result, "depth")
            colour = colours[result.entry.optimizer]
            axes.vlines(x.mean, y.low, y.high, colour, linewidth=0.5, alpha=0.4)
            axes.plot(
                x.mean,
                y.mean,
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
    depths += filter(math.isfinite, (interval(result, "depth").high for result in results))
    panels[0].set_ylim(min(0, min(depths) - 0.2), 1.2 * max(*depths, 1))
    figure.legend(loc="outside lower center", ncols=5, fontsize=FONT - 1, frameon=False)
    return figure
