"""Each page's prose is in the template of its name, beside this file."""

from pathlib import Path

from matplotlib.figure import Figure

from stability_gap.reporting.tables import fill
from studies.findings import causes, closed, guard, noise, pretrained, reach, smallest

PAGES = {
    "closed-gap.md": [closed.section],
    "guard.md": [guard.section],
    "noise.md": [noise.section],
    "pretrained.md": [pretrained.section],
    "studies.md": [
        *(causes.momentum, causes.moments, reach.ten_tasks, reach.ranking),
        *(smallest.smallest_gap, reach.split_mnist),
    ],
}


def render(page: str, root: Path) -> tuple[str, dict[str, Figure]]:
    sections = [make(root) for make in PAGES[page]]
    parts = {name: part for section in sections for name, part in section.parts.items()}
    figures = {name: figure for section in sections for name, figure in section.figures.items()}
    return fill(Path(__file__).with_name(page), parts), figures
