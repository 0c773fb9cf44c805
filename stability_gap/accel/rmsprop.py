"""RMSprop's plain step in three passes over memory. Torch has no fused one, and takes five.

The square root stays torch's. It is not correctly rounded, so another would change the last bits.
"""

import numpy as np
import torch
from torch import Tensor

from stability_gap.accel.failsafe import Failsafe
from stability_gap.accel.kernels.library import call
from stability_gap.accel.kernels.records import RMSPROP, TENSOR

_OPTIONS = ("momentum", "centered", "weight_decay", "maximize", "capturable")


def _dense(tensor: Tensor | None, size: int) -> bool:
    if tensor is None or not tensor.is_cpu or tensor.layout != torch.strided:
        return False
    return tensor.dtype == torch.float32 and tensor.is_contiguous() and tensor.numel() == size


def quick_step(optimizer: torch.optim.RMSprop, failsafe: Failsafe) -> bool:
    """Take the step and return True, or leave it to torch: the first, and any but the plainest."""
    group, *others = optimizer.param_groups
    if others or any(map(group.get, _OPTIONS)) or torch.get_num_threads() > 1:
        return False
    states = [optimizer.state.get(weights, {}) for weights in group["params"]]
    rows = []
    for weights, state in zip(group["params"], states, strict=True):
        tensors = (weights, weights.grad, state.get("square_avg"))
        size = weights.numel()
        if not all(_dense(tensor, size) for tensor in tensors):
            return False
        rows.append((size, *(tensor.data_ptr() for tensor in tensors)))
    alpha = group["alpha"]
    eps = group["eps"]
    floor = (eps * 2.0**-26) ** 2  # Its root vanishes beside eps.
    settings = np.array((alpha, 1 - alpha, floor, eps, group["lr"]), RMSPROP)
    given = np.array(rows, TENSOR), len(rows), settings
    roots = torch.empty(sum(size for size, *_ in rows), dtype=torch.float32, device="cpu")
    averaged = False
    with failsafe.catching():
        call("average_squares", *given, roots.data_ptr())
        averaged = True
        torch._foreach_add_([state["step"] for state in states], 1)
        call("descend", *given, roots.sqrt_().data_ptr())
        return True
    if averaged:  # Torch's step would take in the gradient a second time.
        for weights, state in zip(group["params"], states, strict=True):
            weights.addcdiv_(weights.grad, state["square_avg"].sqrt() + eps, value=-group["lr"])
    return averaged
