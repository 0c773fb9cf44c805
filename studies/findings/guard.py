"""What the guard achieves on data that it has not seen, beside plain training."""

from collections.abc import Iterable
from pathlib import Path

from stability_gap.analysis.pooling import mean_and_se
from stability_gap.reporting.tables import Cell, Number, Table
from studies.findings.closed import STEPS, steps_to_learn
from studies.findings.common import Measured, Section, Study

OPTIMIZERS = ("sgd", "nag", "adagrad", "rmsprop", "adam")
MOST_DEPTH = 1.25
MOST_ACC_LOST = 0.5
MOST_SLOWDOWN = 2


def section(root: Path) -> Section:
    guarded = Study(root, "guard")
    runs = [run for group in guarded.groups for run in guarded.runs(group)]
    seeds = sorted({run.config["seed"] for run in runs})
    measured = (item.value for group in guarded.groups for item in group.runs)
    deepest = max(gap.depth for metrics in measured for gap in metrics.windows.values())
    parts: dict[str, Table | str] = {
        "seeds": f"the seed{'s' if len(seeds) > 1 else ''} {', '.join(map(str, seeds))}",
        "deepest": f"{deepest:.2f}",
        "thesis": _thesis(Study(root, "whole_test_set"), guarded),
        "split": _split(Study(root, "guard_split")),
        "language": _language(Study(root, "guard_language")),
    }
    return Section(parts, {})


def _cell(values: Iterable[float], decimals: int = 2) -> Number:
    found = mean_and_se(list(values))
    return Number(found.mean, found.se, decimals)


def _metric(group: Measured, name: str, decimals: int = 2) -> Number:
    return _cell((item.value.overall[name] for item in group.runs), decimals)


def _measures(study: Study, optimizer: str) -> tuple[Number, Number, Number]:
    group = study.one({"optimizer": optimizer})
    steps = _cell((steps_to_learn(run.curves) for run in study.runs(group)), 0)
    return _metric(group, "depth"), _metric(group, "ACC"), steps


def _thesis(plain: Study, guarded: Study) -> Table:
    rows: list[list[Cell]] = []
    remarks = []
    for optimizer in OPTIMIZERS:
        plain_depth, plain_accuracy, plain_steps = _measures(plain, optimizer)
        depth, accuracy, steps = _measures(guarded, optimizer)
        rows.append([optimizer, plain_depth, depth, plain_accuracy, accuracy, plain_steps, steps])
        missed = {
            "depth": depth.mean > MOST_DEPTH,
            "ACC": accuracy.mean < plain_accuracy.mean - MOST_ACC_LOST,
            "steps": steps.mean > MOST_SLOWDOWN * plain_steps.mean,
        }
        remarks.append(", ".join(goal for goal, is_missed in missed.items() if is_missed))
    measures = (f"{name}, {arm}" for name in ("depth", "ACC", STEPS) for arm in ("plain", "guard"))
    return Table(["Optimizer", *measures], rows).with_remarks("Goals missed", remarks)


def _split(study: Study) -> Table:
    metrics = ("depth", "ACC", "old-ACC", "new-ACC")
    rows: list[list[Cell]] = []
    remarks = []
    for budget in (None, 5, 1):
        group = study.one({"mitigation.guard.budget": budget} if budget else {"mitigation": "none"})
        rows.append([str(budget), *(_metric(group, name) for name in metrics)])
        records = [run.record["guard"] for run in study.runs(group) if budget]
        stalled = sum(record["stalled_at"] is not None for record in records)
        remarks.append(f"{stalled} of {len(records)}" if records else "")
    return Table(["Budget", *metrics], rows).with_remarks("Warned of a stall", remarks)


def _language(study: Study) -> Table:
    rows: dict[str, list[Cell]] = {}
    for group in study.groups:
        name = "guard" if "guard" in study.runs(group)[0].record else "plain"
        rows[name] = [name, *(_metric(group, key, 3) for key in ("depth", "old-ACC", "new-ACC"))]
    header = ["Run", "depth", "Final English loss", "Final German loss"]
    return Table(header, [rows["plain"], rows["guard"]])
