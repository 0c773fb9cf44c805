"""Fill assets/page.html. Jinja escapes its text, and the scripts set theirs as text only."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from stability_gap import __version__
from stability_gap.analysis.collect import Problem, collect, collect_diagnoses
from stability_gap.analysis.filters import Tasks, Where
from stability_gap.errors import printable
from stability_gap.reporting.page.charts import chart_data
from stability_gap.reporting.page.controls import with_controls
from stability_gap.reporting.page.diagnoses import diagnosis_view
from stability_gap.reporting.page.experiment_tables import (
    about,
    check_baseline,
    run_tests,
    tables_of,
)
from stability_gap.reporting.page.experiments import split_experiments, summarise
from stability_gap.reporting.page.findings import finding_of
from stability_gap.reporting.page.run_data import Request, pack_json

# They share one scope, and each uses only those before it.
_SCRIPTS = ("dom", "unpack", "state", "lines", "legend", "figures", "chart", "table", "main")


def build_page(
    folders: Sequence[Path],
    title: str,
    variant: str,
    where: Where,
    metrics: Sequence[str] | None,
    baseline: Where,
    tasks: Tasks,
    tolerance: float | None,
    control: Where,
) -> tuple[str, list[Problem]]:
    """Return the page on the runs below `folders`, and what its maker should be warned of."""
    request = Request(variant, tasks, tolerance)
    runs, run_problems = collect(folders, request.details, where, tasks)
    runs, unpaired = with_controls(runs, control, request)
    diagnoses, unreadable = collect_diagnoses(folders)
    run_problems += unpaired + unreadable
    whole = summarise(runs, tasks)
    check_baseline(whole, baseline)

    problems = [*run_problems, *whole.problems]
    texts = []
    data = []
    for experiment in split_experiments(runs, whole):
        tests = run_tests(experiment, metrics, baseline)
        prefix = f"{experiment.title}: " if experiment.title else ""
        problems += [replace(note, detail=prefix + note.detail) for note in tests.notes]
        notes = [*experiment.summary.problems, *tests.notes]
        texts.append(
            {
                "settings": experiment.settings,
                "about": " ".join(about(experiment)),
                "finding": finding_of(experiment),
                "notes": [printable(note.detail) for note in notes],
                "why_no_tests": "" if tests.differences else tests.why_none,
            }
        )
        tables = tables_of(experiment, metrics, tests)
        data.append(chart_data(experiment, baseline) | {"tables": tables})

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(_asset("page.html")).render(
        title=title,
        variant=variant,
        tasks=", ".join(whole.chosen_tasks),
        tolerance=tolerance,
        version=__version__,
        runs=len(runs),
        configurations=len(whole.groups),
        warnings=[printable(str(problem)) for problem in run_problems],
        diagnoses=[diagnosis_view(folder, record) for folder, record in diagnoses.items()],
        experiments=texts,
        data=pack_json({"axes": request.lines.axes, "experiments": data}),
        values=request.lines.packed_values(),
        style=_asset("page.css"),
        scripts=[get_plotlyjs(), *(_asset(f"{name}.js") for name in _SCRIPTS)],
    )
    return page, problems


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")
