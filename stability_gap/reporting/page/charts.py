"""What the page's scripts need to draw one experiment."""

import math
import statistics
from collections import Counter, defaultdict
from dataclasses import asdict
from itertools import cycle
from typing import Any

import numpy as np

from stability_gap.analysis.collect import Item
from stability_gap.analysis.comparisons import interval, is_baseline
from stability_gap.analysis.default_metrics import finals
from stability_gap.analysis.filters import Where
from stability_gap.analysis.task_names import names_in
from stability_gap.config.identity import show
from stability_gap.errors import printable
from stability_gap.metrics.curves import TaskNames, task_label
from stability_gap.metrics.verdicts import Verdict
from stability_gap.reporting.page.experiments import Configuration, Experiment
from stability_gap.reporting.page.findings import KINDS, tally
from stability_gap.reporting.page.run_data import Details
from stability_gap.reporting.page.table_data import spelt_out
from stability_gap.reporting.probe_panels import INTERVENTIONS, LEARNING_RATE, PATH_AXIS_LABEL
from stability_gap.reporting.styles import PALETTE, LineStyle, line_styles
from stability_gap.reporting.verdicts import paired_words

SCATTERED = ("depth", "GD", "area")  # The metrics that can be drawn against the final value.
_MAX_INITIALLY_SHOWN = len(PALETTE)  # Configurations that are drawn when the page opens.
_PAIRED = "paired-"
_LEAST_STEPS = 100  # That a view of a gap shows after the switch, if the task lasts as long.


def chart_data(experiment: Experiment, baseline: Where) -> dict[str, Any]:
    score = experiment.score
    configurations = experiment.configurations
    runs = [run for configuration in configurations for run in configuration.runs]
    baselines = [i for i, group in enumerate(experiment.groups) if is_baseline(group, baseline)]
    opening = _initially_shown(experiment, baselines)
    styles = _styles(experiment, opening)
    level = finals(experiment.groups)[-1:]  # The new task's, where old and new stand apart.
    can_scatter = level and not experiment.is_overlay
    namings = names_in(experiment.groups) or [runs[0].value.metrics.names]
    scattered = experiment.defined(SCATTERED) if can_scatter else []
    tasks = max(len(run.value.metrics.names) for run in runs)
    probes = {name: probe for run in runs for name, probe in run.value.probes.items()}
    return {
        "title": experiment.title,
        "score": {
            "name": score.name,
            "label": score.label,
            "sign": score.sign,
            "unit": score.difference_unit,
        },
        "tasks": sorted({task for run in runs for task in run.value.curves}),
        "taskNames": {task: _task_names(namings, task) for task in range(1, tasks + 1)},
        "level": _final_metric(level[0], experiment, namings) if can_scatter else None,
        "seeds": _seeds(runs),
        "gaps": _gap_views(runs),
        "probes": [
            {"name": name, "axis": None if probe.over_steps else PATH_AXIS_LABEL}
            for name, probe in probes.items()
            if name != LEARNING_RATE
        ],
        "rate": LEARNING_RATE if LEARNING_RATE in probes else None,
        "interventions": INTERVENTIONS if any(run.value.guard_text for run in runs) else (),
        "hasControls": any(run.value.control for run in runs),
        "scattered": [{"metric": m, **asdict(spelt_out(m, experiment.summary))} for m in scattered],
        "opening": opening,
        "baselines": baselines,
        "configurations": [
            _configuration_data(configuration, styles[index], [*level, *scattered], experiment)
            for index, configuration in enumerate(configurations)
        ],
    }


def _task_names(namings: list[TaskNames], task: int) -> dict[str, str]:
    """Return what to call a task in a menu, at the start of a title, and within one."""
    nouns = {"option": "", "title": "Task", "words": "task"}
    return {key: task_label(namings, task, noun) for key, noun in nouns.items()}


def _final_metric(metric: str, experiment: Experiment, namings: list[TaskNames]) -> dict[str, str]:
    """Describe the final value that a gap is drawn against."""
    summary = experiment.summary
    scopes = {
        "ACC": f"on {', '.join(summary.chosen_tasks)}" if summary.tasks else "over all tasks",
        "old-ACC": "on old tasks",
        "new-ACC": f"on {task_label(namings, max(map(len, namings)), 'task')}",
    }
    return {"metric": metric, "scope": scopes[metric]}


def _initially_shown(experiment: Experiment, baselines: list[int]) -> list[int]:
    """Choose the configurations that are drawn first: the baseline, and some from all ranks.

    Collapsed ones are left out, as an axis that reaches down to chance flattens every gap.
    """
    groups = dict(enumerate(experiment.groups))
    candidates = [i for i, group in groups.items() if not group.collapsed] or list(groups)
    unmitigated = [
        i for i in candidates if groups[i].setting("mitigation") and not groups[i].is_mitigated
    ]
    reference = (baselines or unmitigated)[:1]
    others = [i for i in candidates if i not in reference]
    count = min(_MAX_INITIALLY_SHOWN - len(reference), len(others))
    spread = [others[round(place)] for place in np.linspace(0, len(others) - 1, count)]
    return sorted([*reference, *spread])


def _styles(experiment: Experiment, opening: list[int]) -> list[LineStyle]:
    """Give each opening configuration a colour of its own, and the others the styles left."""
    groups = experiment.groups
    own = dict(zip(opening, line_styles([groups[index] for index in opening]), strict=True))
    spare = cycle(style for style in line_styles(groups) if style not in own.values())
    return [own[index] if index in own else next(spare) for index in range(len(groups))]


def _seeds(runs: list[Item[Details]]) -> list[str]:
    seeds = {run.seed for run in runs}
    numbers = sorted(seed for seed in seeds if isinstance(seed, int))
    return [*map(show, numbers), *sorted(map(show, seeds.difference(numbers)))]


def _gap_views(runs: list[Item[Details]]) -> list[dict[str, Any]]:
    """Return a view of each measured window, long enough to show the usual recovery twice over."""
    lengths = defaultdict(list)
    recoveries = defaultdict(list)
    for run in runs:
        bounds = run.settings["bounds"]
        for (task, during), gap in run.value.metrics.windows.items():
            if not math.isnan(gap.TBP):
                switch = bounds[during - 1]
                lengths[task, switch, during].append(bounds[during] - switch)
                recoveries[task, switch, during].append(gap.TBP)
    gaps = []
    for window in sorted(lengths):
        task, switch, during = window
        wanted = max(_LEAST_STEPS, 2 * statistics.median(recoveries[window]))
        shown = min(wanted, max(lengths[window]))
        gaps.append(
            {
                "id": _window_id(task, during, switch),
                "task": task,
                "during": during,
                "switch": switch,
                "range": [switch - math.ceil(shown / 10), switch + math.ceil(shown)],
            }
        )
    return gaps


def _window_id(task: int, during: int, switch: int) -> str:
    """Name the view of a gap. A verdict on a task's own training goes with its other views."""
    return f"own-{task}" if task == during else f"gap-{task}-{during}-{switch}"


def _by_window(run: Item[Details]) -> dict[str, Verdict]:
    """Return a run's verdicts by the ids of their views, with `_PAIRED` before a paired one's."""
    bounds = run.settings["bounds"]  # Those of its configuration, which the views go by.
    return {
        _PAIRED * v.against_control + _window_id(v.task, v.during, bounds[v.during - 1]): v
        for v in (*run.value.verdicts, *run.value.paired_verdicts)
    }


def _configuration_data(
    configuration: Configuration, style: LineStyle, metrics: list[str], experiment: Experiment
) -> dict[str, Any]:
    group = configuration.group
    kinds: dict[str, Counter[str]] = defaultdict(Counter)
    for run in configuration.counted_runs:
        for window, verdict in _by_window(run).items():
            kinds[window][verdict.kind] += 1
    return {
        "name": configuration.name,
        "settings": printable(group.label(experiment.summary.keys)),
        "style": asdict(style),
        "bounds": group.settings["bounds"],
        "hasCopies": bool(group.copies),
        "faults": group.faults,
        "intervals": {metric: interval(group, metric)._asdict() for metric in metrics},
        "verdicts": {window: _over_seeds(window, counts) for window, counts in kinds.items()},
        "runs": [_run_data(run, metrics) for run in configuration.runs],
    }


def _over_seeds(window: str, kinds: Counter[str]) -> str:
    words = KINDS[min(kinds)] if kinds.total() == 1 else f"{tally(kinds)} of {kinds.total()} seeds"
    return f"against the control: {paired_words(words)}" if window.startswith(_PAIRED) else words


def _run_data(run: Item[Details], metrics: list[str]) -> dict[str, Any]:
    details = run.value
    texts = details.verdicts | details.paired_verdicts
    return {
        "seed": show(run.seed),
        "diverged": run.diverged,
        "metrics": {metric: details.metrics.overall[metric] for metric in metrics},
        "verdicts": {window: texts[verdict] for window, verdict in _by_window(run).items()},
        "curves": details.curves,
        "control": details.control,
        "difference": details.difference,
        "guard": details.guard,
        "guardText": details.guard_text,
        "probes": {name: probe.line for name, probe in details.probes.items()},
    }
