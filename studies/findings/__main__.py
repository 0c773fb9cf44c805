"""`python -m studies.findings`: write the pages that rest on our own stored runs."""

import argparse
from pathlib import Path

from stability_gap.cli.terminal import command_line
from stability_gap.reporting.plots import rendered
from stability_gap.utils.files import write_outputs
from studies.findings.pages import PAGES, render


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m studies.findings", allow_abbrev=False)
    parser.add_argument("--runs", type=Path, default=Path("multirun_outputs"), help="stored runs")
    parser.add_argument("--out", type=Path, default=Path("results", "studies"))
    options = parser.parse_args(argv)
    with command_line():
        files: dict[Path, str | bytes] = {}
        for page in PAGES:
            text, figures = render(page, options.runs)
            files[options.out / page] = text
            for name, figure in figures.items():
                files[options.out / "images" / f"{name}.png"] = rendered(figure, "png")
        write_outputs(files)
        print(f"Wrote {', '.join(PAGES)} and their images in {options.out}.")


if __name__ == "__main__":
    main()
