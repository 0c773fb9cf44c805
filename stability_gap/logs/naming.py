"""Choose the series that are the tasks: those that --columns names, or else by their names."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from stability_gap.errors import InputError
from stability_gap.logs import callback_keys, families, score_columns, words
from stability_gap.logs.families import Family, listing, names_of
from stability_gap.logs.series import Choices, Log, Series
from stability_gap.logs.words import Kind, kind
from stability_gap.metrics.scores import ACCURACY, PERPLEXITY, SCORES


def choose(log: Log, choices: Choices) -> list[Family]:
    """Return the tasks' series, in groups. The groups are in order; their members may not be."""
    if not choices.columns:
        return [_guess(log, choices)]
    groups = [_matching(log.series, pattern) for pattern in choices.columns]
    chosen = [one for group in groups for one in group]
    if len({id(one) for one in chosen}) < len(chosen):
        raise InputError("--columns names a column twice.")
    for one in chosen:
        _check_name(one.name, choices)
    return groups


def _matching(series: Sequence[Series], pattern: str) -> Family:
    exact = [one for one in series if one.name.lower() == pattern.lower()]
    found = exact or [one for one in series if fnmatchcase(one.name.lower(), pattern.lower())]
    if not found:
        names = listing(one.name for one in series)
        raise InputError(f"nothing matches --columns '{pattern}'. It has {names}.")
    return found


def _check_name(name: str, choices: Choices) -> None:
    score = choices.measured
    if callback_keys.holds(name, score):
        return
    if other := callback_keys.score_name(name):
        raise InputError(f"'{name}' is no {score.name}. Measure it with {_flags_for(other)}.")
    if score != ACCURACY:
        score_columns.check_name(name, score, choices)
    elif choices.score is None:
        _check_is_accuracy(name)


def _check_is_accuracy(name: str) -> None:
    stated = kind(name)
    if stated == Kind.LOSS:
        raise InputError(
            f"by its name, '{name}' is a loss. Measure it with --score loss, or give --score "
            "accuracy if it is an accuracy all the same."
        )
    if stated in (Kind.SPREAD, Kind.OTHER):
        raise InputError(
            f"by its name, '{name}' is no accuracy. Correct --columns, say what it is with "
            "--score, or give --score accuracy if it is one all the same."
        )


def _guess(log: Log, choices: Choices) -> Family:
    score = choices.measured
    if ours := [one for one in log.series if callback_keys.holds(one.name, score)]:
        families.check_numbering(ours)
        return ours
    series = [one for one in log.series if callback_keys.score_name(one.name) is None]
    try:
        if score == ACCURACY:
            return _guess_accuracies(series, choices)
        return score_columns.guess(log, series, choices)
    except InputError as error:
        if other := next(filter(None, map(callback_keys.score_name, names_of(log.series))), None):
            raise InputError(
                f"{error} For GapCallback's curves, give {_flags_for(other)}."
            ) from None
        raise


def _flags_for(score: str) -> str:
    direction = "" if score in SCORES else " and --higher-is-better or --lower-is-better"
    return f"--score {score}{direction}"


def _guess_accuracies(series: Sequence[Series], choices: Choices) -> Family:
    def shared(name: str) -> object:
        return kind(name), words.qualifiers(name), bool(words.label(name))

    def stated(family: Family) -> bool:
        return kind(family[0].name) == Kind.ACCURACY

    def recognised(family: Family) -> bool:
        return stated(family) or words.only_name_tasks(names_of(family))

    def adds_no_quantity(family: Family) -> bool:
        return not words.shared_unknown(names_of(family))

    candidates = [one for one in families.without_bounds(series) if words.may_be_task(one.name)]
    if not (found := families.group(candidates, series, shared)):
        raise InputError(_no_accuracy(names_of(series)))
    preferences = families.preferences(stated, recognised, adds_no_quantity)
    return families.pick(found, preferences, recognised, choices)


def _no_accuracy(names: Sequence[str]) -> str:
    message = "it has no column that looks like an accuracy."
    if losses := [name for name in names if kind(name) == Kind.LOSS]:
        return f"{message} It has the losses {listing(losses)}; measure them with --score loss."
    if any(score_columns.states(name, PERPLEXITY) for name in names):
        message += " For its perplexities, give --score perplexity."
    return (
        f"{message} It has {listing(names)}; name the tasks with --columns." if names else message
    )
