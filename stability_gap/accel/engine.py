"""The tuned engine: 8 bits decide the clear images, float32 the close ones, and PyTorch ties."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from stability_gap.accel.failsafe import Failsafe
from stability_gap.accel.kernels.images import Images, Picks
from stability_gap.accel.kernels.int8 import Network
from stability_gap.data.examples import Examples, Rows
from stability_gap.evaluation.reference import BATCH, PredictingEngine
from stability_gap.models.normalising import Normalise, split_normalising

REGROUP_EVERY = 100_000  # Images. Regrouping the units takes as long as evaluating 1,000.


class TunedEngine(PredictingEngine):
    """Evaluate a plain perceptron. docs/speed.md explains the method.

    Threads may evaluate different models at once.
    """

    name = "tuned"

    def __init__(self, tests: Sequence[Examples], failsafe: Failsafe) -> None:
        super().__init__(tests)
        self._failsafe = failsafe
        self._images: dict[Examples, Images] = {}
        self._followers: WeakKeyDictionary[nn.Module, tuple[list[int], _Follower]]
        self._followers = WeakKeyDictionary()

    def predict(self, model: nn.Module, picks: Sequence[Rows]) -> list[Tensor]:
        return [torch.from_numpy(part) for part in self._predict(model, picks)]

    def _predict(self, model: nn.Module, picks: Sequence[Rows]) -> list[Rows]:
        if self._failsafe.active:
            with self._failsafe.catching():
                return self._predict_in_8_bits(model, picks)
        return [part.numpy() for part in super().predict(model, picks)]

    def _predict_in_8_bits(self, model: nn.Module, picks: Sequence[Rows]) -> list[Rows]:
        network = split_normalising(model)[1]
        layers = [part for part in network.children() if isinstance(part, nn.Linear)]
        if len(layers) < 2:
            return [part.numpy() for part in super().predict(model, picks)]
        sets = [self._quantized_images(task, layers[-1].out_features) for task in range(len(picks))]
        picked = Picks(sets, picks)
        follower = self._follower(model, layers)
        if not follower.update(picked):
            return [part.numpy() for part in super().predict(model, picks)]
        classes, _ = follower.network.verify(picked, *follower.network.logits(picked))
        parts = [classes[part] for part in picked.parts]
        if classes.min() >= 0:
            return parts
        for task, part in enumerate(parts):
            # PyTorch's rounding depends on the batch, so a tie takes the reference engine's own.
            for start in np.unique(np.flatnonzero(part < 0) // BATCH) * BATCH:
                batch = slice(start, start + BATCH)
                part[batch] = self.classes(model, task, picks[task][batch]).numpy()
        return parts

    def _follower(self, model: nn.Module, layers: Sequence[nn.Linear]) -> "_Follower":
        """Return the model's 8-bit network, which serves while its memory stays in place."""
        tensors = [layer.weight for layer in layers] + [layer.bias for layer in layers]
        addresses = [tensor.data_ptr() for tensor in tensors]
        known_addresses, follower = self._followers.get(model, (None, None))
        if follower is None or known_addresses != addresses:
            normalise, _ = split_normalising(model)
            follower = _Follower(layers, normalise)
            self._followers[model] = (addresses, follower)
        return follower

    def _quantized_images(self, task: int, classes: int) -> Images:
        """Return a task's quantized images. Two threads that both make them get the same."""
        test = self.test(task)
        if test not in self._images:
            allowed = np.ones(classes, bool) if test.outputs is None else test.outputs.numpy()
            self._images.setdefault(test, Images(test.pixels.numpy(), test.labels.numpy(), allowed))
        return self._images[test]


class _Follower:
    """Keep an 8-bit network up to date with a model's layers, whose memory it reads."""

    def __init__(self, layers: Sequence[nn.Linear], normalise: Normalise | None) -> None:
        weights = [layer.weight.detach() for layer in layers]
        biases = [layer.bias.detach() for layer in layers]
        self._normalise = normalise
        self._first = (weights[0], biases[0])
        self._until_regrouping = 0
        if normalise:
            weights[0] = weights[0].clone()
            biases[0] = biases[0].clone()
            self._folded = (weights[0], biases[0])
        self.network = Network([w.numpy() for w in weights], [b.numpy() for b in biases])

    def update(self, picks: Picks) -> bool:
        """Take in the weights as they are now. Return False if 8 bits cannot hold them."""
        if self._normalise:
            weight, bias = self._first
            folded_weight, folded_bias = self._folded
            mean, spread = self._normalise.per_input(weight.shape[1])
            torch.div(weight, spread, out=folded_weight)
            torch.addmv(bias, folded_weight, mean, alpha=-1, out=folded_bias)
        if self._until_regrouping <= 0:
            self.network.regroup(picks)
            self._until_regrouping = REGROUP_EVERY
        self._until_regrouping -= picks.count
        return self.network.quantize()
