"""Which stored runs belong to which published value, and how far apart the two lie."""

import csv
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stability_gap.analysis.pooling import Estimate, mean_and_se
from stability_gap.errors import InputError
from stability_gap.metrics.curves import Curves
from studies.findings.common import Study
from studies.replications import measures
from studies.thesis.agreement import LIMIT, spread


@dataclass(frozen=True)
class Replication:
    """`rows` holds each configuration's values of `keys`, with None where it has no such key."""

    title: str
    measure: Callable[[Curves], Mapping[str, float]]
    keys: Sequence[str]
    rows: Mapping[str, tuple[Any, ...]]


def _rodriguez_garcia(scenario: str, rate: float) -> Replication:
    return Replication(
        f"Rodriguez-Garcia et al., {scenario}",
        measures.rodriguez_garcia,
        ("optimizer", "optimizer.momentum", "mitigation.ngm.rate"),
        {
            "NGM-SGD": ("sgd", 0, rate),
            "SGD with momentum": ("sgd", 0.9, None),
            "Adam": ("adam", None, None),
            "SGD": ("sgd", 0, None),
        },
    )


# By the name of the experiment file, which is also that of the runs' folder and of the CSV file.
REPLICATIONS = {
    "reuss": Replication(
        "Reuss",
        measures.reuss,
        ("mitigation.curriculum.steps", "mitigation.adaptive_curriculum.floor"),
        {
            "Replay": (None, None),
            "Linear over 50 steps": (50, None),
            "Adaptive": (None, 0),
            "Adaptive with floor 0.2": (None, 0.2),
        },
    ),
    "rodriguez_garcia_rotated": _rodriguez_garcia("rotated", 0.5),
    "rodriguez_garcia_split": _rodriguez_garcia("split", 0.4),
    "rodriguez_garcia_cifar": Replication(
        "Rodriguez-Garcia et al., CIFAR-10",
        measures.rodriguez_garcia_first_switch,
        ("optimizer", "mitigation.ngm.rate"),
        {"NGM-SGD": ("sgd", 0.2), "SGD with momentum": ("sgd", None), "Adam": ("adam", None)},
    ),
    "zhankov": Replication(
        "Zhankov",
        measures.zhankov,
        ("mitigation.neuronal_decay.strength",),
        {"Plain": (None,), "Neuronal decay": (1e-5,)},
    ),
}


@dataclass(frozen=True)
class Comparison:
    configuration: str
    measure: str
    ours: Estimate
    published: Estimate

    @property
    def z(self) -> float:
        """The difference in combined standard errors. A single run takes the published spread."""
        own = self.ours.se if self.ours.n > 1 else spread(self.published)
        return (self.ours.mean - self.published.mean) / math.hypot(own, self.published.se)

    @property
    def agrees(self) -> bool:
        return abs(self.z) <= LIMIT


def published(name: str) -> dict[tuple[str, str], Estimate]:
    """Return the published values by configuration and measure."""
    text = (Path(__file__).parent / "published" / f"{name}.csv").read_text(encoding="utf-8")
    return {
        (row["configuration"], row["measure"]): Estimate(
            float(row["mean"]), float(row["sd"]) / math.sqrt(int(row["runs"])), int(row["runs"])
        )
        for row in csv.DictReader(text.splitlines())
    }


def compare(root: Path, name: str) -> list[Comparison]:
    replication = REPLICATIONS[name]
    if not any((root / name).glob("*/run.json")):
        raise InputError(f"{root / name} holds no runs. Make them with experiment={name}.")
    study = Study(root, name)
    measured = {}
    for row, wanted in replication.rows.items():
        groups = [g for g in study.groups if tuple(map(g.setting, replication.keys)) == wanted]
        if len(groups) != 1:
            raise InputError(
                f"{root / name} must hold one configuration for '{row}', not {len(groups)}. "
                f"Make it with experiment={name}."
            )
        measured[row] = [replication.measure(run.curves) for run in study.runs(groups[0])]
    return [
        Comparison(row, measure, mean_and_se([run[measure] for run in measured[row]]), value)
        for (row, measure), value in published(name).items()
    ]
