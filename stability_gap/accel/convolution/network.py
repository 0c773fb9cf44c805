"""A forward pass as a graph of steps, in which each convolution takes in the steps after it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stability_gap.data.examples import as_inputs


@dataclass(eq=False)
class Step:
    """An operation on the results of earlier steps. The step without inputs is the images."""

    operation: Callable[..., Any]
    inputs: list["Step"] = field(default_factory=list)


@dataclass(frozen=True)
class Reshape:
    shape: torch.Size  # Of one image's values.

    def __call__(self, values: Tensor) -> Tensor:
        return values.reshape(-1, *self.shape)


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, values: Tensor) -> Tensor:
        return functional.linear(values, self.weight, self.bias)


@dataclass(frozen=True)
class BatchNorm:
    """Batch norm with fixed statistics, as a factor and a shift per channel."""

    scale: Tensor
    shift: Tensor

    def __call__(self, values: Tensor) -> Tensor:
        shape = -1, *[1] * (values.ndim - 2)
        return torch.addcmul(self.shift.view(shape), values, self.scale.view(shape))


@dataclass(frozen=True)
class Convolution:
    """A convolution, plus a residual if it is given one, and then pooling and ReLU if set."""

    weight: Tensor
    bias: Tensor
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int
    pool: bool = False
    relu: bool = False

    @property
    def geometry(self) -> tuple[list[int], list[int], list[int], int]:
        return self.stride, self.padding, self.dilation, self.groups

    def __call__(self, values: Tensor, residual: Tensor | None = None) -> Tensor:
        sums = functional.conv2d(values, self.weight, self.bias, *self.geometry)
        if residual is not None:
            sums += residual
        if self.pool:
            sums = max_pool(sums)
        return sums.relu_() if self.relu else sums


def max_pool(values: Tensor) -> Tensor:
    """Pool 2 × 2 pixels. torch's own pooling also finds the places, at four times the cost."""
    rows = torch.maximum(values[:, :, :-1:2], values[:, :, 1::2])
    return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


class Network:
    """The steps that lead to `output`, each after its inputs. Making one rewrites the steps."""

    def __init__(self, output: Step) -> None:
        steps = _in_order(output)
        uses = Counter(source for step in steps for source in step.inputs)
        for step in steps:
            _merge_into_convolution(step, uses)
        self.steps = _in_order(output)
        self._last_use = {source: step for step in self.steps for source in step.inputs}

    def __call__(self, images: Tensor) -> Tensor:
        """Return the logits, in float32."""
        return self.run(as_inputs(images), lambda step, values: step.operation(*values))

    def run(self, images: Any, compute: Callable[[Step, list[Any]], Any]) -> Any:
        """Return the last step's result. `compute` gives a step's from those of its inputs."""
        results = {self.steps[0]: images}
        for step in self.steps[1:]:
            results[step] = compute(step, [results[source] for source in step.inputs])
            for source in set(step.inputs):
                if self._last_use[source] is step:
                    del results[source]
        return results[self.steps[-1]]


def _in_order(output: Step) -> list[Step]:
    graph = {}
    waiting = [output]
    while waiting:
        if (step := waiting.pop()) not in graph:
            graph[step] = step.inputs
            waiting += step.inputs
    return list(TopologicalSorter(graph).static_order())


def _merge_into_convolution(step: Step, uses: Counter[Step]) -> None:
    """Turn `step` into a convolution that does its work too, if it alone reads that one."""
    operation = step.operation
    for source in step.inputs:
        before = source.operation
        if not isinstance(before, Convolution) or uses[source] > 1:
            continue
        is_linear = len(source.inputs) == 1 and not (before.pool or before.relu)
        if operation is torch.relu:
            step.operation = replace(before, relu=True)
        elif operation is max_pool and not before.pool:
            step.operation = replace(before, pool=True)
        elif isinstance(operation, BatchNorm) and is_linear:
            weight = before.weight * operation.scale.view(-1, 1, 1, 1)
            step.operation = replace(before, weight=weight, bias=operation(before.bias[None])[0])
        elif operation is torch.add and is_linear:
            step.operation = before
        else:
            continue
        step.inputs = source.inputs + [other for other in step.inputs if other is not source]
        return
