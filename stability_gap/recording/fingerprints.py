"""Sum up test data in a few numbers, to notice when they are not the same as before.

A hash would not do: the same data come in other orders, batches and padding, and are rounded
differently on another machine.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from stability_gap.recording.batches import IGNORED, TOKENS, Batch, tensors_in

Fingerprint = list[float]  # The number of labels, their sum, and a weighted sum of the inputs.
_TOLERANCES = (1e-9, 1e-9, 1e-6)
_PRIME = 65521


def fingerprint(batches: Sequence[Batch]) -> Fingerprint:
    labels = [batch.labels[batch.labels != IGNORED].cpu().double() for batch in batches]
    label_sum = sum(float(part.nan_to_num(0, 0, 0).sum()) for part in labels)
    return [sum(map(len, labels)), label_sum, sum(map(_input_sum, batches))]


def are_alike(saved: Fingerprint, given: Fingerprint) -> bool:
    """Compare as many numbers as both have. A state of format 1 has none for the inputs."""
    triples = zip(saved, given, _TOLERANCES, strict=False)
    return all(math.isclose(a, b, rel_tol=tolerance) for a, b, tolerance in triples)


def digest(fingerprints: Iterable[Fingerprint]) -> str:
    rounded = [[f"{number:.7g}" for number in numbers] for numbers in fingerprints]
    return hashlib.sha256(json.dumps(rounded).encode()).hexdigest()


def _input_sum(batch: Batch) -> float:
    """Weight each value by its place in its example, so that a rotation changes the sum."""
    inputs, total = tensors_in(batch.inputs), 0.0
    if isinstance(batch.get(TOKENS), Tensor):  # Its masks and positions depend on the padding.
        inputs = [values for values in inputs if values.is_floating_point()]
        total = _token_sum(batch)
    for values in inputs:
        rows = torch.atleast_1d(values.cpu().to_dense().real).nan_to_num(0, 0, 0)
        # Never negative, so that nothing cancels, and 0 for padding with zeros.
        sizes = sum(
            part.double().abs().sum(0) + part.double().sum(0) / 2 for part in rows.split(64)
        )
        columns = torch.as_tensor(sizes).flatten()
        total += float(columns @ _weights(torch.arange(len(columns))))
    return total


def _token_sum(batch: Batch) -> float:
    tokens = batch.get(TOKENS).cpu()
    mask, places = batch.get("attention_mask"), batch.get("position_ids")
    is_text = torch.ones_like(tokens)
    if isinstance(mask, Tensor) and mask.shape == tokens.shape:
        is_text = (mask.cpu() != 0).long()
    if not isinstance(places, Tensor) or places.shape != tokens.shape:
        places = is_text.cumsum(-1) - 1
    return float((tokens * is_text * _weights(places.cpu())).sum())


def _weights(places: Tensor) -> Tensor:
    """Return an irregular number between 0 and 1 for each place."""
    return (((places.long() + 1) * 40503 % _PRIME) ** 3 % _PRIME).double() / _PRIME
