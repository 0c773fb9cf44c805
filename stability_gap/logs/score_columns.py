"""Tell by their names which series hold the tasks' loss, perplexity, or a user's own score."""

import re
from collections.abc import Sequence
from functools import partial

from stability_gap.errors import InputError
from stability_gap.logs import families, words
from stability_gap.logs.families import Family, listing, names_of
from stability_gap.logs.series import Choices, Layout, Log, Series
from stability_gap.logs.words import Kind, kind
from stability_gap.metrics.scores import LOSS, PERPLEXITY, Score

_OTHER_SCORES = re.compile(
    r"(?<![a-z])(f1|bleu|rouge.?|auc|auroc|precision|recall|m?iou|reward)(?![a-z])", re.IGNORECASE
)
_NOT_IN_NATS = frozenset(("bpb", "bpc", "mse", "rmse", "mae", "ppl", "perplexity"))


def _without_score(name: str, score: Score) -> str | None:
    """Return the rest of a name that has the score as a word of its own, and otherwise None."""
    if score.name == PERPLEXITY.name:
        spelling = "perplexity|ppl"
    else:
        spelling = r"[\W_]*".join(map(re.escape, words.words(score.name) or [score.name]))
    rest, count = re.subn(rf"(?<![^\W_])({spelling})(?![^\W_])", " ", name, flags=re.IGNORECASE)
    return rest if count else None


def states(name: str, score: Score) -> bool:
    """Whether a name says that its series is the score, and not its spread or its change."""
    if score.name == LOSS.name:
        return kind(name) == Kind.LOSS and not states(name, PERPLEXITY)
    rest = _without_score(name, score)
    return rest is not None and not words.is_derived(rest)


def _as_loss(name: str, score: Score) -> str:
    """Spell a name that `states` the score as that of a loss, to which the same rules apply."""
    rest = None if score.name == LOSS.name else _without_score(name, score)
    return name if rest is None else f"{rest} loss"


def may_be_task(name: str, score: Score) -> bool:
    """Whether a series of this name may be one task's `score`."""
    if states(name, score):
        return words.may_be_task(_as_loss(name, score), Kind.LOSS)
    return kind(name) == Kind.UNKNOWN and words.may_be_task(name)


def check_name(name: str, score: Score, choices: Choices) -> None:
    """Refuse a column that --columns names, if its name contradicts the score."""
    stated, is_perplexity = kind(name), states(name, PERPLEXITY)
    if states(name, score):
        wrong = False
    elif score.name == LOSS.name:
        wrong = stated in (Kind.ACCURACY, Kind.SPREAD)
    elif score.name == PERPLEXITY.name:
        wrong = stated in (Kind.ACCURACY, Kind.SPREAD, Kind.LOSS)
    elif score.higher_is_better:
        wrong = stated == Kind.LOSS or is_perplexity
    else:
        wrong = stated == Kind.ACCURACY
    if wrong:
        raise InputError(f"by its name, '{name}' is no {score.name}. Correct --columns or --score.")
    if words.is_of_training(name):
        choices.notes.append(f"by its name, '{name}' is of the training, and no evaluation")
    _note_unit([name], score, choices)


def guess(log: Log, series: Sequence[Series], choices: Choices) -> Family:
    """Return those of a log's `series` that are the tasks, or raise `InputError`."""
    score = choices.measured
    stating = [one.name for one in series if states(one.name, score)]
    training = _of_training(log, stating, score)
    candidates = [
        one
        for one in families.without_bounds(series)
        if may_be_task(one.name, score)
        and one.name not in training
        and not words.is_of_training(one.name)
    ]
    found = [
        family
        for family in families.group(candidates, series, partial(_shared, score=score))
        if _may_be_tasks(names_of(family), score, stating, training)
    ]
    if not found:
        found = _per_task_of_training(series, training, score)
        if not found:
            raise InputError(_nothing_found(series, training, score))
        choices.notes.append(
            f"by their names, these are values of the {score.name} on training data"
        )

    def stated(family: Family) -> bool:
        return states(family[0].name, score)

    def plainly_named(family: Family) -> bool:
        return _without_score(family[0].name, score) is not None

    def adds_no_quantity(family: Family) -> bool:
        return not words.shared_unknown([_as_loss(name, score) for name in names_of(family)])

    preferences = families.preferences(stated, stated, adds_no_quantity)
    best = families.pick(found, [*preferences, plainly_named], stated, choices)
    _note_doubts(names_of(best), [name for name in stating if name not in training], choices)
    return best


def _is_bare(name: str, score: Score) -> bool:
    """Whether a name is the score's and no more, such as `loss`."""
    return len(words.words(_as_loss(name, score))) == 1 and states(name, score)


def _of_training(log: Log, stating: Sequence[str], score: Score) -> list[str]:
    """Return the names of training batches' values. Beside an `eval_loss`, `loss` is one."""
    marks_evaluations = log.layout == Layout.TRAINER_STATE or any(
        words.EVALUATION & words.qualifiers(name) for name in stating
    )
    return [
        name
        for name in stating
        if words.is_of_training(name) or (marks_evaluations and _is_bare(name, score))
    ]


def _per_task_of_training(
    series: Sequence[Series], training: Sequence[str], score: Score
) -> list[Family]:
    """Return families such as `train_loss_old` and `train_loss_new`, which can show a gap."""
    candidates = [
        one
        for one in families.without_bounds(series)
        if one.name in training
        and may_be_task(one.name, score)
        and (words.label(one.name) or words.task_number(one.name) is not None)
    ]
    grouped = families.group(candidates, series, partial(_shared, score=score))
    return [family for family in grouped if len(family) > 1]


def _shared(name: str, score: Score) -> object:
    """Return what the names of one family have in common: `mae` is not in that of `loss`."""
    spelled = _as_loss(name, score)
    return words.loss_words(spelled), words.qualifiers(spelled), bool(words.label(spelled))


def _may_be_tasks(
    names: Sequence[str], score: Score, stating: Sequence[str], training: Sequence[str]
) -> bool:
    """Whether a family passes for the score, given the names of the log that state it."""
    if states(names[0], score):
        return True
    if any(map(_OTHER_SCORES.search, names)):
        return False
    if words.only_name_tasks(names):
        return True
    if score.name == LOSS.name:  # It goes by many names, such as `surprise_task1`.
        return not training or (len(names) > 1 and None not in map(words.task_number, names))
    return not stating and not words.shared_unknown(names)


def _nothing_found(series: Sequence[Series], training: Sequence[str], score: Score) -> str:
    message = f"it has no column that looks like a task's {score.name}."
    if training:
        return (
            f"{message} By the name, {listing(training)} is of the training batches, which cannot "
            "show an old task's gap. If it is an evaluation all the same, name it with --columns."
        )
    if series:
        names = listing(names_of(series))
        return f"{message} It has {names}; correct --score, or name the tasks with --columns."
    return message


def _note_doubts(chosen: Sequence[str], stating: Sequence[str], choices: Choices) -> None:
    score = choices.measured
    if _is_bare(chosen[0], score):
        choices.notes.append(
            f"'{chosen[0]}' counts as the first task's; if it is of the training batches, it "
            "cannot show a gap"
        )
    elif not states(chosen[0], score) and not words.only_name_tasks(chosen):
        choices.notes.append(
            f"{listing(chosen)} count as the {score.name}, though their names do not say so"
        )
    alike = {name for name in stating if _shared(name, score) == _shared(chosen[0], score)}
    if left_out := sorted(alike.difference(chosen)):
        choices.notes.append(f"{listing(left_out)} count as no tasks; --columns changes that")
    _note_unit(chosen, score, choices)


def _note_unit(names: Sequence[str], score: Score, choices: Choices) -> None:
    found = _NOT_IN_NATS.intersection(word for name in names for word in words.words(name))
    if found and score == LOSS:
        choices.notes.append(
            f"its {min(found)} counts as a loss in {LOSS.unit}; --score {min(found)} "
            "--lower-is-better keeps it apart from other losses"
        )
