"""Check, before the training, that the callback evaluates as the trainer itself does."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stability_gap.errors import InputError
from stability_gap.integrations.transformers_twin import Twin, learns_preferences
from stability_gap.metrics.scores import LOSS
from stability_gap.recording.batches import IGNORED, Batch
from stability_gap.recording.calling import (
    FORWARD_ADVICE,
    call,
    main_tensor,
    without_virtual_tokens,
)
from stability_gap.recording.evaluator import Evaluator
from stability_gap.recording.predictions import line_up
from stability_gap.recording.scoring import evaluate
from stability_gap.recording.testset import TestSet
from stability_gap.recording.tokens import TokenLayout, find_layout


def check_task(twin: Twin, evaluator: Evaluator, test: TestSet, label: str, loss: bool) -> None:
    """Compare the outputs on a task's first batch, and the `loss` if asked, or raise `InputError`.

    Nothing is compared that the trainer cannot give for such a batch.
    """
    model = evaluator.model
    layout = find_layout(model, test.batches)
    batch = next((batch for batch in test.batches if (layout.labels(batch) != IGNORED).any()), None)
    if batch is None or not isinstance(batch.inputs, Mapping):
        return
    inputs = partial(_inputs_for_trainer, evaluator, batch, layout)
    tolerance = _tolerance(twin.trainer)
    if batch.for_trainer:
        ours = _unless_it_fails(evaluator, lambda: twin.loss(model, inputs()))
        theirs = _unless_it_fails(evaluator, lambda: twin.evaluated_loss(inputs()))
        if _differ(ours, theirs, tolerance):
            raise InputError(
                f"On {label}'s first test batch, trainer.evaluate() gives a loss of {theirs:.4g}, "
                f"and its prediction_step {float(ours):.4g}. Pass evaluate=, a function that "
                "returns the scores to record."
            )
        return
    if learns_preferences(twin.trainer.args):  # It cannot evaluate plain texts.
        return

    with evaluator.isolated():
        output = call(model, evaluator.on_device(batch))
    outputs = main_tensor(output)
    given = _unless_it_fails(evaluator, lambda: twin.outputs(model, inputs())) or []
    alike = [tensor for tensor in given if tensor.shape == outputs.shape]
    if alike and all(_distance(outputs, tensor) > tolerance for tensor in alike):
        raise InputError(
            f"On {label}'s first test batch, the trainer gets other outputs from the model than a "
            f"plain call gives. {FORWARD_ADVICE} the outputs to score, or pass own_loss=True to "
            "record the trainer's own loss."
        )
    if not loss or _has_auxiliary_loss(twin.trainer, output):
        return
    prediction = line_up(without_virtual_tokens(model, outputs, batch), batch, layout)
    ours = evaluate(LOSS, iter([prediction])).value
    theirs = _unless_it_fails(evaluator, lambda: twin.evaluated_loss(inputs()))
    if _differ(ours, theirs, tolerance):
        raise InputError(
            f"On {label}'s first test batch, trainer.evaluate() gives a loss of {theirs:.4g}, and "
            f"the plain cross-entropy is {ours:.4g}. Say which to record: pass own_loss=True for "
            "the trainer's, or own_loss=False for the cross-entropy."
        )


def _inputs_for_trainer(evaluator: Evaluator, batch: Batch, layout: TokenLayout) -> dict[str, Any]:
    """Return a batch's inputs, with labels only where the callback counts them."""
    inputs = dict(evaluator.on_device(batch).inputs)
    if not batch.for_trainer:
        labels = layout.labels(batch)
        if layout.is_shifted:  # The model moves them by itself.
            labels = labels.roll(1, dims=1)
        inputs["labels"] = labels.to(evaluator.device, copy=True)
        if batch.label_key in inputs and batch.label_key not in ("labels", "input_ids"):
            inputs[batch.label_key] = inputs.pop("labels")
    return inputs


def _unless_it_fails(evaluator: Evaluator, function: Callable[[], Any]) -> Any:
    with evaluator.isolated(), suppress(Exception):
        return function()
    return None


def _has_auxiliary_loss(trainer: Any, output: Any) -> bool:
    """Say whether a term is added to the cross-entropy, as for a mixture of experts."""
    fields = output if isinstance(output, Mapping) else ()
    has_field = any(key.endswith(("_loss", "router_logits")) for key in fields)
    return has_field or getattr(trainer, "aux_loss_enabled", False)


def _tolerance(trainer: Any) -> float:
    """Return the relative difference that two ways to compute one number may have."""
    has_halves = any(parameter.element_size() < 4 for parameter in trainer.model.parameters())
    return 2e-2 if has_halves or trainer.args.bf16 or trainer.args.fp16 else 1e-3


def _differ(ours: Any, theirs: Any, tolerance: float) -> bool:
    if ours is None or theirs is None or math.isnan(ours):
        return False
    return not math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=1e-5)


def _distance(ours: Tensor, theirs: Tensor) -> float:
    ours, theirs = ours.float().nan_to_num(0, 0, 0), theirs.float().nan_to_num(0, 0, 0)
    return float(torch.dist(ours, theirs.to(ours.device)) / ours.norm().clamp(min=1e-12))
