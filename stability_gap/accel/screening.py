"""Skip the test images whose class cannot have changed. docs/speed.md explains the rule."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from stability_gap.config.schema import EvalConfig
from stability_gap.data.examples import Examples, Rows
from stability_gap.evaluation.features import only_trained_head
from stability_gap.evaluation.reference import PredictingEngine, ReferenceEngine
from stability_gap.objectives.classification import mask_logits

SENTINELS = 200  # Images, spread evenly, that every evaluation runs.
FEWEST = 2 * SENTINELS  # A smaller test set is evaluated whole.
SAFETY = 1.5  # Times the largest change of a sentinel: the margin that counts as safe.
MAX_AGE = 32  # Evaluations after which an image is run again in any case.

# Gives the logits of some rows, and a limit for the error in the difference of any two logits.
Compute = Callable[[Rows], tuple[Tensor, float]]


def is_worth_screening(config: EvalConfig, tests: Sequence[Examples]) -> bool:
    """Say whether a run evaluates enough images, and the same ones every time."""
    largest = max(map(len, tests))
    samples = min(config.samples or largest, largest)
    return samples >= FEWEST and (samples == largest or not config.resample)


def spread(size: int, count: int) -> Tensor:
    """Return up to `count` rows of `size`, at even distances."""
    return torch.linspace(0, size - 1, min(size, count), dtype=torch.float64).round().long()


def largest_shift(changes: Tensor) -> Tensor:
    """Return the largest change in the difference of any two logits of one image."""
    return (changes.amax(1) - changes.amin(1)).max()


class Screen:
    """Keep the latest logits of the picked images of one test set, and renew the doubtful ones."""

    def __init__(self, pick: Rows, allowed: Tensor | None) -> None:
        self._pick = pick
        self._classes = slice(None) if allowed is None else allowed
        self._sentinels = spread(len(pick), SENTINELS)
        self._history: deque[Tensor] = deque(maxlen=MAX_AGE)  # Of the sentinels, newest first.
        self._logits = torch.empty(len(pick), 0)
        self._errors = torch.zeros(len(pick))
        self._ages = torch.full((len(pick),), MAX_AGE)  # Places in `_history`.

    def logits(self, compute: Compute) -> Tensor:
        """Return logits for every image, whose largest is that of the present weights."""
        sentinels, error = compute(self._pick[self._sentinels.numpy()])
        if not self._history:
            self._logits = sentinels.new_empty(len(self._pick), sentinels.shape[1])
        present = sentinels[:, self._classes]
        is_doubtful = self._doubtful(present)
        is_doubtful[self._sentinels] = False
        self._history.appendleft(present)
        self._ages += 1
        self._renew(self._sentinels, sentinels, error)
        if is_doubtful.any():
            self._renew(is_doubtful, *compute(self._pick[is_doubtful.numpy()]))
        return self._logits

    def _doubtful(self, present: Tensor) -> Tensor:
        """Mark each image whose margin is small beside what the sentinels have done since."""
        is_doubtful = torch.ones(len(self._pick), dtype=torch.bool)
        for age, past in enumerate(self._history):
            images = self._ages == age
            changes = present - past
            shared = changes.mean(0)
            last = self._logits[images][:, self._classes]
            top = last.argmax(1, keepdim=True)
            expected = last + shared
            others = expected.scatter(1, top, -torch.inf).amax(1)
            margins = expected.gather(1, top)[:, 0] - others - self._errors[images]
            is_safe = margins > SAFETY * largest_shift(changes - shared)  # Never with a NaN.
            is_doubtful[images] = ~is_safe
        return is_doubtful

    def _renew(self, images: Tensor, logits: Tensor, error: float) -> None:
        self._logits[images] = logits
        self._errors[images] = error
        self._ages[images] = 0


class Screens:
    """A screen for each task's picked images."""

    def __init__(self, tests: Sequence[Examples]) -> None:
        self._tests = tests
        self._screens: dict[tuple[int, bytes], Screen] = {}

    def logits(self, task: int, pick: Rows, compute: Compute) -> Tensor:
        if len(pick) < FEWEST:
            return compute(pick)[0]
        key = task, pick.tobytes()
        if key not in self._screens:
            self._screens[key] = Screen(pick, self._tests[task].outputs)
        return self._screens[key].logits(compute)


class ScreeningEngine(PredictingEngine):
    """Evaluate a classifier that treats each image by itself, on the same images every time."""

    name = "screened"

    def __init__(self, tests: Sequence[Examples]) -> None:
        super().__init__(tests)
        self._screens = Screens(tests)

    def _scores(self, model: nn.Module, picks: Sequence[Rows]) -> list[float]:
        if only_trained_head(model):  # Its kept features are exact, and cost even less.
            return ReferenceEngine._scores(self, model, picks)
        return super()._scores(model, picks)

    def predict(self, model: nn.Module, picks: Sequence[Rows]) -> list[Tensor]:
        found = []
        for task, pick in enumerate(picks):
            logits = self._screens.logits(task, pick, partial(self._exact, model, task))
            found.append(mask_logits(logits, self.tests[task].outputs).argmax(1))
        return found

    def _exact(self, model: nn.Module, task: int, rows: Rows) -> tuple[Tensor, float]:
        return self.logits(model, task, rows), 0.0
