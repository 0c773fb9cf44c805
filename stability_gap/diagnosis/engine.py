"""The course of a diagnosis: the control, the arms, the cause and the remedy, and their files."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from stability_gap.diagnosis import rule
from stability_gap.diagnosis.arms import CONTROL, LADDER, PLAIN, Arm, Switch, Trial, choose_arms
from stability_gap.diagnosis.remedies import kind_of_remedy
from stability_gap.diagnosis.rule import ArmCurves, estimate, share_of
from stability_gap.diagnosis.surgery import LowPoint, Surgery
from stability_gap.diagnosis.text import describe, reason_for
from stability_gap.errors import InputError
from stability_gap.methods.gradients import trained
from stability_gap.metrics.curves import Curves, Values
from stability_gap.metrics.scores import ACCURACY
from stability_gap.metrics.verdicts import check_tolerance, default_tolerance
from stability_gap.runs import diagnoses
from stability_gap.runs.diagnoses import ArmRecord, DiagnosisRecord, Estimate, MeanCurves, Outcome
from stability_gap.runs.record import Record
from stability_gap.runs.writer import RunWriter, check_writable, free_paths
from stability_gap.utils import hardware
from stability_gap.utils.checks import check_int

ORDERS = 5
FIGURE = "diagnosis.png"
_REMEDY_LENGTH = 2  # Times that of an arm, so that a slower remedy can catch up.


@dataclass(frozen=True)
class Diagnosis:
    """What `stability_gap.diagnose` returns. Printing it gives the whole finding.

    Attributes:
        record: The finding as plain values, as `--format json` prints it.
        folder: Where the record, its figure and the arms' runs are, or None.
    """

    record: DiagnosisRecord
    folder: Path | None

    @property
    def cause(self) -> str:
        """The name of the main cause, or "none" or "undecided"."""
        return self.record["cause"]

    def summary(self) -> str:
        """Return the finding as the command prints it."""
        return describe(self.record)

    def __repr__(self) -> str:
        return self.summary()


class ArmRunner:
    """Train arms on several data orders, and store each as a run below `folder`, if given."""

    def __init__(self, switch: Switch, orders: int, folder: Path | None, bar: tqdm) -> None:
        self._switch = switch
        self._orders = orders
        self._folder = folder
        self._bar = bar
        self.surgeries: list[Surgery] = []  # One for each order of the plain arm.

    def run(self, arm: Arm, steps: int, fresh: bool = False) -> ArmCurves:
        """Train an arm on each order. `fresh` orders are others than those of the diagnosis."""
        self._bar.set_description_str(arm.name)
        first = 1 + fresh * self._orders
        scores = [self._run_once(arm, steps, order) for order in range(first, first + self._orders)]
        is_accuracy = self._switch.score == ACCURACY
        oriented = self._switch.score.sign * np.array(scores)
        return ArmCurves(old=oriented[..., 0], new=oriented[..., 1], is_accuracy=is_accuracy)

    def _run_once(self, arm: Arm, steps: int, order: int) -> Values:
        switch = self._switch
        with switch.trial(arm, order) as trial:
            if arm is PLAIN:
                low_point = LowPoint(switch, trial)
                scores = self._train(trial, arm, steps, low_point.watch)
                self.surgeries.append(low_point.operate(order))
            else:
                scores = self._train(trial, arm, steps, lambda old_score: None)
        if self._folder:
            self._store(self._folder, arm, order, scores)
        return scores

    def _train(self, trial: Trial, arm: Arm, steps: int, watch: Callable[[float], None]) -> Values:
        """Return the old and the new score [evaluations, 2], with NaN where one is not finite."""
        scores = np.full((steps + 1, 2), np.nan)
        for step in range(steps + 1):
            for _ in range(arm.stretch if step else 0):
                trial.update()
                self._bar.update()
            if not trained(trial.evaluator.model)[-1].isfinite().all():
                break  # Such a model still has an accuracy, which would hide that it has diverged.
            with trial.evaluator.measuring():
                scores[step] = self._switch.scores(trial.evaluator.model)
                watch(scores[step, 0])
        return np.where(np.isfinite(scores), scores, np.nan)

    def _store(self, folder: Path, arm: Arm, order: int, scores: Values) -> None:
        switch = self._switch
        steps = np.arange(len(scores)) * arm.stretch
        broken = steps[np.isnan(scores).any(axis=1)]
        config = {
            "source": "diagnosis",
            "diagnosis": folder.name,
            "name": arm.name,
            "seed": order,
            "eval": {"resample": False, "score": switch.score.to_config()},
        }
        record = Record(
            diverged_at=int(broken[0]) if len(broken) else None,
            test_sizes=switch.test_sizes,
            versions=hardware.versions(),
        )
        with RunWriter(folder / f"{arm.name}_seed{order}", config) as writer:
            writer.begin()
            writer.finish(Curves(steps, scores, (0,), switch.score, ("old", "new")), record)


def diagnose_switch(
    switch: Switch,
    output_dir: Path | None,
    steps: int | None = None,
    orders: int = ORDERS,
    tolerance: float | None = None,
    progress: bool = True,
) -> Diagnosis:
    """Diagnose a switch, and store the finding in a new folder below `output_dir`, if given."""
    check_options(steps, orders, tolerance)
    steps = steps or min(switch.steps, switch.most_steps)
    if steps > switch.most_steps:
        raise InputError(f"steps is {steps}, but the new task has only {switch.most_steps}.")
    old_score, update_time, evaluation_time = _measure_start(switch)
    arms, optimizer = choose_arms(switch)
    folder = None
    if output_dir:
        (folder,) = free_paths([output_dir / f"diagnosis_{switch.name}"])
        check_writable(folder)

    lengths = [(arm, steps) for arm in (CONTROL, PLAIN, *arms, *LADDER)]
    lengths += 2 * [(PLAIN, min(_REMEDY_LENGTH * steps, switch.most_steps))]
    updates = orders * sum(length * arm.stretch for arm, length in lengths)
    if progress:
        seconds = orders * sum(
            length * (arm.stretch * arm.old_factor * update_time + evaluation_time)
            for arm, length in lengths
        )
        print(
            f"At most {len(lengths)} arms on {orders} data orders: {updates:,} updates, "
            f"or about {tqdm.format_interval(seconds)}.",
            file=sys.stderr,
        )
    interval = 0.1 if sys.stderr.isatty() else 5
    with tqdm(total=updates, disable=not progress, mininterval=interval, leave=False) as bar:
        runner = ArmRunner(switch, orders, folder, bar)
        tolerance = tolerance or default_tolerance(switch.score, abs(old_score))
        record = _Investigation(switch, runner, steps, tolerance).carry_out(arms, optimizer)
    if folder:
        from stability_gap.reporting.figures.diagnosis import save_diagnosis  # Slow to import.

        diagnoses.write_diagnosis(folder, record)
        save_diagnosis(record, folder / FIGURE)
    return Diagnosis(record, folder)


def check_options(steps: int | None, orders: int, tolerance: float | None) -> None:
    if steps is not None:
        check_int("steps", steps, 2)
    check_int("orders", orders, 2)
    check_tolerance(tolerance)


def _measure_start(switch: Switch) -> tuple[float, float, float]:
    """Return the old score at the switch, and the seconds of an update and of an evaluation."""
    with switch.trial(PLAIN, order=0) as trial:
        with trial.evaluator.measuring():
            scores = switch.scores(trial.evaluator.model)
        if not np.isfinite(scores).all():
            raise InputError(f"The model's {switch.score.name} is not finite before the switch.")
        trial.update()  # The first update and the first evaluation set things up.
        start = time.perf_counter()
        if switch.most_steps > 1:
            trial.update()
        middle = time.perf_counter()
        with trial.evaluator.measuring():
            switch.scores(trial.evaluator.model)
        return scores[0], middle - start, time.perf_counter() - middle


class _Investigation:
    """Run the arms that the rule needs, and fill the record. Making it runs the first two."""

    def __init__(self, switch: Switch, runner: ArmRunner, steps: int, tolerance: float) -> None:
        self._switch = switch
        self._runner = runner
        self._steps = steps
        self._tolerance = tolerance
        self._control = runner.run(CONTROL, steps)
        self._plain = runner.run(PLAIN, steps)
        self._gaps = self._plain.depths - self._control.depths
        self._shares: dict[str, Estimate | None] = {}
        self._record = DiagnosisRecord(
            format_version=diagnoses.FORMAT_VERSION,
            name=switch.name,
            score=switch.score.to_config(),
            orders=len(self._gaps),
            steps=steps,
            tolerance=tolerance,
            cause="undecided",
            also=[],
            reason="",
            gap=estimate(self._gaps),
            arms=[self._arm_record(CONTROL, self._control), self._arm_record(PLAIN, self._plain)],
            gradient_ratio=None,
            loss_rise=None,
            layers=[],
            remedy=None,
            notes=[],
        )

    def carry_out(self, arms: Sequence[Arm], optimizer: Any) -> DiagnosisRecord:
        record = self._record
        old_size = self._switch.test_sizes[0]
        example = 100 / old_size if old_size and self._plain.is_accuracy else 0.0
        has_gap = rule.has_gap(self._gaps, self._tolerance, example)
        control_falls = self._control.drops.mean() > self._tolerance
        deciding_arm = None
        if has_gap == "yes":
            deciding_arm = self._find_cause(arms)
        elif has_gap == "no" and not control_falls:
            record["cause"] = "none"
        record["reason"] = reason_for(record, has_gap, deciding_arm)
        if deciding_arm and record["cause"] != "undecided":
            self._try_remedy(deciding_arm, optimizer)

        mean_drops = self._plain.drops.mean(axis=0)
        if has_gap == "yes" and mean_drops[-1] > mean_drops.max() / 2:
            record["notes"].append(
                f"Most of the drop is still there after {self._steps} steps, so it may last or "
                "deepen. Longer arms (steps) would tell."
            )
        if control_falls:
            record["notes"].append(
                "The control falls too. Check that the old data and the rate are those that the "
                "model was trained on (from Python, give lr_before)."
            )
        plain = self._plain
        is_beyond = not plain.is_accuracy and (plain.depths == plain.ceiling).any()
        if is_beyond or np.isnan(plain.old).any():
            record["notes"].append(f"Plain training diverged, which counts as {plain.ceiling:.3g}.")
        return record

    def _find_cause(self, arms: Sequence[Arm]) -> str | None:
        """Name the cause in the record, and return the arm that decides on it."""
        record = self._record
        self._add_surgery()
        for arm in arms:
            self._add_arm(arm)
        for rung in LADDER:
            finest = self._add_arm(rung)
            deciding = rule.deciding_arms(self._shares)
            answers = [self._answer(name) for cause, name in deciding.items() if cause != "head"]
            if "yes" in answers:
                break
        first_drop = finest.drops[:, 1].mean()
        new_gradient_leads = record["gradient_ratio"] is not None and record["gradient_ratio"] < 1
        follows_path = new_gradient_leads and first_drop < 0.75 * finest.depths.mean()
        record["cause"], deciding_arm = rule.name_cause(self._shares, follows_path)
        record["also"] = rule.other_causes(self._shares, record["cause"])
        if "head" in record["also"] and not self._runner.surgeries[0].features_train:
            record["also"].remove("head")  # Nothing else could have moved.
        return deciding_arm

    def _answer(self, arm_name: str) -> rule.Answer:
        return rule.explains(self._shares[arm_name])

    def _add_arm(self, arm: Arm) -> ArmCurves:
        curves = self._runner.run(arm, self._steps)
        parts: Values | None = curves.depths - self._control.depths
        if arm.effect == "removes":
            parts = rule.removed_depths(self._plain, curves, self._tolerance)
        self._shares[arm.name] = None if parts is None else share_of(parts, self._gaps)
        self._record["arms"].append(self._arm_record(arm, curves))
        return curves

    def _add_surgery(self) -> None:
        record = self._record
        surgeries = self._runner.surgeries
        plain = self._plain
        record["gradient_ratio"] = _finite(np.mean([s.gradient_ratio for s in surgeries]))
        if np.isnan(plain.old).any():  # It has diverged, and so has no low point.
            return
        for arm in surgeries[0].scores:
            scores = self._switch.score.sign * np.array([[s.scores[arm]] for s in surgeries])
            drops = plain.drop_to(scores)[:, 0]
            # One evaluation has no lowest point by chance, so there is no control's to subtract.
            self._shares[arm.name] = share_of(plain.depths - drops, plain.depths)
            record["arms"].append(self._arm_record(arm, drops))
        if all(math.isfinite(s.loss_rise + sum(s.layers.values())) for s in surgeries):
            record["loss_rise"] = estimate(np.array([s.loss_rise for s in surgeries]))
            for name in dict.fromkeys(name for s in surgeries for name in s.layers):
                rises = np.array([s.layers.get(name, 0.0) for s in surgeries])
                record["layers"].append({"name": name, "rise": estimate(rises)})

    def _try_remedy(self, deciding_arm: str, optimizer: Any) -> None:
        switch = self._switch
        steps = self._steps
        kind = kind_of_remedy(self._record["cause"], deciding_arm)
        rung = LADDER[0] if self._answer(LADDER[0].name) == "yes" else LADDER[1]
        remedy = switch.remedy(kind, optimizer, rung.stretch, steps)
        length = min(_REMEDY_LENGTH * steps, switch.most_steps)
        try:
            remedied = self._runner.run(Arm("remedy", remedy.label, remedy=remedy), length, True)
        except InputError as error:
            self._record["notes"].append(f"The remedy, to {remedy.label}, does not fit: {error}")
            return
        plain = self._runner.run(replace(PLAIN, name="plain_again"), length, fresh=True)
        removed = rule.removed_depths(plain, remedied, self._tolerance)
        share = None if removed is None else share_of(removed, plain.depths)
        gain = self._plain.final_gains.mean()
        target = plain.new[0, 0] + 0.9 * gain if gain > self._tolerance else None
        self._record["remedy"] = {
            "label": remedy.label,
            "settings": remedy.settings,
            "code": remedy.code,
            "share": share,
            "target": None if target is None else float(switch.score.sign * target),
            "plain": self._outcome(plain, target),
            "remedied": self._outcome(remedied, target),
        }

    def _outcome(self, curves: ArmCurves, target: float | None) -> Outcome:
        means = self._mean_curves(curves, stretch=1)
        reached = np.flatnonzero(curves.new.mean(axis=0) >= (np.inf if target is None else target))
        return Outcome(
            depth=estimate(curves.signed_depths),
            new_score=means["new"][self._steps],
            steps_to_target=int(reached[0]) if len(reached) else None,
            curves=means,
        )

    def _arm_record(self, arm: Arm, result: ArmCurves | Values) -> ArmRecord:
        """`result` is an arm's curves, or the drops that surgery has left."""
        means = self._mean_curves(result, arm.stretch) if isinstance(result, ArmCurves) else None
        return ArmRecord(
            name=arm.name,
            label=arm.label,
            cause=arm.cause,
            effect=arm.effect if arm.cause else None,
            share=self._shares.get(arm.name),
            depth=estimate(result.signed_depths if isinstance(result, ArmCurves) else result),
            new_score=means["new"][-1] if means else None,
            stretch=arm.stretch,
            curves=means,
        )

    def _mean_curves(self, curves: ArmCurves, stretch: int) -> MeanCurves:
        sign = self._switch.score.sign
        return MeanCurves(
            steps=[stretch * step for step in range(curves.old.shape[1])],
            old=list(map(_finite, sign * curves.old.mean(axis=0))),
            new=list(map(_finite, sign * curves.new.mean(axis=0))),
        )


def _finite(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None
