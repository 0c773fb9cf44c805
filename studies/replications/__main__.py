"""`python -m studies.replications`: set our runs beside three works' results."""

import argparse
from pathlib import Path

from stability_gap.cli.terminal import command_line
from stability_gap.utils.files import write_outputs
from studies.replications.page import render_page


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m studies.replications", allow_abbrev=False)
    parser.add_argument("--runs", type=Path, default=Path("multirun_outputs"), help="stored runs")
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args(argv)
    with command_line():
        path = options.out / "papers.md"
        write_outputs({path: render_page(options.runs)})
        print(f"Wrote {path}.")


if __name__ == "__main__":
    main()
