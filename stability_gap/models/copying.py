"""Copies of a model, which measurements use in its place."""

import copy
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stability_gap.utils.isolation import tensors

Memo = dict[int, Any]  # As in `copy.deepcopy`: the copy of each object, by its id.
Value = TypeVar("Value")


class _DetachComputedTensors(TorchFunctionMode):
    """deepcopy refuses a tensor with a history, such as a pruned weight or a kept activation."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def deep_copy(value: Value, memo: Memo) -> Value:
    with _DetachComputedTensors():
        return copy.deepcopy(value, memo)


def copy_model(model: nn.Module) -> nn.Module:
    """Copy a model, with all that its hooks and patched methods have captured.

    deepcopy alone would share those functions, which would go on using the original's layers and
    writing to the original's lists.
    """
    # A hook may be a method of an object that cannot be copied, so methods wait for `_rebind`.
    hooks = (hook for module in model.modules() for hook in _forward_hooks(module))
    methods = {id(hook): hook for hook in hooks if isinstance(hook, MethodType)}
    memo: Memo = dict(methods)
    copied = deep_copy(model, memo)
    visited = {id(memo), *methods}  # Under its own id, the memo keeps the originals alive.
    while new := [key for key in memo if key not in visited]:
        visited.update(new)
        for table in (t for key in new if id(memo[key]) != key for t in _tables(memo[key])):
            for place in list(table) if isinstance(table, dict) else range(len(table)):
                if isinstance(table[place], FunctionType) or id(table[place]) in methods:
                    table[place] = _rebind(table[place], memo)
    return copied


def _forward_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def _tables(value: Any) -> Iterator[Any]:
    """Yield the dicts and lists in which a copied object may hold functions."""
    if isinstance(value, dict | list):
        yield value
    elif isinstance(attributes := getattr(value, "__dict__", None), dict):
        yield attributes


def _rebind(value: Any, memo: Memo) -> Any:
    """Copy a function with what it has captured. What cannot be, such as a file, is shared."""
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _rebind(value.__self__, memo))
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, FunctionType):
        return _rebind_function(value, memo)
    known = set(memo)
    try:
        return deep_copy(value, memo)
    except TypeError:
        for half_made in memo.keys() - known - {id(memo)}:
            del memo[half_made]
        return value


def _rebind_function(function: FunctionType, memo: Memo) -> FunctionType:
    if not (function.__closure__ or function.__defaults__ or function.__kwdefaults__):
        return function
    originals = function.__closure__ or ()
    # Functions that share a variable share its cell, and so do their copies.
    fresh = [cell for cell in originals if id(cell) not in memo]
    memo.update({id(cell): CellType() for cell in fresh})
    cells = tuple(memo[id(cell)] for cell in originals)
    copied = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
    memo[id(function)] = memo[id(copied)] = copied  # It may have captured itself.
    for cell in fresh:
        if cell != CellType():  # An empty cell is a variable without a value yet.
            memo[id(cell)].cell_contents = _rebind(cell.cell_contents, memo)
    copied.__defaults__ = tuple(_rebind(value, memo) for value in function.__defaults__ or ())
    keywords = function.__kwdefaults__ or {}
    copied.__kwdefaults__ = {name: _rebind(value, memo) for name, value in keywords.items()}
    vars(copied).update(vars(function))
    return copied


@torch.no_grad()
def eval_copy(model: nn.Module, spare: nn.Module | None = None) -> nn.Module:
    """Return a copy in eval mode. `spare` is an earlier one, if only the tensors have changed."""
    if spare is None:
        return copy_model(model).eval()
    torch._foreach_copy_(tensors(spare), tensors(model))
    return spare
