"""At which steps a run is evaluated, and on which examples."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
from torch import Tensor

from stability_gap.config.schema import EvalConfig
from stability_gap.data.batches import Rows
from stability_gap.evaluation.steps import StepRule
from stability_gap.metrics.curves import Curves, Values
from stability_gap.metrics.scores import ACCURACY, Score
from stability_gap.utils.streams import Stream, generator


class EvalSchedule:
    """Say at which steps a run is evaluated, and on which rows of each test set.

    Args:
        config: The run's `eval` settings.
        bounds: The steps at which tasks start and end.
        sizes: Each task's number of test examples.
        rules: Each task's own rule for the steps, in place of the config's.
    """

    def __init__(
        self,
        config: EvalConfig,
        bounds: Sequence[int],
        sizes: Sequence[int],
        rules: Sequence[StepRule] = (),
    ) -> None:
        self.config = config
        self.bounds = bounds
        self.sizes = sizes
        self.samples = [min(config.samples or size, size) for size in sizes]
        rule = StepRule(config.schedule, config.every, new_every=config.new_every)
        rules = rules or [rule] * (len(bounds) - 1)
        self._due = dict.fromkeys(bounds, len(sizes))  # By step: how many tasks, at most.
        for task, (start, end) in enumerate(pairwise(bounds)):
            for step in range(start + 1, end):
                if count := rules[task].due_tasks(step, start, end, started=task + 1):
                    self._due[step] = count
        self.steps = np.array(sorted(self._due))
        self.rows = {step: row for row, step in enumerate(self.steps.tolist())}

    def started_at(self, step: int) -> int:
        """Count the tasks that have started, one that starts at this step among them."""
        return sum(start <= step for start in self.bounds[:-1])

    def tasks_at(self, step: int) -> range:
        """Return the tasks that are evaluated at this step."""
        return range(min(self._due.get(step, 0), self.started_at(step)))

    def images(self, seed: int, step: int, task: int) -> Rows:
        """Return the rows of the test images that evaluate `task` at `step`."""
        size = self.sizes[task]
        samples = self.samples[task]
        if samples == size:
            return np.arange(size)
        if self.config.resample:
            return _choose(seed, size, samples, task, step)
        return _choose_once(seed, size, samples, task)

    def picks(self, seed: int, step: int) -> list[Rows]:
        """Return the rows of each task that is evaluated at `step`."""
        return [self.images(seed, step, task) for task in self.tasks_at(step)]

    def accuracies(self, correct: Tensor) -> Values:
        """Turn counts of right answers [evaluated steps, tasks] into percent, and -1 into NaN."""
        counts = correct.cpu().numpy()
        return np.where(counts < 0, np.nan, 100 * counts / np.array(self.samples))

    def curves(
        self, scores: Values, names: Sequence[str | None] = (), score: Score = ACCURACY
    ) -> Curves:
        """Turn scores [evaluated steps, tasks] into curves. One that is not finite is left out."""
        values = np.where(np.isfinite(scores), scores, np.nan)
        return Curves(self.steps, values, tuple(self.bounds[1:-1]), score, tuple(names))


def _choose(seed: int, size: int, samples: int, *place: int) -> Rows:
    rng = generator(seed, Stream.EVALUATION, *place)
    return rng.choice(size, samples, replace=False, shuffle=False)


_choose_once = lru_cache(maxsize=256)(_choose)
