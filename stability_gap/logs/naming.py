"""Choose the series that are the tasks: those that --columns names, or else by their names."""

from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np

from stability_gap.errors import InputError
from stability_gap.logs import words
from stability_gap.logs.series import Choices, Series
from stability_gap.logs.words import Kind, kind, task_number

Family = list[Series]  # One quantity, on each task.

SCORES = ("accuracy", "loss")


def listing(names: Iterable[str]) -> str:
    shown = [f"'{name[:80]}'" for name in names]
    return ", ".join(shown[:12]) + (", ..." if len(shown) > 12 else "")


def choose(series: Sequence[Series], choices: Choices) -> list[Family]:
    """Return the tasks' series, in groups. The groups are in order; their members may not be."""
    score = Kind.LOSS if choices.score == "loss" else Kind.ACCURACY
    if not choices.columns:
        return [_guess(series, score, choices)]
    groups = [_matching(series, pattern) for pattern in choices.columns]
    chosen = [one for group in groups for one in group]
    if len({id(one) for one in chosen}) < len(chosen):
        raise InputError("--columns names a column twice.")
    if choices.score != "accuracy":
        for one in chosen:
            _check_kind(one.name, score)
    return groups


def _matching(series: Sequence[Series], pattern: str) -> Family:
    exact = [one for one in series if one.name.lower() == pattern.lower()]
    found = exact or [one for one in series if fnmatchcase(one.name.lower(), pattern.lower())]
    if not found:
        names = listing(one.name for one in series)
        raise InputError(f"nothing matches --columns '{pattern}'. It has {names}.")
    return found


def _check_kind(name: str, score: Kind) -> None:
    stated = kind(name)
    if score == Kind.LOSS:
        if stated in (Kind.ACCURACY, Kind.SPREAD):
            raise InputError(f"by its name, '{name}' is no loss. Correct --columns or --score.")
    elif stated == Kind.LOSS:
        raise InputError(
            f"by its name, '{name}' is a loss. Measure it with --score loss, or give --score "
            "accuracy if it is an accuracy all the same."
        )
    elif stated in (Kind.SPREAD, Kind.OTHER):
        raise InputError(
            f"by its name, '{name}' is no accuracy. Correct --columns, or give --score accuracy "
            "if it is one all the same."
        )


def _guess(series: Sequence[Series], score: Kind, choices: Choices) -> Family:
    families = _families(_candidates(series, score))
    if all(words.bounded(one.name) is None for one in series):
        # Without a spread beside it, a lone mean is one over the tasks, and not over seeds.
        families = [family for family in families if len(family) > 1 or not _is_mean(family)]
    if not families:
        raise InputError(_nothing_found(series, score))
    best = families
    for preferred in _preferences(score):
        best = [family for family in best if preferred(family)] or best
    if len(best) > 1:
        patterns = listing(_as_flag(family) for family in best)
        raise InputError(f"several sets may be the tasks: {patterns}. Choose with --columns.")
    _check_numbering(best[0])
    others = [f for f in families if f is not best[0] and len(f) > 1 and _is_recognised(f, score)]
    if others:
        _compare_density(best[0], others, choices)
    return best[0]


def _candidates(series: Sequence[Series], score: Kind) -> list[Series]:
    """Leave out other quantities, and the bounds of a mean, such as `acc_hi` beside `acc`."""
    stems = {_without_means(words.words(one.name)) for one in series}
    return [
        one
        for one in series
        if words.may_be_task(one.name, score)
        and ((stem := words.bounded(one.name)) is None or _without_means(stem) not in stems)
    ]


def _without_means(found: Iterable[str]) -> tuple[str, ...]:
    return tuple(word for word in found if word not in words.MEANS)


def _families(candidates: Sequence[Series]) -> list[Family]:
    """Group series that differ only in their task's number, or else only in their label."""
    numbered: dict[object, Family] = {}
    for one in candidates:
        key = words.words(words.pattern(one.name))
        numbered.setdefault(id(one) if task_number(one.name) is None else key, []).append(one)
    labelled: dict[object, Family] = {}
    for one in (family[0] for family in numbered.values() if len(family) == 1):
        shared = (kind(one.name), words.qualifiers(one.name), bool(words.label(one.name)))
        labelled.setdefault(shared, []).append(one)
    return [family for family in numbered.values() if len(family) > 1] + list(labelled.values())


def _preferences(score: Kind) -> list[Callable[[Family], bool]]:
    """Return what speaks for a family, the strongest first."""

    def stated(family: Family) -> bool:
        return kind(family[0].name) == score

    def held_out(family: Family) -> bool:
        return not words.TRAINING & words.qualifiers(family[0].name)

    def numbered(family: Family) -> bool:
        return all(task_number(one.name) is not None for one in family)

    return [
        lambda family: (
            len(family) > 1 and (numbered(family) or (stated(family) and held_out(family)))
        ),
        lambda family: _is_recognised(family, score),
        lambda family: not _is_mean(family) and not words.shared_unknown(_names(family)),
        numbered,
        stated,
        held_out,
        lambda family: len(family) > 1,
    ]


def _is_mean(family: Family) -> bool:
    return bool(words.MEANS & words.qualifiers(family[0].name))


def _is_recognised(family: Family, score: Kind) -> bool:
    return kind(family[0].name) == score or (
        score == Kind.ACCURACY and words.only_name_tasks(_names(family))
    )


def _names(family: Family) -> list[str]:
    return [one.name for one in family]


def _as_flag(family: Family) -> str:
    """Spell a family as --columns takes it."""
    patterns = {words.pattern(one.name) for one in family}
    if len(patterns) == 1 < len(family):
        return patterns.pop()
    return ",".join(_names(family))


def _nothing_found(series: Sequence[Series], score: Kind) -> str:
    message = (
        f"it has no column that looks like {'a loss' if score == Kind.LOSS else 'an accuracy'}."
    )
    losses = [one.name for one in series if kind(one.name) == Kind.LOSS]
    if losses and score != Kind.LOSS:
        return f"{message} It has the losses {listing(losses)}; measure them with --score loss."
    if series:
        return f"{message} It has {listing(s.name for s in series)}; name the tasks with --columns."
    return message


def _check_numbering(family: Family) -> None:
    names = _names(family)
    numbers = sorted(n for n in map(task_number, names) if n is not None)
    if len({name.lower() for name in names}) < len(names):
        raise InputError(f"two columns have one name: {listing(names)}. Rename one of them.")
    if len(numbers) == len(family) > 1 and not counts_from_start(numbers):
        raise InputError(
            f"the tasks {listing(names)} are not numbered 0, 1, ... or 1, 2, ... "
            "If they are complete, list them in order with --columns."
        )


def counts_from_start(numbers: Sequence[int]) -> bool:
    """Whether the numbers are 0, 1, ... or 1, 2, ..., in any order."""
    return sorted(numbers) in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))


def _compare_density(chosen: Family, others: Sequence[Family], choices: Choices) -> None:
    """Name a family that follows old tasks far more closely than the chosen one."""
    ours = max(len(np.unique(one.read().steps)) for one in chosen)
    theirs, other = max(((_density(family), family) for family in others), key=lambda x: x[0])
    if theirs <= 2 * ours:
        return
    sparse, dense = _as_flag(chosen), _as_flag(other)
    if ours <= len(chosen) + 1:
        raise InputError(
            f"two sets may be the tasks: '{dense}' with {theirs} evaluations, and '{sparse}' with "
            f"{ours}, which cannot show a gap. Choose with --columns."
        )
    choices.notes.append(f"'{dense}' has more evaluations than '{sparse}'; --columns chooses it")


def _density(family: Family) -> int:
    """Return the most evaluations of one task, or 0 if only the task in training is evaluated."""
    try:
        steps = [np.unique(one.read().steps) for one in family]
    except InputError:  # What was not chosen need not be readable.
        return 0
    overlap = sum(map(len, steps)) - len(np.unique(np.concatenate(steps)))
    return max(map(len, steps)) if overlap > len(family) else 0
