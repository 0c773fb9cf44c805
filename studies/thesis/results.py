"""The thesis's configurations, its published numbers, and our runs of each."""

import csv
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from stability_gap.analysis.collect import Value, collect
from stability_gap.analysis.pooling import Estimate, Group, pool
from stability_gap.errors import InputError
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.definitions import THESIS_METRICS, Metrics, compute_metrics
from stability_gap.runs.store import Run

NAMES = {"sgd": "SGD", "nag": "NAG", "adagrad": "AdaGrad", "rmsprop": "RMSprop", "adam": "Adam"}
EXPERIMENTS = ("benchmark", "grid", "three_layers", "one_initialisation")


class Setting(NamedTuple):
    """An optimizer, its learning rate, and its momentum, alpha or betas."""

    optimizer: str
    lr: float
    extra: Any = None

    @property
    def name(self) -> str:
        return NAMES[self.optimizer]

    @property
    def detail(self) -> str:
        if self.optimizer == "adam":
            return "β = ({}, {})".format(*self.extra)
        symbol = "α" if self.optimizer == "rmsprop" else "μ"
        return "" if self.extra is None else f"{symbol} = {self.extra:g}"

    @property
    def label(self) -> str:
        """A name that tells the benchmark's configurations apart."""
        return f"{self.name}, {self.detail}" if self.optimizer in ("sgd", "nag") else self.name


CHOSEN = {
    "sgd": Setting("sgd", 0.1, 0.9),
    "nag": Setting("nag", 0.1, 0.9),
    "adagrad": Setting("adagrad", 0.01),
    "rmsprop": Setting("rmsprop", 0.001, 0.9),
    "adam": Setting("adam", 0.001, (0.9, 0.99)),
}
ADAPTIVE = [CHOSEN[name] for name in ("adagrad", "rmsprop", "adam")]
Published = dict[Setting, dict[str, Estimate]]


def _rows(name: str) -> list[dict[str, str]]:
    with (Path(__file__).parent / "published" / name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _table6() -> Published:
    table = {}
    for row in _rows("table6.csv"):
        setting = CHOSEN[row["optimizer"]]
        if row["momentum"]:
            setting = setting._replace(extra=float(row["momentum"]))
        table[setting] = {
            m: Estimate(float(row[m]), float(row[f"{m}_se"]), 10) for m in THESIS_METRICS
        }
    return table


def _table7() -> Published:
    table = {}
    for row in _rows("table7.csv"):
        numbers = tuple(float(x) for x in row["setting"].partition("=")[2].split("/") if x)
        extra = numbers if len(numbers) > 1 else next(iter(numbers), None)
        value = Estimate(float(row["ACC"]), float(row["ACC_se"]), 5)
        table[Setting(row["optimizer"], float(row["lr"]), extra)] = {"ACC": value}
    return table


TABLE6 = _table6()
TABLE7 = _table7()


def momenta(optimizer: str) -> list[Setting]:
    return [setting for setting in TABLE6 if setting.optimizer == optimizer]


def setting_of(group: Group[Any]) -> Setting:
    extras = (group.setting(f"optimizer.{key}") for key in ("momentum", "alpha", "betas"))
    extra = next((value for value in extras if value is not None), None)
    return Setting(group.setting("optimizer"), group.setting("optimizer.lr"), extra)


@dataclass(frozen=True)
class Results:
    """The runs below `root`, which has a folder per experiment file."""

    root: Path

    def _load(
        self, experiment: str, needed: Any, measure: Callable[[Run], Value]
    ) -> dict[Setting, Group[Value]]:
        folder = self.root / experiment
        advice = f"stability-gap train experiment={experiment} output_dir={folder}"
        if not folder.is_dir():
            raise InputError(f"{folder} does not exist. Make its runs with: {advice}")
        items, problems = collect([folder], measure)
        for problem in problems:
            print(problem, file=sys.stderr)
        groups = pool(items)
        protocols = {
            str({k: v for k, v in group.settings.items() if not k.startswith("optimizer")})
            for group in groups
        }
        found = {setting_of(group): group for group in groups}
        if len(protocols) > 1 or len(found) < len(groups):
            raise InputError(
                f"{folder} mixes runs of different experiments. "
                "stability-gap aggregate shows how they differ."
            )
        for setting in needed:
            if setting not in found or len(found[setting].runs) < 2:
                name = f"{setting.name} {setting.detail} at lr {setting.lr}"
                raise InputError(f"{folder} has under two runs of {name}. Make them with: {advice}")
        return found

    def _metrics(
        self, experiment: str, needed: Any, variant: str = "thesis"
    ) -> dict[Setting, Group[Metrics]]:
        return self._load(experiment, needed, lambda run: compute_metrics(run.curves, variant))

    @cached_property
    def benchmark(self) -> dict[Setting, Group[Metrics]]:
        return self._metrics("benchmark", TABLE6)

    @cached_property
    def equations(self) -> dict[Setting, Group[Metrics]]:
        return self._metrics("benchmark", TABLE6, "equations")

    @cached_property
    def curves(self) -> dict[Setting, Group[Curves]]:
        return self._load("benchmark", TABLE6, lambda run: run.curves)

    @cached_property
    def grid(self) -> dict[Setting, Group[Metrics]]:
        return self._metrics("grid", TABLE7)

    @cached_property
    def three_layers(self) -> dict[Setting, Group[Metrics]]:
        return self._metrics("three_layers", CHOSEN.values())

    @cached_property
    def one_initialisation(self) -> dict[Setting, Group[Metrics]]:
        return self._metrics("one_initialisation", ())
