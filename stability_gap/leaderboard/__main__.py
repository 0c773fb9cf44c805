"""`stability-gap leaderboard`: run the plan, add an entry, or write the page."""

import argparse
import shlex
from pathlib import Path

from stability_gap.cli.terminal import command_line, command_parser
from stability_gap.errors import InputError
from stability_gap.leaderboard.admission import admit
from stability_gap.leaderboard.campaign import Campaign
from stability_gap.leaderboard.page import PAGE, output_paths, ranking_table, write_page
from stability_gap.leaderboard.plan import DEFAULT, PLAIN, Recipe, load_plan
from stability_gap.leaderboard.standings import plain_trials, standings
from stability_gap.leaderboard.storage import Board
from stability_gap.reporting.tables import to_text
from stability_gap.utils.checks import check_choice
from stability_gap.utils.files import check_outputs

RUNS = Path("multirun_outputs", "leaderboard")
OUT = Path("results", "leaderboard")
EXAMPLES = """\
stability-gap leaderboard page
stability-gap leaderboard add slow mitigation=curriculum mitigation.curriculum.steps=80,120
"""


def _parser() -> argparse.ArgumentParser:
    places = argparse.ArgumentParser(add_help=False)
    places.add_argument("--plan", type=Path, default=DEFAULT, help="another plan.yaml")
    places.add_argument("--runs", type=Path, default=RUNS, help="the plan's stored runs")
    places.add_argument("--out", type=Path, default=OUT, help="for the page and your entries")
    places.add_argument("--config-dir", type=Path, help="a folder with your own config groups")
    training = argparse.ArgumentParser(add_help=False, parents=[places])
    training.add_argument("--scenario", action="append", default=[], help="only this; repeatable")
    training.add_argument("--workers", type=int, help="runs at a time; by default one per core")

    description = "Rank remedies for the gap under one tuning budget."
    parser = command_parser("leaderboard", description, EXAMPLES)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("page", parents=[places], help="write the page from the stored runs")
    commands.add_parser("run", parents=[training], help="train what the plan lacks")
    add = commands.add_parser("add", parents=[training], help="tune, train and rank your entry")
    add.add_argument("name")
    add.add_argument("overrides", nargs="+", help="as for a sweep; its values are the trials")
    add.add_argument(
        "--rates", type=float, nargs="+", default=[], help="multiples of the middle lr"
    )
    return parser


def _run(ours: Board, options: argparse.Namespace) -> None:
    plan = ours.plan
    scenarios = [check_choice("--scenario", name, *plan.scenarios) for name in options.scenario]
    campaign = Campaign(ours, options.out / "trials", options.workers, options.config_dir)
    for scenario in scenarios or plan.scenarios:
        campaign.run_plan(scenario)


def _add(ours: Board, users: Board, options: argparse.Namespace) -> None:
    recipe = Recipe(shlex.join(options.overrides), options.rates, options.scenario)
    entries = ours.plan.cross(options.name, recipe)
    scenarios = dict.fromkeys(entry.scenario for entry in entries)
    of_plan = Campaign(ours, options.out / "trials", config_dir=options.config_dir)
    for scenario in scenarios:
        plain = [entry for entry in ours.plan.own_entries(scenario) if entry.name == PLAIN]
        if not (all(map(of_plan.is_tuned, plain)) and standings(ours, users, scenario).results):
            raise InputError(
                f"{ours.root} lacks this plan's plain entries on {scenario}. Make them with the "
                "command `run`, or choose a --scenario."
            )
    admit(ours.plan, entries, options.config_dir)
    campaign = Campaign(users, options.out / "trials", options.workers, options.config_dir)
    for scenario in scenarios:
        chosen = [entry for entry in entries if entry.scenario == scenario]
        campaign.run(chosen, plain_trials(ours, scenario))


def _flags(options: argparse.Namespace) -> list[str]:
    """Return the flags that lead another command to this leaderboard."""
    if (options.plan, options.runs) == (DEFAULT, RUNS):
        return []
    places = {"plan": DEFAULT, "runs": RUNS, "out": OUT, "config_dir": None}
    given = {name: vars(options)[name] for name in places if vars(options)[name] != places[name]}
    return [f"--{name.replace('_', '-')}={path}" for name, path in given.items()]


def main(argv: list[str] | None = None) -> None:
    options = _parser().parse_args(argv)
    with command_line():
        plan = load_plan(options.plan)
        check_outputs(output_paths(plan, options.out))
        ours = Board(plan, options.runs)
        users = Board(plan, options.out / "entries")
        if options.command == "run":
            _run(ours, options)
        elif options.command == "add":
            _add(ours, users, options)
        boards = {scenario: standings(ours, users, scenario) for scenario in plan.scenarios}
        if not any(board.results for board in boards.values()):
            raise InputError(f"{options.runs} holds no complete scenario of this plan.")
        write_page(plan, boards, options.out, _flags(options))
        for scenario, board in boards.items():
            if board.results and options.command != "page":
                print(f"\n{plan.scenarios[scenario].title}\n{to_text(ranking_table(board))}")
        print(f"Wrote {options.out / PAGE} and its images.")


if __name__ == "__main__":
    main()
