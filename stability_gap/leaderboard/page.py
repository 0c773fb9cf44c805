"""Fill page.md, which has the prose for any plan, with the standings.

built_in.md adds what holds only for our own plan.
"""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from stability_gap.leaderboard import rule, tables
from stability_gap.leaderboard.figure import draw
from stability_gap.leaderboard.plan import Plan, load_plan
from stability_gap.leaderboard.standings import Result, Standings
from stability_gap.reporting.plots import rendered
from stability_gap.reporting.tables import Parts, fill, markdown_text, to_markdown
from stability_gap.utils.files import write_outputs

PAGE = "leaderboard.md"
_LINK_TO_MANUAL = re.compile(r"\[([^][\\]+)\]\([\w-]+\.md[^)]*\)")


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
        "scenarios": tables.scenarios(plan),
        "entries": tables.entries(plan),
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
        to_markdown(tables.ranking(standings)).rstrip(),
        to_markdown(tables.choices(standings.results)).rstrip(),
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
            files[out / _image(scenario)] = rendered(draw(standings, list(plan.entries)), "png")
    write_outputs(files)
