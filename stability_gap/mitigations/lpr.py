"""Layerwise proximal replay: damp the directions in which a layer's outputs on old data change.

Yoo, Liu, Wood and Pleiss, Layerwise Proximal Replay: A Proximal Point Method for Online Continual
Learning, ICML 2024.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, unfold

from stability_gap.data.batches import Source
from stability_gap.errors import InputError
from stability_gap.methods.base import Method
from stability_gap.methods.gradients import trained
from stability_gap.mitigations import layers
from stability_gap.mitigations.base import Gradients, Mitigation, MitigationContext
from stability_gap.objectives.base import Inputs
from stability_gap.utils.checks import check_bool, check_float, check_int
from stability_gap.utils.isolation import evaluating
from stability_gap.utils.machine import free_memory

_INVERSE_BYTES = 48  # Per entry of a matrix that is inverted, with the copies in float64.
_ALWAYS_FITS = 10**9  # Bytes.


class LPR(Mitigation):
    """Replace each layer's gradient G by G (I + ω ZᵀZ / n)⁻¹.

    Z holds the layer's inputs on n old examples, and a column of ones for the bias. It acts on
    linear layers, GPT-2's `Conv1D` among them, and on 2-d convolutions, whose rows of Z are their
    patches. Z is also estimated anew when a parameter is frozen or unfrozen.

    Args:
        strength: The factor ω. 0 changes nothing.
        samples: The number n.
        every: The updates between two estimates of Z.
        only_new: Whether to leave the old examples' part of the gradient as it is.
        fade: If given, ω falls linearly to 0 over so many updates of each task. An estimate keeps
            the ω of its own update until the next one.

    Example:
        stability-gap train mitigation=lpr mitigation.lpr.strength=4
    """

    order = 30
    needs_old_examples = True

    def __init__(
        self,
        strength: float = 1.0,
        samples: int = 1000,
        every: int = 30,
        only_new: bool = False,
        fade: int | None = None,
    ) -> None:
        self.strength = check_float("mitigation.lpr.strength", strength, 0)
        self.samples = check_int("mitigation.lpr.samples", samples, 1)
        self.every = check_int("mitigation.lpr.every", every, 1)
        self.only_new = check_bool("mitigation.lpr.only_new", only_new)
        self.fade = None if fade is None else check_int("mitigation.lpr.fade", fade, 1)
        self.inverses: dict[str, Tensor] = {}  # By the names of the layers.
        self.trained: list[str] | None = None  # The parameters' names, as of the last update.

    def check(self, model: nn.Module, method: Method, tasks: Sequence[Source]) -> None:
        _input_moments(model, layers.trial_inputs(tasks))

    def start_update(self, context: MitigationContext) -> None:
        strength = self.strength * (1 - context.step / self.fade if self.fade else 1)
        names = [name for name, p in context.model.named_parameters() if p.requires_grad]
        has_other_parameters = self.trained not in (None, names)
        self.trained = names
        if context.task == 1 or strength <= 0:
            self.inverses = {}
        elif context.step % self.every == 0 or has_other_parameters:
            moments = _input_moments(context.model, context.old_inputs(self.samples))
            self.inverses = {name: _inverse(strength * m) for name, m in moments.items()}

    def combines(self, context: MitigationContext) -> bool:
        return self.only_new and bool(self.inverses)

    def combine(self, gradients: Gradients, context: MitigationContext) -> Gradients:
        return replace(gradients, new=self._precondition(gradients.new, context.model))

    def transform(self, gradient: Tensor, context: MitigationContext) -> Tensor:
        if self.only_new or not self.inverses:
            return gradient
        return self._precondition(gradient, context.model)

    def _precondition(self, gradient: Tensor, model: nn.Module) -> Tensor:
        result = gradient.clone()
        parameters = trained(model)
        parts = result.split([parameter.numel() for parameter in parameters])
        views: dict[Tensor, Tensor] = dict(zip(parameters, parts, strict=True))
        for name, inverse in self.inverses.items():
            layer = model.get_submodule(name)
            blocks = [views[p].view(len(p), -1) for p in _trained_of(layer)]
            if layers.is_transposed(layer):
                blocks[0] = blocks[0].T
            damped = torch.cat(blocks, 1) @ inverse.to(gradient)
            widths = [block.shape[1] for block in blocks]
            for block, values in zip(blocks, damped.split(widths, 1), strict=True):
                block.copy_(values)
        return result


def _inverse(matrix: Tensor) -> Tensor:
    """Return (I + matrix)⁻¹. The weights of a diverged run give NaN, and no error."""
    identity = torch.eye(len(matrix), dtype=torch.float64)
    return torch.linalg.inv_ex(identity + matrix.cpu().double()).inverse.to(matrix).contiguous()


def _input_moments(model: nn.Module, inputs: Inputs) -> dict[str, Tensor]:
    """Return the mean of zzᵀ over the inputs z of each trained layer, with a 1 for its bias."""
    sums: dict[str, Tensor] = {}
    counts = Counter[str]()
    mask: Tensor | None = None

    def add(name: str, layer: nn.Module, given: tuple[Tensor, ...]) -> None:
        is_padded = mask is not None and given[0].shape[:-1] == mask.shape
        rows = given[0][mask != 0] if is_padded else _input_rows(layer, given[0])
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))  # Sums overflow 16 bits.
        if len(_trained_of(layer)) == 2:
            rows = pad(rows, (0, 1), value=1.0)
        if name not in sums:
            _check_memory(name, rows.shape[1])
        with torch.autocast(rows.device.type, enabled=False):
            sums[name] = sums.get(name, 0) + rows.T @ rows
        counts[name] += len(rows)

    with ExitStack() as hooks, evaluating(model):
        for name, layer in layers.matrix_layers(model).items():
            weight_trains = any(part is layer.weight for part in _trained_of(layer))
            if weight_trains and getattr(layer, "groups", 1) == 1:
                hooks.enter_context(layer.register_forward_pre_hook(partial(add, name)))
        for chunk in layers.chunks(inputs):
            mask = chunk.get("attention_mask") if isinstance(chunk, Mapping) else None
            layers.run_model(model, chunk)
    if not sums:
        raise InputError("The model calls no trained linear layer or 2-d convolution.")
    return {name: total / counts[name] for name, total in sums.items()}


def _trained_of(layer: nn.Module) -> list[Tensor]:
    """Return a layer's weight and bias, as far as they are trained."""
    parts = layer.weight, layer.bias
    return [part for part in parts if isinstance(part, nn.Parameter) and part.requires_grad]


def _input_rows(layer: nn.Module, inputs: Tensor) -> Tensor:
    """Return the vectors that the layer multiplies by its weights: a convolution's are patches."""
    if not isinstance(layer, nn.Conv2d):
        return inputs.reshape(-1, inputs.shape[-1])
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    padded = pad(inputs, layer._reversed_padding_repeated_twice, mode)
    return unfold(padded, layer.kernel_size, layer.dilation, 0, layer.stride).mT.flatten(0, 1)


def _check_memory(name: str, width: int) -> None:
    needed = _INVERSE_BYTES * width**2
    if needed > _ALWAYS_FITS and needed > (free := free_memory()):
        raise InputError(
            f"The layer '{name}' has {width:,} inputs. Inverting a matrix of that size takes about "
            f"{needed / 1e9:,.1f} GB of memory, but only {free / 1e9:,.1f} GB are free."
        )
