"""Watch a model's forward pass, and write it down as steps that treat each image by itself.

Only calls that are known to do so are accepted. Any other look at the images' values, such as a
branch on them, is refused, so the steps hold for all images.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stability_gap.accel.convolution.network import (
    BatchNorm,
    Convolution,
    Linear,
    Network,
    Reshape,
    Step,
    max_pool,
)

Operation = Callable[..., Tensor]
LARGEST = 1e15  # Beyond this, another image or another order of the sums might overflow.


class Unsupported(Exception):
    """The model does something that the steps cannot. The message says what."""


class Inexact(Exception):
    """At these weights, only the model's own arithmetic gives its predictions."""


def trace(model: nn.Module, images: Tensor) -> Network:
    """Return the network that `model` is at present, from its forward pass on `images`."""
    with _Tracer(images) as tracer:
        logits = model(images)
    if tracer.refusal:
        raise Unsupported(tracer.refusal)
    if id(logits) not in tracer.steps:
        raise Unsupported("the model computes outside PyTorch")
    if not all(result.abs().max() < LARGEST for result in tracer.results):
        raise Inexact
    return Network(tracer.steps[id(logits)])


class _Tracer(TorchFunctionMode):
    """A refusal is noted and not raised, since the model's own code might catch it."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.steps = {id(images): Step(torch.clone)}  # By the tensor that each has made.
        self.results = [images]  # Keeps their ids in use.
        self.refusal: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        traced = [value for value in _leaves([args, kwargs]) if id(value) in self.steps]
        if traced and func not in _READS_NO_VALUES:
            try:
                self._add(func, args, kwargs, traced, result)
            except (Unsupported, TypeError):  # Or it has arguments that its reader does not know.
                name = torch.overrides.resolve_name(func) or func.__name__
                self.refusal = self.refusal or f"the model's use of {name} is not supported"
        return result

    def _add(self, func: Any, args: Any, kwargs: Any, traced: list[Tensor], result: Any) -> None:
        _require(isinstance(result, Tensor) and result.dtype == torch.float32 and result.ndim > 1)
        _require(len(result) == len(self.results[0]) and bool(args) and args[0] is traced[0])
        operation: Operation
        if func in _SUMS and len(traced) == 2:
            _require(not kwargs and len(args) == 2 and traced[0].shape == traced[1].shape)
            operation = torch.add
        elif func in _RESHAPES and len(traced) == 1:
            operation = Reshape(result.shape[1:])
        else:
            _require(func in _READERS and len(traced) == 1)
            operation = _READERS[func](*args, **kwargs)
        inputs = [self.steps[id(value)] for value in traced]
        self.steps[id(result)] = inputs[0] if operation is _same else Step(operation, inputs)
        self.results.append(result)


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [leaf for part in value for leaf in _leaves(part)]
    return [value]


def _require(condition: bool) -> None:
    if not condition:
        raise Unsupported


def _pair(value: Any) -> list[int]:
    numbers = [value] if isinstance(value, int) else list(value)
    return [numbers[0], numbers[-1]]


def _same(values: Tensor) -> Tensor:
    return values


# Each reader takes the arguments of a torch function, and returns the operation for its step.


def _read_convolution(
    values: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Operation:
    _require(values.ndim == 4)
    if padding == "same":
        spans = [d * (k - 1) for d, k in zip(_pair(dilation), weight.shape[2:], strict=True)]
        _require(not any(span % 2 for span in spans))
        padding = [span // 2 for span in spans]
    return Convolution(
        weight.to(memory_format=torch.channels_last, copy=True),  # The results follow its layout.
        torch.zeros(len(weight)) if bias is None else bias,
        _pair(stride),
        _pair(0 if padding == "valid" else padding),
        _pair(dilation),
        groups,
    )


def _read_batch_norm(
    values: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Operation:
    _require(not training)
    scale = (running_var + eps).rsqrt() * (1 if weight is None else weight)
    return BatchNorm(scale, (0 if bias is None else bias) - running_mean * scale)


def _read_max_pool(
    values: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Operation:
    window = [_pair(size) for size in (kernel_size, stride or kernel_size, padding, dilation)]
    if window == [[2, 2], [2, 2], [0, 0], [1, 1]] and not ceil_mode and values.ndim == 4:
        return max_pool
    return _read_as_it_is(functional.max_pool2d)(values, *window, ceil_mode)


def _read_dropout(values: Tensor, p: float, training: bool, inplace: bool) -> Operation:
    _require(not training)
    return _same


def _read_as_it_is(function: Operation) -> Callable[..., Operation]:
    def read(values: Tensor, *args: Any, **kwargs: Any) -> Operation:
        kwargs.pop("inplace", None)  # Another step may still need the input.
        return lambda values: function(values, *args, **kwargs)

    return read


def _read_along_dim(function: Operation) -> Callable[..., Operation]:
    def read(values: Tensor, dim: Any, *args: Any, **kwargs: Any) -> Operation:
        _require(all(number % values.ndim for number in _leaves(dim)))
        return _read_as_it_is(function)(values, dim, *args, **kwargs)

    return read


def _read_with_constant(function: Operation) -> Callable[..., Operation]:
    def read(values: Tensor, other: Tensor | float) -> Operation:
        _require(not isinstance(other, Tensor) or other.ndim < values.ndim or len(other) == 1)
        return _read_as_it_is(function)(values, other)

    return read


_READS_NO_VALUES = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")
}
_SUMS = {torch.add, Tensor.add, Tensor.add_}
_RESHAPES = {torch.flatten, torch.reshape, Tensor.flatten, Tensor.reshape, Tensor.view}
_RELUS = (functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)
_PER_IMAGE: tuple[Operation, ...] = (
    functional.adaptive_avg_pool2d,
    functional.avg_pool2d,
    functional.elu,
    functional.gelu,
    functional.group_norm,
    functional.leaky_relu,
    functional.silu,
    torch.sigmoid,
    torch.tanh,
)
_READERS: dict[Any, Callable[..., Operation]] = {
    functional.conv2d: _read_convolution,
    functional.batch_norm: _read_batch_norm,
    functional.max_pool2d: _read_max_pool,
    functional.dropout: _read_dropout,
    functional.dropout2d: _read_dropout,
    functional.linear: lambda values, weight, bias=None: Linear(weight, bias),
    Tensor.contiguous: lambda values: _same,
    **dict.fromkeys(_RELUS, lambda values, inplace=False: torch.relu),
    **{f: _read_as_it_is(f) for f in _PER_IMAGE},
    **{f: _read_along_dim(f) for f in (torch.mean, Tensor.mean, functional.log_softmax)},
    **{f: _read_with_constant(f) for f in (Tensor.add, Tensor.sub, Tensor.mul, Tensor.div)},
}
