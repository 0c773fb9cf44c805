"""A diagnosis in words, for one screen."""

import math
import shlex
import textwrap

from stability_gap.metrics.scores import Score
from stability_gap.reporting.brief import WIDTH
from stability_gap.reporting.tables import align
from stability_gap.runs.diagnoses import ArmRecord, DiagnosisRecord, Estimate, Outcome, RemedyRecord

_MEANINGS = {
    "restart": "A fresh optimizer or a rising rate makes the gap, more than the new data do.",
    "batch_norm": "Batch norm's running statistics move away from the old data.",
    "second_moment": "The second moment is stale, so the first updates are too long.",
    "momentum": "Momentum carries the weights too far.",
    "replay_noise": "Each update has too few old examples.",
    "overshoot": "The steps are too long, and shorter ones remove most of the gap.",
    "head": "The classifier moves, while the features hold.",
    "path": "The new task's gradient leads, and shorter steps take the same way down.",
}
_SHOWN_LAYERS = 3


def reason_for(record: DiagnosisRecord, has_gap: str, deciding_arm: str | None) -> str:
    """Say in a sentence what the record's cause means, or why it has none."""
    if record["cause"] in _MEANINGS:
        return _MEANINGS[record["cause"]]
    if record["cause"] == "none":
        size = f"{record['tolerance']:.2g} {Score(**record['score']).difference_unit}".rstrip()
        return f"The switch makes no gap of {size} or more beyond the control's."
    if has_gap == "no":
        return "The old score falls about as far without the new data."
    if has_gap == "unclear":
        return "A gap is neither shown nor ruled out. Try more orders, or more test examples."
    if deciding_arm:
        cause = next(arm["cause"] for arm in record["arms"] if arm["name"] == deciding_arm)
        return f"There is a gap, but the test of {cause} is unclear. Try more orders."
    return "There is a gap, but no single experiment explains most of it."


def describe(record: DiagnosisRecord) -> str:
    """Return the whole finding."""
    words = _Wording(record)
    also = f" Also counts: {', '.join(record['also'])}." if record["also"] else ""
    parts = [
        _fill(f"Cause: {record['cause']}. {record['reason']}{also}") + "\n" + words.gap(),
        words.table(),
        words.layers(),
        words.remedy(record["remedy"]) if record["remedy"] else "",
        "\n".join(map(_fill, record["notes"])),
    ]
    return "\n\n".join(filter(None, parts))


class _Wording:
    """The paragraphs of one record, with as many decimals as suit its score."""

    def __init__(self, record: DiagnosisRecord) -> None:
        self._record = record
        self._score = Score(**record["score"])
        self._decimals = max(0, 1 - math.floor(math.log10(record["tolerance"] or 1)))

    def gap(self) -> str:
        record = self._record
        unit = f" {self._score.difference_unit}".rstrip()
        return _fill(
            f"Depth in the old {self._score.name} within {record['steps']} steps: "
            f"{self._number(record['arms'][1]['depth']['mean'])}{unit}, or "
            f"{self._interval(record['gap'])} beyond the control. Brackets are 95% "
            f"intervals over {record['orders']} data orders."
        )

    def table(self) -> str:
        arms = self._record["arms"]
        rows = [["experiment", "depth", f"new {self._score.name}", "share of the gap"]]
        for arm in arms:
            new_score = self._number(arm["new_score"]) if arm["curves"] else ""
            rows.append([arm["label"], self._number(arm["depth"]["mean"]), new_score, _effect(arm)])
        if len(arms) == 2:
            return align([row[:3] for row in rows], left=[0])
        footer = "Shares do not add up. An arm that trains removes its share at matched progress."
        tested = {"path", *(arm["cause"] for arm in arms)}
        if untested := [cause for cause in _MEANINGS if cause not in tested]:
            footer += f" No test applies to {', '.join(untested)}."
        return f"{align(rows, left=[0, 3])}\n{_fill(footer)}"

    def layers(self) -> str:
        record = self._record
        if not record["loss_rise"]:
            return ""
        layers = sorted(record["layers"], key=lambda layer: -layer["rise"]["mean"])
        parts = [f"{layer['rise']['mean']:.3g} in {layer['name']!r}" for layer in layers]
        if rest := layers[_SHOWN_LAYERS:]:
            total = sum(layer["rise"]["mean"] for layer in rest)
            parts[_SHOWN_LAYERS:] = [f"{total:.3g} in the rest"]
        text = f"The old training loss changes by {record['loss_rise']['mean']:+.3g}. By layer: "
        text += f"{', '.join(parts)}."
        if record["gradient_ratio"] is not None:
            text += f" At the switch, |old gradient| / |new| is {record['gradient_ratio']:.2g}."
        return _fill(text)

    def remedy(self, remedy: RemedyRecord) -> str:
        plain = remedy["plain"]
        remedied = remedy["remedied"]
        name = self._score.name
        text = (
            f"Remedy: {remedy['label']}. On fresh data orders the depth is "
            f"{self._depth(remedied)} instead of {self._depth(plain)}"
        )
        helps = remedy["share"] is not None and remedy["share"]["low"] > 0
        if remedy["share"] is None:
            text += ", but it learns less than half as much"
        elif not helps:
            text += ", which is no clear gain at matched progress"
        if remedy["target"] is None:
            text += (
                f". Price: the new {name} is {self._number(remedied['new_score'])} instead of "
                f"{self._number(plain['new_score'])} after {self._record['steps']} steps."
            )
        else:
            needed, usual = (
                outcome["steps_to_target"] or f"more than {outcome['curves']['steps'][-1]}"
                for outcome in (remedied, plain)
            )
            target = self._number(remedy["target"])
            text += f". Price: a new {name} of {target} takes {needed} steps instead of {usual}."
        lines = remedy["code"] or shlex.join(remedy["settings"] or [])
        advice = "At the switch, add" if remedy["code"] else "Add"
        text += f" {advice if helps else 'This was tried'}:"
        return f"{_fill(text)}\n{textwrap.indent(lines.rstrip(), '    ')}"

    def _depth(self, outcome: Outcome) -> str:
        """A curve that has not turned yet may go deeper."""
        old = [self._score.sign * value for value in outcome["curves"]["old"] if value is not None]
        is_falling = old.index(min(old)) >= 0.8 * len(old) and outcome["depth"]["low"] > 0
        return ("at least " if is_falling else "") + self._interval(outcome["depth"])

    def _number(self, value: float | None) -> str:
        return "diverged" if value is None else f"{value:z.{self._decimals}f}"

    def _interval(self, found: Estimate) -> str:
        mean, low, high = map(self._number, (found["mean"], found["low"], found["high"]))
        if math.isclose(found["low"], found["high"]):  # Equal values give no interval.
            return f"{mean} (in every order)"
        return f"{mean} [{low}, {high}]"


def _effect(arm: ArmRecord) -> str:
    share = arm["share"]
    if arm["effect"] is None:
        return ""
    if share is None:
        return "learns too little"
    if share["mean"] < -1 and arm["effect"] == "removes":
        return "makes it far deeper"
    interval = f"[{100 * share['low']:z.0f}, {100 * share['high']:z.0f}]"
    return f"{arm['effect']} {share['mean']:z.0%} {interval}"


def _fill(text: str) -> str:
    return textwrap.fill(text, WIDTH)
