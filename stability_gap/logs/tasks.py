"""The one rule that says which series of a log are the tasks, their order, and their names.

1. A candidate's name states the score, as `val_acc_mnist` does, or only numbers a task: `task_1`.
2. Candidates whose names differ only in the task form a set.
3. The tasks are the one set of several series, or else the one single series. Evaluation wins over
   training, `acc_task1` over `avg_acc_task1`, and a statistic such as `std` is never a task.
4. Without a candidate, all other series are the tasks, if there is one for each.

Whatever this leaves open raises `Unsettled`, with the flags that settle it.
"""

import glob
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

from stability_gap.errors import InputError
from stability_gap.logs.series import Choices, Log, Tasks, Unsettled, listing
from stability_gap.metrics.scores import ACCURACY, LOSS, SCORES, Score

_SCORE_WORDS = {
    "accuracy": r"acc|accs|accuracy|accuracies|top.?1(?!\d)",
    "loss": r"loss|losses|nll",
    "perplexity": r"perplexity|ppl",
}
# These words tell sets apart, and never one task from another.
_EVALUATION = r"test|val|valid|validation|eval"
_TRAINING = r"train|training"
_MEAN = r"mean|avg|average"
_SPREAD = r"std|stddev|stderr|sd|sem|var|ci|lo|lower|upper"
_STATISTIC = rf"{_SPREAD}|min|max|best|err|error|top.?5"
_QUALIFIER = re.compile(
    rf"(?<![^\W\d_])(?:{_EVALUATION}|{_TRAINING}|{_MEAN}|{_STATISTIC}"
    r"|epoch|value|score|percent|column)(?![^\W\d_])",
    re.IGNORECASE,
)
_TASK_NUMBER = r"(task|exp|experience|context|domain|dataloader.idx|t)([ _/#=-]{0,5})(\d{1,9})"
# Columns that say when or how a row was logged. In a long table, a label follows.
_BOOKKEEPING = re.compile(r"(Unnamed: \d+|index|epoch|(wall_)?time|seed|lr|phase)( |$)|task$", re.I)
# A word ends at anything but a letter, at a capital, and inside `valacc` and `acctask1`.
_EDGE = (
    r"(?:(?<![^\W\d_])|(?![^\W\d_])|(?<=[a-z])(?=[A-Z])"
    r"|(?i:(?:(?<=val)|(?<=test)|(?<=train))(?=acc|loss)|(?<=acc)(?=task)))"
)
_PUNCTUATION = " _-/.:,@#=%()[]"


@cache
def _word(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"{_EDGE}(?i:{pattern}){_EDGE}")


@cache
def _score_word(score: Score) -> re.Pattern[str]:
    if score.name in _SCORE_WORDS:
        return _word(_SCORE_WORDS[score.name])
    # A digit makes another score of a user's own: `rouge1` is not `rouge`.
    spelled = r"[\W_]*".join(map(re.escape, re.findall(r"[^\W_]+", score.name) or [score.name]))
    return re.compile(rf"(?<![^\W_]){spelled}(?![^\W_])", re.IGNORECASE)


@dataclass(frozen=True)
class Name:
    """What the name of a series says. The examples are for `val_acc/task2_cars`."""

    text: str
    states_score: bool  # True, for the accuracy.
    other_score: Score | None  # A built-in score that it states instead of the measured one.
    qualifiers: frozenset[str]  # {"val"}
    number: int | None  # 2
    rest: str  # "cars"

    @property
    def is_plain(self) -> bool:
        """Whether it has the score and a task's number, and no word but one such as `val`."""
        return self.states_score and self.number is not None and not (self.rest or self.has(_MEAN))

    def has(self, qualifiers: str) -> bool:
        return any(re.fullmatch(qualifiers, word) for word in self.qualifiers)


def parse(text: str, score: Score) -> Name:
    """Take the name of a series apart."""
    # Avalanche marks so what a plugin evaluates during training, on whichever data.
    rest = text.replace("train_phase/train_stream", "")
    rest, stated = _score_word(score).subn("\0", rest)
    others = (other for other in SCORES.values() if _score_word(other).search(rest))
    other_score = None if stated else next(others, None)
    numbers = _word(_TASK_NUMBER).findall(rest)  # Avalanche has two: `Task000/Exp002`.
    rest = _word(_TASK_NUMBER).sub("\0", rest)
    qualifiers = {word.lower() for word in _QUALIFIER.findall(rest)}
    parts = (part.strip(_PUNCTUATION) for part in _QUALIFIER.sub("\0", rest).split("\0"))
    rest = " ".join(part for part in parts if part)
    number = int(numbers[-1][2]) if numbers else None
    if text.lower() == score.name == LOSS.name:  # What trainers call the loss of their batches.
        qualifiers.add("train")
    return Name(text, bool(stated), other_score, frozenset(qualifiers), number, rest)


def is_split(label: str) -> bool:
    """Whether a label says no more than `train` or `test` does."""
    return bool(re.fullmatch(f"{_EVALUATION}|{_TRAINING}", label.lower()))


def has_column_per_task(header: Sequence[str], score: Score) -> bool:
    """Whether a table's header tells its tasks apart, so that its rows need not."""
    sets = _sets([parse(name, score) for name in header])
    return any(len(names) > 1 or names[0].number is not None for names in sets)


def choose(log: Log, candidates: Sequence[str], choices: Choices) -> list[list[str]]:
    """Return the tasks' series in groups. The groups are in order; their members may not be."""
    if choices.columns:
        return _named_by_flag(log, choices)
    if log.task_names:
        return [[name] for name in log.task_names if name in log.series]
    names = [parse(name, choices.measured) for name in candidates if not _BOOKKEEPING.match(name)]
    curves = [name for name in names if log.has(name.text) and not name.has(_SPREAD)]
    sets = _sets(names)
    best = _best_sets(sets) if sets else _all_other_series(log, curves, choices)
    if len(best) > 1:
        raise Unsettled(
            f"several sets of its columns may be the tasks. It has {listing(log.series)}. Choose:",
            [columns_flag([name.text for name in found], list(log.series)) for found in best],
        )
    # Without a spread beside it, a single mean is one over the tasks, and not over seeds.
    has_spread = any(name.has(_SPREAD) for name in names)
    if not best or (len(best[0]) == 1 and best[0][0].has(_MEAN) and not has_spread):
        raise _no_tasks(log, curves, choices.measured)
    _check_numbers(best[0])
    return [[name.text for name in best[0]]]


def _sets(names: Sequence[Name]) -> list[list[Name]]:
    """Return the candidates, grouped into sets whose names differ only in the task."""
    groups: dict[object, list[Name]] = {}
    for name in names:
        is_numbered = name.number is not None or name.rest.isdecimal()
        if (name.states_score or is_numbered) and not (name.other_score or name.has(_STATISTIC)):
            names_a_task = is_numbered or bool(name.rest)  # Unlike a plain `val_acc`.
            key = (name.states_score, name.qualifiers, is_numbered, names_a_task)
            groups.setdefault(key, []).append(name)
    sets: list[list[Name]] = []
    for group in groups.values():
        numbers = [name.number for name in group if name.number is not None]
        if len(set(numbers)) == len(numbers):
            sets.append(group)
        else:  # As with `acc_task1` and `ema_acc_task1`.
            rests = dict.fromkeys(name.rest for name in group)
            sets += [[name for name in group if name.rest == rest] for rest in rests]
    return [found for found in sets if found[0].states_score or not _share_a_word(found)]


def _best_sets(sets: Sequence[list[Name]]) -> list[list[Name]]:
    """Return the sets that step 3 of the rule leaves."""
    evaluated = [names for names in sets if not names[0].has(_TRAINING)]
    several = [names for names in evaluated if len(names) > 1]
    several = several or [names for names in sets if len(names) > 1]
    plain = [names for names in several if all(name.is_plain for name in names)]
    return plain or several or evaluated


def _share_a_word(names: Sequence[Name]) -> bool:
    """Whether all names have one word, which may be another quantity: `lr_task1`, `lr_task2`."""
    words = [set(re.findall(r"[^\W\d_]+", name.rest.lower())) for name in names]
    return bool(set.intersection(*words) - {"task"})


def _all_other_series(log: Log, curves: Sequence[Name], choices: Choices) -> list[list[Name]]:
    """Return series of any names as one set, if there is one per task or they start one by one."""
    names = [name for name in curves if not (name.other_score or name.has(_TRAINING))]
    names = [name for name in names if not name.has(_MEAN)] or names
    if not names or any(name.has(_STATISTIC) for name in names):
        return []
    starts = {log.series[name.text].dropna()["step"].min() for name in names}
    one_per_task = len(names) == len(choices.switches or ()) + 1 and not choices.partial
    count_fits = one_per_task or log.counts_tasks or len(starts) == len(names)
    # `rot0, rot80` are tasks. Of other scores, such names may be `rouge1, rouge2`.
    end_in_numbers = all(re.fullmatch(r"\D+\d+", name.rest) for name in names)
    names_fit = not _share_a_word(names) or (end_in_numbers and choices.measured == ACCURACY)
    return [names] if len(names) == 1 or (count_fits and names_fit) else []


def _check_numbers(names: Sequence[Name]) -> None:
    texts = [name.text for name in names]
    numbers = [name.number for name in names if name.number is not None]
    has_holes = len(numbers) == len(names) > 1 and not _count_from_start(numbers)
    may_be_top_5 = sorted(name.rest for name in names) == ["1", "5"]
    if has_holes or may_be_top_5:
        raise Unsettled(
            f"{listing(texts)} are not numbered 0, 1, ... or 1, 2, ... If they are all the tasks:",
            [columns_flag(texts)],
        )


def _count_from_start(numbers: Sequence[int]) -> bool:
    """Whether the numbers are 0, 1, ... or 1, 2, ..., in any order."""
    return sorted(numbers) in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))


def _no_tasks(log: Log, curves: Sequence[Name], score: Score) -> InputError:
    """Return the error for a log in which the rule finds no task."""
    message = (
        f"it has no column that looks like a task's {score.name}, among {listing(log.series)}."
    )
    if any(name.states_score and name.has(f"{_TRAINING}|{_MEAN}") for name in curves):
        message += " A mean over tasks or a value of the training batches cannot show a gap."
    others = dict.fromkeys(name.other_score for name in curves if score.name in SCORES)
    readings = [["--score", other.name] for other in others if other]
    if possible := [name.text for name in curves if not name.other_score]:
        readings.append(columns_flag(possible))
    if not readings:
        return InputError(message)
    return Unsettled(f"{message} Give the score, or only the tasks, in their order:", readings)


def columns_flag(names: Sequence[str], among: Sequence[str] = ()) -> list[str]:
    """Return the flag that chooses the series: by one pattern, if no other `among` matches it."""
    patterns = {_word(_TASK_NUMBER).sub(r"\1\2*", name) for name in names}
    if len(patterns) == 1 < len(names) and _matching(among, min(patterns)) == list(names):
        return ["--columns", min(patterns)]
    spelled = (glob.escape(name).replace(",", "?") if "," in name else name for name in names)
    return ["--columns", ",".join(spelled)]


def _matching(names: Sequence[str], pattern: str) -> list[str]:
    if pattern in names:
        return [pattern]
    exact = [name for name in names if name.lower() == pattern.lower()]
    return exact or [name for name in names if fnmatchcase(name.lower(), pattern.lower())]


def _named_by_flag(log: Log, choices: Choices) -> list[list[str]]:
    groups = [_matching(list(log.series), pattern) for pattern in choices.columns]
    if not all(groups):
        pattern = choices.columns[groups.index([])]
        raise InputError(f"nothing matches --columns '{pattern}'. It has {listing(log.series)}.")
    chosen = [name for group in groups for name in group]
    if len(set(chosen)) < len(chosen):
        raise InputError("--columns names a column twice.")
    score = choices.measured
    for name in chosen:
        other = parse(name, score).other_score
        if other is None or choices.score == ACCURACY:
            continue
        if score.name in SCORES or other.higher_is_better != score.higher_is_better:
            advice = ", or give --score accuracy if it is one" if score == ACCURACY else ""
            raise InputError(
                f"by its name, '{name}' is no {score.name}. Measure it with --score {other.name}"
                f"{advice}."
            )
    return groups


def in_order(tasks: Tasks, choices: Choices) -> tuple[list[str], bool]:
    """Sort the tasks by their numbers, or else by their first steps, or else as they are.

    Also return whether numbers or steps settled the whole order.
    """
    names = [parse(name, choices.measured) for name in tasks]
    numbers = [name.number for name in names if name.number is not None]
    bare_numbers = [int(name.rest) for name in names if name.rest.isdecimal()]
    if len(numbers) == len(tasks):
        keys = numbers
    elif len(bare_numbers) == len(tasks) and _count_from_start(bare_numbers):  # Not 0, 80, 160.
        keys = bare_numbers
    else:
        keys = [int(points["step"].min()) for points in tasks.values()]
        if choices.past_tasks:  # An old task that lacks its step 0 must not pass for the new one.
            first_switch = min(choices.later_switches, default=math.inf)
            keys = [start if start >= first_switch else 0 for start in keys]
    key_of = dict(zip(tasks, keys, strict=True))
    return sorted(tasks, key=lambda name: key_of[name]), len(set(keys)) == len(keys)


def task_names(series: Sequence[str], score: Score) -> list[str | None]:
    """Return what each name says about its own task, or None where that is only a number."""
    rests = [parse(name, score).rest for name in series]
    return [
        rest if rest and not rest.isdecimal() and rests.count(rest) == 1 else None for rest in rests
    ]
