"""What the page shows of a diagnosis: the figure of `plot`, and a table of the arms."""

import base64
from pathlib import Path
from typing import Any

from stability_gap.metrics.definitions import decimals
from stability_gap.metrics.scores import Score
from stability_gap.reporting.figures.diagnosis import headline, plot_diagnosis
from stability_gap.reporting.plots import rendered
from stability_gap.reporting.tables import Number
from stability_gap.runs.diagnoses import Estimate, read_diagnosis


def diagnosis_view(folder: Path) -> dict[str, Any]:
    """Return the values of one diagnosis's section in page.html."""
    record = read_diagnosis(folder)
    score = Score(**record["score"])
    digits = decimals("depth", score, abs(record["arms"][1]["new_score"] or 1))
    arms = [
        (arm["label"], arm["cause"], arm["effect"], arm["share"], arm["depth"], arm["new_score"])
        for arm in record["arms"]
    ]
    if remedy := record["remedy"]:
        plain, remedied = remedy["plain"], remedy["remedied"]
        arms += [
            ("plain, on fresh data orders", None, None, None, plain["depth"], plain["new_score"]),
            (
                f"remedy: {remedy['label']}",
                None,
                "removes",
                remedy["share"],
                remedied["depth"],
                remedied["new_score"],
            ),
        ]
    rows = [
        [
            label,
            cause or "",
            f"{effect} {_text(share, 0, 100)}" if share else "learns too little" if effect else "",
            _text(depth, digits),
            "" if new_score is None else f"{new_score:.{digits}f}",
        ]
        for label, cause, effect, share, depth, new_score in arms
    ]
    unit = f" ({score.difference_unit})" if score.unit else ""
    return {
        "record": record,
        "folder": str(folder),
        "headline": headline(record),
        "figure": base64.b64encode(rendered(plot_diagnosis(record), "svg")).decode(),
        "header": ["arm", "tests", "% of the gap", f"depth{unit}", f"new task's {score.label}"],
        "rows": rows,
    }


def _text(size: Estimate, digits: int, factor: int = 1) -> str:
    ends = (factor * size["low"], factor * size["high"])
    return Number(factor * size["mean"], decimals=digits, ends=ends).text()
