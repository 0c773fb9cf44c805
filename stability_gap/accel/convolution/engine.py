"""The engine for convolutions: 8 bits decide clear images, float32 close ones, the model ties."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial

import torch
from torch import Tensor, nn

from stability_gap.accel.convolution import int8
from stability_gap.accel.convolution.network import Network
from stability_gap.accel.convolution.stateless import refusing_state
from stability_gap.accel.convolution.tracing import Inexact, Unsupported, trace
from stability_gap.accel.convolution.verification import in_batches, margins, verified_logits
from stability_gap.accel.screening import Screens, spread
from stability_gap.data.examples import Examples, Rows, as_inputs
from stability_gap.errors import describe
from stability_gap.evaluation.reference import IMAGE_BATCH, PredictingEngine
from stability_gap.objectives.classification import mask_logits
from stability_gap.utils.isolation import eval_mode, isolated

# How many images are traced and compared. They differ, to expose a model that uses the count.
TRACED = 2
COMPARED = 3
# Fewer images than these do not repay the preparation.
FEWEST = 128
FEWEST_FOR_8_BITS = 256
TASKS_AT_ONCE = 4  # They share the preparation and the verified images, and are copied for it.
TOLERANCE = 1e-4  # Of the largest logit. Float32 sums in another order differ by about 2e-7.
# A margin is a tie within this share of the image's largest logit, or this many times the largest
# difference from the model's own logits.
TIE_SHARE = 4e-6
TIE_ERRORS = 8


class ConvolutionEngine(PredictingEngine):
    """Evaluate a convolutional model on the CPU. docs/speed.md explains the method.

    Each evaluation traces the model anew, and so sees whatever has changed in it.

    Args:
        tests: Each task's test set.
        runs_user_code: Whether the model may keep a state between its passes.
        screens: Whether to skip the images whose class cannot have changed.
    """

    name = "tuned"

    def __init__(
        self, tests: Sequence[Examples], runs_user_code: bool, screens: bool = False
    ) -> None:
        super().__init__(tests)
        self._screens = Screens(tests) if screens else None
        self._runs_user_code = runs_user_code
        self._has_bytes = all(test.pixels.dtype == torch.uint8 for test in tests)

    @torch.no_grad()
    def check(self, model: nn.Module) -> None:
        """Try the model in training on a whole batch, and set `fallback` unless that agrees."""
        test = self.tests[0]
        try:
            with isolated(model), eval_mode(model):
                self._network(model, test.take(spread(len(test), IMAGE_BATCH)))
        except Inexact:
            self.fallback = "the model's outputs differ from those of its traced steps"
        except Exception as error:
            self._stop(error)

    def predict(self, model: nn.Module, picks: Sequence[Rows]) -> list[Tensor]:
        if self.fallback is None and sum(map(len, picks)) >= FEWEST:
            try:
                with torch.no_grad(), suppress(Inexact):
                    return self._predict(model, picks)
            except Exception as error:
                self._stop(error)
        return super().predict(model, picks)

    def _stop(self, error: Exception) -> None:
        failure = f"the quick convolutions failed ({describe(error)})"
        self.fallback = str(error) if isinstance(error, Unsupported) else failure

    def _network(self, model: nn.Module, images: Tensor) -> tuple[Network, float]:
        """Return the model's network, and the largest difference of their logits on `images`."""
        inputs = as_inputs(images)
        with refusing_state(model) if self._runs_user_code else nullcontext():
            network = trace(model, inputs[:TRACED].clone())
            expected = model(inputs.clone())
        error = float((network(inputs) - expected).abs().max())
        if not error <= TOLERANCE * expected.abs().max():
            raise Inexact
        return network, error

    def _predict(self, model: nn.Module, picks: Sequence[Rows]) -> list[Tensor]:
        latest = self.test(len(picks) - 1)
        network, error = self._network(model, latest.take(spread(len(latest), COMPARED)))
        found = []
        for task, logits in enumerate(self._logits_by_task(network, picks)):
            allowed = self._allowed(task)
            rounding = (TIE_SHARE * logits.abs().amax(1)).clamp(min=TIE_ERRORS * error)
            is_tie = ~(margins(logits, allowed) > rounding)
            classes = mask_logits(logits, allowed).argmax(1)
            # PyTorch's rounding depends on the batch, so a tie takes the reference engine's own.
            for number in (is_tie.nonzero() // IMAGE_BATCH).unique().tolist():
                batch = slice(number * IMAGE_BATCH, (number + 1) * IMAGE_BATCH)
                classes[batch] = self.classes(model, task, picks[task][batch])
            found.append(classes)
        return found

    def _logits_by_task(self, network: Network, picks: Sequence[Rows]) -> Iterator[Tensor]:
        if self._screens:
            for task, pick in enumerate(picks):
                yield self._screens.logits(task, pick, partial(self._compute, network, [task]))
            return
        for first in range(0, len(picks), TASKS_AT_ONCE):
            group = picks[first : first + TASKS_AT_ONCE]
            logits, _ = self._compute(network, range(first, first + len(group)), *group)
            yield from logits.split(list(map(len, group)))

    def _compute(
        self, network: Network, tasks: Sequence[int], *picks: Rows
    ) -> tuple[Tensor, float]:
        """Return the logits of some tasks' picked images, and a limit for their error."""
        rows = map(torch.from_numpy, picks)
        images = torch.cat([self.test(t).take(part) for t, part in zip(tasks, rows, strict=True)])
        if not (self._has_bytes and len(images) >= FEWEST_FOR_8_BITS and int8.is_quick()):
            return in_batches(network, images), 0.0
        allowed = torch.stack(torch.broadcast_tensors(*map(self._allowed, tasks)))
        sizes = torch.tensor(list(map(len, picks)))
        return verified_logits(network, images, allowed.repeat_interleave(sizes, dim=0))

    def _allowed(self, task: int) -> Tensor:
        outputs = self.tests[task].outputs
        return torch.tensor([True]) if outputs is None else outputs
