"""Pair each run on the page with its control, if that is among the runs."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stability_gap.analysis.collect import Item, Problem
from stability_gap.analysis.filters import Where, matches
from stability_gap.errors import InputError
from stability_gap.metrics.controls import control_values
from stability_gap.reporting.page.run_data import Details, Request
from stability_gap.runs.measuring import control_curves
from stability_gap.runs.store import read_run

# A control may differ from its run in these settings.
_FREE_KEYS = {"name", "bounds", "scenario.control", "branch.scenario.control", "branch.steps"}


def with_controls(
    runs: Sequence[Item[Details]], chosen: Where, request: Request
) -> tuple[list[Item[Details]], list[Problem]]:
    """Add to each run the curves of its control, and the verdicts against it.

    Controls are our own, and the runs with the settings `chosen`. A run's control has its seed and
    all its other settings.
    """
    controls: dict[str, list[Item[Details]]] = {}
    for run in runs:
        if _is_control(run, chosen):
            controls.setdefault(_pair_key(run, chosen), []).append(run)
    paired = []
    problems = []
    for run in runs:
        details = run.value
        found = controls.get(_pair_key(run, chosen), [])
        if _is_control(run, chosen):
            details = replace(details, is_control=True)
        elif len(found) > 1:
            problems.append(Problem(str(run.folder), "note", "several runs may be its control"))
        elif found:
            try:
                details = _beside(run, found[0], request)
            except InputError as error:
                if run.settings.get("source") != "diagnosis":  # Its ladder has other steps.
                    detail = f"no control is shown. {error}"
                    problems.append(Problem(str(run.folder), "note", detail))
        paired.append(run.with_value(details))
    is_named = any(matches(run.settings, chosen) for run in runs)
    if chosen and not (is_named and any(run.value.control for run in paired)):
        cause = "--control must name runs with the seed and all other settings of some others."
        raise InputError("\n".join([cause, *map(str, problems)]))
    return paired, problems


def _is_control(run: Item[Details], chosen: Where) -> bool:
    return run.value.is_control or (bool(chosen) and matches(run.settings, chosen))


def _pair_key(run: Item[Details], chosen: Where) -> str:
    kept = {key: value for key, value in run.settings.items() if key not in (*_FREE_KEYS, *chosen)}
    if [key for key in kept if key.startswith("branch.")] == ["branch.task"]:
        del kept["branch.task"]  # This branch changes nothing else.
    return json.dumps([kept, run.seed, run.conditions["code_sha256"], run.conditions["outdated"]])


def _beside(item: Item[Details], control_item: Item[Details], request: Request) -> Details:
    run = read_run(item.folder)
    control = control_curves(run, read_run(control_item.folder))
    values = control_values(run.curves, control)
    lines = {}
    differences = {}
    for task, (own, other) in enumerate(zip(run.curves.values.T, values.T, strict=True), 1):
        if (known := ~np.isnan(own - other)).any():
            lines[task] = request.lines.add(run.curves.steps[known], other[known])
            differences[task] = request.lines.add(run.curves.steps[known], (own - other)[known])
    verdicts = request.verdicts(run, control)
    return replace(item.value, control=lines, difference=differences, paired_verdicts=verdicts)
