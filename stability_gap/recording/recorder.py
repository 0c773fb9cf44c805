"""The recorder: accuracy per task after each update of anyone's PyTorch loop."""

import os
import shlex
import sys
import time
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from stability_gap.config.identity import folder_name
from stability_gap.errors import InputError, RunWarning
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.noise import FIXED
from stability_gap.recording.evaluator import Evaluator, Forward, Score
from stability_gap.recording.labels import LabelCheck
from stability_gap.recording.partial import PartialCurves
from stability_gap.recording.settings import plain_settings
from stability_gap.recording.skipped import SkippedSteps
from stability_gap.recording.testset import read_batches, why_incomplete
from stability_gap.reporting.summary import summarise
from stability_gap.runs.record import Record
from stability_gap.runs.writer import Busy, RunWriter
from stability_gap.utils import hardware
from stability_gap.utils.checks import check_int
from stability_gap.utils.isolation import tensors
from stability_gap.utils.streams import Stream, generator


class Recorder:
    """Record a model's accuracy on every task during your own training loop, and store the run.

    Training goes on exactly as it would without the recorder. Each evaluation goes to
    `partial.csv` in the run's folder at once, where `python -m stability_gap.measure` reads it
    even if the process is killed.

    Args:
        model: The classifier in training. With `DistributedDataParallel`, record on rank 0 only.
        output_dir: The run gets a folder in it, which the attribute `folder` names.
        name: Runs with one name and equal `settings` are pooled over their seeds.
        seed: Labels the run and picks the subset of `samples`. It does not seed your training.
        settings: What else tells this run from others, such as `{"lr": 0.1}`.
        every: Steps between evaluations. Each task's last two steps are evaluated too.
        samples: The size of a fixed subset of each test set, or None for all of it.
        batch_size: For tensors and datasets. A data loader keeps its own batches.
        forward: `forward(model, inputs, task)` returns scores or class numbers. Tasks count
            from 0. By default it is `model(inputs)`.
        overwrite: Whether a stored run of this name, seed and settings may be replaced.

    Raises:
        InputError: If an argument is invalid, or the run's folder is taken.

    Example:
        with Recorder(model, "outputs", name="mine") as recorder:
            for train_loader, test_data in tasks:
                recorder.start_task(test_data)
                for inputs, labels in train_loader:
                    ...
                    optimizer.step()
                    recorder.step()
        print(recorder.summary())
    """

    def __init__(
        self,
        model: nn.Module,
        output_dir: str | os.PathLike[str] = "outputs",
        *,
        name: str = "recorded",
        seed: int = 0,
        settings: Mapping[str, Any] | None = None,
        every: int = 1,
        samples: int | None = None,
        batch_size: int = 1024,
        forward: Forward | None = None,
        overwrite: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
        self._model, self._overwrite = model, overwrite
        self._seed, self._every = check_int("seed", seed, 0), check_int("every", every, 1)
        self._samples = None if samples is None else check_int("samples", samples, 1)
        self._batch_size = check_int("batch_size", batch_size, 1)
        config = plain_settings(settings or {}) | {
            "source": "recorder",
            "name": str(name),
            "seed": self._seed,
            "eval": {"every": self._every, "samples": self._samples or "all", "resample": False},
        }
        self.folder = Path(output_dir).expanduser().absolute() / folder_name(config)
        self._writer = RunWriter(self.folder, config, wait=False)
        self._lock: ExitStack | None = self._take_folder()  # None once recording has ended.
        self._can_store = True
        self._evaluator = Evaluator(model, forward)
        self._skipped = SkippedSteps(self._evaluator)
        self._partial = PartialCurves(self.folder)
        self._label_checks: dict[int, LabelCheck] = {}  # By task, until it has had its warning.
        self._step = 0
        self._diverged_at: int | None = None
        self._began = time.perf_counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.close()
        elif self._lock is not None:
            lock, self._lock, self._can_store = self._lock, None, False
            with lock:
                with suppress(Exception):  # What stopped the loop may have broken the model.
                    self._end_task()
                self._note_failure(error)

    def start_task(self, test_data: Any) -> None:
        """Begin a new task, and evaluate the model on it. Call it before the task's first update.

        Args:
            test_data: A pair `(inputs, labels)`, a dataset, a data loader, or any iterable of
                batches that begin with inputs and labels. It is read once and kept in memory.

        Raises:
            InputError: If the data or the model's output cannot be used.

        Example:
            recorder.start_task((test_images, test_labels))
        """
        self._check_open()
        if self._partial.starts[-1:] == [self._step]:
            raise InputError("The last task had no update. Call step() after each optimizer step.")
        if any(map(nn.parameter.is_lazy, tensors(self._model))):
            raise InputError("The model has lazy layers. Call it once before the first task.")
        self._end_task()
        self._warn_of_labels()
        task = len(self._partial.starts)
        if problem := why_incomplete(test_data):
            warnings.warn(f"Task {task + 1}'s test loader {problem}.", RunWarning, stacklevel=2)
        rng = generator(self._seed, Stream.EVALUATION, task)
        batches = read_batches(test_data, self._samples, self._batch_size, rng)
        score = self._evaluator.add_task(batches)
        self._label_checks[task] = LabelCheck(batches)
        self._inspect(self._step, task, score)
        self._partial.start_task(self._step, score.accuracy)

    def step(self) -> None:
        """Count one update, and evaluate every task so far if that is due.

        Example:
            optimizer.step()
            recorder.step()
        """
        self._check_open()
        if not self._partial.starts:
            raise InputError("Call start_task(test_data) before the first step().")
        self._step += 1
        self._skipped.forget(self._step - 2)
        if self._step % self._every:
            self._skipped.add(self._step)
        else:
            self._add(self._step, self._evaluator.scores())

    def close(self) -> None:
        """End the recording and store the run. Leaving the `with` block does this.

        Raises:
            OSError: If the run cannot be written. It is still in memory, and an earlier run in
                the folder is untouched, so `close` can be called again.

        Example:
            recorder.close()
            runs = stability_gap.load_runs(recorder.folder)
        """
        if not self._can_store:
            return
        lock, self._lock = self._lock or self._take_folder(), None
        self._can_store = self._step > 0  # Else a second attempt is of no use.
        with lock:
            try:
                self._end_task()
                self._writer.finish(self._curves(), self._record())
            except BaseException as error:
                self._note_failure(error)
                raise
            self._can_store = False
            self._partial.remove()
        self._evaluator.tests.clear()
        self._warn_of_labels()

    def summary(self) -> str:
        """Measure what has been recorded so far. It may be called during or after training.

        Returns:
            A table of the metrics, as text.

        Example:
            print(recorder.summary())
        """
        curves = self._curves()
        return summarise(curves, [FIXED] * curves.tasks)

    def _take_folder(self) -> ExitStack:
        """Lock the run's folder until the returned stack is closed."""
        with ExitStack() as stack:
            try:
                stack.enter_context(self._writer)
            except Busy:
                raise InputError(
                    f"Another recorder is writing to {self.folder}. In distributed training, "
                    "record on rank 0 only."
                ) from None
            if self._writer.has_run() and not self._overwrite:
                raise InputError(
                    f"{self.folder} already holds a run with this name, seed and settings. "
                    "Change one of them, or pass overwrite=True."
                )
            self._writer.begin()
            return stack.pop_all()

    def _check_open(self) -> None:
        if self._lock is None:
            raise InputError("This recorder is closed.")

    def _end_task(self) -> None:
        for step, scores in self._skipped.evaluate().items():
            self._add(step, scores)

    def _add(self, step: int, scores: list[Score]) -> None:
        for task, score in enumerate(scores):
            self._inspect(step, task, score)
        self._partial.add(step, [score.accuracy for score in scores])

    def _inspect(self, step: int, task: int, score: Score) -> None:
        """Note what an evaluation shows beside the accuracy."""
        if score.diverged and (self._diverged_at is None or step < self._diverged_at):
            self._diverged_at = step
        if task in self._label_checks:
            self._label_checks[task].update(score)

    def _warn_of_labels(self) -> None:
        for task, check in list(self._label_checks.items()):
            if problem := check.problem():
                del self._label_checks[task]
                message = (
                    f"Task {task + 1}'s test labels {problem}, so its accuracy may be wrong. "
                    "Labels must count from 0, as the model's outputs do."
                )
                warnings.warn(message, RunWarning, stacklevel=3)

    def _curves(self) -> Curves:
        if not self._step:
            raise InputError("Nothing was recorded. Call step() after each optimizer step.")
        return self._partial.curves(self._step)

    def _record(self) -> Record:
        device = next((t.device for t in tensors(self._model)), torch.device("cpu"))
        tests = zip(self._evaluator.tests, self._partial.starts, strict=True)
        trained = [batches for batches, start in tests if start < self._step]
        return {
            "diverged_at": self._diverged_at,
            "test_sizes": [sum(len(labels) for _, labels in batches) for batches in trained],
            "command": shlex.join(["python", *sys.orig_argv[1:]]),
            "versions": hardware.versions(),
            "hardware": hardware.describe(device),
            "wall_time_s": round(time.perf_counter() - self._began, 2),
        }

    def _note_failure(self, error: BaseException) -> None:
        """Leave the curves and the cause in the folder, as far as the disk allows."""
        with suppress(OSError):
            self._writer.mark_unfinished(f"{type(error).__name__}: {error}")
        self._partial.save()
