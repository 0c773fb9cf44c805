"""A network whose large products run in 8 bits, by the oneDNN operations of torch's compiler."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stability_gap.accel.convolution.network import (
    Convolution,
    Linear,
    Network,
    Reshape,
    Step,
    max_pool,
)
from stability_gap.data.examples import as_inputs

HEADROOM = 1.5  # Other images may have results this much larger than those of the sample.
_LEAST_SCALE = 1e-30


@dataclass(frozen=True)
class Quantized:
    """The numbers `scale * (levels - zero)`, where `levels` are bytes."""

    levels: Tensor
    scale: float
    zero: int


@cache
def is_quick() -> bool:
    """Say whether oneDNN uses VNNI here. Without that, sums of bytes are slower, and overflow."""
    try:
        if not torch.cpu._is_vnni_supported():
            return False
        ones = Convolution(torch.ones(16, 16, 1, 1), torch.zeros(16), [1, 1], [0, 0], [1, 1], 1)
        sums = _Int8Convolution(ones, 0, 25.5)(_quantize(torch.ones(1, 16, 4, 4)))
        return bool((sums.levels == 160).all())
    except (AttributeError, RuntimeError):  # These operations are not public, and may change.
        return False


class Int8Network:
    """`network` in 8 bits, with the ranges that its results have on `sample`. Images are bytes."""

    def __init__(self, network: Network, sample: Tensor) -> None:
        self._network = network
        self._convolutions: dict[Step, _Int8Convolution] = {}
        self._linears: dict[Step, _Int8Linear] = {}
        self.sample_logits: Tensor = network.run(as_inputs(sample), self._calibrate)  # In float32.

    def _calibrate(self, step: Step, values: list[Tensor]) -> Tensor:
        result = step.operation(*values)
        if isinstance(step.operation, Convolution):
            low = HEADROOM * float(result.amin())
            high = HEADROOM * float(result.amax())
            self._convolutions[step] = _Int8Convolution(step.operation, low, high)
        return result

    def __call__(self, images: Tensor) -> Tensor:
        """Return rough logits. They are NaN for an image that has left a convolution's range."""
        clipped = np.zeros(len(images), bool)

        def compute(step: Step, values: list[Any]) -> Tensor | Quantized:
            operation = step.operation
            first = values[0]
            if convolution := self._convolutions.get(step):
                result = convolution(*map(_quantize, values))
                clipped[convolution.has_clipped(result)] = True
                return result
            if isinstance(first, Quantized) and isinstance(operation, Reshape):
                return replace(first, levels=operation(first.levels))
            if isinstance(first, Quantized) and isinstance(operation, Linear):
                if step not in self._linears:
                    self._linears[step] = _Int8Linear(operation)
                return self._linears[step](first)
            return operation(*map(_dequantize, values))

        logits = _dequantize(self._network.run(Quantized(images, 1 / 255, 0), compute))
        return logits.masked_fill(torch.from_numpy(clipped)[:, None], torch.nan)


class _Int8Convolution:
    """A convolution whose results lie between `low` and `high`."""

    def __init__(self, exact: Convolution, low: float, high: float) -> None:
        self._exact = exact
        self._scale, self._zero = _scale_and_zero(low, high)
        self._weight, self._weight_scales, self._weight_zeros = _quantize_weight(exact.weight)
        self._packed: dict[int, Tensor] = {}  # In oneDNN's layout, by the input's zero.

    def __call__(self, values: Quantized, residual: Quantized | None = None) -> Quantized:
        exact = self._exact
        convolve = torch.ops.onednn.qconv2d_pointwise
        given = values.levels, values.scale, values.zero
        weight = self._packed_weight(values), self._weight_scales, self._weight_zeros
        options = exact.bias, *exact.geometry, self._scale, self._zero, None
        activation: Any = "relu" if exact.relu else "none", [], ""
        if residual is None:
            levels = convolve(*given, *weight, *options, *activation)
        else:
            start = residual.levels.clone(memory_format=torch.channels_last)  # It is overwritten.
            addition = residual.scale, residual.zero, "sum", 1.0
            levels = convolve.binary(*given, *weight, start, *options, *addition, *activation)
        return Quantized(max_pool(levels) if exact.pool else levels, self._scale, self._zero)

    def _packed_weight(self, values: Quantized) -> Tensor:
        if values.zero not in self._packed:
            self._packed[values.zero] = torch.ops.onednn.qconv_prepack(
                self._weight,
                self._weight_scales,
                values.scale,
                values.zero,
                *self._exact.geometry,
                values.levels.shape,
            )
        return self._packed[values.zero]

    def has_clipped(self, result: Quantized) -> NDArray[np.bool_]:
        """Mark the images that reach an end of the range."""
        levels = result.levels.numpy().transpose(0, 2, 3, 1).reshape(len(result.levels), -1)
        clipped = levels.max(1) == 255
        return clipped if self._exact.relu else clipped | (levels.min(1) == 0)


class _Int8Linear:
    """A linear layer from bytes to float32."""

    def __init__(self, exact: Linear) -> None:
        levels, scales, zeros = _quantize_weight(exact.weight)
        packed = torch.ops.onednn.qlinear_prepack(levels, None)
        self._parameters = packed, scales, zeros, exact.bias

    def __call__(self, values: Quantized) -> Tensor:
        given = (values.levels, values.scale, values.zero)
        output = (1.0, 0, torch.float32)
        return torch.ops.onednn.qlinear_pointwise(
            *given, *self._parameters, *output, "none", [], ""
        )


def _quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return signed bytes, and a scale and a zero for each output."""
    inputs = tuple(range(1, weight.ndim))
    scales = (weight.abs().amax(inputs, keepdim=True) / 127).clamp(min=_LEAST_SCALE)
    zeros = torch.zeros(len(weight), dtype=torch.int64)
    return (weight / scales).round_().char(), scales.flatten(), zeros


def _scale_and_zero(low: float, high: float) -> tuple[float, int]:
    low, high = min(low, 0), max(high, 0)  # Padding needs a level for 0.
    scale = max((high - low) / 255, _LEAST_SCALE)
    return scale, round(-low / scale)


def _quantize(values: Tensor | Quantized) -> Quantized:
    if isinstance(values, Quantized):
        return values
    scale, zero = _scale_and_zero(float(values.amin()), float(values.amax()))
    return Quantized((values / scale).add_(zero).round_().clamp_(0, 255).byte(), scale, zero)


def _dequantize(values: Tensor | Quantized) -> Tensor:
    if isinstance(values, Tensor):
        return values
    return values.levels.float().sub_(values.zero).mul_(values.scale)
