"""A first layer that standardises each channel."""

import torch
from torch import Tensor, nn

from stability_gap.data.examples import Examples, as_inputs


class Normalise(nn.Module):
    """By the mean and standard deviation of `examples`. Vectors count as one channel each."""

    mean: Tensor
    spread: Tensor

    def __init__(self, examples: Examples) -> None:
        super().__init__()
        channels, sums = examples.shape[0], torch.zeros(2, examples.shape[0], dtype=torch.float64)
        for rows in torch.arange(len(examples), device=examples.labels.device).split(1024):
            values = as_inputs(examples.take(rows)).view(len(rows), channels, -1).cpu().double()
            sums += torch.stack([values.mean(2).sum(0), values.square().mean(2).sum(0)])
        mean, square = sums.view(2, channels, *[1] * (len(examples.shape) - 1)) / len(examples)
        spread = (square - mean**2).clamp(min=0).sqrt()
        self.register_buffer("mean", mean.float())
        self.register_buffer("spread", spread.where(spread > 1e-6, 1).float())

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self.mean) / self.spread

    def per_input(self, size: int) -> tuple[Tensor, Tensor]:
        """Return the mean and the spread for each of a flattened image's `size` values."""
        mean, spread = (
            part.reshape(-1, 1).expand(-1, size // part.numel()).flatten()
            for part in (self.mean, self.spread)
        )
        return mean, spread


def split_normalising(model: nn.Module) -> tuple[Normalise | None, nn.Module]:
    """Return the layer that `normalise=true` has put in front, if any, and the network behind."""
    if type(model) is nn.Sequential and len(model) == 2 and type(model[0]) is Normalise:
        return model[0], model[1]
    return None, model
