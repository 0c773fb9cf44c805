"""What a stack of seeds keeps on the device: its model, its training data and its CUDA graphs."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from stability_gap.data.batches import Batch
from stability_gap.data.examples import Examples, as_inputs
from stability_gap.utils.isolation import deep_copy

_WARM_UP = 3  # Real calls that come first, in which libraries and optimizers set themselves up.


class Stack(nn.Module):
    """Models of one shape as one, with the seed as the first axis of every tensor."""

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


class Pool:
    """Training sets that stay on the device, and are indexed there without a word from the host.

    Rows count through the tasks laid end to end, as in `Method.batches`.
    """

    def __init__(self, tasks: Sequence[Examples]) -> None:
        device = tasks[0].labels.device
        self._shape = tasks[0].shape
        self._shared = all(task.pixels is tasks[0].pixels for task in tasks)
        self._pixels = tasks[0].pixels if self._shared else torch.cat([t.pixels for t in tasks])
        self.labels = torch.cat([task.labels for task in tasks])
        self._starts = torch.from_numpy(np.cumsum([0, *map(len, tasks)])).to(device)
        unmoved = torch.arange(self._pixels.shape[1], device=device)
        self._sources = torch.stack([unmoved if t.source is None else t.source for t in tasks])
        outputs = [task.outputs for task in tasks if task.outputs is not None]
        self._outputs = torch.stack(outputs) if outputs else None

    def batch(self, rows: Tensor) -> Batch:
        """Make a batch whose first two axes are those of `rows` [seeds, examples]."""
        task = torch.bucketize(rows, self._starts, right=True) - 1
        stored = rows - self._starts[task] if self._shared else rows
        source = self._sources[task]
        images = self._pixels[stored].gather(2, source.clamp(min=0)) * (source >= 0)
        outputs = None if self._outputs is None else self._outputs[task]
        return Batch(as_inputs(images).unflatten(2, self._shape), self.labels[rows], outputs)


class Graphed:
    """Record a function of tensors of fixed shapes as a CUDA graph, and replay it.

    The result of a replay holds until the next one.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._calls = 0
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()

    def __call__(self, *inputs: Tensor) -> Tensor:
        self._calls += 1
        if self._calls <= _WARM_UP:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                result = self._function(*inputs)
            torch.cuda.current_stream().wait_stream(self._stream)
            return result
        if self._calls == _WARM_UP + 1:
            self._inputs = [tensor.clone() for tensor in inputs]
            with torch.cuda.graph(self._graph, stream=self._stream):  # This runs nothing.
                self._result = self._function(*self._inputs)
        torch._foreach_copy_(self._inputs, list(inputs))
        self._graph.replay()
        return self._result
