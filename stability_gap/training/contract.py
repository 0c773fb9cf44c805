"""The contract for the state of users' code, and the checks that a fork or a resume rests on.

1. A method, a mitigation or a hook keeps its state in what its `state_dict()` returns. By default
   that is its attributes. `checkpoints.save` refuses anything but plain values.
2. A model or an optimizer keeps its state in its `state_dict()` or in plain attributes: numbers,
   text, tensors and lists of them.
3. The model's layers and hooks, and the optimizer's parameters, stay as they were built.

A run that breaks rule 2 or 3 trains as usual, but loading its state raises `CannotResume`.
"""

import hashlib
import io
import pickle
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.hooks import RemovableHandle

from stability_gap.config.targets import TargetConfig
from stability_gap.models.inspection import plain_attributes, structure
from stability_gap.optimizers.composites import leaves
from stability_gap.optimizers.updater import OptimizerCalls, make_optimizer

_TORCH_ATTRIBUTES = {*vars(nn.Module()), "state", "param_groups", "defaults"}
_USER_STATE = (
    *("method", "hooks", "mitigations", "task_start"),
    *("model_attributes", "optimizer_attributes"),
)


class CannotResume(Exception):
    """The checkpoint is of no use. It is kept, with `suffix` added to its name."""

    def __init__(self, reason: str, suffix: str = "unused") -> None:
        super().__init__(reason)
        self.suffix = suffix


def describe(model: nn.Module, optimizer: Any, runs_user_code: bool) -> dict[str, Any]:
    """Return the plain attributes, and what the checks compare.

    A model that no user's code touches keeps rule 2, so its other attributes are not hashed.
    """
    return {
        "model_attributes": [plain_attributes(module) for module in model.modules()],
        "optimizer_attributes": plain_attributes(optimizer),
        "other_attributes": _digest_other_attributes(model if runs_user_code else None, optimizer),
        "structure": _structure(model, optimizer),
    }


def check_structure(state: dict[str, Any], model: nn.Module, config: TargetConfig) -> None:
    """Check rule 3, against a model as it was built and an optimizer made from `config`."""
    optimizer = make_optimizer(config, model, OptimizerCalls())
    if state["structure"] not in (None, _structure(model, optimizer)):
        raise CannotResume("the run's own code had changed the model or the optimizer")


def load_attributes(state: dict[str, Any], model: nn.Module, optimizer: Any) -> None:
    """Set the plain attributes once the state dicts are loaded, and check rule 2."""
    holders = [optimizer, *model.modules()]
    stored = [state["optimizer_attributes"], *state["model_attributes"]]
    for holder, attributes in zip(holders, stored, strict=False):
        for name, value in attributes.items():
            current = vars(holder).get(name)
            if isinstance(value, list) and isinstance(current, list):
                current[:] = value  # A hook may hold the list too.
            else:
                vars(holder)[name] = value
    if not state["other_attributes"]:
        return
    digests = _digest_other_attributes(model, optimizer)
    for name, digest in state["other_attributes"].items():
        if digests.get(name) != digest:
            raise CannotResume(f"{name} had changed, and is neither plain nor in a state_dict()")


def with_model_tensors(state: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Return `state` with `model`'s tensors wherever users' attributes held the model's own.

    Those attributes still share their memory with `state["model"]`.
    """
    live = model.state_dict(keep_vars=True)
    stored = {name: value for name, value in state["model"].items() if _address(value)}
    by_address = {_address(value): live[name] for name, value in stored.items()}

    def link(tensor: Tensor) -> Tensor:
        own = by_address.get(_address(tensor))
        if own is None:
            return tensor
        if isinstance(tensor, nn.Parameter):
            return own
        return own.detach().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    # Mapping makes new containers, so two attributes would no longer share one list.
    return state | {
        key: tree_map_only(Tensor, link, state[key])
        for key in _USER_STATE
        if any(_address(leaf) in by_address for leaf in tree_leaves(state.get(key)))
    }


def _address(value: Any) -> int | None:
    """Return where the memory of a dense tensor begins, and None for anything else."""
    if isinstance(value, Tensor) and value.layout == torch.strided and value.numel():
        return value.untyped_storage().data_ptr()
    return None


def _structure(model: nn.Module, optimizer: Any) -> list[str]:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = (group for leaf in leaves(optimizer) for group in leaf.param_groups)
    trained = sorted(names.get(id(p), "?") for group in groups for p in group["params"])
    hooks = [len(vars(optimizer).get(f"_optimizer_step_{w}_hooks", ())) for w in ("pre", "post")]
    return [*structure(model), f"optimizer: {trained}, {hooks}"]


def _digest_other_attributes(model: nn.Module | None, optimizer: Any) -> dict[str, str]:
    """Hash each attribute that is not plain. One that cannot be pickled is left out."""
    digests = {}
    modules = model.named_modules(prefix="model") if model is not None else ()
    for path, holder in [*modules, ("optimizer", optimizer)]:
        for name in vars(holder).keys() - plain_attributes(holder).keys() - _TORCH_ATTRIBUTES:
            content = io.BytesIO()
            try:
                _ValuePickler(content).dump(vars(holder)[name])
            except (pickle.PicklingError, TypeError, ValueError, AttributeError, RuntimeError):
                continue
            digests[f"{path}.{name}"] = hashlib.sha256(content.getvalue()).hexdigest()
    return digests


class _ValuePickler(pickle.Pickler):
    """Give equal values the same bytes in any process. Code and the run's parts count by type."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # Without a memo, it does not matter which objects are identical.

    def persistent_id(self, value: Any) -> str | bytes | None:
        if callable(value) or isinstance(value, nn.Parameter | Optimizer | RemovableHandle):
            return type(value).__name__
        if isinstance(value, torch.Generator):
            value = value.get_state()
        if isinstance(value, Tensor):
            return value.detach().cpu().double().numpy().tobytes()
        if isinstance(value, set | frozenset):
            return repr(sorted(map(repr, value)))
        return None
