"""Launch a whole step on a CUDA device with one call."""

from collections.abc import Callable

import torch
from torch import Tensor

_WARM_UP = 3  # Real calls that come first, in which libraries and optimizers set themselves up.


class Graphed:
    """Records a function of tensors of fixed shapes as a CUDA graph, and replays it.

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
