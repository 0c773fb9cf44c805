"""Fill page.md, which has the prose, with the standings."""

from collections.abc import Mapping
from pathlib import Path

from stability_gap.papers.leaderboard import tables
from stability_gap.papers.leaderboard.figure import draw
from stability_gap.papers.leaderboard.plan import Plan
from stability_gap.papers.leaderboard.standings import Standings
from stability_gap.papers.templates import Parts, fill
from stability_gap.reporting.plots import save
from stability_gap.reporting.tables import to_markdown
from stability_gap.utils.files import write_atomically

PAGE = "leaderboard.md"


def render(plan: Plan, boards: Mapping[str, Standings]) -> str:
    costs = [r.cost for standings in boards.values() for r in standings.results if r.cost]
    parts: Parts = {
        "rankings": "\n\n".join(_section(plan, *item) for item in boards.items()),
        "scenarios": tables.scenarios(plan),
        "entries": tables.entries(plan),
        "budget": str(plan.budget),
        "shared": plan.shared,
        "tuning_seed": str(plan.tuning_seed),
        "result_seeds": ", ".join(map(str, plan.result_seeds)),
        "margins": ", ".join(f"{points:g} for {level}" for level, points in plan.margins.items()),
        "cpus": " and ".join(sorted({cost.cpu for cost in costs})) or "no CPU yet",
    }
    return fill(Path(__file__).with_name("page.md"), parts)


def _section(plan: Plan, scenario: str, standings: Standings) -> str:
    blocks = [f"## {plan.scenarios[scenario].title}"]
    if not standings.results:
        return f"{blocks[0]}\n\nIts runs are not complete. `make leaderboard` makes them."
    bar = ", ".join(f"{level} {least:.2f}" for level, least in standings.bar.items())
    blocks += [
        f"![Depth against final and anytime accuracy]({_image(scenario)})",
        f"The bar: {bar}.",
        to_markdown(tables.ranking(standings)).rstrip(),
        to_markdown(tables.choices(standings.results)).rstrip(),
    ]
    if standings.missing:
        names = (f"`{entry.name}` with `{entry.optimizer}`" for entry in standings.missing)
        blocks.append(f"Not complete under this plan, and so left out: {', '.join(names)}.")
    return "\n\n".join(blocks)


def _image(scenario: str) -> str:
    return f"images/leaderboard_{scenario}.png"


def write_page(plan: Plan, boards: Mapping[str, Standings], out: Path) -> None:
    (out / "images").mkdir(parents=True, exist_ok=True)
    write_atomically(out / PAGE, render(plan, boards))
    for scenario, standings in boards.items():
        if standings.results:
            save(draw(standings, list(plan.entries)), out / _image(scenario))
