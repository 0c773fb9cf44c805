"""Group a log's series into families, each one quantity on every task, and pick one of them."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from stability_gap.errors import InputError
from stability_gap.logs import words
from stability_gap.logs.series import Choices, Series
from stability_gap.logs.words import task_number

Family = list[Series]
Test = Callable[[Family], bool]


def listing(names: Iterable[str]) -> str:
    shown = [f"'{name[:80]}'" for name in names]
    return ", ".join(shown[:12]) + (", ..." if len(shown) > 12 else "")


def names_of(series: Sequence[Series]) -> list[str]:
    return [one.name for one in series]


def without_bounds(series: Sequence[Series]) -> list[Series]:
    """Leave out the bounds of a mean, such as `acc_hi` beside `acc`."""
    stems = {_without_means(words.words(one.name)) for one in series}
    return [
        one
        for one in series
        if (stem := words.bounded(one.name)) is None or _without_means(stem) not in stems
    ]


def _without_means(found: Iterable[str]) -> tuple[str, ...]:
    return tuple(word for word in found if word not in words.MEANS)


def group(
    candidates: Sequence[Series], series: Sequence[Series], shared: Callable[[str], object]
) -> list[Family]:
    """Group the candidates among `series` by their task's number, or else by what is `shared`."""
    numbered: dict[object, Family] = {}
    for one in candidates:
        key = words.words(words.pattern(one.name))
        numbered.setdefault(id(one) if task_number(one.name) is None else key, []).append(one)
    labelled: dict[object, Family] = {}
    for one in (family[0] for family in numbered.values() if len(family) == 1):
        labelled.setdefault(shared(one.name), []).append(one)
    found = [family for family in numbered.values() if len(family) > 1] + list(labelled.values())
    if all(words.bounded(one.name) is None for one in series):
        # Without a spread beside it, a lone mean is one over the tasks, and not over seeds.
        return [family for family in found if len(family) > 1 or not _is_mean(family)]
    return found


def _is_mean(family: Family) -> bool:
    return bool(words.MEANS & words.qualifiers(family[0].name))


def preferences(stated: Test, recognised: Test, adds_no_quantity: Test) -> list[Test]:
    """Return what speaks for a family, the strongest first.

    The tests say whether its names state the score, whether they pass for the score's, and whether
    they are without a common word that could be another quantity.
    """

    def held_out(family: Family) -> bool:
        return not words.TRAINING & words.qualifiers(family[0].name)

    def numbered(family: Family) -> bool:
        return all(task_number(one.name) is not None for one in family)

    return [
        lambda family: (
            len(family) > 1 and (numbered(family) or (stated(family) and held_out(family)))
        ),
        recognised,
        lambda family: not _is_mean(family) and adds_no_quantity(family),
        numbered,
        stated,
        held_out,
        lambda family: len(family) > 1,
    ]


def pick(
    families: Sequence[Family], preferred: Sequence[Test], recognised: Test, choices: Choices
) -> Family:
    """Return the family that is `preferred`, or raise `InputError` if several are alike."""
    best = families
    for test in preferred:
        best = [family for family in best if test(family)] or best
    if len(best) > 1:
        patterns = listing(_as_flag(family) for family in best)
        raise InputError(f"several sets may be the tasks: {patterns}. Choose with --columns.")
    check_numbering(best[0])
    if others := [f for f in families if f is not best[0] and len(f) > 1 and recognised(f)]:
        _compare_density(best[0], others, choices)
    return best[0]


def _as_flag(family: Family) -> str:
    """Spell a family as --columns takes it."""
    patterns = {words.pattern(one.name) for one in family}
    if len(patterns) == 1 < len(family):
        return patterns.pop()
    return ",".join(names_of(family))


def check_numbering(family: Family) -> None:
    names = names_of(family)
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
