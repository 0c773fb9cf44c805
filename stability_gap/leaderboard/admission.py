"""Refuse an entry that breaks the leaderboard's terms, before anything is trained."""

import re
from collections.abc import Sequence
from pathlib import Path

from stability_gap.config.composer import Composer, SweepEntry, compose
from stability_gap.config.identity import flatten, folder_name
from stability_gap.errors import InputError
from stability_gap.leaderboard.plan import Entry, Plan, key_of
from stability_gap.training.run import Job

# An entry may set these keys, which say how the network learns. The data and the tests are fixed.
FREE = (
    *("mitigation", "optimizer", "hooks", "switch", "schedule"),
    *("clip", "normalise", "branch", "eval.average"),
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
    return any(re.match(rf"{re.escape(free)}($|[.@])", key) for free in FREE)


def _check_keys(entry: Entry, keys: Sequence[str]) -> None:
    for key in keys:
        if not is_free(key):
            raise InputError(f"{entry.name} sets {key}. An entry may set {', '.join(FREE)}.")
