"""What a user's own code may change in a run, and the state dicts of its parts do not hold."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from stability_gap.methods.base import Batch
from stability_gap.models.inspection import structure
from stability_gap.optimizers.composites import leaves


def describe_structure(model: nn.Module, optimizer: Any) -> list[str]:
    """Describe what cannot be brought back, so that a run in which it has changed starts anew."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = (group for leaf in leaves(optimizer) for group in leaf.param_groups)
    trained = sorted(names.get(id(p), "?") for group in groups for p in group["params"])
    hooks = [len(vars(optimizer).get(f"_optimizer_step_{w}_hooks", ())) for w in ("pre", "post")]
    return [*structure(model), f"optimizer: {trained}, {hooks}"]


def restore_attributes(holder: object, attributes: dict[str, Any]) -> None:
    """Set what `plain_attributes` returned. A list is refilled, since a hook may hold it too."""
    for name, value in attributes.items():
        if isinstance(value, list) and isinstance(current := vars(holder).get(name), list):
            current[:] = value
        else:
            vars(holder)[name] = value


def relink(state: Any, stored: dict[str, Any], model: nn.Module) -> Any:
    """Point the tensors of `state` that were the model's own at those of `model`.

    `stored` is the model's state dict from the same file, in which they still share memory.
    """
    live = model.state_dict(keep_vars=True)
    by_memory = {_memory(v): live[k] for k, v in stored.items() if torch.is_tensor(v) and v.numel()}
    if not any(torch.is_tensor(leaf) and _memory(leaf) in by_memory for leaf in tree_leaves(state)):
        return state

    def link(tensor: Tensor) -> Tensor:
        own = by_memory.get(_memory(tensor))
        if own is None:
            return tensor
        if isinstance(tensor, nn.Parameter):
            return own
        return own.detach().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return tree_map_only(Tensor, link, state)


def _memory(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else None


def batch_digest(batch: Batch | None) -> str:
    digest = hashlib.sha256()
    if batch is not None:
        for tensor in (batch.inputs, batch.labels):
            digest.update(tensor.detach().cpu().double().numpy().tobytes())
    return digest.hexdigest()


def are_equal(first: Any, second: Any) -> bool:
    """Compare tensors, numbers and containers of them. Anything else counts as different."""
    try:
        torch.testing.assert_close(first, second, rtol=0, atol=0)
    except (AssertionError, TypeError):
        return False
    return True
