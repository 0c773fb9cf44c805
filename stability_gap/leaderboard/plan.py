"""Read plan.yaml, and spell out the overrides of each entry."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from omegaconf import OmegaConf

from stability_gap.analysis.ranking import BAR_LEVELS
from stability_gap.errors import InputError
from stability_gap.utils.checks import check_choice, check_float

DEFAULT = Path(__file__).with_name("plan.yaml")
PLAIN = "plain"


@dataclass
class Scenario:
    title: str
    overrides: str
    lr: dict[str, float]  # By optimizer.


@dataclass
class Recipe:
    """An entry's sweep, which is run on each scenario with each optimizer.

    Empty `rates` or `scenarios` stand for all of the plan's.
    """

    sweep: str
    rates: list[float] = field(default_factory=list)
    scenarios: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Entry:
    """One row of a scenario's ranking. Each run of `sweep` is a tuning trial."""

    scenario: str
    name: str
    optimizer: str
    sweep: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.name} with {self.optimizer} on {self.scenario}"


@dataclass
class Plan:
    budget: int
    tuning_seed: int
    result_seeds: list[int]
    margins: dict[str, float]
    shared: str
    scenarios: dict[str, Scenario]
    rates: list[float]
    entries: dict[str, Recipe]

    def protocol(self, scenario: str) -> list[str]:
        """Return the overrides that all runs on a scenario have."""
        return shlex.split(f"{self.shared} {self.scenarios[scenario].overrides}")

    def tuning(self, entry: Entry) -> list[str]:
        held_out = ["eval.split=validation", f"seed={self.tuning_seed}"]
        return [*self.protocol(entry.scenario), *entry.sweep, *held_out]

    def result(self, entry: Entry, chosen: Sequence[str]) -> list[str]:
        seeds = ",".join(map(str, self.result_seeds))
        return [*self.protocol(entry.scenario), *chosen, f"seed={seeds}"]

    def own_entries(self, scenario: str) -> list[Entry]:
        """Return the plan's entries on a scenario, the plain ones first."""
        names = sorted(self.entries, key=lambda name: name != PLAIN)
        crossed = (entry for name in names for entry in self.cross(name, self.entries[name]))
        return [entry for entry in crossed if entry.scenario == scenario]

    def cross(self, name: str, recipe: Recipe) -> list[Entry]:
        """Return an entry per scenario and optimizer. A sweep may choose its optimizer or rates."""
        _check_name(name)
        words = shlex.split(recipe.sweep)
        given = {key_of(word): word.partition("=")[2] for word in words}
        rates = [check_float("A rate", r, 0, ends=False) for r in recipe.rates or self.rates]
        entries = []
        for scenario in dict.fromkeys(recipe.scenarios or self.scenarios):
            check_choice("The scenario", scenario, *self.scenarios)
            middle_rates = self.scenarios[scenario].lr
            for optimizer in [given["optimizer"]] if "optimizer" in given else middle_rates:
                added = [] if "optimizer" in given else [f"optimizer={optimizer}"]
                if optimizer in middle_rates and "optimizer.lr" not in given:
                    values = ",".join(f"{middle_rates[optimizer] * rate:g}" for rate in rates)
                    added.append(f"optimizer.lr={values}")
                elif recipe.rates:
                    raise InputError(f"{name} has learning rates of its own, so it takes no rates.")
                _check_name(optimizer)
                entries.append(Entry(scenario, name, optimizer, (*added, *words)))
        return entries


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _check_name(text: str) -> None:
    if not re.fullmatch(r"\w[\w+.-]{0,39}", text, re.ASCII):
        raise InputError(
            f"{text!r} cannot name a scenario, an entry or its one optimizer. "
            "Use up to 40 letters, digits and the signs _ + . -"
        )


def load_plan(path: Path = DEFAULT) -> Plan:
    try:
        merged = OmegaConf.merge(OmegaConf.structured(Plan), OmegaConf.load(path))
        plan = cast(Plan, OmegaConf.to_object(merged))
    except Exception as error:  # Of the file, its YAML, or a key or type in it.
        raise InputError(f"{path} is not a valid plan: {' '.join(str(error).split())}") from None
    seeds = [plan.tuning_seed, *plan.result_seeds]
    if len(plan.result_seeds) < 2 or len(set(seeds)) < len(seeds):
        raise InputError(f"{path} needs two or more result_seeds, and no seed twice.")
    if set(plan.margins) != set(BAR_LEVELS):
        raise InputError(f"{path} needs margins for exactly {', '.join(BAR_LEVELS)}.")
    if PLAIN not in plan.entries or plan.entries[PLAIN].scenarios:
        raise InputError(f"{path} needs an entry '{PLAIN}' on all scenarios, to set the bar.")
    for scenario in plan.scenarios:  # Folders and images are named by it.
        _check_name(scenario)
    return plan
