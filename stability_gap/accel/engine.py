"""The tuned engine: 8 bits decide the clear images, float32 the close ones, and PyTorch ties."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from stability_gap.accel.guard import Guard
from stability_gap.accel.kernels.int8 import Images, Network, Picks
from stability_gap.data.examples import Examples, Rows
from stability_gap.evaluation.reference import BATCH, ReferenceEngine


class TunedEngine(ReferenceEngine):
    """Evaluate a plain perceptron. docs/speed.md explains the method.

    Threads may evaluate different models at once.
    """

    name = "tuned"

    def __init__(self, tests: Sequence[Examples], guard: Guard) -> None:
        super().__init__(tests)
        self._guard = guard
        self._images: dict[Examples, Images] = {}
        self._networks: WeakKeyDictionary[nn.Module, tuple[list[int], Network]]
        self._networks = WeakKeyDictionary()

    def predict(self, model: nn.Module, picks: Sequence[Rows]) -> list[Tensor]:
        return [torch.from_numpy(part) for part in self._predict(model, picks)]

    def correct(self, model: nn.Module, picks: Sequence[Rows]) -> Tensor:
        """Count in NumPy, whose small operations hold up the training thread less than torch's."""
        parts = zip(self._predict(model, picks), self.tests, picks, strict=False)
        counts = [
            np.count_nonzero(found == test.labels.numpy()[pick]) for found, test, pick in parts
        ]
        return torch.from_numpy(np.array(counts, np.int64))

    def _predict(self, model: nn.Module, picks: Sequence[Rows]) -> list[Rows]:
        if self._guard.active:
            with self._guard.catching():
                return self._predict_in_8_bits(model, picks)
        return [part.numpy() for part in super().predict(model, picks)]

    def _predict_in_8_bits(self, model: nn.Module, picks: Sequence[Rows]) -> list[Rows]:
        layers = [part for part in model.children() if isinstance(part, nn.Linear)]
        if len(layers) < 2 or not (network := self._network(model, layers)).quantize():
            return [part.numpy() for part in super().predict(model, picks)]
        sets = [self._listed(task, layers[-1].out_features) for task in range(len(picks))]
        picked = Picks(sets, picks)
        classes, _ = network.verify(picked, *network.logits(picked))
        parts = [classes[part] for part in picked.parts]
        if classes.min() >= 0:
            return parts
        for task, part in enumerate(parts):
            # PyTorch's rounding depends on the batch, so a tie takes the reference engine's own.
            for start in np.unique(np.flatnonzero(part < 0) // BATCH) * BATCH:
                batch = slice(start, start + BATCH)
                part[batch] = self.classes(model, task, picks[task][batch]).numpy()
        return parts

    def _network(self, model: nn.Module, layers: Sequence[nn.Linear]) -> Network:
        """Return the 8-bit network, which reads the model's memory while that stays in place."""
        tensors = [layer.weight for layer in layers] + [layer.bias for layer in layers]
        places = [tensor.data_ptr() for tensor in tensors]
        if (known := self._networks.get(model)) is None or known[0] != places:
            arrays = [tensor.detach().numpy() for tensor in tensors]
            network = Network(arrays[: len(layers)], arrays[len(layers) :])
            known = self._networks[model] = places, network
        return known[1]

    def _listed(self, task: int, classes: int) -> Images:
        """Return a task's quantized images. Two threads that both make them get the same."""
        test = self.test(task)
        if test not in self._images:
            allowed = np.ones(classes, bool) if test.outputs is None else test.outputs.numpy()
            self._images.setdefault(test, Images(test.pixels.numpy(), test.labels.numpy(), allowed))
        return self._images[test]
