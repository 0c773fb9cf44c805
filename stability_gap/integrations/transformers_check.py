"""Check on one test batch that a Hugging Face trainer evaluates as the callback does."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from stability_gap.evaluation.batch_engine import device_of, on_device
from stability_gap.evaluation.batches import IGNORED, TOKENS
from stability_gap.evaluation.predictions import (
    FORWARD_ADVICE,
    call,
    find_layout,
    line_up,
    main_tensor,
    without_virtual_tokens,
)
from stability_gap.evaluation.scoring import evaluate
from stability_gap.evaluation.testset import TestSet
from stability_gap.integrations.transformers_trainer import prediction_step
from stability_gap.metrics.scores import LOSS
from stability_gap.recording.tasks import RecordedTasks


def compare_with_trainer(
    trainer: Any, tasks: RecordedTasks, test: TestSet, compares_loss: bool
) -> str | None:
    """Describe the difference if the trainer gets other outputs, or another loss.

    Nothing is compared that the trainer cannot give for such a batch.
    """
    model = tasks.model
    layout = find_layout(model, test.batches)
    batch = next((batch for batch in test.batches if (layout.labels(batch) != IGNORED).any()), None)
    if batch is None or batch.for_trainer or not isinstance(batch.inputs, Mapping):
        return None
    labels = layout.labels(batch).to(device_of(model))  # Only those that the callback counts.
    if layout.is_shifted:  # The model moves them by itself.
        labels = labels.roll(1, dims=1)
    label_key = "labels" if batch.label_key in (None, TOKENS) else batch.label_key

    def ask_trainer(loss_only: bool) -> tuple[Tensor | None, list[Tensor]]:
        inputs = {**on_device(batch, model).inputs, label_key: labels.clone()}
        with tasks.measuring(), suppress(Exception):
            return prediction_step(trainer, inputs, loss_only, smooths=False)
        return None, []

    with tasks.measuring():
        output = call(model, on_device(batch, model))
    outputs = main_tensor(output)
    has_16_bits = any(parameter.element_size() < 4 for parameter in model.parameters())
    tolerance = 2e-2 if has_16_bits or trainer.args.bf16 or trainer.args.fp16 else 1e-3
    alike = [tensor for tensor in ask_trainer(loss_only=False)[1] if tensor.shape == outputs.shape]
    if alike and all(_distance(outputs, tensor) > tolerance for tensor in alike):
        return (
            "On a test batch, the trainer gets other outputs from the model than a plain call "
            f"gives. {FORWARD_ADVICE} the outputs to score, or pass own_loss=True to record the "
            "trainer's own loss."
        )
    if not compares_loss or _has_auxiliary_loss(trainer, output):
        return None
    prediction = line_up(without_virtual_tokens(model, outputs, batch), batch, layout)
    ours = evaluate(LOSS, iter([prediction])).value
    theirs = ask_trainer(loss_only=True)[0]
    if theirs is None or not abs(ours - float(theirs)) > tolerance * ours + 1e-5:
        return None
    return (
        f"On a test batch, the trainer's loss is {float(theirs):.4g}, and the plain cross-entropy "
        f"is {ours:.4g}. Say which to record: pass own_loss=True for the trainer's, or "
        "own_loss=False for the cross-entropy."
    )


def _has_auxiliary_loss(trainer: Any, output: Any) -> bool:
    """Say whether a term is added to the cross-entropy, as for a mixture of experts."""
    fields = output if isinstance(output, Mapping) else ()
    has_field = any(key.endswith(("_loss", "router_logits")) for key in fields)
    return has_field or getattr(trainer, "aux_loss_enabled", False)


def _distance(ours: Tensor, theirs: Tensor) -> float:
    ours = ours.float().nan_to_num(0, 0, 0)
    theirs = theirs.float().nan_to_num(0, 0, 0)
    return float(torch.dist(ours, theirs.to(ours.device)) / ours.norm().clamp(min=1e-12))
