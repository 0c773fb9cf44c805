"""A first layer that standardises each channel."""

import torch
from torch import Tensor, nn

from stability_gap.data.examples import Examples, as_inputs


class Normalise(nn.Module):
    """Standardise by a given mean and standard deviation, or by those of some examples."""

    mean: Tensor
    spread: Tensor

    def __init__(self, by: Examples | tuple[Tensor, Tensor]) -> None:
        super().__init__()
        mean, spread = by if isinstance(by, tuple) else _mean_and_spread(by)
        self.register_buffer("mean", mean)
        self.register_buffer("spread", spread)

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self.mean) / self.spread

    def per_input(self, size: int) -> tuple[Tensor, Tensor]:
        """Return the mean and the spread for each of a flattened image's `size` values."""
        mean, spread = (
            part.reshape(-1, 1).expand(-1, size // part.numel()).flatten()
            for part in (self.mean, self.spread)
        )
        return mean, spread


def _mean_and_spread(examples: Examples) -> tuple[Tensor, Tensor]:
    """Measure each channel. In a vector, each value is a channel."""
    channels = examples.shape[0]
    sums = torch.zeros(2, examples.shape[0], dtype=torch.float64)
    for rows in torch.arange(len(examples), device=examples.labels.device).split(1024):
        values = as_inputs(examples.take(rows)).view(len(rows), channels, -1).cpu().double()
        sums += torch.stack([values.mean(2).sum(0), values.square().mean(2).sum(0)])
    mean, square = sums.view(2, channels, *[1] * (len(examples.shape) - 1)) / len(examples)
    spread = (square - mean**2).clamp(min=0).sqrt()
    return mean.float(), spread.where(spread > 1e-6, 1).float()


def split_normalising(model: nn.Module) -> tuple[Normalise | None, nn.Module]:
    """Return the layer that `normalise=true` has put in front, if any, and the network behind."""
    if type(model) is nn.Sequential and len(model) == 2 and type(model[0]) is Normalise:
        return model[0], model[1]
    return None, model
