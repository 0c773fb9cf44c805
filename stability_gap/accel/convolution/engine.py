"""The engine for convolutions: 8 bits decide clear images, float32 close ones, the model ties."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress

import torch
from torch import Tensor, nn

from stability_gap.accel.convolution import int8
from stability_gap.accel.convolution.network import Network
from stability_gap.accel.convolution.stateless import refusing_state
from stability_gap.accel.convolution.tracing import Inexact, Unsupported, trace
from stability_gap.accel.convolution.verification import (
    in_batches,
    margins,
    spread,
    verified_logits,
)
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
    """

    name = "tuned"

    def __init__(self, tests: Sequence[Examples], runs_user_code: bool) -> None:
        super().__init__(tests)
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
        for first in range(0, len(picks), TASKS_AT_ONCE):
            group = dict(enumerate(picks[first : first + TASKS_AT_ONCE], first))
            found += self._classes(network, error, group)
        for task, (classes, pick) in enumerate(zip(found, picks, strict=True)):
            # PyTorch's rounding depends on the batch, so a tie takes the reference engine's own.
            for number in ((classes < 0).nonzero() // IMAGE_BATCH).unique().tolist():
                batch = slice(number * IMAGE_BATCH, (number + 1) * IMAGE_BATCH)
                classes[batch] = self.classes(model, task, pick[batch])
        return found

    def _classes(self, network: Network, error: float, picks: dict[int, Rows]) -> list[Tensor]:
        """Classify the picked images of some tasks, with -1 for a tie."""
        tests = [self.test(task) for task in picks]
        sizes = [len(pick) for pick in picks.values()]
        rows = map(torch.from_numpy, picks.values())
        images = torch.cat([test.take(part) for test, part in zip(tests, rows, strict=True)])
        masks = [torch.tensor([True]) if test.outputs is None else test.outputs for test in tests]
        allowed = torch.stack(torch.broadcast_tensors(*masks))
        allowed = allowed.repeat_interleave(torch.tensor(sizes), dim=0)
        if self._has_bytes and len(images) >= FEWEST_FOR_8_BITS and int8.is_quick():
            logits = verified_logits(network, images, allowed)
        else:
            logits = in_batches(network, images)
        rounding = (TIE_SHARE * logits.abs().amax(1)).clamp(min=TIE_ERRORS * error)
        is_clear = margins(logits, allowed) > rounding
        return list(mask_logits(logits, allowed).argmax(1).where(is_clear, -1).split(sizes))
