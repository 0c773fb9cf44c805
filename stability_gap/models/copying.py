"""Copies of a model, which measurements use in its place."""

import copy
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from stability_gap.utils.isolation import tensors


def copy_model(model: nn.Module) -> nn.Module:
    """Copy a model, also where `copy.deepcopy` alone would fail or keep using the original."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for value in vars(module).values():
            # Pruning and weight norm keep a computed weight, which deepcopy refuses.
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    copied = copy.deepcopy(model, memo)
    for functions in _function_tables(copied):
        for key, value in functions.items():
            if isinstance(value, FunctionType):
                functions[key] = _rebind(value, memo)
    return copied


def _function_tables(model: nn.Module) -> Iterator[dict[Any, Any]]:
    for module in model.modules():
        yield from (vars(module), module._forward_pre_hooks, module._forward_hooks)


def _rebind(value: Any, memo: dict[int, Any]) -> Any:
    """Point a function that has captured parts of the original model at their copies."""
    if isinstance(value, MethodType) and id(value.__self__) in memo:
        return MethodType(value.__func__, memo[id(value.__self__)])
    if id(value) in memo or not isinstance(value, FunctionType):
        return memo.get(id(value), value)
    memo[id(value)] = value  # It may have captured itself.
    defaults = tuple(_rebind(default, memo) for default in value.__defaults__ or ())
    cells = tuple(_rebind_cell(cell, memo) for cell in value.__closure__ or ())
    rebound = FunctionType(value.__code__, value.__globals__, value.__name__, defaults, cells)
    rebound.__kwdefaults__ = {k: _rebind(v, memo) for k, v in (value.__kwdefaults__ or {}).items()}
    vars(rebound).update(vars(value))
    memo[id(value)] = rebound
    return rebound


def _rebind_cell(cell: CellType, memo: dict[int, Any]) -> CellType:
    try:
        return CellType(_rebind(cell.cell_contents, memo))
    except ValueError:  # The variable has no value yet.
        return cell


@torch.no_grad()
def eval_copy(model: nn.Module, spare: nn.Module | None = None) -> nn.Module:
    """Return a copy in eval mode. `spare` is an earlier one, if only the tensors have changed."""
    if spare is None:
        return copy_model(model).eval()
    torch._foreach_copy_(tensors(spare), tensors(model))
    return spare
