"""Reset one moment of an optimizer, and correct the bias of what is left.

Adam counts the steps of both moments together. Were one zeroed alone, its correction would be
that of an old average, and the next update wrong by up to 1 / (1 − β). Each moment therefore has
an age here, and the learning rate makes up the difference, which is exact.
"""

import math
from typing import Any

import torch
from torch import optim

from stability_gap.optimizers.composites import leaves

FIRST = "reset_first"
SECOND = "reset_second"
_ADAMS = ("torch.Adam", "torch.AdamW", "torch.RAdam", "torch.NAdam")
_ADAM = {FIRST: ("exp_avg",), SECOND: ("exp_avg_sq", "max_exp_avg_sq", "step")}
# The entries of the state that a policy starts anew. By exact class: a subclass may differ.
_ENTRIES: dict[str, dict[str, tuple[str, ...]]] = {
    **dict.fromkeys(_ADAMS[:3], _ADAM),
    "torch.NAdam": {FIRST: ("exp_avg", "mu_product"), SECOND: ("exp_avg_sq",)},
    "torch.SGD": {FIRST: ("momentum_buffer",)},
    "torch.Muon": {FIRST: ("momentum_buffer",)},
    "torch.RMSprop": {FIRST: ("momentum_buffer",), SECOND: ("square_avg",)},
    "torch.Adagrad": {SECOND: ("sum",)},
    "torch.Adafactor": {SECOND: ("row_var", "col_var", "variance", "step")},
    "pytorch_optimizer.Lion": {FIRST: ("exp_avg",)},
}


def kind(optimizer: Any) -> str:
    """Return the optimizer's package and class, as in `torch.Adam`."""
    return f"{type(optimizer).__module__.partition('.')[0]}.{type(optimizer).__name__}"


def can_reset(optimizer: Any, policy: str) -> bool:
    """Say whether the optimizer has the moment that `policy` names, and it can be reset alone."""

    def has_moment(leaf: optim.Optimizer) -> bool:
        entries = _ENTRIES.get(kind(leaf), {}).get(policy, ())
        if "momentum_buffer" in entries:
            return bool(leaf.defaults["momentum"])
        # RMSprop's momentum sums normalised gradients, so no learning rate could correct them.
        return bool(entries) and not (
            leaf.defaults.get("centered") or leaf.defaults.get("momentum")
        )

    return all(map(has_moment, leaves(optimizer)))


@torch.no_grad()
def reset(optimizer: Any, policy: str) -> None:
    """Give the moment that `policy` names its initial value."""
    for leaf in leaves(optimizer):
        starts = {"mu_product": 1, "sum": leaf.defaults.get("initial_accumulator_value", 0)}
        for state in leaf.state.values():
            for name in state.keys() & _ENTRIES[kind(leaf)][policy]:
                if kind(leaf) == "torch.SGD":  # It takes its first gradient without dampening.
                    del state[name]
                else:
                    state[name].fill_(starts.get(name, 0))


@torch.no_grad()
def floor_second(optimizer: Any, first_age: int) -> None:
    """Call between the first gradient g after a reset of Adam's second moment and its step.

    The new average then starts at max(g², m²), as a second moment is at least the squared first.
    From g² alone, a weight with momentum m but no gradient would move by lr · m / eps.
    """
    for leaf in (leaf for leaf in leaves(optimizer) if kind(leaf) in _ADAMS):
        for group in leaf.param_groups:
            beta1, beta2 = group["betas"]
            for parameter in group["params"]:
                state = leaf.state.get(parameter)
                gradient = parameter.grad
                if state and gradient is not None and beta2:
                    first = state["exp_avg"].lerp(gradient, 1 - beta1) / (1 - beta1**first_age)
                    lacking = (first.square() - gradient.square()).clamp(min=0)
                    state["exp_avg_sq"].copy_(lacking * (1 - beta2) / beta2)


def corrections(
    leaf: optim.Optimizer, group: dict[str, Any], ages: dict[str, int], updates: int
) -> dict[str, float]:
    """Return the settings that correct `group`'s next update for the moments' ages.

    `ages` counts each moment's updates since its reset, and `updates` all. Both include this one.
    """
    name = kind(leaf)
    second = 1.0
    if name == "torch.RMSprop":  # It has no correction of its own.
        second = math.sqrt(1 - group["alpha"] ** ages[SECOND]) if ages[SECOND] < updates else 1
        return {"lr": group["lr"] * second, "eps": group["eps"] * second}
    if name not in _ADAMS:
        return {}
    beta1, beta2 = group["betas"]
    if name == "torch.NAdam":  # Its `mu_product` corrects the first moment.
        factor = second = math.sqrt((1 - beta2 ** ages[SECOND]) / (1 - beta2**updates))
    else:  # Its own counter was reset with the second moment.
        factor = (1 - beta1 ** ages[SECOND]) / (1 - beta1 ** ages[FIRST])
    decay = group["weight_decay"] / (factor if group["decoupled_weight_decay"] else 1)
    return {"lr": group["lr"] * factor, "eps": group["eps"] * second, "weight_decay": decay}


def add_missing_state(leaf: optim.Optimizer) -> None:
    """Add the state that torch makes only in a first step, where a branch has switched it on."""
    needs = {"torch.RMSprop": {"momentum": "momentum_buffer", "centered": "grad_avg"}}
    for group in leaf.param_groups:
        for setting, name in needs.get(kind(leaf), {"amsgrad": "max_exp_avg_sq"}).items():
            if not group.get(setting):
                continue
            for parameter in group["params"]:
                if state := leaf.state.get(parameter):
                    state.setdefault(name, torch.zeros_like(parameter))
