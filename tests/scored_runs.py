"""Made-up stored runs of any score, as the recorder would leave them."""

import numpy as np

from stability_gap.config.identity import folder_name
from stability_gap.evaluation.steps import StepRule
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.scores import ACCURACY, LOSS, Score
from stability_gap.runs.diagnoses import DiagnosisRecord, write_diagnosis
from stability_gap.runs.writer import RunWriter

HOSTILE = Score(r"=<b>a</b> $\x{$ *_|", higher_is_better=False, unit="@<i>&amp;%$")


def scored_run(
    root,
    name="a",
    seed=0,
    *,
    score=LOSS,
    level=3.0,
    depth=0.5,
    switches=(100,),
    schedule="regular",
    unseen_last=False,
    diverged_at=None,
    test_size=100,
    settings=None,
    names=(),
    last_level=None,
    record=None,
    probes=None,
):
    """Store a run that ends 200 steps after its last switch.

    All tasks stay at `level`, but old ones are `depth` worse from 3 to 12 steps after a switch.
    """
    end = switches[-1] + 200
    values = np.full((end + 1, len(switches) + 1), float(level))
    if last_level is not None:
        values[:, -1] = last_level
    for task, switch in enumerate(switches, 1):
        values[:switch, task] = np.nan
        values[switch + 3 : switch + 13, :task] = level - score.sign * depth
    sizes = [test_size] * values.shape[1]
    if unseen_last:
        values[:, -1], sizes[-1] = np.nan, None
    if diverged_at is not None:
        values[diverged_at:] = np.nan
    rule, steps = StepRule(schedule, 1), [0]
    for start, stop in zip((0, *switches), (*switches, end), strict=True):
        steps += [
            step for step in range(start + 1, stop + 1) if rule.due_tasks(step, start, stop, 1)
        ]
    evaluation = {"every": 1, "samples": "all", "resample": False}
    if schedule != "regular":
        evaluation["schedule"] = schedule
    if score != ACCURACY:
        evaluation["score"] = score.to_config()
    config = {"source": "recorder", "name": name, "seed": seed, "eval": evaluation}
    config |= settings or {}
    with RunWriter(root / folder_name(config), config) as writer:
        curves = Curves(np.array(steps), values[steps], tuple(switches), score, names)
        writer.finish(
            curves, {"diverged_at": diverged_at, "test_sizes": sizes} | (record or {}), probes
        )


def two_rivals(root, score=LOSS, scale=1.0, **options):
    """Store three seeds each of `a` and `b`.

    In units of `scale`, `a` has the mean level 3.01 and depth 0.51, and `b` 4.02 and 0.22.
    """
    for seed in range(3):
        for name, level, depth, spread in (("a", 3, 0.5, 0.01), ("b", 4, 0.2, 0.02)):
            level, depth = (scale * (value + seed * spread) for value in (level, depth))
            scored_run(root, name, seed, score=score, level=level, depth=depth, **options)


def diagnosed(folder):
    """Store a made-up diagnosis of a loss, with the runs of two of its arms. Return its record."""

    def estimate(mean):
        return {"mean": mean, "low": mean - 0.125, "high": mean + 0.125}

    def arm(name, depth, cause=None, share=None, stretch=1):
        curves = {"steps": [0, stretch, 2 * stretch], "old": [3, 3 + depth, 3], "new": [5, 4, None]}
        facts = {"name": name, "label": rf"<b>$\{name}$", "cause": cause, "stretch": stretch}
        sizes = {"share": share and estimate(share), "depth": estimate(depth), "new_score": 4.0}
        return facts | sizes | {"effect": cause and "removes", "curves": curves}

    arms = [arm("control", 0), arm("plain", 1), arm("ladder_3", 0.25, "overshoot", 0.75, 3)]
    arms += [arm("no_momentum", 3, "momentum", -2), arm("rate_0", 0, "batch_norm")]
    outcome = arm("remedy", 0.5) | {"steps_to_target": None}
    remedy = {"label": "less", "settings": ["lr=0.1"], "code": None, "share": estimate(0.5)}
    record = dict.fromkeys(DiagnosisRecord.__required_keys__) | {
        "format_version": 1,
        "score": LOSS.to_config(),
        "orders": 3,
        "steps": 2,
        "tolerance": 0.15,
        "cause": "overshoot",
        "also": [],
        "reason": "The steps are too long.",
        "arms": arms,
        "layers": [{"name": "head", "rise": estimate(0.5)}],
        "remedy": remedy | {"plain": outcome, "remedied": outcome},
        "notes": [],
    }
    for name, depth in (("control", 0), ("plain", 1)):
        settings = {"source": "diagnosis", "diagnosis": folder.name}
        scored_run(folder, name, depth=depth, switches=(0,), settings=settings)
    write_diagnosis(folder, record)
    return record
