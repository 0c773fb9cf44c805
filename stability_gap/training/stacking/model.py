"""Models of one shape as one, with the seed as the first axis of every tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from stability_gap.utils.isolation import deep_copy


class Stack(nn.Module):
    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__()
        self._names = [name for name, _ in models[0].named_parameters()]
        alike = zip(*(model.parameters() for model in models), strict=True)
        self.weights = nn.ParameterList(
            nn.Parameter(torch.stack(parts).detach(), parts[0].requires_grad) for parts in alike
        )
        self._shells = {mode: deep_copy(models[0], {}).train(mode) for mode in (True, False)}

    def forward(self, inputs: Tensor, training: bool = True) -> Tensor:
        """Map [seeds, examples, ...] to [seeds, examples, classes]. Random layers are refused."""

        def one(weights: list[Tensor], images: Tensor) -> Tensor:
            named = dict(zip(self._names, weights, strict=True))
            return functional_call(self._shells[training], named, (images,))

        return vmap(one)(list(self.weights), inputs)

    @torch.no_grad()
    def clip(self, limit: float) -> None:
        """Clip as `clip_grad_norm_` does, but by each seed's own norm."""
        gradients = [p.grad for p in self.weights if p.grad is not None]
        norms = torch.stack([g.reshape(len(g), -1).norm(dim=1) for g in gradients]).norm(dim=0)
        shares = (limit / (norms + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(shares.view(-1, *[1] * (gradient.ndim - 1)))

    @torch.no_grad()
    def copy_into(self, models: Sequence[nn.Module]) -> None:
        for seed, model in enumerate(models):
            for parameter, stacked in zip(model.parameters(), self.weights, strict=True):
                parameter.copy_(stacked[seed])
