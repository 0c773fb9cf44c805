"""Replay from a buffer that fills at each update, and so needs no task boundaries.

Buzzega, Boschini, Porrello, Abati and Calderara, Dark Experience for General Continual Learning: a
Strong, Simple Baseline, NeurIPS 2020.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from stability_gap.data.batches import Rows, Source, ramped
from stability_gap.methods.base import Batch, Method, epochs, require_classes
from stability_gap.utils.checks import check_float, check_int
from stability_gap.utils.isolation import evaluating

# An example's task (from 0), its row there, and how many examples were seen before it.
Entry = tuple[int, int, int]
# The roles of a batch's examples: new, replayed with their labels, or with their stored logits.
INCOMING, LABELLED, DISTILLED = range(3)
_CHUNK = 32  # Examples per pass, when the logits of a past task are computed.


class Reservoir(Method):
    """Train on a batch of the newest task and on examples from a buffer, by their mean loss.

    Every example that has been trained on is equally likely to be in the buffer, also those of the
    newest task. The buffer holds row numbers, so a replayed example is augmented anew. Each batch's
    `extras` have the `role` and the `number` of its examples.

    Args:
        buffer: The number of examples kept.
        samples: The number replayed in each update. By default it is the batch's size.

    Example:
        stability-gap train method=reservoir method.buffer=500
    """

    first_order_only = True
    rehearses = True
    joins_late = True

    def __init__(self, buffer: int, samples: int | None = None) -> None:
        self.buffer = check_int("method.buffer", buffer, 1)
        self.samples = None if samples is None else check_int("method.samples", samples, 1)
        self.entries: list[Entry] = []
        self.seen = 0
        self.tasks_seen = 0
        # `batches` starts from these, since a resume runs it again from the start of the task.
        self.entries_at_switch: list[Entry] = []
        self.seen_at_switch = 0

    def batches(
        self, tasks: Sequence[Source], size: int, rng: np.random.Generator
    ) -> Iterator[Batch]:
        (buffer_rng,) = rng.spawn(1)  # The incoming examples are then those of fine-tuning.
        self.entries = self.entries_at_switch[: self.buffer]  # A branch may have shrunk it.
        self.seen = self.seen_at_switch
        self.tasks_seen = len(tasks)
        for new in epochs(len(tasks[-1]), size, rng):
            rows = ramped(tasks, [new[:0]] * (len(tasks) - 1) + [new])
            yield self._next_batch(tasks, rows, self.samples or size, buffer_rng)

    def _next_batch(
        self, tasks: Sequence[Source], rows: list[Rows], samples: int, rng: np.random.Generator
    ) -> Batch:
        """Draw from the buffer, and only then let the incoming `rows` of each task enter it."""
        labelled = self._sample(samples, rng)
        return _batch_of(tasks, [self._add(rows, rng), labelled])

    def _sample(self, count: int, rng: np.random.Generator) -> list[Entry]:
        slots = rng.choice(len(self.entries), min(count, len(self.entries)), replace=False)
        return [self.entries[slot] for slot in slots]

    def _add(self, rows: Sequence[Rows], rng: np.random.Generator) -> list[Entry]:
        """Offer these rows of each task to the buffer, and return their entries.

        Once the buffer is full, the n-th example replaces a random one with the chance buffer / n.
        """
        examples = [(task, row) for task, own in enumerate(rows) for row in own.tolist()]
        entries = [(task, row, number) for number, (task, row) in enumerate(examples, self.seen)]
        slots = rng.integers(self.seen + 1 + np.arange(len(entries)))
        for entry, slot in zip(entries, slots.tolist(), strict=True):
            if len(self.entries) < self.buffer:
                self.entries.append(entry)
            elif slot < self.buffer:
                self.entries[slot] = entry
        self.seen += len(entries)
        return entries

    def end_task(self, model: nn.Module, tasks: Sequence[Source], rng: np.random.Generator) -> None:
        """Count a task that the model learnt without this method as seen once."""
        sizes = [len(task) if n >= self.tasks_seen else 0 for n, task in enumerate(tasks)]
        self._add([np.arange(size) for size in sizes], rng)
        self.tasks_seen = len(tasks)
        self.entries_at_switch = list(self.entries)
        self.seen_at_switch = self.seen

    def available_rows(self, tasks: Sequence[Source]) -> tuple[Sequence[Source], list[Rows]]:
        owners, rows, _ = np.array(self.entries, np.intp).reshape(-1, 3).T
        old = [np.unique(rows[owners == task]) for task in range(len(tasks) - 1)]
        return tasks, [*old, np.arange(len(tasks[-1]))]


class DERPlusPlus(Reservoir):
    """Dark experience replay: L(batch) + α · MSE(logits, stored logits) + β · L(replayed labels).

    The buffer also keeps the logits that each example got when it came in. The last two terms take
    a draw each. As in the authors' code, each term has its own pass, and so its own batch norm.

    Args:
        buffer: The number of examples kept.
        alpha: The factor α.
        beta: The factor β.
        samples: The size of each draw. By default it is the batch's size.

    Example:
        stability-gap train method=derpp method.alpha=0.2
    """

    first_order_only = True

    def __init__(self, buffer: int, alpha: float, beta: float, samples: int | None = None) -> None:
        super().__init__(buffer, samples)
        self.alpha = check_float("method.alpha", alpha, 0)
        self.beta = check_float("method.beta", beta, 0)
        self.logits: dict[int, Tensor] = {}  # By the entries' numbers.

    def check(self, tasks: Sequence[Source]) -> None:
        require_classes(tasks, "method=derpp")

    def _next_batch(
        self, tasks: Sequence[Source], rows: list[Rows], samples: int, rng: np.random.Generator
    ) -> Batch:
        kept = {number for _, _, number in self.entries}
        self.logits = {number: logits for number, logits in self.logits.items() if number in kept}
        distilled = self._sample(samples, rng)
        labelled = self._sample(samples, rng)
        groups = [self._add(rows, rng), labelled, distilled]
        return _batch_of(tasks, groups, factors=[1, self.beta, self.alpha])

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        if not batch.extras:  # The trainer tries a method on a plain batch.
            return super().loss(model, batch)
        terms = []
        for role in (INCOMING, DISTILLED, LABELLED):
            part = batch.select(np.flatnonzero(batch.extras["role"] == role))
            numbers = part.extras["number"].tolist()
            if not numbers:
                continue
            logits = part.objective.logits(model, part)
            if role == INCOMING:
                self._store(numbers, logits)
            if role == DISTILLED:
                stored = torch.stack([self.logits[number] for number in numbers])
                terms.append(part.mean((logits - stored).square().mean(1)))
            else:
                terms.append(part.loss(logits))
        return torch.stack(terms).sum()

    def _store(self, numbers: Sequence[int], logits: Tensor) -> None:
        """Keep each example's first logits. An optimizer's second pass has other weights."""
        for number, row in zip(numbers, logits.detach(), strict=True):
            self.logits.setdefault(number, row.clone())

    def end_task(self, model: nn.Module, tasks: Sequence[Source], rng: np.random.Generator) -> None:
        """Give the examples of a task that lies in the past the present model's logits."""
        first_number = self.seen
        super().end_task(model, tasks, rng)
        added = [entry for entry in self.entries if entry[2] >= first_number]
        for start in range(0, len(added), _CHUNK):
            batch = _batch_of(tasks, [added[start : start + _CHUNK]])
            with evaluating(model):
                self._store(batch.extras["number"].tolist(), batch.objective.logits(model, batch))


def _batch_of(
    tasks: Sequence[Source], groups: Sequence[list[Entry]], factors: Sequence[float] | None = None
) -> Batch:
    """Make one batch, sorted by task, from a group of entries per role.

    With `factors`, the batch's loss is the sum of each group's mean loss times its factor.
    """
    table = np.array([(*entry, role) for role, group in enumerate(groups) for entry in group])
    owners, rows, numbers, roles = table[table[:, 0].argsort(kind="stable")].T
    weights = None
    if factors is not None:
        weights = [factors[role] / len(groups[role]) for role in roles]
    extras = {"role": torch.tensor(roles), "number": torch.tensor(numbers)}
    rows_by_task = [rows[owners == task] for task in range(len(tasks))]
    return Batch.of(tasks, rows_by_task, weights, extras=extras)
