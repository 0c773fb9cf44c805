"""What a leaderboard keeps on disk.

SCENARIO/ENTRY/OPTIMIZER/trials.json   the scores of the tuning trials, without their curves
SCENARIO/ENTRY/OPTIMIZER/TRIAL/        the chosen trial's runs on the result's seeds
costs.json                             each chosen trial's cost per update
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from stability_gap.errors import InputError, describe
from stability_gap.leaderboard.plan import Entry, Plan
from stability_gap.leaderboard.rule import Scores
from stability_gap.runs import store
from stability_gap.runs.migrations import migrate_leaderboard_file
from stability_gap.utils.files import write_atomically

FORMAT_VERSION = 2
TRIALS = "trials.json"
COSTS = "costs.json"


@dataclass(frozen=True)
class Trial:
    run: str  # Names the run, with all its settings and the revision of their code.
    overrides: tuple[str, ...]
    other_readout: bool  # Whether something else is evaluated than the network in training.
    scores: dict[str, Scores]  # By the variant of the metrics.
    origin: dict[str, Any]  # The digests of a user's own code and data.

    @property
    def id(self) -> str:
        return hashlib.sha256(self.run.encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Cost:
    ratio: float
    plain_ms: float
    cpu: str


@dataclass(frozen=True)
class Board:
    """The entries below `root`. What was made under another plan counts as absent."""

    plan: Plan
    root: Path

    def folder(self, entry: Entry) -> Path:
        return self.root / entry.scenario / entry.name / entry.optimizer

    def stored_entries(self, scenario: str) -> list[Entry]:
        entries = []
        for path in sorted((self.root / scenario).glob(f"*/*/{TRIALS}")):
            with _reading(path) as content:
                name, optimizer = path.parts[-3:-1]
                entries.append(Entry(scenario, name, optimizer, tuple(content["sweep"])))
        return entries

    def trials(self, entry: Entry) -> list[Trial]:
        overrides, trials = self.stored_tuning(entry)
        is_current = overrides == self.plan.tuning(entry)
        return trials if is_current and len(trials) <= self.plan.budget else []

    def stored_tuning(self, entry: Entry) -> tuple[list[str], list[Trial]]:
        """Return the overrides of the entry's last tuning, under any plan, and its trials."""
        if not (path := self.folder(entry) / TRIALS).exists():
            return [], []
        with _reading(path) as content:
            return content["overrides"], list(map(_read_trial, content["trials"]))

    def write_trials(self, entry: Entry, trials: Sequence[Trial]) -> None:
        """Store an entry's trials, and forget the costs of new ones: the code may have changed."""
        costs = self.costs()
        _, stored = self.stored_tuning(entry)
        ids = {trial.id for trial in trials if trial not in stored}
        if ids & costs.keys():
            self._write_costs({key: cost for key, cost in costs.items() if key not in ids})
        content = {"sweep": entry.sweep, "overrides": self.plan.tuning(entry)}
        _write(self.folder(entry) / TRIALS, content | {"trials": [asdict(t) for t in trials]})

    def tuned_at(self, entry: Entry) -> float:
        return (self.folder(entry) / TRIALS).stat().st_mtime

    def runs(self, entry: Entry, chosen: Trial) -> list[store.Run]:
        """Return a run for each of the result's seeds, or none while one is missing."""
        by_seed = {}
        for path in sorted((self.folder(entry) / chosen.id).glob(f"*/{store.RECORD}")):
            run = store.read_run(path.parent)
            by_seed[run.config["seed"]] = run
        seeds = self.plan.result_seeds
        return [by_seed[seed] for seed in seeds] if by_seed.keys() >= set(seeds) else []

    def costs(self) -> dict[str, Cost]:
        """Return the costs by their trial's `id`."""
        if not (self.root / COSTS).exists():
            return {}
        with _reading(self.root / COSTS) as content:
            return {trial: Cost(**cost) for trial, cost in content["costs"].items()}

    def add_costs(self, costs: Mapping[str, Cost]) -> None:
        self._write_costs(self.costs() | dict(costs))

    def _write_costs(self, costs: Mapping[str, Cost]) -> None:
        _write(self.root / COSTS, {"costs": {trial: asdict(c) for trial, c in costs.items()}})


def _read_trial(stored: Mapping[str, Any]) -> Trial:
    scores = {
        variant: Scores(own["values"], tuple(own["faults"]))
        for variant, own in stored["scores"].items()
    }
    overrides = tuple(stored["overrides"])
    return Trial(stored["run"], overrides, stored["other_readout"], scores, stored["origin"])


@contextmanager
def _reading(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a file's content, and blame the file for whatever is missing from it."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        if (version := content["format_version"]) > FORMAT_VERSION:
            raise InputError(f"{path} has format {version}. Upgrade stability-gap to read it.")
        yield migrate_leaderboard_file(content)
    except (json.JSONDecodeError, UnicodeError, AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({describe(error)}). Delete it.") from None


def _write(path: Path, content: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1)
    write_atomically(path, text + "\n")
