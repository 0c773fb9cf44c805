"""What the page shows of a diagnosis: the figure of `plot`, and a table of the arms."""

import base64
import shlex
from pathlib import Path
from typing import Any

from stability_gap.metrics.definitions import decimals
from stability_gap.metrics.scores import Score
from stability_gap.reporting.figures.diagnosis import headline, plot_diagnosis
from stability_gap.reporting.plots import rendered
from stability_gap.reporting.tables import Number
from stability_gap.runs.diagnoses import ArmRecord, DiagnosisRecord, Estimate, Outcome, RemedyRecord


def diagnosis_view(folder: Path, record: DiagnosisRecord) -> dict[str, Any]:
    """Return the values of one diagnosis's section in page.html."""
    score = Score(**record["score"])
    digits = decimals("depth", score, abs(record["arms"][1]["new_score"] or 1))

    def row(label: str, cause: str | None, effect: str, outcome: ArmRecord | Outcome) -> list[str]:
        new_score = "" if outcome["new_score"] is None else f"{outcome['new_score']:.{digits}f}"
        return [label, cause or "", effect, _text(outcome["depth"], digits), new_score]

    rows = [
        row(arm["label"], arm["cause"], _effect(arm["effect"], arm["share"]), arm)
        for arm in record["arms"]
    ]
    if remedy := record["remedy"]:
        effect = _effect("removes", remedy["share"])
        rows.append(row("plain, on fresh data orders", None, "", remedy["plain"]))
        rows.append(row(f"remedy: {remedy['label']}", None, effect, remedy["remedied"]))
    unit = f" ({score.difference_unit})" if score.unit else ""
    return {
        "record": record,
        "folder": str(folder),
        "headline": headline(record),
        "figure": base64.b64encode(rendered(plot_diagnosis(record), "svg")).decode(),
        "header": ["arm", "tests", "% of the gap", f"depth{unit}", f"new task's {score.label}"],
        "rows": rows,
        "remedy": remedy and _advice(remedy),
    }


def _advice(remedy: RemedyRecord) -> dict[str, str]:
    helps = remedy["share"] is not None and remedy["share"]["low"] > 0
    return {
        "words": "To use the remedy:" if helps else "This remedy was tried, with no clear gain:",
        "lines": remedy["code"] or shlex.join(remedy["settings"] or []),
    }


def _effect(effect: str | None, share: Estimate | None) -> str:
    if effect is None:
        return ""
    return f"{effect} {_text(share, 0, 100)}" if share else "learns too little"


def _text(size: Estimate, digits: int, factor: int = 1) -> str:
    ends = (factor * size["low"], factor * size["high"])
    return Number(factor * size["mean"], decimals=digits, ends=ends).text()
