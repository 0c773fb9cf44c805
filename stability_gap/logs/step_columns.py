"""Tell which column of a table holds the steps."""

import re
from collections.abc import Callable, Sequence

from stability_gap.errors import InputError, suggest
from stability_gap.logs.cells import NoTable, number
from stability_gap.logs.series import Choices
from stability_gap.logs.words import plain

WANDB_STEP = "_step"
# Names as `plain` spells them. An earlier one wins.
_USUAL = (
    *("trainerglobalstep", "trainglobalstep", "globalstep", "trainstep", "trainingstep"),
    *("step", "steps", "iteration", "iterations", "iter", "it", "update", "updates"),
)
_RARER = re.compile(
    r"((eval|val|test)global|train|training|trainer|global|total|num|n|optimizer|opt|gradient|grad)"
    r"{0,3}(step|iteration|iter|itr|update)s?(count|num|idx)?"
)
# A task matrix has, for its time, the task that was trained last.
_TRAINED_TASK = re.compile(r"(train|training|trained|after)(task|exp|experience)(id|index)?|after")


def counts_tasks(name: str) -> bool:
    """Whether a column of this name says which task was trained last."""
    return bool(_TRAINED_TASK.fullmatch(plain(name)))


def _rank(name: str, choices: Choices) -> int | None:
    """Return how surely the name means the steps, 0 being surest, or None if it does not."""
    spelled = plain(name)
    if choices.step_column:
        if name == choices.step_column:
            return 0
        return 1 if spelled == plain(choices.step_column) else None
    if name == WANDB_STEP:
        return len(_USUAL) + 1
    if spelled in _USUAL:
        return _USUAL.index(spelled)
    if choices.every:
        return None
    if _RARER.fullmatch(spelled):
        return len(_USUAL)
    return len(_USUAL) + 2 if counts_tasks(name) else None


def names_steps(cells: Sequence[str], choices: Choices) -> bool:
    """Whether a row, taken as the header, has a column of steps."""
    return any(_rank(cell, choices) is not None for cell in cells)


def step_column(
    header: Sequence[str], column: Callable[[int], list[str]], choices: Choices
) -> int | None:
    """Return the index of the column of steps, or None where --every counts the rows."""
    ranks = {i: rank for i, name in enumerate(header) if (rank := _rank(name, choices)) is not None}
    if not ranks:
        _check_rows_can_be_counted(header, choices)
        return None
    found = sorted(ranks, key=lambda i: ranks[i])[:10]
    if choices.every:
        raise InputError(f"it has the steps in '{header[found[0]]}', so --every does not apply.")
    if len(found) == 1:
        return found[0]
    values = {i: [number(cell) for cell in column(i)] for i in found}
    if not choices.step_column:  # A setting such as `total_steps` is the same in every row.
        found = [i for i in found if len(set(values[i]) - {None}) > 1] or found
    best, *others = found
    for other in others:
        pairs = zip(values[best], values[other], strict=True)
        if all(ours == theirs for ours, theirs in pairs if ours is not None):
            best = other if values[other].count(None) < values[best].count(None) else best
        elif ranks[other] == ranks[best]:
            raise InputError(
                f"both '{header[best]}' and '{header[other]}' may be the steps. Name one with "
                "--step-column, or rename the other."
            )
        elif not choices.step_column and not counts_tasks(header[other]):
            choices.notes.append(
                f"the steps are '{header[best]}', not '{header[other]}'; --step-column changes that"
            )
    return best


def _check_rows_can_be_counted(header: Sequence[str], choices: Choices) -> None:
    if choices.step_column:
        hint = suggest(choices.step_column, header[:100])
        raise NoTable(f"it has no column '{choices.step_column}'. {hint}")
    if not choices.every:
        raise NoTable(
            f"none of its columns ({', '.join(header[:12])[:200]}) is named as the step. Name one "
            "with --step-column, or give --every N if its rows are N steps apart from step 0. For "
            "a task matrix, say with --rows whether its rows are steps or tasks."
        )
