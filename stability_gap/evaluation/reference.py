"""The reference engine: plain PyTorch, for any model on any device."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stability_gap.data.examples import Examples

Rows = NDArray[np.intp]
BATCH = 2048


class ReferenceEngine:
    name = "reference"

    def __init__(self, tests: Sequence[Examples]) -> None:
        self.tests = [test.applied() for test in tests]

    def predict(self, model: nn.Module, picks: Sequence[Rows]) -> list[Tensor]:
        """The class that `model` gives to each picked image of the first `len(picks)` tasks."""
        predictions = []
        for test, pick in zip(self.tests, picks, strict=False):
            batches = torch.from_numpy(pick).to(test.labels.device).split(BATCH)
            predictions.append(torch.cat([model(test.inputs(rows)).argmax(1) for rows in batches]))
        return predictions
