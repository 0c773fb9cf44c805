"""The recorder: accuracy per task after each update of anyone's PyTorch loop."""

import json
import os
import shlex
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from stability_gap.config.identity import folder_name
from stability_gap.errors import InputError
from stability_gap.metrics.curves import Curves
from stability_gap.metrics.noise import FIXED
from stability_gap.recording.testset import Batch, read_batches
from stability_gap.reporting.summary import summarise
from stability_gap.runs.curves import to_csv
from stability_gap.runs.record import Record
from stability_gap.runs.writer import Busy, RunWriter
from stability_gap.utils import hardware
from stability_gap.utils.checks import check_int
from stability_gap.utils.files import write_atomically
from stability_gap.utils.isolation import Weights, evaluating, snapshot, tensors
from stability_gap.utils.streams import Stream, generator

Forward = Callable[[nn.Module, Any, int], Any]
_RESERVED = ("source", "name", "seed", "eval", "bounds")


class Recorder:
    """Call `start_task` before a task's first update, and `step` after every update.

        with Recorder(model, "outputs", name="mine") as recorder:
            for train, test in tasks:
                recorder.start_task(test)
                for batch in train:
                    ...
                    optimizer.step()
                    recorder.step()

    Training goes on exactly as it would without the recorder. docs/recording.md has the arguments.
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
        self._model, self._forward = model, forward or (lambda model, inputs, task: model(inputs))
        self._seed, self._every = check_int("seed", seed, 0), check_int("every", every, 1)
        self._samples = None if samples is None else check_int("samples", samples, 1)
        self._batch_size = check_int("batch_size", batch_size, 1)
        self._config = _plain(settings or {}) | {
            "source": "recorder",
            "name": str(name),
            "seed": self._seed,
            "eval": {"every": self._every, "samples": self._samples or "all", "resample": False},
        }
        self.folder = Path(output_dir).expanduser().absolute() / folder_name(self._config)
        self._tests: list[list[Batch]] = []
        self._starts: list[int] = []
        self._rows: dict[int, dict[int, float]] = {}
        self._step = 0
        self._diverged_at: int | None = None
        self._recent: dict[int, Weights] = {}  # Of the last two steps, which may end a task.
        self._began, self._closed = time.perf_counter(), False
        self._writer = RunWriter(self.folder, self._config, wait=False)
        self._claim = self._take_folder(overwrite)

    def _take_folder(self, overwrite: bool) -> ExitStack:
        with ExitStack() as stack:
            try:
                stack.enter_context(self._writer)
            except Busy:
                raise InputError(f"Another recorder is writing to {self.folder}.") from None
            if self._writer.has_run() and not overwrite:
                raise InputError(
                    f"{self.folder} already holds a run with this name, seed and settings. "
                    "Change one of them, or pass overwrite=True."
                )
            self._writer.begin()
            return stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.close()
        elif not self._closed:
            self._closed = True
            with self._claim:
                self._salvage(error)

    def start_task(self, test_data: Any) -> None:
        """`test_data` is a pair (inputs, labels), a dataset or a data loader. It is read once."""
        self._check_open()
        if self._starts[-1:] == [self._step]:
            raise InputError("The last task had no update. Call step() after each optimizer step.")
        if any(map(nn.parameter.is_lazy, tensors(self._model))):
            raise InputError("The model has lazy layers. Call it once before the first task.")
        rng = generator(self._seed, Stream.EVALUATION, len(self._tests))
        batches = read_batches(test_data, self._samples, self._batch_size, rng)
        self._end_task()
        with evaluating(self._model):
            first = self._accuracy(batches, len(self._tests))
        self._rows.setdefault(self._step, {})[len(self._tests)] = first
        self._tests.append(batches)
        self._starts.append(self._step)

    def step(self) -> None:
        """Count one update, and evaluate every task so far if that is due."""
        self._check_open()
        if not self._tests:
            raise InputError("Call start_task(test_data) before the first step().")
        self._step += 1
        self._recent.pop(self._step - 2, None)
        if self._step % self._every:
            self._recent[self._step] = snapshot(self._model)
        else:
            self._evaluate(self._step)

    def close(self) -> None:
        """Store the run. Leaving the `with` block does this."""
        if self._closed:
            return
        with self._claim:
            try:
                self._end_task()
                curves = self._curves()
            except BaseException as error:
                self._salvage(error)
                raise
            finally:
                self._closed = True
            device = next((t.device for t in tensors(self._model)), torch.device("cpu"))
            record: Record = {
                "diverged_at": self._diverged_at,
                "test_sizes": [sum(len(labels) for _, labels in test) for test in self._tests],
                "command": shlex.join(["python", *sys.orig_argv[1:]]),
                "versions": hardware.versions(),
                "hardware": hardware.describe(device),
                "wall_time_s": round(time.perf_counter() - self._began, 2),
            }
            self._writer.finish(curves, record)
            self._tests.clear()

    def summary(self) -> str:
        """The metrics of what has been recorded, as text."""
        return summarise(self._curves(), [FIXED] * len(self._starts))

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("This recorder is closed.")

    def _end_task(self) -> None:
        """ACC and FORG read a task's last two steps, however sparse the evaluation."""
        while self._recent:
            self._evaluate(*self._recent.popitem())

    def _evaluate(self, step: int, weights: Weights | None = None) -> None:
        with evaluating(self._model, weights):
            values = {task: self._accuracy(test, task) for task, test in enumerate(self._tests)}
        self._rows[step] = values

    def _accuracy(self, batches: list[Batch], task: int) -> float:
        device = next((p.device for p in self._model.parameters()), None)
        correct = total = 0
        for inputs, labels in batches:
            copied = tree_map_only(Tensor, lambda x: x.to(device, copy=True), inputs)
            output = self._forward(self._model, copied, task)
            correct += int((_classes(output, len(labels)) == labels.cpu()).sum())
            total += len(labels)
            if self._diverged_at is None and output.isnan().any():
                self._diverged_at = self._step
        return 100 * correct / total

    def _curves(self) -> Curves:
        if not self._step:
            raise InputError("Nothing was recorded. Call step() after each optimizer step.")
        starts = [start for start in self._starts if start < self._step]
        steps = sorted({*self._rows, self._step})
        rows = (self._rows.get(step, {}) for step in steps)
        accuracy = [[row.get(task, np.nan) for task in range(len(starts))] for row in rows]
        return Curves(np.array(steps), np.array(accuracy), tuple(starts[1:]))

    def _salvage(self, error: BaseException) -> None:
        """Keep the curves so far, in a file that `stability_gap.measure` reads."""
        if self._step:
            write_atomically(self.folder / "partial.csv", to_csv(self._curves()))
        self._writer.mark_unfinished(f"{type(error).__name__}: {error}")


def _classes(output: Any, examples: int) -> Tensor:
    if isinstance(output, Tensor) and output.shape[:1] == (examples,):
        if output.ndim == 2 and output.shape[1] > 1:
            return output.argmax(1).cpu()
        if output.numel() == examples and not output.is_floating_point():
            return output.flatten().cpu()
    found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
    raise InputError(
        f"For {examples} examples the model gave {found}, not scores [examples, classes]. Pass "
        "forward=lambda model, inputs, task: ..., which returns such scores or class numbers."
    )


def _plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    for key in _RESERVED:
        if key in settings:
            raise InputError(f"settings cannot hold '{key}', which the recorder sets itself.")
    try:
        return json.loads(json.dumps(dict(settings), allow_nan=False, default=_convert))
    except (TypeError, ValueError) as error:
        raise InputError(f"settings must hold finite numbers, text and lists: {error}") from error


def _convert(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"{type(value).__name__} is none of these")
