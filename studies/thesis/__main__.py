"""`python -m studies.thesis`: what the make targets of the same names run."""

import argparse
import sys
import time
from pathlib import Path

from stability_gap.cli.terminal import command_line
from stability_gap.reporting import plots
from stability_gap.reporting.tables import to_latex, to_markdown, to_text
from stability_gap.utils.files import write_outputs
from studies.thesis import drawings, figures
from studies.thesis.page import agreement, render_page
from studies.thesis.reproduce import FULL, QUICK, reproduce
from studies.thesis.results import CHOSEN, Results
from studies.thesis.tables import all_tables


def write_tables(results: Results, out: Path) -> None:
    tables = all_tables(results)
    files = {}
    for number, (caption, table) in enumerate(tables, 1):
        title = f"Table {number}. {caption}."
        print(f"{title}\n\n{to_text(table)}")
        files[out / f"table{number}.md"] = f"{title}\n\n{to_markdown(table)}"
        files[out / f"table{number}.tex"] = f"% {title}\n{to_latex(table)}"
    write_outputs(files)
    print(f"Tables 1 to {len(tables)} are in {out}, as Markdown and LaTeX.")


def write_figures(results: Results, out: Path) -> None:
    files = {}
    for number, figure in enumerate(figures.all_figures(results), 1):
        for kind in ("pdf", "png"):
            files[out / f"figure{number}.{kind}"] = plots.rendered(figure, kind)
    write_outputs(files)
    print(f"Figures 1 to {number} are in {out}, as PDF and PNG.")


def write_docs(results: Results, out: Path) -> None:
    gap = figures.compared(results, list(CHOSEN.values()))
    write_outputs(
        {
            out / "results" / "reproduction.md": render_page(results),
            out / "images" / "gap.png": plots.rendered(gap, "png"),
            out / "images" / "metrics.png": plots.rendered(drawings.metric_definitions(), "png"),
        }
    )
    print(f"Wrote results/reproduction.md and the images in {out}.")


def main(argv: list[str] | None = None) -> None:
    writers = {"tables": write_tables, "figures": write_figures, "docs": write_docs}
    plans = {"reproduce": FULL, "reproduce-quick": QUICK}
    parser = argparse.ArgumentParser(prog="python -m studies.thesis", allow_abbrev=False)
    parser.add_argument("command", choices=[*writers, *plans])
    parser.add_argument("--runs", type=Path, default=Path("multirun_outputs"), help="stored runs")
    parser.add_argument("--out", type=Path, help="the folder to write to")
    options = parser.parse_args(argv)
    with command_line():
        if options.command in writers:
            out = options.out or Path("results", options.command)
            writers[options.command](Results(options.runs), out)
            return
        out = options.out or Path(time.strftime("reproduction-%Y%m%d-%H%M%S"))
        good = reproduce(out, options.runs, plans[options.command])
        if options.command == "reproduce":
            results = Results(out)
            write_tables(results, out / "tables")
            write_figures(results, out / "figures")
            print(f"\nThe new runs against the thesis:\n\n{to_text(agreement(results))}")
        sys.exit(0 if good else 1)


if __name__ == "__main__":
    main()
