"""What the guard achieves on data that it has not seen, beside plain training."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

from stability_gap.reporting.tables import Cell, Number, Table
from studies.findings.closed import STEPS, steps_to_learn
from studies.findings.common import Measured, Section, Study, means

OPTIMIZERS = {
    "SGD": "sgd",
    "NAG": "nag",
    "AdaGrad": "adagrad",
    "RMSprop": "rmsprop",
    "Adam": "adam",
}
SPLIT_BUDGETS = (5, 1)


def section(root: Path) -> Section:
    guarded = Study(root, "guard")
    seeds = sorted({run.config["seed"] for g in guarded.groups for run in guarded.runs(g)})
    parts: dict[str, Table | str] = {
        "seeds": f"the seed{'s' if len(seeds) > 1 else ''} {', '.join(map(str, seeds))}",
        "thesis": _thesis(Study(root, "whole_test_set"), guarded),
        "split": _split(Study(root, "guard_split")),
    }
    return Section(parts, {})


def _thesis(plain: Study, guarded: Study) -> Table:
    rows: list[list[Cell]] = []
    for label, name in OPTIMIZERS.items():
        pairs = [(study, study.one({"optimizer": name})) for study in (plain, guarded)]
        row: list[Cell] = [label]
        for metric in ("depth", "ACC"):
            row += [Number(fmean(r.value.overall[metric] for r in g.runs)) for _, g in pairs]
        for study, group in pairs:
            steps = fmean(steps_to_learn(run.curves) for run in study.runs(group))
            row.append(Number(steps, decimals=0))
        rows.append([*row, _kept(*pairs[1])])
    measures = (f"{name}, {arm}" for name in ("depth", "ACC", STEPS) for arm in ("plain", "guard"))
    return Table(["Optimizer", *measures, "Kept"], rows)


def _split(study: Study) -> Table:
    groups: Mapping[str, Measured] = {
        "None": study.one({"mitigation": "none"}),
        **{str(b): study.one({"mitigation.guard.budget": b}) for b in SPLIT_BUDGETS},
    }
    table = means("Budget", groups, ("depth", "ACC", "old-ACC", "new-ACC"))
    remarks = []
    for group in groups.values():
        records = [run.record["guard"] for run in study.runs(group) if "guard" in run.record]
        stalled = sum(record["stalled_at"] is not None for record in records)
        remarks.append(f"{stalled} of {len(records)}" if records else "")
    return table.with_remarks("Warned of a stall", remarks)


def _kept(study: Study, group: Measured) -> Number:
    return Number(fmean(run.record["guard"]["kept"] for run in study.runs(group)))
