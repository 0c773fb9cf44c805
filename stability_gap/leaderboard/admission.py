"""The terms for an entry: what is refused before training, and what is only marked."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stability_gap.config.composer import Composer, SweepEntry, compose
from stability_gap.config.identity import folder_name
from stability_gap.config.schema import parse_settings
from stability_gap.config.targets import instantiate, resolve
from stability_gap.config.values import flatten
from stability_gap.errors import InputError
from stability_gap.leaderboard.plan import Entry, Plan, key_of
from stability_gap.mitigations import NGM
from stability_gap.mitigations.base import overrides
from stability_gap.training.run import Job

# An entry may set these keys, which say how the network learns. The data and the tests are fixed.
FREE = (
    "mitigation",
    "optimizer",
    "hooks",
    "switch",
    "schedule",
    "clip",
    "normalise",
    "eval.average",
)


def planned_trials(plan: Plan, entry: Entry, config_dir: Path | None) -> list[SweepEntry]:
    """Return an entry's distinct trials, if they keep to the protocol and the budget."""
    _check_keys(entry, [key_of(word) for word in entry.sweep])
    sweep = Composer(plan.tuning(entry), True, config_dir).sweep()
    trials = list({folder_name(trial.config): trial for trial in sweep}.values())
    if len(trials) > plan.budget:
        raise InputError(
            f"{entry} has {len(trials)} trials, counting its learning rates, and the budget is "
            f"{plan.budget}. Sweep over fewer values, or fewer --rates."
        )
    return trials


def admit(plan: Plan, entries: Sequence[Entry], config_dir: Path | None) -> None:
    """Check a user's entries. Building each trial finds the parts that do not fit together."""
    for entry in entries:
        if entry.name.lower() in map(str.lower, plan.entries):
            raise InputError(f"The leaderboard has an entry '{entry.name}'. Choose another name.")
        plain = flatten(compose(plan.tuning(Entry(entry.scenario, "", "", ())), config_dir))
        for trial in planned_trials(plan, entry, config_dir):
            own = flatten(trial.config)  # A file of a config group can set any key.
            _check_keys(entry, [key for key in own | plain if own.get(key) != plain.get(key)])
            try:
                Job(trial.config | {"accelerate": False}).prepare(threads=1)
            except InputError as error:
                error.args = (f"{entry}: {error}",)
                raise


def is_free(key: str) -> bool:
    """Say whether an entry may set a key, for the whole run or for a branch."""
    key = key.removeprefix("branch.")
    return key == "task" or any(re.match(rf"{re.escape(free)}($|[.@])", key) for free in FREE)


def _check_keys(entry: Entry, keys: Sequence[str]) -> None:
    for key in keys:
        if not is_free(key):
            raise InputError(
                f"{entry.name} sets {key}. An entry may set {', '.join(FREE)}, also in a branch."
            )


def has_other_readout(config: Mapping[str, Any]) -> bool:
    """Say whether a run's curves are of other weights than those in training, at any time."""
    run = parse_settings(config)
    for settings in filter(None, (run, run.branch.settings)):
        is_schedule_free = hasattr(resolve(settings.optimizer), "eval")
        mitigations = map(instantiate, settings.mitigation.values())
        # NGM's readout only puts in the gain that training has too.
        reads_out = any(overrides(m, "readout") and type(m) is not NGM for m in mitigations)
        if settings.eval.average or is_schedule_free or reads_out:
            return True
    return False
